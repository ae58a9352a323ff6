"""A language model's training step beside the official package's."""

import torch

import recurra
from benchmarks import models
from benchmarks.measure import Result, check_equal, matmul_rate, race


def _race(official, batch, steps, compiled=False):
    ours = recurra.from_xlstm(official.state_dict()).train()
    ids = torch.randint(ours.vocab_size, (batch, steps))
    with torch.no_grad():
        check_equal(models.logits_of(ours, ids), models.logits_of(official, ids))
    contenders = {"ours": ours, "eager": official} | ({"compiled": torch.compile(official)} if compiled else {})
    times = race(**{name: models.train_step(model, ids) for name, model in contenders.items()})
    return ours, (times.pop("ours"), min(times.values()))


def _matrix_operations(model, batch, steps):
    """Of a training step: the dense maps, and the two products with each mLSTM's memory."""
    dense = sum(part.weight.numel() for part in model.modules() if isinstance(part, torch.nn.Linear))
    config = model.backbone.config
    memory = config["num_blocks"] * 2 * config["key_dim"] * config["inner_dim"] // config["num_heads"]
    return 3 * 2 * batch * steps * (dense + memory)


def language():
    _, times = _race(models.paper(256, 4), 8, 256, compiled=True)
    yield Result(
        "Language model train step, mLSTM only",
        "official, faster of eager and compiled",
        "4 × 256, 8 × 256 tokens",
        *times,
    )

    for dim, blocks, slstm_at, batch, steps, vocabulary in [
        (128, 7, [1], 8, 256, 256),
        (256, 4, [1, 3], 8, 256, 256),
        (64, 2, [0, 1], 256, 40, 3),  # The paper's model of parity.
    ]:
        _, times = _race(models.paper(dim, blocks, slstm_at, steps, vocabulary), batch, steps)
        case = f"{blocks} × {dim}, sLSTM at {slstm_at}, {batch} × {steps} tokens"
        yield Result("Language model train step, with sLSTM", "official", case, *times)

    _, times = _race(models.paper(128, 2, steps=4096), 1, 4096)
    yield Result("Language model train step, T 4096", "official", "2 × 128, 1 × 4096 tokens", *times)

    model, (ours, theirs) = _race(models.large(256, 4), 8, 256)
    work, case = "Language model train step, large variant", "4 × 256, 8 × 256 tokens"
    yield Result(work, "official", case, ours, theirs)
    yield Result(work, "matmul rate", case, ours, _matrix_operations(model, 8, 256) / matmul_rate())
