import copy
import io
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn, tensor

from truestep.impl.embedding import TableBatchedEmbedding
from truestep.impl.errors import StepRefused

TABLES = [(5, 3), (7, 20)]
INPUTS = (tensor([1, 1, 4, 0, 6, 6]), tensor([0, 2, 3, 3, 6]))
SAVED = Path(__file__).parent.parent / "data" / "embedding-1.safetensors"


def step(module):
    output = module(*INPUTS)
    output.backward(torch.linspace(-1, 2, output.numel()).view(output.shape).to(output))


def same(a, b):
    return all(map(torch.equal, [*a.weights, *a.state], [*b.weights, *b.state]))


def test_a_step_worked_by_hand(make):
    module = make([(3, 2)], "adagrad", lr=0.5, eps=0.0)
    module.weights[0].copy_(tensor([[1.0, 2], [3, 4], [5, 6]]))
    output = module(tensor([0, 2, 0]), tensor([0, 2, 3]))
    assert output.tolist() == [[6, 8], [1, 2]]
    output.backward(tensor([[1.0, -2], [2, -2]]))
    assert module.state[0].tolist() == [[9, 16], [0, 0], [1, 4]]
    assert module.weights[0].tolist() == [[0.5, 2.5], [3, 4], [4.5, 6.5]]
    assert all(x.grad is None for x in [*module.weights, *module.parameters()])


def test_what_the_caller_does_after_forward_does_not_reach_backward(make):
    module = make(TABLES, "adagrad")
    twin, weights = copy.deepcopy(module), torch.ones(6)
    indices, offsets = (x.clone() for x in INPUTS)
    output = module(indices, offsets, weights)
    for spoilt in (indices, offsets, weights):
        spoilt.numpy()[:] = 10**9
    output.sum().backward()
    twin(*INPUTS).sum().backward()
    assert same(module, twin)


def test_strided_inputs_and_gradients(make):
    module = make(TABLES, "rowwise_adagrad")
    twin, grad = copy.deepcopy(module), torch.randn(23, 2)
    module(*(x.repeat_interleave(2)[::2] for x in INPUTS)).backward(grad.T)
    twin(*INPUTS).backward(grad.T.contiguous())
    assert same(module, twin)


def test_a_frozen_module_still_gives_the_sample_weights_their_gradient(make):
    module = make(TABLES).requires_grad_(False)
    before, weights = copy.deepcopy(module), torch.ones(6, requires_grad=True)
    assert not module(*INPUTS).requires_grad
    module(*INPUTS, weights).sum().backward()
    assert same(module, before)
    torch.testing.assert_close(weights.grad[2], module.weights[0][4].sum())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_all_back_ends_round_stochastically_alike_and_by_the_seed(make, dtype):
    def trained(build, seed):
        torch.manual_seed(0)
        module = build(TABLES, dtype=dtype, seed=seed, lr=1e-3)
        module.weights[1].mul_(1e-3)
        step(module)
        step(module)
        return module

    assert same(trained(make, 3), trained(TableBatchedEmbedding, 3))
    assert not same(trained(make, 3), trained(make, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_weights_nan_or_infinity_stays_and_an_infinite_gradient_is_clamped(make, dtype):
    module = make([(2, 3)], lr=1.0, max_gradient=5.0, dtype=dtype)
    module.weights[0].copy_(tensor([[torch.nan, -torch.inf, 1], [1, 1, 1]]))
    module(tensor([0, 1]), tensor([0, 1, 2])).backward(tensor([[1, 1, torch.inf], [1, 1, 1]], dtype=dtype))
    right = tensor([[torch.nan, -torch.inf, -4], [0, 0, 0]], dtype=dtype)
    torch.testing.assert_close(module.weights[0], right, equal_nan=True, atol=0, rtol=0)


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rowwise_adagrad"])
def test_a_checkpoint_resumes_with_its_rate_and_its_rounding(optimizer):
    old = nn.Sequential(TableBatchedEmbedding(TABLES, optimizer, dtype=torch.bfloat16, seed=5))
    step(old[0])
    old[0].lr = 0.003
    torch.save(old.state_dict(), file := io.BytesIO())
    new = nn.Sequential(TableBatchedEmbedding(TABLES, optimizer, dtype=torch.bfloat16))
    new.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    step(old[0])
    step(new[0])
    assert new[0].lr == 0.003
    assert same(old[0], new[0])


def test_a_checkpoint_of_format_1_opens_whole():
    saved = safetensors.torch.load_file(SAVED)
    module = TableBatchedEmbedding(TABLES, "rowwise_adagrad", dtype=torch.float16, device="meta")
    module.load_state_dict(saved, assign=True)
    assert module.state_dict().keys() == saved.keys()
    assert all(torch.equal(x, saved[key]) for key, x in module.state_dict().items())
    step(module)
    assert (module.lr, module.state_dict()["updates"]) == (0.25, 2)


@pytest.mark.parametrize(
    ("other", "edit", "message"),
    [
        ({"tables": [(5, 3), (8, 20)]}, {}, r"weight_1 must have shape \(7, 20\)"),
        ({"optimizer": "rowwise_adagrad"}, {}, "another optimizer's state"),
        ({}, {"format": tensor(2)}, "Upgrade truestep"),
        ({}, {"lr": 0.1}, "has a float"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(other, edit, message):
    module = TableBatchedEmbedding(TABLES, "adagrad")
    before = copy.deepcopy(module)
    saved = TableBatchedEmbedding(**{"tables": TABLES, "optimizer": "adagrad"} | other).state_dict()
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict(saved | edit)
    assert same(module, before)


def test_to_converts_the_tables_and_keeps_the_state_whole():
    module = TableBatchedEmbedding(TABLES, "adagrad")
    step(module)
    state = copy.deepcopy(module.state)
    assert module.to(torch.bfloat16)(*INPUTS).dtype == torch.bfloat16
    assert all(map(torch.equal, module.state, state))
    assert {x.dtype for x in [*module.double().weights, *module.state]} == {torch.float64}
    step(module)
    with pytest.raises(ValueError, match="float8"):
        module.to(torch.float8_e5m2)
    assert {(x.device.type, x.dtype) for x in module.to("meta", torch.half).state} == {
        ("meta", torch.float32)
    }


def test_tables_that_changed_form_are_refused():
    module = TableBatchedEmbedding(TABLES, "adagrad")
    output = module(*INPUTS)
    module.half()
    with pytest.raises(StepRefused, match="between forward and backward"):
        output.sum().backward()
    module.weights[1].data = torch.zeros(2, 20).half()
    with pytest.raises(StepRefused, match=r"weight_1 must be .* shape \(7, 20\)"):
        module(*INPUTS)
    with pytest.raises(TypeError, match="copy_"):
        module.weights[0] = torch.zeros(5, 3)


def test_it_trains_inside_a_compiled_model():
    module = TableBatchedEmbedding(TABLES, "adagrad")
    twin = copy.deepcopy(module)
    torch.compile(lambda *x: module(*x).sin().sum(), backend="aot_eager")(*INPUTS).backward()
    twin(*INPUTS).sin().sum().backward()
    assert same(module, twin)
