"""The xLSTM that refines the linear forecast and says how wide its bands should be."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recurra.forecast.linear import LinearForecast
from recurra.forecast.plan import Plan
from recurra.forecast.windows import Batch
from recurra.nn import Dropout, Linear, xLSTM

STEP_WIDTH = 4  # Numbers that a token hands to each of its steps.
DECODER_WIDTH = 32
ADJUSTMENTS = 5


class Network(nn.Module):
    """Patches of history, then patches of the linear forecast, pass through an xLSTM in time order.

    A second xLSTM runs across channels. For each future step a small decoder then weighs some adjustments to the
    linear forecast. It starts at zero, so an untrained network is exactly the linear forecast.
    """

    def __init__(self, plan: Plan, channels: int, past: int, future: int, static: int) -> None:
        super().__init__()
        self.plan, width, patch = plan, plan.width, plan.patch
        clock = 2 * (len(plan.calendar.cycles) + bool(plan.calendar.year))
        ahead = ADJUSTMENTS + 2 * future
        self.linear = LinearForecast(plan, channels, past)
        self.read_history = Linear(patch * (3 + 2 * past + 2 * future), width)
        self.read_draft = Linear(patch * ahead, width)
        self.read_setting = Linear(clock + static + 2, width)
        self.over_time = _stack(width, plan.blocks)
        self.channel = nn.Parameter(torch.zeros(channels, 1, width))
        self.over_channels = _stack(width, 1, bidirectional=True) if channels > 1 else None
        self.to_steps = Linear(width, patch * STEP_WIDTH)
        self.to_patch = Linear(width, DECODER_WIDTH)
        self.hidden = Linear(STEP_WIDTH + ahead + clock, DECODER_WIDTH)
        self.decide = Linear(DECODER_WIDTH, ADJUSTMENTS + 3)
        self.dropout = Dropout(0.1)
        nn.init.zeros_(self.decide.weight)
        nn.init.zeros_(self.decide.bias)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The linear forecast and the median, (B, C, H), and the (2, B, C, H) widths below and above the median."""
        plan, (size, channels, length) = self.plan, batch.history.shape
        past, ahead = slice(length - plan.context, length), slice(length, None)
        draft = self.linear(batch)
        season = min(plan.season, length)
        repeat = batch.history[..., length - season + torch.arange(plan.horizon) % season]
        others = (*batch.drafts.unbind(2), repeat)
        adjustments = torch.stack([draft, batch.effect[..., ahead], *(other - draft for other in others)], -1)

        def shared(covariates: Tensor) -> Tensor:
            return covariates.transpose(1, 2)[:, None].expand(-1, channels, -1, -1)

        def masked(covariates: Tensor) -> Tensor:
            return shared(torch.cat([covariates.nan_to_num().clamp(-6, 6), covariates.isnan()], 1))

        own = torch.stack([(batch.history * batch.observed)[..., past], batch.effect[..., past]], -1).asinh()
        blank = ~batch.observed[..., past, None]
        history = torch.cat([own, blank, masked(batch.past[..., past]), masked(batch.future[..., past])], -1)
        future = torch.cat([adjustments.asinh(), masked(batch.future[..., ahead])], -1)
        tokens = torch.cat([self.read_history(self._patches(history)), self.read_draft(self._patches(future))], 2)
        clock = shared(batch.clock[..., past.start :: plan.patch])
        static = batch.static[:, None].expand(-1, channels, -1)
        setting = torch.cat([batch.normal.asinh(), batch.weight.log(), static], -1)[:, :, None]
        tokens = tokens + self.read_setting(torch.cat([clock, setting.expand(-1, -1, tokens.shape[2], -1)], -1))

        tokens, _ = self.over_time(self.dropout(tokens + self.channel).flatten(0, 1))
        tokens = tokens[:, plan.context // plan.patch :].unflatten(0, (size, channels))
        if self.over_channels is not None:
            mixed, _ = self.over_channels(tokens.transpose(1, 2).flatten(0, 1))
            tokens = tokens + mixed.unflatten(0, (size, -1)).transpose(1, 2)
        tokens = self.dropout(tokens)

        steps = self.to_steps(tokens).reshape(size, channels, -1, STEP_WIDTH)[:, :, : plan.horizon]
        hidden = self.hidden(torch.cat([steps, future, shared(batch.clock[..., ahead])], -1))
        hidden = hidden + self.to_patch(tokens).repeat_interleave(plan.patch, 2)[:, :, : plan.horizon]
        shares, shift, widths = self.decide(F.relu(hidden)).split([ADJUSTMENTS, 1, 2], -1)
        median = draft + (shares * adjustments).sum(-1) + shift[..., 0] * self.linear.error
        return draft, median, widths.clamp(-7, 5).exp().movedim(-1, 0) * self.linear.error * 1.6

    def _patches(self, steps: Tensor) -> Tensor:
        """(B, C, T, D) as (B, C, patches, patch * D)."""
        steps = F.pad(steps, (0, 0, 0, -steps.shape[2] % self.plan.patch))
        return steps.reshape(*steps.shape[:2], -1, self.plan.patch * steps.shape[3])


def quantile_loss(network: Network, batch: Batch) -> Tensor:
    """The pinball loss of the median and of the 80% band, in units of each series' usual change."""
    _, median, (below, above) = network(batch)
    known = batch.target.isfinite()
    error = batch.target.nan_to_num() - median
    lower, upper = error.detach() + below, error.detach() - above
    band = torch.maximum(0.1 * lower, -0.9 * lower) + torch.maximum(0.9 * upper, -0.1 * upper)
    return ((error.abs() + band) * batch.weight * known).sum() / known.sum().clamp(min=1)


def _stack(width: int, blocks: int, bidirectional: bool = False) -> xLSTM:
    return xLSTM(width, blocks, slstm_at=range(blocks), conv_width=0, bidirectional=bidirectional)
