"""The pretrained network: an xLSTM reads patches of history, and a small decoder forecasts any lead from its state."""

import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recurra import storage
from recurra.forecast.features import HINTS, STEP_SIZE, TOKEN_SIZE
from recurra.nn import Linear, xLSTM

KIND = "ForecastNetwork"
PRETRAINED = Path(__file__).parent / "pretrained"
LEVELS = (0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98)
MEDIAN = LEVELS.index(0.5)
KNOTS = 16  # Of the free-form path over the leads, which are evenly spaced in the logarithm of the lead.
REACH = 1000  # The longest lead of pretraining.


class Inputs(NamedTuple):
    """B rows of T tokens, of which the last N forecast K leads each. `features` says what they hold."""

    tokens: Tensor  # (B, T, TOKEN_SIZE + covariates)
    resets: Tensor  # (B, T) where a series starts
    steps: Tensor  # (B, N, K, STEP_SIZE + covariates)
    hints: Tensor  # (B, N, K, HINTS)
    leads: Tensor  # (B, N, K)


class Covariates(nn.Module):
    """Reads a user's covariates. Fine-tuning adds it, and it starts with no effect."""

    GAIN = 30.0  # It learns from nothing, in steps small enough to leave the pretrained weights near where they are.
    WIDTH = 48

    def __init__(self, token_size: int, step_size: int, width: int, decoder_width: int) -> None:
        super().__init__()
        # Each has a constant input in place of a bias, so that neither can be empty.
        self.read_step = Linear(step_size + 1, self.WIDTH, bias=False)
        sizes = {"token": (token_size + 1, width), "step": (self.WIDTH, decoder_width), "shift": (self.WIDTH, 1)}
        self.head = nn.ModuleDict({name: Linear(*size, bias=False) for name, size in sizes.items()})
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor, steps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What to add to the embedded tokens, to the decoder's hidden layer and to the median."""
        tokens, steps = (F.pad(part, (0, 1), value=1.0) for part in (tokens, steps))
        hidden = F.silu(2 * self.read_step(steps))
        return self.head["token"](tokens), self.head["step"](hidden), self.GAIN * self.head["shift"](hidden)[..., 0]


class Network(nn.Module):
    """Each lead is decoded directly, so no forecast is fed back and a long horizon costs no further recurrence."""

    def __init__(
        self, width: int, blocks: int, decoder_width: int, token_covariates: int = 0, step_covariates: int = 0
    ) -> None:
        super().__init__()
        self.config = {"width": width, "blocks": blocks, "decoder_width": decoder_width}
        self.config |= {"token_covariates": token_covariates, "step_covariates": step_covariates}
        self.read_token = Linear(TOKEN_SIZE, 2 * width)
        self.embed = Linear(2 * width, width)
        self.xlstm = xLSTM(width, blocks, slstm_at=range(blocks), conv_width=0)
        self.to_decoder = Linear(width, 2 * decoder_width)
        self.read_step = Linear(STEP_SIZE, decoder_width, bias=False)
        sizes = {"token": (width, HINTS + len(LEVELS) + KNOTS)}
        sizes |= {"weights": (decoder_width, HINTS), "quantiles": (decoder_width, len(LEVELS))}
        self.head = nn.ModuleDict({name: Linear(*size) for name, size in sizes.items()})
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)
        self.covariates = None
        if token_covariates:
            self.covariates = Covariates(token_covariates, step_covariates, width, decoder_width)

    def forward(self, inputs: Inputs) -> Tensor:
        """The (B, N, K, levels) quantiles, in order, from each origin's level in units of its scale."""
        tokens = self.embed(F.silu(self.read_token(inputs.tokens[..., :TOKEN_SIZE])))
        steps, median = self.read_step(inputs.steps[..., :STEP_SIZE]), tokens.new_zeros(())
        if self.covariates is not None:
            to_tokens, to_steps, median = self.covariates(
                inputs.tokens[..., TOKEN_SIZE:], inputs.steps[..., STEP_SIZE:]
            )
            tokens, steps = tokens + to_tokens, steps + to_steps
        state, _ = self.xlstm(tokens, resets=inputs.resets)
        state = state[:, -inputs.hints.shape[1] :]
        distance = inputs.leads.clamp(max=REACH).log() / math.log(REACH)  # From 0 to 1.
        start, drift = self.to_decoder(state)[:, :, None].chunk(2, -1)
        hidden = torch.addcmul(steps + start, drift, 3 * distance[..., None] - 1).relu()
        weights, quantiles, path = self.head["token"](state).split([HINTS, len(LEVELS), KNOTS], -1)

        weights = self.head["weights"](hidden) + weights[:, :, None]
        shift, gaps = (self.head["quantiles"](hidden) + quantiles[:, :, None]).split([1, len(LEVELS) - 1], -1)
        position = distance * (KNOTS - 1.001)
        knot = position.long()
        path = torch.lerp(path.gather(-1, knot), path.gather(-1, knot + 1), position - knot)
        median = (weights * inputs.hints).sum(-1) / 3 + path + shift[..., 0] + median
        # Row i adds gap i to the quantiles beyond it, on its own side of the median.
        gap, level = torch.arange(len(LEVELS) - 1)[:, None], torch.arange(len(LEVELS))
        signs = (level > gap).to(gaps) - (gap < MEDIAN).to(gaps)
        return median[..., None] + gaps.clamp(-9, 6).exp() @ signs

    def save(self, folder: storage.PathLike) -> None:
        """In half precision, which halves their size."""
        storage.write(folder, KIND, self.config, {name: x.half() for name, x in self.state_dict().items()})


def build(config: dict[str, int], tensors: dict[str, Tensor]) -> Network:
    network = blank(config)
    network.load_state_dict(tensors)
    return network


def blank(config: dict[str, int], seed: int = 0) -> Network:
    """An untrained network on the CPU. The caller's random state is left alone."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        return Network(**config).float().eval()


@cache
def pretrained() -> Network:
    """The network that ships in the package. It is shared, so copy it before training it."""
    saved = storage.read(PRETRAINED, KIND)
    return build(saved.config, saved.tensors)
