"""The private names of PyTorch and Numba: where they may be used, and what happens when a release drops them."""

import re
from pathlib import Path

import pytest
import torch

import recurra
from recurra import torch_internals
from recurra.nn.parts import is_intercepted
from tests.contract.precision import assert_exact, assert_near
from tests.contract.subjects import LAYERS, inputs, network
from tests.processes import output_of, start

SOURCE = Path(recurra.__file__).parent
NEEDED_BY_KERNELS = list(torch_internals.FOUND)[:8]
ONES = [torch.ones(2), torch.ones(3)]
# `torch_tools` patches PyTorch, and leaves out a patch whose place has gone.
TORCH_HOMES = ["torch_internals.py", "nn/classic/torch_tools.py"]

# PyTorch uses these names itself, so they are hidden from recurra alone.
WITHOUT_NAMES = """
import pkgutil, warnings
from unittest import mock
import torch

def resolve_name(name, real=pkgutil.resolve_name):
    return real(name + "_dropped" if name in {hidden} else name)

with mock.patch("pkgutil.resolve_name", resolve_name):
    from recurra.torch_internals import FOUND
assert [name for name, found in FOUND.items() if not found] == {hidden}

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("ignore")
    warnings.filterwarnings("always", category=UserWarning)
    from tests.kernels.test_internals import use_the_library
    use_the_library()
from recurra.ops import planned
print("kernels" if planned.CACHE else "plain PyTorch", *(warning.message for warning in caught), sep="\\n")
"""


def use_the_library():
    torch.manual_seed(0)
    for module in (network(num_blocks=2, slstm_at=[1]), LAYERS["LSTM"](), LAYERS["peephole"]()):
        x = inputs(module)
        assert_exact(module, x, lengths=[5, 0, 2])
        y = assert_exact(module, x)["output 0"]
        assert_near(recurra.Stepper(module, len(x))(x[:, 0]), y[:, 0])
        assert_near(torch.func.vmap(lambda row, module=module: module(row[None])[0][0])(x), y)

    def loss(model, batch):
        return model(batch["x"])[0].square().mean()

    settings = recurra.training.Settings(steps=20, optimizer="muon", device="cpu")
    history = recurra.training.fit(recurra.GRU(5, 32), [{"x": torch.randn(4, 3, 5)}], loss, settings)
    assert history.loss < history.first_loss


def test_the_installed_pytorch_has_every_name():
    assert [name for name, found in torch_internals.FOUND.items() if not found] == []


def test_without_the_shortcuts_the_kernels_still_run():
    hidden = [name for name in torch_internals.FOUND if name not in NEEDED_BY_KERNELS]
    assert output_of(start(WITHOUT_NAMES.format(hidden=hidden))) == "kernels"


def test_without_any_name_there_is_one_warning_and_plain_pytorch():
    ran, warning = output_of(start(WITHOUT_NAMES.format(hidden=list(torch_internals.FOUND)))).splitlines()
    assert ran == "plain PyTorch"
    assert f"lacks {', '.join(NEEDED_BY_KERNELS)}); plain PyTorch runs instead" in warning


@pytest.mark.parametrize(("name", "arguments"), [("add_", [ONES]), ("mul_", [[2, 3]]), ("lerp_", [ONES, 0.2])])
def test_a_loop_stands_in_for_an_operator_on_lists(name, arguments):
    found, expected = ([torch.arange(2.0), torch.arange(3.0)] for _ in range(2))
    torch_internals._one_by_one(getattr(torch.Tensor, name))(found, *arguments)
    getattr(torch_internals, f"foreach_{name}")(expected, *arguments)
    torch.testing.assert_close(found, expected)


def test_hooks_that_cannot_be_seen_are_taken_to_be_there():
    module = torch.nn.Identity()
    assert not is_intercepted(module)
    del module._backward_pre_hooks
    assert is_intercepted(module)


@pytest.mark.parametrize(
    ("private", "homes"),
    [
        (r"\btorch(\.\w+)*(\.| import (.*, )?)_[a-zA-Z]", TORCH_HOMES),
        (r"\bnumba\.(core|np|cpython|misc)\b", ["kernels/cpu/numba_internals.py"]),
    ],
    ids=["PyTorch", "Numba"],
)
def test_private_names_stay_in_their_modules(private, homes):
    users = [path for path in SOURCE.rglob("*.py") if re.search(private, path.read_text(encoding="utf-8"))]
    assert {path.relative_to(SOURCE).as_posix() for path in users} <= set(homes)
