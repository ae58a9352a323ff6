"""The official language models that the benchmarks compare with."""

import torch

VOCABULARY = 256


def paper(dim, blocks, slstm_at=(), steps=256, vocabulary=VOCABULARY):
    import xlstm

    scalar = xlstm.sLSTMLayerConfig(num_heads=4, backend="vanilla", dtype="float32")
    config = xlstm.xLSTMLMModelConfig(
        vocab_size=vocabulary,
        embedding_dim=dim,
        num_blocks=blocks,
        context_length=steps,
        slstm_at=list(slstm_at),
        mlstm_block=xlstm.mLSTMBlockConfig(mlstm=xlstm.mLSTMLayerConfig(num_heads=4)),
        slstm_block=xlstm.sLSTMBlockConfig(slstm=scalar, feedforward=xlstm.FeedForwardConfig()) if slstm_at else None,
    )
    return xlstm.xLSTMLMModel(config)


def large(dim, blocks):
    from xlstm.xlstm_large.model import xLSTMLarge, xLSTMLargeConfig

    kernels = {"chunkwise_kernel": "chunkwise--native_autograd", "sequence_kernel": "native_sequence__native"}
    sizes = {"embedding_dim": dim, "num_heads": 4, "num_blocks": blocks, "vocab_size": VOCABULARY}
    return xLSTMLarge(
        xLSTMLargeConfig(
            **sizes, **kernels, step_kernel="native", autocast_kernel_dtype="float32", return_last_states=True
        )
    )


def logits_of(model, ids):
    result = model(ids)
    return result[0] if isinstance(result, tuple) else result


def train_step(model, ids):
    """Forward, loss, backward and a fused AdamW update."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step():
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits_of(model, ids).flatten(0, 1), ids.roll(-1, 1).flatten()).backward()
        optimizer.step()

    return step
