"""It is ordinary PyTorch."""

import copy
import io
import pickle
import shutil
from functools import partial

import pytest
import torch
from torch import distributed, func, nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrize
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import recurra
from tests.contract import oracle
from tests.contract.precision import (
    TOLERANCES,
    assert_exact,
    assert_exact_inference,
    assert_identical,
    assert_near,
    exact_results,
    in_float64,
    scalar,
    true_values,
)
from tests.contract.subjects import INTERPRETED, MODULES, SUBJECTS, flags, in_pieces, inputs, network, over, warm_state

GRADIENTS = TOLERANCES[torch.float32][1]
COMPILED = {name: SUBJECTS[name] for name in ("GRU", "LSTM", "sLSTM", "mLSTM", "peephole")} | {
    "xLSTM": partial(network, num_blocks=2, slstm_at=[1], variant="large"),
    "mLSTM-block": SUBJECTS["mLSTM-block"],
}
TWO_KERNELS = ("GRU", "mLSTM")
one_step_or_more = pytest.mark.parametrize("steps", [1, 2])


@pytest.fixture
def compiler(backend):
    if backend == "reference":
        pytest.skip("the reference is a loop, which a graph would unroll")
    torch.compiler.reset()
    return partial(torch.compile, fullgraph=True)


@over(COMPILED, TWO_KERNELS)
def test_it_compiles_to_one_graph(compiler, make):
    module = make()
    x, compiled = inputs(module), compiler(module, backend="aot_eager")
    assert_exact(module, x, warm_state(module), compiled, lengths=torch.tensor([5, 0, 3]), resets=flags(x, (0, 2)))


@pytest.mark.skipif(not shutil.which("c++"), reason="Inductor needs a C++ compiler")
def test_it_compiles_with_inductor(compiler, backend):
    if INTERPRETED:
        pytest.skip("Inductor would compile the interpreter's tensors for the CPU")
    module = MODULES["LSTM"](num_layers=2, bidirectional=True)
    assert_exact(module, inputs(module), warm_state(module), compiler(module), lengths=torch.tensor([5, 0, 3]))


@over({name: COMPILED[name] for name in ("LSTM", "mLSTM-block")}, ("LSTM",))
def test_one_graph_serves_every_batch_and_length(compiler, make):
    module, graphs = make(), []
    compiled = compiler(module, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph)
    for batch, steps in [(3, 7), (2, 9)]:
        assert_exact(module, inputs(module, batch, steps), call=compiled)
    assert len(graphs) == 1


def both_ways(function, module, x):
    """`function(call, x)`, with the module and with the oracle as the call."""
    exact, wide = in_float64(module, x)
    return function(module, x), function(partial(oracle.run, exact), wide)


def loss(call, x):
    return scalar([y.square() for y in true_values(call(x))])


@over(SUBJECTS, TWO_KERNELS)
def test_second_derivatives_through_carried_state(make):
    def penalty(call, x):
        x = x.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(
            loss(partial(in_pieces(call, [2, 1, 1]), state=None), x), x, create_graph=True
        )
        return torch.autograd.grad(gradient.square().sum(), x)

    module = make()
    assert_near(*both_ways(penalty, module, inputs(module, 2, 4)), GRADIENTS)


@over(SUBJECTS, TWO_KERNELS)
def test_forward_mode(make):
    def tangents(call, x):
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(call(forward_ad.make_dual(x, x.cos()))[0]).tangent
        return dual, func.jvp(lambda x: call(x)[0], (x,), (x.cos(),))[1]

    module = make()
    assert_near(*both_ways(tangents, module, inputs(module, 2, 3)), GRADIENTS)


@over(SUBJECTS, TWO_KERNELS)
@one_step_or_more
def test_batched_gradients(make, steps):
    def jacobian(call, x):
        return torch.autograd.functional.jacobian(lambda x: call(x)[0][0, -1, :3], x, vectorize=call is module)

    module = make()
    assert_near(*both_ways(jacobian, module, inputs(module, 1, steps)), GRADIENTS)


