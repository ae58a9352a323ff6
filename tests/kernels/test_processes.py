"""What needs a process of its own: other vector widths, the kernel cache, and packages that fail to import."""

import os

import pytest

from recurra.kernels.cpu.simd.host import LANES
from tests.processes import output_of, start

# A norm has the smallest of the kernels.
SMALL_JOB = """
import torch, recurra
x = torch.randn(3, 20)
with recurra.use_backend("cpu"):
    torch.testing.assert_close(recurra.nn.Norm(20)(x), torch.nn.functional.layer_norm(x, (20,)))
"""
EVERY_KERNEL = """
import torch, recurra
from recurra.kernels.cpu.simd.host import LANES
from tests.contract.precision import assert_exact, assert_exact_inference
from tests.contract.subjects import LAYERS, flags, inputs, network

torch.manual_seed(0)
with recurra.use_backend("cpu"):
    for module in (network(74, 2, slstm_at=[1], inner_dim=76), LAYERS["sLSTM"](hidden_size=150, num_heads=1)):
        x = inputs(module, 3, 37)
        assert_exact(module, x, lengths=[37, 2, 19], resets=flags(x, (0, 3)))
        assert_exact_inference(module, x[:1, :2])
print(LANES)
"""


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_other_vector_widths(lanes):
    if lanes == LANES != 4:
        pytest.skip("every other test runs at this width")
    # Code for no CPU in particular has 4 lanes.
    environment = {"NUMBA_CPU_NAME": "generic", "RECURRA_LANES": ""} if lanes == 4 else {"RECURRA_LANES": str(lanes)}
    assert output_of(start(EVERY_KERNEL, **environment)) == str(lanes)


def test_four_processes_fill_a_cold_cache_and_a_fifth_compiles_nothing(tmp_path):
    def listing():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    for process in [start(SMALL_JOB, RECURRA_CACHE_DIR=str(tmp_path)) for _ in range(4)]:
        output_of(process)
    filled = listing()
    output_of(start(SMALL_JOB, RECURRA_CACHE_DIR=str(tmp_path)))
    assert any(path.suffix == ".nbc" for path in filled) and listing() == filled


def test_a_damaged_cache_is_compiled_again(tmp_path):
    output_of(start(SMALL_JOB, RECURRA_CACHE_DIR=str(tmp_path)))
    (code,), (index,) = tmp_path.rglob("*norm*.nbc"), tmp_path.rglob("*run_job*.nbi")
    whole = code.read_bytes()
    code.write_bytes(whole[:600] + bytes(512) + whole[1112:])
    index.write_bytes(b"")
    output_of(start(SMALL_JOB, RECURRA_CACHE_DIR=str(tmp_path)))


def test_no_writable_cache_and_no_compiler(tmp_path):
    (tmp_path / "file").touch()
    nowhere = str(tmp_path / "file" / "folder")  # Not even root can make this.
    folders = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "LOCALAPPDATA", "PATH"], nowhere)
    output_of(start(SMALL_JOB, **folders, RECURRA_CACHE_DIR="", NUMBA_CACHE_DIR=""))


@pytest.mark.parametrize(
    ("sabotage", "cause"),
    [
        ('sys.modules["numba"] = sys.modules["triton"] = None', "numba"),
        ('import numba; numba.__version__ = "0.66.0"', "install numba 0.67"),
        ("import numba; numba.cfunc = None", "could not compile"),
        ("import numba; del numba.core.codegen.JITCodeLibrary", "JITCodeLibrary"),
    ],
    ids=["missing", "too old", "cannot compile", "lacks a private name"],
)
def test_without_a_sound_numba_there_is_one_warning_and_plain_pytorch(sabotage, cause):
    code = f"""
import sys, warnings
{sabotage}
import pytest, torch, recurra
from tests.contract.precision import assert_exact, assert_near
from tests.contract.subjects import network

torch.manual_seed(0)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    module, x = network(num_blocks=2, slstm_at=[1]), torch.randn(1, 3, 12)
    assert_near(recurra.Stepper(module)(x[:, 0]), assert_exact(module, x)["output 0"][:, 0])
    with torch.no_grad():
        recurra.GRUCell(12, 2)(x[0])
with pytest.raises((ImportError, RuntimeError), match="{cause}"), recurra.use_backend("cpu"):
    module(x)
print(*(warning.message for warning in caught), sep="\\n")
"""
    (warning,) = output_of(start(code)).splitlines()
    assert cause in warning and "plain PyTorch runs instead" in warning


def test_info_says_which_kernels_run_without_numba():
    code = 'import sys; sys.modules["numba"] = None; sys.argv[1:] = ["info"]; from recurra.cli import main; main()'
    lines = output_of(start(code, CUDA_VISIBLE_DEVICES="")).splitlines()
    assert ["kernels", "reference"] in map(str.split, lines)


def test_without_what_windows_lacks_the_kernels_and_training_run():
    code = """
import ctypes, os, signal, types
from concurrent.futures import ThreadPoolExecutor
import filelock, numba, torch
del os.register_at_fork, signal.SIGHUP, signal.SIGPIPE
import recurra
from recurra.kernels.cpu.runtime import launch, team
from tests.contract.precision import assert_exact

ctypes.CDLL = lambda path: object()  # A DLL does not show the symbols of those that it is linked with.
team.os, launch.openmp = types.SimpleNamespace(name="nt"), launch._find_openmp()
torch.set_num_threads(2)
layer, x = recurra.GRU(64, 64, batch_first=True), torch.randn(12, 20, 64)
ThreadPoolExecutor().submit(assert_exact, layer, x).result()  # A new thread sets up its own barrier.
settings = recurra.training.Settings(steps=2, device="cpu")
print(recurra.training.fit(layer, [x], lambda model, x: model(x)[0].mean(), settings).step, bool(launch._pool._threads))
"""
    assert output_of(start(code)) == "2 True"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_first_call_may_come_in_a_forked_worker():
    code = """
import multiprocessing, torch, recurra
torch.set_num_threads(2)
torch.randn(400, 400).exp().sum()  # Starts OpenMP's threads.
def work():
    with torch.no_grad():
        recurra.GRU(32, 32)(torch.randn(20, 4, 32))
worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
worker.start()
worker.join(120)
print(worker.exitcode)
"""
    assert output_of(start(code)) == "0"
