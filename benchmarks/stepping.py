"""One step at a time, at batch 1."""

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

import recurra
from benchmarks import models
from benchmarks.measure import Result, check_equal, in_onnx_runtime, race

STEPS = 200  # Timed together, as one step is too short for the clock.


def _repeated(function, *inputs):
    @torch.no_grad()
    def run():
        for _ in range(STEPS):
            function(*inputs)

    return run


def _microseconds(**contenders):
    return {name: time * 1e3 / STEPS for name, time in race(**contenders).items()}


def cells():
    for name in ("RNNCell", "GRUCell", "LSTMCell"):
        for width in (32, 50, 64, 128):
            theirs, x = getattr(torch.nn, name)(width, width), torch.randn(1, width)
            ours, state = recurra.from_torch(theirs), recurra.detach_state(theirs(x))
            stepper = recurra.Stepper(ours)
            check_equal(stepper(x), tree_flatten(state)[0][0])
            check_equal(tree_flatten(ours(x, state))[0][0], tree_flatten(theirs(x, state))[0][0])
            times = _microseconds(
                stepper=_repeated(stepper, x), call=_repeated(ours, x, state), torch=_repeated(theirs, x, state)
            )
            for way, work in (("stepper", "One cell step, Stepper"), ("call", "One cell step, plain call")):
                yield Result(work, "torch.nn", f"{name} {width}", times[way], times["torch"], "µs")


class _OfficialStep(torch.nn.Module):
    """The official `step`, with its state as a flat list."""

    def __init__(self, model, token):
        super().__init__()
        self.model = model
        self.state, self.structure = tree_flatten(model.step(token)[1])

    def forward(self, token, *state):
        logits, state = self.model.step(token, tree_unflatten([tensor.clone() for tensor in state], self.structure))
        return logits, *tree_flatten(state)[0]


@torch.no_grad()
def _token_case(dim, blocks, slstm_at):
    official, token = models.paper(dim, blocks, slstm_at).eval(), torch.tensor([[65]])
    ours, state = recurra.from_xlstm(official.state_dict()), official.step(token)[1]
    stepper = recurra.Stepper(ours)
    check_equal(stepper(token[0]), official.step(token)[0][0])
    peers = {"official step": _repeated(official.step, token, state)}
    if not slstm_at:
        step = _OfficialStep(official, token)
        runtime = in_onnx_runtime(step, token, *step.state)
        check_equal(stepper(token[0]), runtime()[0][0])
        peers["official in ONNX Runtime"] = _repeated(runtime)

    def generating(tokens):
        return lambda: recurra.language.generate(ours, "A", max_tokens=tokens, seed=0)

    times = _microseconds(stepper=_repeated(stepper, token[0]), generate=generating(5 * STEPS), **peers)
    case = f"{blocks} × {dim}" + (f", sLSTM at {slstm_at}" if slstm_at else "")
    for peer in peers:
        yield Result("One token, Stepper", peer, case, times["stepper"], times[peer], "µs")
        yield Result("One token, generate", peer, case, times["generate"] / 5, times[peer], "µs")


def tokens():
    for case in [(128, 7, []), (256, 4, []), (128, 2, []), (256, 4, [1, 3]), (64, 2, [0, 1])]:
        yield from _token_case(*case)


def bandwidth():
    """A large model's step must read every weight once, so the time to read that many bytes is its floor."""
    model = recurra.LanguageModel(50304, recurra.xLSTM(768, 12, variant="large")).bfloat16()
    read = 2 * (sum(weight.numel() for weight in model.parameters()) - model.embedding.weight.numel())
    stepper, token, memory = recurra.Stepper(model), torch.tensor([65]), torch.ones(read // 4)
    times = race(ours=lambda: stepper(token), sum=memory.sum, dot=lambda: memory @ memory)
    case = f"{sum(weight.numel() for weight in model.parameters()) / 1e6:.0f}M parameters, bfloat16"
    yield Result("One token, large model", "reading the weights", case, times["ours"], min(times["sum"], times["dot"]))
