"""The optimizers among torch's other parts: GradScaler, schedulers, sparse embeddings and torch.compile."""

import copy

import pytest
import torch
from torch.optim import lr_scheduler

from truestep.impl import optim
from truestep.verify.optim.subject import Subject


def held(optimizer):
    return copy.deepcopy([optimizer.param_groups[0]["params"], optimizer.state_dict()["state"]])


@pytest.mark.parametrize("backend", ["loop", "fused-cpu", "fused-triton"], indirect=True)
@pytest.mark.parametrize("overflows", [(0, 3), (2,)])
def test_a_scaler_unscales_and_skips(entry, backend, overflows):
    weight, twin = (torch.nn.Parameter(torch.tensor([1.0, -2.0, 0.5])) for _ in range(2))
    scaled, plain = (Subject(entry, backend).build([x], entry.variants[0]) for x in (weight, twin))
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for step, grad in enumerate(torch.randn(5, 3)):
        before = held(scaled)
        scaled.zero_grad()
        scaler.scale((weight * grad * (torch.inf if step in overflows else 1)).sum()).backward()
        scaler.step(scaled)
        scaler.update()
        if step in overflows:
            torch.testing.assert_close(held(scaled), before, rtol=0, atol=0)
        else:
            twin.grad = grad
            plain.step()
            assert torch.equal(weight.grad, grad)
        torch.testing.assert_close(held(scaled), held(plain))
    assert scaler.get_scale() == 1024 / 2 ** len(overflows)


@pytest.mark.parametrize("backend", ["fused-triton"], indirect=True)
def test_the_kernel_skips_without_the_hosts_reading_the_flag(entries, backend, param):
    class Unreadable(torch.Tensor):
        def item(self):
            raise AssertionError("on a GPU this waits for the device")

        __bool__ = __float__ = __int__ = tolist = item

    optimizer = Subject(entries["NAdam"], backend).build([param()], {})
    optimizer.step()
    before = held(optimizer)
    optimizer.grad_scale, optimizer.found_inf = torch.tensor(2.0), torch.tensor(1.0).as_subclass(Unreadable)
    optimizer.step()
    torch.testing.assert_close(held(optimizer), before, rtol=0, atol=0)


def test_a_scaler_that_has_unscaled_for_clipping_does_not_unscale_twice():
    weight = torch.nn.Parameter(torch.zeros(2))
    optimizer, scaler = optim.SGD([weight], lr=1, fused=True), torch.amp.GradScaler("cpu")
    scaler.scale((weight * torch.tensor([3.0, -0.5])).sum()).backward()
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_value_([weight], 1)
    scaler.step(optimizer)
    assert weight.tolist() == [-1, 0.5]


@pytest.mark.parametrize("name", ["AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "SGD"])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda x: lr_scheduler.OneCycleLR(x, 0.1, total_steps=12),
        lambda x: lr_scheduler.CyclicLR(x, 0.01, 0.1, step_size_up=3),
    ],
)
def test_a_scheduler_that_cycles_momentum(name, schedule, param):
    grads, ends = torch.randn(10, 3, dtype=torch.float64), []
    for cls, flags in ((getattr(optim, name), {"fused": True}), (getattr(torch.optim, name), {})):
        optimizer = cls([weight := param(dtype=torch.float64)], **flags)
        scheduler = schedule(optimizer)
        for weight.grad in grads:
            optimizer.step()
            scheduler.step()
        ends.append(held(optimizer))
    torch.testing.assert_close(*ends)


@pytest.mark.parametrize("flags", [{}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"lr": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}),
        ("Adagrad", {"lr_decay": 0.1, "maximize": True}),
        ("Adagrad", {"weight_decay": 0.1}),
    ],
)
def test_a_sparse_gradient_steps_as_the_dense_one_does_in_torch(name, options, flags):
    sparse = torch.nn.Embedding(9, 4, sparse=True, dtype=torch.float64)
    dense = torch.nn.Embedding.from_pretrained(sparse.weight.detach().clone(), freeze=False)
    ours = getattr(optim, name)(sparse.parameters(), **options, **flags)
    theirs = getattr(torch.optim, name)(dense.parameters(), **options)
    for rows in ([1, 1, 4], [], [0, 4, 8, 4], [2]):
        for table, optimizer in ((sparse, ours), (dense, theirs)):
            optimizer.zero_grad()
            table(torch.tensor(rows, dtype=torch.long)).sin().sum().backward()
            optimizer.step()
        assert sparse.weight.grad.is_sparse
        torch.testing.assert_close(held(ours), held(theirs))


def test_sparse_adam_refuses_a_dense_gradient_and_changes_nothing(param):
    good, bad = param(grad=torch.ones(3).to_sparse()), param()
    optimizer = optim.SparseAdam([good, bad])
    with pytest.raises(RuntimeError, match="does not support dense gradients"):
        optimizer.step()
    assert (good.tolist(), optimizer.state) == ([1, 1, 1], {})


@pytest.mark.parametrize("name", ["Adafactor", "Muon", "SparseAdam"])
def test_checkpoints_of_the_optimizers_without_an_oracle_move_both_ways(name, param):
    weight, twin = param(size=(4, 3)), param(size=(4, 3))
    classes = [getattr(optim, name), getattr(torch.optim, name)]
    unbroken, resumed = classes[1]([twin], lr=0.1), classes[0]([weight], lr=0.1)
    for step, grad in enumerate(torch.randn(5, 4, 3), 1):
        weight.grad = twin.grad = grad.relu().to_sparse() if name == "SparseAdam" else grad
        unbroken.step()
        resumed.step()
        checkpoint, resumed = copy.deepcopy(resumed.state_dict()), classes[step % 2]([weight])
        resumed.load_state_dict(checkpoint)
    torch.testing.assert_close(held(resumed), held(unbroken))


@pytest.mark.parametrize(("name", "flags"), [("NAdam", {"fused": True}), ("SGD", {}), ("Muon", {})])
def test_inside_a_compiled_training_step(name, flags):
    models, inputs = [model := torch.nn.Linear(4, 3, bias=False), copy.deepcopy(model)], torch.randn(5, 8, 4)
    for model, wrap in zip(
        models, (lambda x: torch.compile(x, backend="aot_eager"), lambda x: x), strict=True
    ):
        optimizer = getattr(optim, name)(model.parameters(), lr=torch.tensor(0.1), **flags)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)

        @wrap
        def train(batch, model=model, optimizer=optimizer):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

        for batch in inputs:
            train(batch)
            scheduler.step()
    torch.testing.assert_close(models[0].weight, models[1].weight)
