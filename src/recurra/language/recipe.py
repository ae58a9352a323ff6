"""The model and training settings that suit a corpus and a budget."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from recurra.errors import InputError
from recurra.nn import GRU, LSTM, LanguageModel, xLSTM
from recurra.nn.xlstm import SIZES
from recurra.training import Settings, pick_device
from recurra.training.hardware import world_size

LAYERS = {"lstm": LSTM, "gru": GRU}
ARCHITECTURES = ("xlstm", "xlstm-large", *LAYERS)
# Width, blocks and ratio. Small models learn most from sLSTM blocks; large ones need the mLSTM's parallelism in time.
SHAPES = [
    *[(64, 2, "0:1"), (96, 2, "0:1"), (128, 2, "0:1"), (128, 3, "0:1"), (192, 3, "0:1"), (256, 4, "0:1")],
    *[(384, 8, "1:0"), (512, 12, "1:0"), (768, 24, "1:0")],
]
TOKENS_PER_WEIGHT = 4  # The least training that makes a size better than the one below it.
WEIGHTS_PER_CORPUS_TOKEN = 3  # A larger model than this only memorises.
MEMORY_IN_EPOCHS = 1.3  # Weight decay forgets an update over about this long, which holds back memorising.
# Rough rates of useful arithmetic, in FLOP/s. Being out by a factor of two moves the choice by at most one size.
AVX512_CORE_RATE, OTHER_CORE_RATE, GPU_RATE = 1.3e11, 6e10, 1e13


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A language model's shape, and how text is fed to it. What is left as None follows from corpus and budget.

    Attributes:
        architecture: "xlstm" (the paper's blocks), "xlstm-large" (those of the 7B model), "lstm" or "gru".
        size: One of the paper's sizes, such as "125M", in place of `dim` and `blocks`.
        dim: The model's width.
        blocks: How many blocks or layers it has.
        ratio: mLSTM to sLSTM blocks, such as "7:1".
        heads: The heads of each xLSTM block.
        dropout: The dropout rate.
        context: Tokens that the gradient spans. The state is carried further.
        batch_size: Rows in one step, over all processes and accumulated batches together.
        validation_tokens: How much of the held-out text each validation reads, at most.
    """

    architecture: str = "xlstm"
    size: Any = None
    dim: Any = None
    blocks: Any = None
    ratio: Any = None
    heads: Any = None
    dropout: Any = None
    context: Any = None
    batch_size: Any = None
    validation_tokens: Any = None

    def __post_init__(self) -> None:
        for name, choices in {"architecture": ARCHITECTURES, "size": SIZES}.items():
            if getattr(self, name) not in (None, *choices):
                raise InputError(f"{name} must be one of {', '.join(choices)}, got {getattr(self, name)!r}")
        for name in ("dim", "blocks", "heads", "context", "batch_size"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise InputError(f"{name} must be at least 1, got {value}")
        if not 0 <= (self.dropout or 0) < 1:
            raise InputError(f"dropout must be at least 0 and below 1, got {self.dropout}")
        if self.size and (self.dim or self.blocks):
            raise InputError("give either size, or dim and blocks")
        if self.architecture in LAYERS and (self.size or self.ratio or self.heads):
            raise InputError(f"size, ratio and heads describe an xLSTM, not the architecture {self.architecture}")

    def build(self, vocab_size: int) -> LanguageModel:
        """A new model. The recipe must be one that `plan` completed."""
        try:
            backbone = self._backbone()
        except ValueError as error:
            raise InputError(str(error)) from error
        tied = vocab_size > 256 and not self.size  # Where the head would be much of the model; never in the paper.
        return LanguageModel(vocab_size, backbone, tie_weights=tied, dropout=self.dropout)

    def _backbone(self) -> Any:
        if layer := LAYERS.get(self.architecture):
            return layer(self.dim, self.dim, self.blocks, batch_first=True, dropout=self.dropout * (self.blocks > 1))
        variant = "large" if self.architecture == "xlstm-large" else "paper"
        options = {"variant": variant, "num_heads": self.heads or 4, "dropout": self.dropout}
        if self.size:
            return xLSTM.from_size(self.size, self.ratio, **options)
        return xLSTM.from_ratio(self.dim, self.blocks, self.ratio, slstm_conv_width=0, **options)


RECIPE_OPTIONS = [field.name for field in fields(Recipe)]
MODEL_OPTIONS = [name for name in RECIPE_OPTIONS if name not in ("context", "batch_size", "validation_tokens")]


def split_options(options: dict[str, Any]) -> tuple[Recipe, Settings]:
    """Check a mix of `Recipe` and `Settings` fields, and sort it into the two."""
    settings = {name: value for name, value in options.items() if name not in RECIPE_OPTIONS}
    budget: dict[str, Any] = {} if "steps" in settings else {"minutes": 1.0}
    return Recipe(**{name: options[name] for name in RECIPE_OPTIONS if name in options}), Settings(**budget | settings)


def plan(
    options: dict[str, Any], corpus_tokens: int, vocab_size: int, model: LanguageModel | None, record_tokens: int = 0
) -> dict[str, Any]:
    """`options` with a default for all that they leave open. Under a step budget, hardware has no say in it.

    `record_tokens` is the length of the longest prompt with its completion, which the gradient should span.
    """
    if not options.keys() & {"steps", "minutes"}:
        options = {"minutes": min(max(round(corpus_tokens / 500_000), 1), 10), **options}
    recipe, settings = split_options(options)
    shares = world_size() * settings.accumulate
    if recipe.batch_size and recipe.batch_size % shares:
        raise InputError(f"batch_size must be a multiple of processes × accumulate = {shares}, got {recipe.batch_size}")
    if recipe.context and recipe.context >= corpus_tokens:
        raise InputError(f"a context of {recipe.context:,} needs more than the text's {corpus_tokens:,} tokens")

    def tokens_for(weights: int) -> float:
        if settings.minutes:
            return settings.minutes * 60 * _rate(settings) / (6 * weights)
        return (settings.steps or 0) * math.prod(_batch(recipe, settings.steps or 0, corpus_tokens, record_tokens))

    def affordable(weights: int) -> bool:
        return weights <= min(tokens_for(weights) / TOKENS_PER_WEIGHT, WEIGHTS_PER_CORPUS_TOKEN * corpus_tokens)

    shape = {} if model else _shape(recipe, vocab_size, affordable)
    weights = count_weights(model) if model else _estimate_weights(replace(recipe, **shape), vocab_size)
    tokens = tokens_for(weights)
    epochs = tokens / corpus_tokens
    rows, context = _batch(recipe, settings.steps or math.sqrt(tokens), corpus_tokens, record_tokens)
    rows = shares * math.ceil(rows / shares)
    rate = (1e-3 if model else 1.2e-2) * min(1, (5e5 / weights) ** 0.35)
    decay = rows * context / (rate * MEMORY_IN_EPOCHS * corpus_tokens) if epochs > 2 and not model else 0
    defaults = {
        "context": context,
        "batch_size": rows,
        "optimizer": "adamw" if model else "muon",
        "learning_rate": float(f"{rate:.2g}"),
        "weight_decay": round(min(max(decay, 0.1), 1.0), 2),
        # The sLSTM's input-gate bias has no gradient but rounding error. Large models have small true gradients.
        "epsilon": 1e-6 if weights < 1e7 else 1e-8,
        "validations": min(max(round(epochs), 5), 10),
        "max_loss": 3 * math.log(vocab_size),
        "validation_tokens": min(max(round(tokens / 100), 2**14), 2**20),
    }
    if not model:
        defaults["dropout"] = round(min(0.04 * math.log2(max(epochs / 3, 1)), 0.3), 2)
    return shape | defaults | options


def count_weights(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def _shape(recipe: Recipe, vocab_size: int, affordable: Callable[[int], bool]) -> dict[str, Any]:
    """The largest shape that is affordable, of those that agree with what the recipe fixes."""
    if recipe.size:
        return {"ratio": recipe.ratio or "1:0"}

    def completed(dim: int, blocks: int, ratio: str) -> dict[str, Any]:
        if recipe.architecture in LAYERS:
            return {"dim": recipe.dim or 2 * dim, "blocks": recipe.blocks or max(blocks // 2, 1)}
        ratio = recipe.ratio or (ratio if recipe.architecture == "xlstm" else "1:0")
        shape = {"dim": recipe.dim or dim, "blocks": recipe.blocks or blocks, "ratio": ratio}
        return shape | {"heads": recipe.heads or (1 if ratio == "0:1" and (recipe.dim or dim) <= 256 else 4)}

    ladder = SHAPES
    if recipe.dim:  # Take the depth and the kind of block that go with that width.
        nearest = min((dim for dim, _, _ in SHAPES), key=lambda dim: abs(dim - recipe.dim))
        ladder = [shape for shape in SHAPES if shape[0] == nearest]
    shapes = [completed(*shape) for shape in ladder]
    fitting = [shape for shape in shapes if affordable(_estimate_weights(replace(recipe, **shape), vocab_size))]
    return (fitting or shapes[:1])[-1]


def _estimate_weights(recipe: Recipe, vocab_size: int) -> int:
    dim, blocks = SIZES[recipe.size] if recipe.size else (recipe.dim, recipe.blocks)
    # Square matrices of the model's width in one block.
    squares = {"xlstm": 4.5 + 8 / (recipe.heads or 4) if recipe.ratio == "0:1" else 6, "xlstm-large": 12, "lstm": 8}
    return round(squares.get(recipe.architecture, 6) * dim**2 * blocks + vocab_size * dim)


def _rate(settings: Settings) -> float:
    if pick_device(settings.device).type != "cpu":
        return GPU_RATE * world_size()
    core = AVX512_CORE_RATE if torch.backends.cpu.get_cpu_capability() == "AVX512" else OTHER_CORE_RATE
    return core * 2 * (torch.get_num_threads() / 2) ** 0.7 * world_size()  # Small models gain less from each new core.


def _batch(recipe: Recipe, steps: float, corpus_tokens: int, record_tokens: int) -> tuple[int, int]:
    """Rows and context. A step holds about as many tokens as there are steps."""
    tokens = min(2 ** round(math.log2(min(max(steps, 2048), 2**19))), corpus_tokens // 4)
    context = recipe.context or min(max(tokens // 32, 64, min(record_tokens, tokens // 4)), 2048, tokens)
    return recipe.batch_size or max(tokens // context, 1), context