@over(MODULES, TWO_KERNELS)
def test_gradients_for_each_sample_by_vmap(make):
    def sample_loss(weights, row, length, resets):
        padding = {"lengths": length[None], "resets": resets[None]}
        return scalar([func.functional_call(module, weights, row[None], padding)[0]])

    module = make(bidirectional=True)
    x, lengths = inputs(module, 2, 3), torch.tensor([2, 3])
    resets = flags(x, (1, 1))
    found = func.vmap(func.grad(sample_loss), (None, 0, 0, 0))(dict(module.named_parameters()), x, lengths, resets)
    for row in range(2):
        padding = {"lengths": lengths[[row]], "resets": resets[[row]]}
        expected = exact_results(module, x[[row]], with_state=False, **padding)
        pairs = [(value[row].flatten(), expected[f"gradient of {name}"].flatten()) for name, value in found.items()]
        assert_near(*map(torch.cat, zip(*pairs, strict=True)), GRADIENTS)


@over(SUBJECTS, TWO_KERNELS)
@one_step_or_more
def test_backward_twice_in_evaluation_mode(make, steps):
    module = make().eval()
    x = inputs(module, steps=steps).requires_grad_()
    total, sources = loss(module, x), [x, *module.parameters()]
    first = [gradient.clone() for gradient in torch.autograd.grad(total, sources, retain_graph=True)]
    module(inputs(module, steps=steps))
    assert_identical(torch.autograd.grad(total, sources), first)
    assert_near(first[0], both_ways(lambda call, x: func.grad(partial(loss, call))(x), module, x)[1], GRADIENTS)


@over(SUBJECTS, TWO_KERNELS)
@one_step_or_more
def test_gradients_accumulate_and_can_be_edited_in_place(make, steps):
    module = make()
    x = inputs(module, steps=steps).requires_grad_()
    sources = [x, *module.parameters()]
    once = [gradient.clone() for gradient in torch.autograd.grad(loss(module, x), sources)]
    for _ in range(2):
        loss(module, x).backward()
    assert_near([source.grad.mul_(0.5) for source in sources], once)


@over(MODULES, TWO_KERNELS)
@one_step_or_more
def test_the_output_can_be_edited_in_place(make, steps):
    def edited(x, state):
        y, state = module(x, state)
        return y.mul_(2).div_(2), state

    module = make()
    assert_exact(module, inputs(module, steps=steps), call=edited)


@over(SUBJECTS, TWO_KERNELS)
def test_activation_checkpointing(make):
    module = make()
    x = inputs(module, steps=3)
    assert_exact(module, x, warm_state(module), partial(checkpoint, module, use_reentrant=False), lengths=[3, 1, 2])


@over(SUBJECTS, TWO_KERNELS)
def test_training_after_inference_mode(make):
    module = make()
    x = inputs(module, 5, 2)
    with torch.inference_mode():
        assert_exact_inference(module, x)
    assert_exact(module, x)


@over(MODULES, TWO_KERNELS)
@torch.no_grad()
def test_copies_and_pickles(make):
    module = make()
    x, state = inputs(module, steps=2), warm_state(module)
    expected = module(x, state)
    for twin, its_state in (copy.deepcopy((module, state)), pickle.loads(pickle.dumps((module, state)))):
        assert type(its_state) is type(state)
        assert_identical(twin(x, its_state), expected)


