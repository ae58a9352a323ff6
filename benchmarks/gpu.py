"""The GPU kernels beside cuDNN, flash attention and the specialist libraries: `python -m benchmarks.gpu`.

It prints a Markdown table. A peer that is missing, fails or gives another result is listed with the reason.
"""

import multiprocessing
import os
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import recurra
from benchmarks.measure import check_equal, forward, race, train
from recurra import ops

WARM_UP_SECONDS = 100

normal = partial(torch.randn, dtype=torch.bfloat16)


class Contest(NamedTuple):
    """`ours` and each of `peers` set a contender up, and return its passes by name."""

    work: str
    ours: Callable
    peers: dict[str, Callable]


def finished(function):
    return lambda: (function(), torch.cuda.synchronize())


def passes(function, *inputs, weights=None):
    def output(*inputs):
        result = function(*inputs)
        return result[0] if isinstance(result, tuple) else result

    parameters = list(weights.parameters()) if weights else []
    return {"forward": forward(output, *inputs), "train": train(output, *inputs, parameters=parameters)}


@torch.no_grad()
def check_close(ours, theirs):
    check_equal(ours.float().cpu(), theirs.float().cpu(), tolerance=3e-2)


def mlstm(batch, steps, heads, keys, values):
    inputs = [normal(batch, steps, heads, *width) for width in [(keys,), (keys,), (values,), (), ()]]
    inputs[4] += 3

    def official(chunk):
        from mlstm_kernels.torch.chunkwise.triton_xl_chunk import mlstm_chunkwise__xl_chunk

        kernel, heads_first = (
            partial(mlstm_chunkwise__xl_chunk, chunk_size=chunk),
            [x.transpose(1, 2).contiguous() for x in inputs],
        )
        check_close(ops.mlstm(*inputs)[0][0].transpose(0, 1), kernel(*heads_first)[0])
        return passes(kernel, *heads_first)

    def linear_attention():
        from fla.ops.simple_gla import chunk_simple_gla

        return passes(chunk_simple_gla, *inputs[:3], functional.logsigmoid(inputs[4].float()))

    def flash_attention():
        @sdpa_kernel(SDPBackend.CUDNN_ATTENTION)
        def attend(q, k, v):
            return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

        return passes(attend, *normal(3, batch, heads * values // 128, steps, 128))

    peers = {
        **{f"mlstm_kernels, chunk {chunk}": partial(official, chunk) for chunk in (128, 256)},
        "flash-linear-attention's simple GLA": linear_attention,
        "cuDNN's flash attention, heads of 128": flash_attention,
    }
    return Contest(
        f"mLSTM, {batch} × {steps}, {heads} heads of {keys} × {values}", partial(passes, ops.mlstm, *inputs), peers
    )


def slstm(batch, steps, heads, width):
    x, r = normal(batch, steps, heads, 4, width), normal(heads, width, 4, width) * 0.5 * width**-0.5

    def flash_rnn(backend):
        from flashrnn import flashrnn

        def kernel(*inputs):
            return flashrnn(*inputs, function="slstm", backend=backend)[0][0]

        inputs = x.transpose(2, 3).contiguous(), r.permute(2, 0, 3, 1).contiguous(), x.new_zeros(4, heads, width)
        check_close(ops.slstm(x, r)[0], kernel(*inputs))
        return passes(kernel, *inputs)

    backends = ["cuda_fused", "triton_fused"][: 2 if width <= 64 else 1]
    peers = {f"FlashRNN, {backend}": partial(flash_rnn, backend) for backend in backends}
    return Contest(f"sLSTM, {batch} × {steps}, {heads} heads of {width}", partial(passes, ops.slstm, x, r), peers)


def classic(kind, batch, steps, width, dtype, ragged=False):
    theirs, ours = (getattr(library, kind)(width, width, dtype=dtype) for library in (torch.nn, recurra))
    ours.load_state_dict(theirs.state_dict())
    x, lengths = torch.randn(steps, batch, width, dtype=dtype), torch.linspace(steps, steps // 2, batch).long().tolist()

    def packed(x):
        return pad_packed_sequence(theirs(pack_padded_sequence(x, lengths))[0])

    def peer():
        check_close(our_call(x)[0], their_call(x)[0])
        return passes(their_call, x, weights=theirs)

    our_call, their_call = (partial(ours, lengths=lengths), packed) if ragged else (ours, theirs)
    work = f"{kind}({width}), {batch} × {steps}, {str(dtype).removeprefix('torch.')}{', lengths' * ragged}"
    scan = partial(passes, recurra.use_backend("triton")(our_call), x, weights=ours)
    peers = {"torch.nn" + ", packed" * ragged: peer, "recurra's own Triton scan": scan}
    return Contest(work, partial(passes, our_call, x, weights=ours), peers)


def blocks(variant, batch, steps, width, count):
    x = torch.randn(batch, steps, width)

    def under_autocast(network):
        return passes(torch.autocast("cuda", torch.bfloat16)(network.forward), x, weights=network)

    def official_paper():
        import xlstm

        block = xlstm.mLSTMBlockConfig(mlstm=xlstm.mLSTMLayerConfig(num_heads=4))
        sizes = {"context_length": steps, "num_blocks": count, "embedding_dim": width}
        return under_autocast(xlstm.xLSTMBlockStack(xlstm.xLSTMBlockStackConfig(mlstm_block=block, **sizes)))

    def official_large():
        from xlstm.xlstm_large.model import xLSTMLargeBlockStack, xLSTMLargeConfig

        sizes = {"embedding_dim": width, "num_heads": 4, "num_blocks": count, "vocab_size": 1}
        kernel = {"chunkwise_kernel": "chunkwise--triton_xl_chunk", "chunk_size": 128, "mode": "train"}
        return under_autocast(xLSTMLargeBlockStack(xLSTMLargeConfig(**sizes, **kernel)))

    peer = official_large if variant == "large" else official_paper
    work = f"{count} {variant} blocks of {width}, {batch} × {steps}"
    return Contest(work, lambda: under_autocast(recurra.xLSTM(width, count, variant=variant)), {"xlstm": peer})


def generation(name, make):
    with torch.device("meta"):
        model = recurra.LanguageModel(50304, make()).bfloat16().eval()
    for weight in model.to_empty(device="cuda").parameters():
        weight.data.normal_(std=0.02)
    token = torch.ones(1, 1, dtype=torch.int64)

    def stepper():
        return {"one token": partial(recurra.Stepper(model, share_weights=True), token[0])}

    def plain():
        return {"one token": forward(model, token, model.initial_state(1))}

    return Contest(name, stepper, {"the same model without Stepper": plain})


CONTESTS = [
    partial(mlstm, 8, 8192, 16, 128, 256),
    partial(mlstm, 8, 8192, 8, 256, 512),
    partial(slstm, 16, 1024, 12, 64),
    partial(slstm, 16, 1024, 4, 192),
    partial(classic, "LSTM", 16, 1024, 768, torch.float16),
    partial(classic, "LSTM", 16, 1024, 64, torch.float32),
    partial(classic, "LSTM", 32, 32, 256, torch.float32),
    partial(classic, "GRU", 64, 512, 256, torch.bfloat16),
    partial(classic, "LSTM", 32, 256, 512, torch.float32, ragged=True),
    partial(blocks, "paper", 8, 2048, 1024, 4),
    partial(blocks, "large", 8, 2048, 2048, 4),
    partial(generation, "xLSTM 125M", partial(recurra.xLSTM.from_size, "125M")),
    partial(generation, "xLSTM 7B's shape", partial(recurra.xLSTM, 4096, 32, variant="large", num_heads=8)),
]


def prepare():
    warnings.filterwarnings("error", "recurra's|the step does not replay")  # A fallback's time would mislead.
    torch.set_default_device("cuda")
    torch.manual_seed(0)


def ready(set_up):
    """A contender's passes, once they have compiled and captured whatever they need."""
    calls = {name: finished(call) for name, call in set_up().items()}
    for call in [*calls.values()] * 3:
        call()
    return calls


def report(contest):
    ours = ready(contest.ours)
    for peer, set_up in contest.peers.items():
        try:
            theirs = ready(set_up)
        except Exception as error:
            alone = " / ".join(f"{race(ours=call)['ours']:.2f}" for call in ours.values())
            print(f"| {contest.work} | {peer} | {alone} | | {type(error).__name__}: {str(error)[:80]!r} |")
            continue
        times = [race(ours=ours[name], theirs=theirs[name]) for name in ours]
        cells = [" / ".join(f"{pair[side]:.2f}" for pair in times) for side in ("ours", "theirs")]
        ratios = " / ".join(f"{pair['theirs'] / pair['ours']:.2f}" for pair in times)
        print(f"| {contest.work} | {peer} | {cells[0]} | {cells[1]} | {ratios} |")


def warm_up(index):
    """Fill the compilers' caches on disk. An error here comes again, and is reported, when the contest is timed."""
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    prepare()
    contest = CONTESTS[index]()
    for set_up in (contest.ours, *contest.peers.values()):
        ready(set_up)
        torch.cuda.empty_cache()


def main():
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA GPU")
    os.environ["FLA_CACHE_RESULTS"] = "0"  # Or it would keep the tiles that it tuned while the card was shared.
    workers = [multiprocessing.get_context("spawn").Process(target=warm_up, args=[n]) for n in range(len(CONTESTS))]
    deadline = time.monotonic() + WARM_UP_SECONDS
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(max(0, deadline - time.monotonic()))
        worker.kill()
    prepare()
    print("| Work | Peer | recurra, ms | Peer, ms | Speed-up |\n|---|---|---|---|---|")
    for make in CONTESTS:
        try:
            report(make())
        except torch.OutOfMemoryError:
            print(f"| {make.func.__name__}{make.args} | | | | does not fit on this card |")
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
