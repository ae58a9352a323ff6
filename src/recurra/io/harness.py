"""recurra's language models in lm-evaluation-harness. Importing this registers the model name "recurra".

`python -m recurra.io.harness` is the harness's own command line with that name added.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from itertools import batched
from typing import Any, Self

import torch

from recurra import language, storage
from recurra.errors import InputError, require
from recurra.io.saving import load
from recurra.nn import LanguageModel
from recurra.training import pick_device

LM: Any = require("lm_eval.api.model", "harness").LM
# Importing the package of models matters too: the harness lists its own only if nothing is registered yet.
_normalize_options = require("lm_eval.models.utils", "harness").normalize_gen_kwargs
_register_model = require("lm_eval.api.registry", "harness").register_model
_parse_arguments = require("lm_eval.utils", "harness").simple_parse_args_string

_AUTOMATIC_BATCH_SIZE = 32
_HARNESS_DEFAULT_DEVICE = "cuda:0"  # Its command line passes this on any machine.


@_register_model("recurra")
class HarnessModel(LM):
    """Answers the harness's requests. Nothing is truncated: the state carries a context of any length.

    Args:
        pretrained: A `LanguageModel`, used as it is, or anything that `recurra.load` opens.
        dtype: The name of the dtype to load in, such as "bfloat16", or "auto" for the saved one.
        device: Where to load: "auto", "cpu", "cuda" or "cuda:N". Without CUDA, "cuda:0" is the CPU.
        batch_size: How many requests run together, or "auto".
        max_batch_size: What "auto" stands for.
        revision: The branch, tag or commit of a Hugging Face id.
    """

    def __init__(
        self,
        pretrained: LanguageModel | storage.PathLike,
        dtype: str | None = None,
        device: str = "auto",
        batch_size: int | str = "auto",
        max_batch_size: int = _AUTOMATIC_BATCH_SIZE,
        revision: str | None = None,
    ) -> None:
        super().__init__()
        self.batch_size = int(max_batch_size if str(batch_size).startswith("auto") else batch_size)
        if self.batch_size < 1:
            raise InputError(f"batch_size must be at least 1, got {self.batch_size}")
        self.model: Any = pretrained
        if not isinstance(pretrained, torch.nn.Module):
            if device == _HARNESS_DEFAULT_DEVICE and not torch.cuda.is_available():
                device = "cpu"
            wanted: Any = None if dtype in (None, "auto") else getattr(torch, str(dtype), dtype)
            # The harness reads a tag such as 2 as a number.
            revision = None if revision is None else str(revision)
            self.model = load(pretrained, dtype=wanted, device=pick_device(device), revision=revision)
        language.tokenizer_of(self.model)  # Fail before the harness prepares its tasks.

    @classmethod
    def create_from_arg_obj(cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None) -> Self:
        """The model's own arguments win over the device and batch size that the harness always adds."""
        added = {name: value for name, value in (additional_config or {}).items() if value is not None}
        return cls(**added | arg_dict)

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: dict[str, Any] | None = None) -> Self:
        return cls.create_from_arg_obj(_parse_arguments(arg_string), additional_config)

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        return language.log_likelihoods(self.model, [request.args for request in requests], batch_size=self.batch_size)

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        pairs = [("", request.args[0]) for request in requests]
        return [total for total, _ in language.log_likelihoods(self.model, pairs, batch_size=self.batch_size)]

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        alike = defaultdict(list)
        for index, request in enumerate(requests):
            alike[json.dumps(_generation_options(request.args[1]))].append(index)
        answers: dict[int, str] = {}
        for options, indices in alike.items():
            for batch in batched(indices, self.batch_size):
                seed = int(torch.randint(2**62, ()))  # The harness seeds PyTorch.
                prompts = [requests[index].args[0] for index in batch]
                texts = language.generate(self.model, prompts, seed=seed, **json.loads(options))
                answers.update(zip(batch, texts, strict=True))
        return [answers[index] for index in range(len(requests))]


def _generation_options(requested: dict[str, Any]) -> dict[str, Any]:
    """A task's generation settings as `recurra.language.generate` takes them."""
    settings = dict(_normalize_options(requested))
    del settings["do_sample"]  # Normalising has made it a temperature of 0.
    options = {
        "max_tokens": settings.pop("max_gen_toks"),
        "stop": [text for text in settings.pop("until") if text],
        "temperature": float(settings.pop("temperature", 0)),
        "top_k": max(settings.pop("top_k", None) or 0, 0) or None,  # Tasks write 0 or -1 for no limit.
        "top_p": settings.pop("top_p", None) or 1.0,
    }
    if settings:
        raise InputError(f"the task asks for generation settings that recurra lacks: {', '.join(settings)}")
    return options


if __name__ == "__main__":
    require("lm_eval.__main__", "harness").cli_evaluate()
