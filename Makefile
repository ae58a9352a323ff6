# Each target sets up what it needs in its own virtual environment.
PYTHON ?= python3
REPORT ?= gpu-report.md
TOO_OLD = recurra needs Python 3.14 or later, and this is %s. Name a newer one, as in: make PYTHON=python3.14

# Most installed modules are never imported, so bytecode is written on first use and not by pip.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench gpu-check

demo: .venv-demo/ready
	.venv-demo/bin/recurra demo

# Two processes of one thread each; tests of threading set their own count.
test: .venv/ready
	OMP_NUM_THREADS=1 .venv/bin/pytest -q -n 2
	OMP_NUM_THREADS=1 RECURRA_TEST_BACKENDS=triton .venv/bin/pytest -q -n 2 -p tests.gpu.interpreter \
		tests/contract tests/gpu --ignore tests/gpu/test_compilation.py

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/lint-imports
	.venv/bin/mypy

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(ONLY)

# Uses the Python that you point it at, with its own CUDA build of PyTorch, so that it works offline.
gpu-check:
	PYTHONPATH=src $(PYTHON) -m tests.gpu.check $(REPORT)

.venv/ready: EXTRAS = [dev]
.venv-bench/ready: EXTRAS = [bench]
%/ready: pyproject.toml .python-version
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 14) or sys.exit("$(TOO_OLD)" % sys.version.split()[0])'
	$(PYTHON) -m venv --clear $*
	$*/bin/python -m pip install --quiet --no-compile --editable ".$(EXTRAS)"
	touch $@
