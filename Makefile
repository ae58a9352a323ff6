# Each target sets up what it needs in its own virtual environment.
PYTHON ?= python3
WORKERS ?= 2
REPORT ?= gpu-report.md
TOO_OLD = recurra needs Python 3.14 or later, and this is %s. Name a newer one, as in: make PYTHON=python3.14

# Most installed modules are never imported, so bytecode is written on first use and not by pip.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-lowest test-arm lint bench gpu-check

demo: .venv-demo/ready
	.venv-demo/bin/recurra demo

# Processes of one thread each; tests of threading set their own count.
test: .venv/ready
	OMP_NUM_THREADS=1 .venv/bin/pytest -q -n $(WORKERS)
	OMP_NUM_THREADS=1 RECURRA_TEST_BACKENDS=triton .venv/bin/pytest -q -n $(WORKERS) -p tests.gpu.interpreter \
		tests/contract tests/gpu --ignore tests/gpu/test_compilation.py

# Every lower bound in pyproject.toml, exactly. These tests reach each of those libraries.
LOWEST_TESTS ?= tests/contract tests/kernels tests/nn tests/training tests/io tests/cli tests/language tests/tables \
	tests/forecast tests/classify tests/examples tests/test_storage.py tests/test_text.py
test-lowest: .venv-lowest/ready
	OMP_NUM_THREADS=1 .venv-lowest/bin/pytest -q -n $(WORKERS) $(LOWEST_TESTS)

# Real aarch64 code, emulated on Linux x86-64. These tests run every CPU kernel.
ARM_TESTS ?= $(patsubst %,tests/kernels/test_%.py,elementary layers registers threads) \
	tests/contract/test_extremes.py tests/nn/test_stepper.py::test_other_dtypes \
	tests/nn/test_own_modules.py::test_it_becomes_one_plan -k "not test_gated_activations"
VERSION = $(shell cat .python-version)
ARM = $(CURDIR)/.venv-arm
QEMU = $(ARM)/host/bin/qemu-execve-aarch64
test-arm: .venv-arm/ready
	QEMU_CPU=neoverse-n1 QEMU_EXECVE=$(QEMU) QEMU_LD_PREFIX=$(ARM)/guest/aarch64-conda-linux-gnu/sysroot \
		OMP_NUM_THREADS=1 PYTHONPATH=src RECURRA_TEST_BACKENDS=cpu $(QEMU) $(ARM)/guest/bin/python -m pytest -q $(ARM_TESTS)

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
.venv-lowest/ready: EXTRAS = [dev]
.venv-lowest/ready: PINS = $(shell grep -oE '"[a-z-]+>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/')
%/ready: pyproject.toml .python-version
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 14) or sys.exit("$(TOO_OLD)" % sys.version.split()[0])'
	$(PYTHON) -m venv --clear $*
	$*/bin/python -m pip install --quiet --no-compile $(PINS) --editable ".$(EXTRAS)"
	touch $@

.venv-arm/ready: pyproject.toml .python-version
	rm -rf .venv-arm
	micromamba create --yes --quiet --prefix $(ARM)/host --channel conda-forge qemu-execve-aarch64 uv
	micromamba create --yes --quiet --prefix $(ARM)/guest --channel conda-forge --platform linux-aarch64 \
		python=$(VERSION) libstdcxx sysroot_linux-aarch64
	$(ARM)/host/bin/uv pip install --quiet --python-version $(VERSION) --python-platform aarch64-manylinux_2_28 \
		--target $(ARM)/guest/lib/python$(VERSION)/site-packages --requirement pyproject.toml hypothesis pytest
	touch $@
