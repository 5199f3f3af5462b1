"""The classes stand in for torch.optim's."""

import copy
import inspect
import pickle
import weakref

import pytest
import torch

from truestep.impl import optim


def test_arguments_are_torchs(paired):
    def described(cls):
        return [(p.name, p.kind, p.default) for p in inspect.signature(cls).parameters.values()]

    theirs = described(paired.peer)
    if "fused" not in inspect.signature(paired.peer).parameters:
        theirs.append(("fused", inspect.Parameter.KEYWORD_ONLY, None))
    added = {"state_format": None, "rounding": "nearest", "max_grad_norm": None}
    theirs += [(name, inspect.Parameter.KEYWORD_ONLY, default) for name, default in added.items()]
    assert described(paired.cls) == theirs


def test_defaults_are_torchs(paired, param):
    ours = paired.cls([param()])
    assert isinstance(ours, torch.optim.Optimizer)
    assert ours.defaults == {"fused": None} | paired.peer([param()]).defaults


def test_state_is_laid_out_as_torchs(paired, build, param):
    def layout(optimizer):
        states = optimizer.state_dict()["state"]
        return {i: {key: (x.shape, x.dtype) for key, x in state.items()} for i, state in states.items()}

    for options in ({}, *paired.variants):
        ours = build(paired.name, [param(dtype=torch.bfloat16), param(grad=None)], **options)
        theirs = paired.peer([param(dtype=torch.bfloat16), param(grad=None)], **options)
        for _ in range(2):
            assert layout(ours) == layout(theirs)
            ours.step()
            theirs.step()


def test_the_public_names():
    from truestep.impl.optim.adamw import AdamW
    from truestep.impl.optim.lr_scheduler import StepLR
    from truestep.impl.optim.optimizer import Optimizer

    own = {"Lion", "BackendChoice", "StepRefused", "choose_backend", "from_rule"}
    own |= {"AdEMAMix", "CautiousAdamW", "Lamb", "MuonAdamW", "ScheduleFreeAdamW", "StableAdamW"}
    assert own <= set(optim.__all__) <= own | set(torch.optim.__all__)
    assert AdamW is optim.AdamW
    assert (StepLR, Optimizer) == (torch.optim.lr_scheduler.StepLR, torch.optim.Optimizer)
    for name in torch.optim.__all__:
        ours, theirs = getattr(optim, name), getattr(torch.optim, name)
        assert issubclass(ours, theirs) if hasattr(ours, "backend") else ours is theirs
    assert isinstance(optim.AdamW([torch.ones(1)]), optim.Adam)
    assert not hasattr(optim, "Adan")


def test_a_closure_runs_once_with_grad_enabled_and_its_loss_comes_back():
    weight = torch.nn.Parameter(torch.tensor([3.0]))
    losses = []

    def closure():
        losses.append(weight.square().sum())
        losses[-1].backward()
        return losses[-1]

    with torch.no_grad():
        returned = optim.SGD([weight], lr=0.25, fused=True).step(closure)
    assert len(losses) == 1
    assert returned is losses[0]
    assert weight.item() == 1.5


def test_hooks_run_once_around_a_step(entry, param):
    weight, seen = param(), []
    optimizer = entry.cls([weight], fused=True)
    if entry.has_modes:
        optimizer.train()
    optimizer.register_step_pre_hook(lambda *_: seen.append(weight[0].item()))
    optimizer.register_step_post_hook(lambda *_: seen.append(weight[0].item()))
    optimizer.step()
    assert seen == [1.0, weight[0].item()]
    assert seen[1] < 1


@pytest.mark.parametrize("lr", [0.5, torch.tensor(0.5), torch.tensor([0.5])])
def test_a_scheduler_is_followed(build, param, lr):
    weight = param(0.0)
    optimizer = build("SGD", [weight], lr=copy.deepcopy(lr))
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(3):
        optimizer.step()
        schedule.step()
    assert weight.tolist() == [-0.875] * 3


def test_an_option_that_is_switched_on_later_is_followed(build, param):
    weight = param(8.0, 0.0)
    optimizer = build("SGD", [weight], lr=1)
    optimizer.step()
    optimizer.step()
    optimizer.param_groups[0]["weight_decay"] = 0.5
    optimizer.step()
    assert weight.tolist() == [4.0] * 3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alone(entry, param, duplicate):
    weight = param()
    original = entry.cls([weight], fused=True, **entry.variants[0])
    if entry.has_modes:
        original.train()
    for _ in range(2):
        original.step()
    twin = duplicate(original)
    (twin_weight,) = twin.param_groups[0]["params"]
    twin_weight.grad = weight.grad.clone()
    before = weight.clone()
    twin.step()
    assert torch.equal(weight, before)
    original.step()
    assert torch.equal(weight, twin_weight)
    assert not torch.equal(weight, before)


def test_no_gradient_is_kept_alive(build, param):
    weight = param()
    optimizer = build("Adam", [weight])
    for _ in range(3):
        weight.grad = torch.ones(3)
        grad = weakref.ref(weight.grad)
        optimizer.step()
        optimizer.zero_grad()
        assert grad() is None


@pytest.mark.parametrize("flag", [{}, {"foreach": True}, {"fused": True}])
def test_autograd_notices_a_step_between_forward_and_backward(param, flag):
    weight = param().requires_grad_()
    loss = weight.square().sum()
    optim.Adam([weight], **flag).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "flag", [{"fused": True}, *(pytest.param(x, marks=pytest.mark.deep) for x in ({}, {"foreach": True}))]
)
def test_a_model_learns(entry, flag):
    model, inputs = torch.nn.Linear(4, 1), torch.randn(32, 4)
    lr = {"Adadelta": 10, "RMSprop": 0.03}.get(entry.name, 0.2)
    optimizer = entry.cls(model.named_parameters(), lr=lr, **flag)
    if entry.has_modes:
        optimizer.train()
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95 if entry.name == "Lion" else 1)
    losses = []
    for _ in range(100):
        optimizer.zero_grad()
        losses.append((model(inputs) - inputs.sum(1, keepdim=True)).square().mean())
        losses[-1].backward()
        optimizer.step()
        schedule.step()
    assert losses[-1] < losses[0] / 100
