"""PyTorch's own sample inputs and error cases for its recurrent modules, run on ours.

Importing them freezes `torch.backends`' flags and changes Hypothesis' settings, so they get a process of their own.
"""

import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves

import recurra

NAMES = ["RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell"]


def test_pytorchs_samples_and_error_cases():
    result = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def call(function, arguments):
    return function(*arguments.args, **arguments.kwargs)


def results_and_gradients(kind, sample, training):
    torch.manual_seed(0)
    module = call(kind, sample.constructor_input).train(training)
    results = [x for x in tree_leaves(call(module, sample.forward_input)) if x is not None]
    given = tree_leaves((sample.forward_input.args, sample.forward_input.kwargs))
    sources = [x for x in (*given, *module.parameters()) if getattr(x, "requires_grad", False)]
    loss = sum((x * torch.randn(x.shape)).sum() for x in results if x.is_floating_point())
    return results, torch.autograd.grad(loss, sources, retain_graph=True)


def check_samples(info, ours):
    for training in (False, True):
        samples = info.module_inputs_func(info, "cpu", torch.float32, requires_grad=True, training=training)
        assert samples
        for sample in samples:
            found, expected = (results_and_gradients(kind, sample, training) for kind in (ours, info.module_cls))
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def check_errors(info, ours):
    cases = info.module_error_inputs_func(info, "cpu", torch.float32, requires_grad=False, training=False)
    assert cases
    for case in cases:
        sample = case.module_error_input
        if case.error_on.name == "CONSTRUCTION_ERROR":
            failing = ours, sample.constructor_input
        else:
            failing = call(ours, sample.constructor_input), sample.forward_input
        with pytest.raises(case.error_type, match=case.error_regex):
            call(*failing)


if __name__ == "__main__":
    from torch.testing._internal.common_modules import module_db

    for name in NAMES:
        print(name)
        (info,) = [info for info in module_db if info.module_cls is getattr(torch.nn, name)]
        torch.manual_seed(0)
        check_samples(info, getattr(recurra, name))
        check_errors(info, getattr(recurra, name))
