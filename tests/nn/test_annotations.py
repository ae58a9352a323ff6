"""Since Python 3.14, a user's annotations may name what is imported only for type checkers."""

from typing import TYPE_CHECKING

import onnxruntime
import torch

import recurra
from tests.contract.precision import assert_near

if TYPE_CHECKING:
    from torch import Tensor


class Leaky(recurra.Cell):
    input_terms, recurrent_terms, state = 1, 1, {"h": 0.0}

    @staticmethod
    def update(x, r, state, unit_params) -> tuple[Tensor]:
        return (0.5 * state.h + torch.tanh(x[0] + r[0]),)


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = recurra.Recurrent(Leaky, 3, 4, batch_first=True)

    def initial_state(self, batch_size) -> Tensor:
        return self.layer.initial_state(batch_size)

    def forward(self, x: Tensor, state=None):
        return self.layer(x, state)


def test_such_a_cell_and_module_are_traced_stepped_and_exported(tmp_path):
    module, x = Tagger(), torch.randn(2, 1, 3)
    expected = module(x)[0][:, 0]
    assert_near(recurra.Stepper(module, 2)(x[:, 0]), expected)
    recurra.export_onnx(module, tmp_path / "step.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "step.onnx")
    given = {"x": x[:, 0].numpy(), session.get_inputs()[1].name: torch.zeros(1, 2, 4).numpy()}
    assert_near(torch.tensor(session.run(None, given)[0]), expected)
