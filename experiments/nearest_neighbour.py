"""Nearest-neighbour search: at each step, give the value of the vector that has come nearest to the first one."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count

import torch
from torch import Tensor, nn

from experiments.models import backbone
from experiments.study import Job, Study, command_line, draw_bars

LENGTH, STEP_TOKENS = 64, 1024
STEPS = 1500
RATES = (2e-2, 7e-3)

Searches = tuple[Tensor, Tensor]


def searches(rows: int, length: int = LENGTH) -> Searches:
    """Unit vectors with their values (B, T, 3), of which the first is the key, and the answers after it (B, T − 1)."""
    vectors, values = nn.functional.normalize(torch.randn(rows, length, 2), dim=2), torch.rand(rows, length)
    nearest = (vectors[:, 1:] * vectors[:, :1]).sum(2).cummax(1).indices
    return torch.cat([vectors, values[..., None]], 2), values[:, 1:].gather(1, nearest)


class Searcher(nn.Module):
    def __init__(self, name: str, dim: int) -> None:
        super().__init__()
        self.encoder, self.backbone, self.head = nn.Linear(3, dim), backbone(name, dim), nn.Linear(dim, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.backbone(self.encoder(x))[0])[:, 1:, 0]


def squared_error(model: Searcher, batch: Searches) -> Tensor:
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def batches() -> Iterator[Searches]:
    """Short searches first: given only long ones, every model settles for the mean value."""
    for step in count():
        length = int(torch.randint(4, min(6 + step // 10, LENGTH) + 1, ()))
        yield searches(STEP_TOKENS // length, length)


def main(arguments: Sequence[str] | None = None) -> None:
    study = Study(command_line(__doc__).parse_args(arguments))
    with study.drawing("validation"):
        job = Job(batches, squared_error, partial(squared_error, batch=searches(study.size(256, 2))))
    with study.drawing("test"):
        test = searches(study.size(1024, 2))
    for name in study.models:
        run = study.tune(partial(Searcher, name, study.size(32, 16)), job, study.settings(STEPS, validations=2), RATES)
        with torch.no_grad():
            figures = {"squared_error": squared_error(run.model, test).item()}
        table = study.record("nearest_neighbour", {"model": name}, figures | run.cost())
    with study.plot("nearest_neighbour", ylabel="mean squared error") as axes:
        draw_bars(axes, table.assign(task="nearest-neighbour search"), "task", "squared_error")


if __name__ == "__main__":
    main()
