"""Small models from the official packages, with perturbed weights: default ones hide mistakes of layout."""

import torch
import xlstm
from safetensors.torch import save_file
from xlstm.blocks.slstm.cell import sLSTMCell_cuda
from xlstm.xlstm_large.model import xLSTMLarge, xLSTMLargeConfig

VOCABULARY = 23
IDS = torch.randint(VOCABULARY, (2, 70), generator=torch.Generator().manual_seed(0))


def perturbed(model, scale=0.15):
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += scale * torch.randn(parameter.shape, generator=generator)
    return model.eval()


def paper_model(*, mlstm=(), slstm=(), feedforward=(), language=True, **settings):
    torch.manual_seed(0)
    settings = {
        "embedding_dim": 24,
        "num_blocks": 3,
        "slstm_at": [1],
        "context_length": IDS.shape[1],
        "mlstm_block": xlstm.mLSTMBlockConfig(mlstm=xlstm.mLSTMLayerConfig(**{"num_heads": 2, **dict(mlstm)})),
        "slstm_block": xlstm.sLSTMBlockConfig(
            slstm=xlstm.sLSTMLayerConfig(**{"num_heads": 2, "backend": "vanilla", "dtype": "float32", **dict(slstm)}),
            feedforward=None if feedforward is None else xlstm.FeedForwardConfig(**dict(feedforward)),
        ),
        **settings,
    }
    if language:
        return perturbed(xlstm.xLSTMLMModel(xlstm.xLSTMLMModelConfig(vocab_size=VOCABULARY, **settings)))
    return perturbed(xlstm.xLSTMBlockStack(xlstm.xLSTMBlockStackConfig(**settings)))


def as_saved_by_cuda_backend(model):
    """The state dict that the same model has on the cuda backend, by the package's own conversions of layout."""
    tensors = model.state_dict()
    for name, cell in model.named_modules():
        if name.endswith("slstm_cell"):
            cuda = sLSTMCell_cuda(cell.config, skip_backend_init=True)
            kernel = cell._recurrent_kernel_int2ext(cell._recurrent_kernel_)
            tensors[f"{name}._recurrent_kernel_"] = cuda._recurrent_kernel_ext2int(kernel)
            tensors[f"{name}._bias_"] = cuda._bias_ext2int(cell._bias_int2ext(cell._bias_))
    return tensors


def large_model(**settings):
    torch.manual_seed(0)
    kernels = {
        "chunkwise_kernel": "chunkwise--native_autograd",
        "sequence_kernel": "native_sequence__native",
        "step_kernel": "native",
        "mode": "inference",
    }
    sizes = {"embedding_dim": 24, "num_heads": 2, "num_blocks": 2, "vocab_size": VOCABULARY}
    return perturbed(xLSTMLarge(xLSTMLargeConfig(**kernels | sizes | settings)))


def transformers_model(**settings):
    from transformers import xLSTMConfig, xLSTMForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "num_heads": 4, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    return perturbed(xLSTMForCausalLM(xLSTMConfig(**sizes | settings)), scale=0.05)


@torch.no_grad()
def outputs(model, x=IDS):
    result = model(x)
    if isinstance(result, tuple):
        return result[0]
    return getattr(result, "logits", result)


def write_weights(tensors, path):
    (save_file if path.suffix == ".safetensors" else torch.save)(tensors, path)