@over(SUBJECTS, TWO_KERNELS)
@torch.no_grad()
def test_a_state_survives_a_default_torch_load(make):
    state, file = warm_state(make()), io.BytesIO()
    torch.save(state, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert type(loaded) is type(state)
    assert_identical(loaded, state)


@pytest.fixture(scope="module")
def process_group():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


@over(MODULES, TWO_KERNELS)
def test_distributed_data_parallel(process_group, make):
    module = make()
    x, wrapped = inputs(module, steps=2), nn.parallel.DistributedDataParallel(module)
    expected = torch.autograd.grad(loss(module, x), list(module.parameters()))
    for _ in range(2):  # The second fails if the first left a weight unused.
        wrapped.zero_grad()
        loss(wrapped, x).backward()
    assert_identical([weight.grad for weight in module.parameters()], expected)


def scale_in_place(owner, name):
    getattr(owner, name).mul_(0.5)


def scale_data(owner, name):
    getattr(owner, name).data.mul_(0.5)


def replace(owner, name):
    setattr(owner, name, nn.Parameter(getattr(owner, name) * 0.5))


def parametrise(owner, name):
    parametrize.register_parametrization(owner, name, nn.Softsign())


@over(MODULES, TWO_KERNELS)
@pytest.mark.parametrize("change", [scale_in_place, scale_data, replace, parametrise])
@torch.no_grad()
def test_a_changed_weight_is_seen_by_the_next_call(make, change):
    module = make()
    x = inputs(module, 7, 2)
    module(x)
    for path in list(dict(module.named_parameters())):
        owner, _, name = path.rpartition(".")
        change(module.get_submodule(owner), name)
    assert_exact_inference(module, x)


@over(SUBJECTS, TWO_KERNELS)
def test_a_weight_or_input_changed_before_backward_is_noticed_or_harmless(make):
    module = make()
    x = inputs(module, steps=2).requires_grad_()
    expected, total = torch.autograd.grad(loss(module, x), x), loss(module, x)
    with torch.no_grad():
        for tensor in (x, *module.parameters()):
            tensor.mul_(2)
    try:
        assert_identical(torch.autograd.grad(total, x), expected)
    except RuntimeError as error:
        assert "inplace" in str(error)


def retype(weight):
    weight.data = weight.data.double()


def restride(weight):
    weight.data = torch.stack([weight.data] * 2, -1)[..., 0]


def shrink(weight):
    weight.data = weight.data[:1].clone()


@over(MODULES | {"GRUCell": partial(recurra.GRUCell, 5, 6)}, ())
@pytest.mark.parametrize("change", [retype, restride, shrink, torch.Tensor.share_memory_])
def test_weights_that_move_between_the_passes_give_the_right_gradient_or_an_error(backend, make, change):
    if backend != "cpu" or make is MODULES["unfused"]:
        pytest.skip("concerns kernels that are given addresses")
    module = make()
    x = (torch.randn(3, 5) if isinstance(module, nn.GRUCell) else inputs(module, steps=2)).requires_grad_()
    expected, total = torch.autograd.grad(loss(module, x), x), loss(module, x)
    for weight in module.parameters():
        change(weight)
    if change is shrink:
        with pytest.raises(RuntimeError):
            torch.autograd.grad(total, x)
    else:
        assert_near(torch.autograd.grad(total, x), expected, GRADIENTS)


@over(SUBJECTS, TWO_KERNELS)
def test_a_lazily_negated_input_keeps_its_sign(make):
    module = make()
    x = inputs(module, steps=2)
    assert_exact_inference(module, x)
    assert_exact_inference(module, torch._neg_view(-x))


@over(MODULES, TWO_KERNELS)
@torch.no_grad()
def test_a_large_output_can_be_resized(make):
    module = make()
    y = module(inputs(module, 4 if INTERPRETED else 9000, 1))[0]
    assert y.resize_(len(y) + 1, *y.shape[1:]).shape[0] > 4


@over(MODULES, ())
def test_a_module_built_on_the_meta_device_can_be_initialised_part_by_part(make):
    def statistics(module):
        return torch.tensor([[weight.mean(), weight.std()] for weight in module.state_dict().values()])

    kind = make()
    wide = {"dim": 256, "inner_dim": 256, "ffn_dim": 64} if hasattr(kind, "blocks") else {"hidden_size": 256}
    config = kind.config | wide | ({"num_heads": 64} if hasattr(kind, "layers") or hasattr(kind, "blocks") else {})
    config |= {"key_size": 256} if "key_size" in config else {"key_dim": 128} if config.get("key_dim") else {}

    def build():
        return type(kind)(*[kind.cell] if type(kind) is recurra.Recurrent else [], **config)

    with torch.device("meta"):
        module = build()
    module.to_empty(device=torch.get_default_device())
    for weight in module.parameters():
        weight.data.fill_(torch.nan)
    for part in module.modules():
        getattr(part, "reset_parameters", lambda: None)()
    torch.testing.assert_close(statistics(module), statistics(build()), rtol=0.2, atol=0.15)


@over(SUBJECTS, ())
def test_the_meta_device_gives_the_shapes(make):
    module = make()
    x = inputs(module)
    expected = [tensor.shape for tensor in tree_leaves(module(x))]
    with recurra.use_backend(None):
        assert [tensor.shape for tensor in tree_leaves(module.to("meta")(x.to("meta"), lengths=[5, 1, 2]))] == expected
