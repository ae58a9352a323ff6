"""One small model of every kind."""

import torch

import recurra
from recurra.nn.cells import RowWeights
from tests.io.official import perturbed

WIDTH = 8


class Leaky(recurra.Cell):
    """A user's cell, with a unit parameter and a state that does not start at zero."""

    input_terms = recurrent_terms = 1
    state = {"h": 0.0, "trace": 0.5}  # noqa: RUF012
    unit_params = {"rate": -1.0}  # noqa: RUF012

    @staticmethod
    def update(input_terms, recurrent_terms, state, unit_params):
        trace = state.trace + torch.sigmoid(unit_params.rate) * (input_terms[0] + recurrent_terms[0] - state.trace)
        return torch.tanh(trace), trace


def _paper(**options):
    return recurra.xLSTM(WIDTH, 2, slstm_at=[1], num_heads=2, inner_dim=16, ffn_dim=8, **options)


def _large(**options):
    return recurra.xLSTM(WIDTH, 2, variant="large", num_heads=2, ffn_dim=8, **options)


BUILDERS = {
    "rnn_cell": lambda: recurra.RNNCell(WIDTH, 4, nonlinearity="relu"),
    "gru_cell": lambda: recurra.GRUCell(WIDTH, 4, bias=False),
    "lstm_cell": lambda: recurra.LSTMCell(WIDTH, 4),
    "xlstm_cell": lambda: recurra.XLSTMCell(WIDTH, 4),
    "rnn": lambda: recurra.RNN(WIDTH, 4, batch_first=True),
    "gru": lambda: recurra.GRU(WIDTH, 4, bidirectional=True),
    "lstm": lambda: recurra.LSTM(WIDTH, 6, num_layers=2, proj_size=3, dropout=0.5),
    "slstm": lambda: recurra.sLSTM(WIDTH, 6, num_heads=2, forget_gate="exp", gradient_clip=10.0),
    "mlstm": lambda: recurra.mLSTM(WIDTH, 6, num_heads=2, key_size=4),
    "own_cell": lambda: recurra.Recurrent(Leaky, WIDTH, 4),
    "xlstm": lambda: _paper(slstm_conv_width=0),
    "block": lambda: recurra.Block(recurra.Recurrent(Leaky, WIDTH, 4), recurra.GRU(WIDTH, WIDTH), ffn_dim=8),
    "xlstm_mixers": lambda: _large(mixer={1: lambda dim: recurra.LSTM(dim, 4)}, input_gate="sigmoid"),
    "language_paper": lambda: recurra.LanguageModel(256, _paper(), tie_weights=True),
    "language_large": lambda: recurra.LanguageModel(20, _large(), logit_cap=3.0),
    "language_gru": lambda: recurra.LanguageModel(20, recurra.GRU(WIDTH, 4), dropout=0.1),
}


def build(name):
    torch.manual_seed(0)
    return perturbed(BUILDERS[name]())


def example(model, batch, steps):
    """An input that is batch first, whatever the model's own layout."""
    generator = torch.Generator().manual_seed(2)
    if isinstance(model, recurra.LanguageModel):
        return torch.randint(model.vocab_size, (batch, steps), generator=generator)
    return torch.randn(batch, steps, model.input_size, generator=generator).to(next(model.parameters()).dtype)


@torch.no_grad()
def run(model, x):
    """The batch-first outputs of any model for a batch-first input."""
    if isinstance(model, RowWeights):
        state, outputs = None, []
        for step in x.unbind(1):
            state = model(step, state)
            outputs.append(state if isinstance(state, torch.Tensor) else state[0])
        return torch.stack(outputs, 1)
    return model(x)[0] if model.batch_first else model(x.transpose(0, 1))[0].transpose(0, 1)
