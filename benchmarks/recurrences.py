"""`ops.slstm` and `ops.mlstm` beside JAX and the official kernels."""

from functools import partial

import torch

from benchmarks.measure import Result, check_equal, forward, race, train, with_held_out
from recurra import ops

# (B, T, H, D)
SLSTM_SHAPES = [
    (1, 512, 4, 32),
    (8, 256, 4, 32),
    (32, 128, 4, 64),
    (256, 40, 2, 32),
    (16, 64, 4, 128),
    (3, 1000, 2, 50),
]
SLSTM_HELD_OUT = [(5, 300, 3, 100), (48, 77, 8, 24)]
MLSTM_SHAPES = [(8, 256, 4, 64), (2, 2048, 4, 64), (1, 8192, 4, 128), (32, 128, 4, 32), (3, 1024, 2, 100)]
MLSTM_HELD_OUT = [(5, 384, 3, 50), (2, 640, 6, 200)]


def _jax_slstm():
    import jax
    import jax.numpy as jnp

    def scan(x, r):
        def step(state, terms):
            h, c, n, m = state
            i, f, z, o = jnp.split(terms + h @ r, 4, -1)
            carried = jax.nn.log_sigmoid(f) + m
            m = jnp.maximum(carried, i)
            keep, write = jnp.exp(carried - m), jnp.exp(i - m)
            c, n = keep * c + write * jnp.tanh(z), keep * n + write
            h = jax.nn.sigmoid(o) * c / n
            return (h, c, n, m), h

        zeros = jnp.zeros((*x.shape[1:3], r.shape[1]))
        return jax.lax.scan(step, (zeros, zeros, zeros, zeros - 1e30), x)[1]

    return jax.jit(scan), jax.jit(lambda x, r, dy: jax.vjp(scan, x, r)[1](dy))


def _official_slstm(x, r):
    """The official loop, on its own layouts."""
    from xlstm.blocks.slstm.src.vanilla import slstm_forward, slstm_pointwise_function_registry

    batch, _, heads, _, width = x.shape
    start, bias = torch.zeros(4, batch, heads * width), torch.zeros(4 * heads * width)
    pointwise = slstm_pointwise_function_registry["slstm"]
    inputs = x.permute(1, 0, 3, 2, 4).flatten(2).contiguous(), r.flatten(2).mT.contiguous()
    return lambda x, r: slstm_forward(x, start, r, bias, pointwise)[0][0, 1:], inputs


def _slstm_case(shape, held_out):
    import jax

    batch, steps, heads, width = shape
    x, r = torch.randn(batch, steps, heads, 4, width), torch.randn(heads, width, 4, width) * 0.5 * width**-0.5
    jax_forward, jax_train = _jax_slstm()
    jax_inputs = [jax.numpy.asarray(t.numpy()) for t in (x.flatten(3).permute(1, 2, 0, 3), r.flatten(2))]
    official, official_inputs = _official_slstm(x, r)

    def ours(x, r):
        return ops.slstm(x, r)[0]

    y = jax_forward(*jax_inputs)
    check_equal(ours(x, r).permute(1, 2, 0, 3), y)
    check_equal(ours(x, r).flatten(2).transpose(0, 1), official(*official_inputs))
    for mode, jitted in ((forward, partial(jax_forward, *jax_inputs)), (train, partial(jax_train, *jax_inputs, y))):
        times = race(
            ours=mode(ours, x, r),
            jax=lambda jitted=jitted: jax.block_until_ready(jitted()),
            official=mode(official, *official_inputs),
        )
        for peer, name in (("jax", "jitted JAX scan"), ("official", "official sLSTM cell")):
            yield Result(f"ops.slstm {mode.__name__}", name, str(shape), times["ours"], times[peer], held_out=held_out)


def slstm():
    for case in with_held_out(SLSTM_SHAPES, SLSTM_HELD_OUT):
        yield from _slstm_case(*case)


def mlstm():
    from mlstm_kernels.torch.chunkwise.native import mlstm_chunkwise__native_autograd, mlstm_chunkwise__native_custbw

    def ours(*inputs):
        return ops.mlstm(*inputs)[0]

    kernels = {
        f"{kernel.__name__} {chunk}": partial(kernel, chunk_size=chunk, autocast_kernel_dtype=torch.float32)
        for kernel in (mlstm_chunkwise__native_autograd, mlstm_chunkwise__native_custbw)
        for chunk in (32, 64, 128)
    }
    for shape, held_out in with_held_out(MLSTM_SHAPES, MLSTM_HELD_OUT):
        inputs = [*torch.randn(3, *shape), torch.randn(shape[:3]), torch.randn(shape[:3]) + 3]
        heads_first = [x.transpose(1, 2).contiguous() for x in inputs]
        for kernel in kernels.values():
            check_equal(ours(*inputs).transpose(1, 2), kernel(*heads_first))
        for mode in (forward, train):
            times = race(ours=mode(ours, *inputs), **{name: mode(f, *heads_first) for name, f in kernels.items()})
            peer, own = "mlstm_kernels, best kernel and chunk", times.pop("ours")
            yield Result(f"ops.mlstm {mode.__name__}", peer, str(shape), own, min(times.values()), held_out=held_out)
