"""The GPU kernels beside cuDNN, flash attention and the specialist libraries: `python -m benchmarks.gpu`.

It prints a Markdown table. A peer that is missing, fails or gives another result is listed with the reason.
"""

import sys
import warnings
from functools import partial

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import recurra
from benchmarks.measure import check_equal, forward, race, train
from recurra import ops

MLSTM_SHAPES = [(8, 8192, 16, 128, 256), (8, 8192, 8, 256, 512)]  # B, T, H, Dk, Dv
SLSTM_SHAPES = [(16, 1024, 12, 64), (16, 1024, 4, 192)]  # B, T, H, D
LSTM_SHAPES = [(16, 1024, 768), (16, 1024, 64)]  # B, T, D

normal = partial(torch.randn, dtype=torch.bfloat16)


def finished(function):
    return lambda: (function(), torch.cuda.synchronize())


def passes(function, inputs):
    parameters = list(function.parameters()) if isinstance(function, torch.nn.Module) else []

    def output(*inputs):
        result = function(*inputs)
        return result[0] if isinstance(result, tuple) else result

    calls = {"forward": forward(output, *inputs), "train": train(output, *inputs, parameters=parameters)}
    return {name: finished(call) for name, call in calls.items()}


def compare(work, case, function, inputs, peers):
    """`peers` maps names to functions that set a peer up, and return it with its inputs."""
    ours = passes(function, inputs)
    for name, set_up in peers.items():
        try:
            theirs = passes(*set_up())
            for call in theirs.values():
                call()
        except Exception as error:
            print(f"| {work} | {case} | {name} | | | {type(error).__name__}: {str(error)[:60]!r} |")
            continue
        for mode, call in ours.items():
            report(f"{work} {mode}", case, name, race(ours=call, theirs=theirs[mode]))


def report(work, case, peer, times):
    ours, theirs = times["ours"], times["theirs"]
    print(f"| {work} | {case} | {peer} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f}x |", flush=True)


def check_row(ours, theirs):
    check_equal(ours[0].float().cpu(), theirs[0].float().cpu(), tolerance=3e-2)


def mlstm(batch, steps, heads, keys, values):
    inputs = [normal(batch, steps, heads, *width) for width in [(keys,), (keys,), (values,), (), ()]]
    inputs[4] += 3
    heads_first = [x.transpose(1, 2).contiguous() for x in inputs]

    def official(chunk):
        from mlstm_kernels.torch.chunkwise.triton_xl_chunk import mlstm_chunkwise__xl_chunk

        kernel = partial(mlstm_chunkwise__xl_chunk, chunk_size=chunk)
        check_row(ops.mlstm(*inputs)[0].transpose(1, 2), kernel(*heads_first))
        return kernel, heads_first

    def linear_attention():
        from fla.ops.simple_gla import chunk_simple_gla

        return chunk_simple_gla, [*inputs[:3], functional.logsigmoid(inputs[4].float())]

    def flash_attention():
        @sdpa_kernel(SDPBackend.FLASH_ATTENTION)
        def attend(q, k, v):
            return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

        return attend, normal(3, batch, max(1, heads * values // 128), steps, 128).unbind()

    peers = {
        **{f"mlstm_kernels, chunk {chunk}": partial(official, chunk) for chunk in (128, 256)},
        "flash-linear-attention, simple GLA": linear_attention,
        "flash attention, same width in heads of 128": flash_attention,
    }
    compare("mLSTM", (batch, steps, heads, keys, values), ops.mlstm, inputs, peers)


def slstm(batch, steps, heads, width):
    x, r = normal(batch, steps, heads, 4, width), normal(heads, width, 4, width) * 0.5 * width**-0.5

    def flash_rnn(backend):
        from flashrnn import flashrnn

        inputs = [x.transpose(2, 3).contiguous(), r.permute(2, 0, 3, 1).contiguous(), x.new_zeros(4, heads, width)]
        return lambda *inputs: flashrnn(*inputs, function="slstm", backend=backend)[0][0], inputs

    def dense_lstm():
        return torch.nn.LSTM(heads * width, heads * width).half(), [normal(steps, batch, heads * width).half()]

    peers = {f"FlashRNN, {backend}": partial(flash_rnn, backend) for backend in ("cuda_fused", "triton_fused")}
    peers["cuDNN LSTM layer, same width, float16"] = dense_lstm
    compare("sLSTM", (batch, steps, heads, width), ops.slstm, [x, r], peers)


def lstm(batch, steps, width):
    theirs, x = torch.nn.LSTM(width, width).half(), normal(steps, batch, width).half()
    ours = recurra.from_torch(theirs)
    check_row(ours(x)[0].transpose(0, 1), theirs(x)[0].transpose(0, 1))
    compare("LSTM", (batch, steps, width), ours, [x], {"cuDNN, float16": lambda: (theirs, [x])})


@torch.no_grad()
def generation(size="125M"):
    model = recurra.LanguageModel(50304, recurra.xLSTM.from_size(size)).bfloat16().eval()
    stepper, token = recurra.Stepper(model), torch.zeros(1, 1, dtype=torch.int64)
    state = model(token)[1]
    for _ in range(3):
        stepper(token[0])
    times = race(ours=finished(lambda: stepper(token[0])), theirs=finished(lambda: model(token, state)))
    report("One token", f"xLSTM {size}", "the same model without Stepper", times)


def main():
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA GPU")
    warnings.filterwarnings("error", "recurra's|the step does not replay")  # A fallback's time would mislead.
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Work | Shape | Peer | recurra, ms | Peer, ms | Speed-up |\n|---|---|---|---|---|---|")
    for benchmark, shapes in ((mlstm, MLSTM_SHAPES), (lstm, LSTM_SHAPES), (slstm, SLSTM_SHAPES)):
        for shape in shapes:
            benchmark(*shape)
    generation()


if __name__ == "__main__":
    main()
