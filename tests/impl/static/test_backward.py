import copy
import sys

import pytest
import torch
from torch import nn

from truestep.bench.measure import footprint
from truestep.bench.suites import models
from truestep.impl import optim, static


@pytest.mark.parametrize(
    "function",
    [
        torch.exp,
        torch.sigmoid,
        nn.functional.silu,
        lambda x: x.softmax(0)[0] * x.detach(),
        lambda x: torch.cosine_similarity(x, x.exp(), 0),
    ],
)
@pytest.mark.parametrize("orders", [2, pytest.param(4, marks=pytest.mark.deep)])
def test_higher_orders_are_autograds(function, orders, startup):
    point = torch.randn(3, dtype=torch.float64, requires_grad=True)
    right = [function(point)]
    with static.program_guard(main := static.Program(), startup):
        x = static.data("x", [None], "float64", stop_gradient=False)
        found = [function(x)]
        for _ in range(orders):
            found += static.gradients(found[-1].square(), x)
    for _ in range(orders):
        right += torch.autograd.grad(right[-1].square().sum(), point, create_graph=True)
    torch.testing.assert_close(main.run({x: point}, found), right)


@pytest.mark.parametrize(("norm", "batch"), [(nn.GroupNorm(1, 2), None), (nn.BatchNorm2d(2), 4)])
def test_a_gradient_penalty_passes_a_norm_on_images(norm, batch, startup):
    if batch is None and not torch.__version__.startswith("2.13."):
        pytest.skip("this torch's second derivative of these layers needs a fixed batch size")
    model = nn.Sequential(nn.Conv2d(1, 2, 2), norm, nn.Tanh()).double()
    with static.program_guard(main := static.Program(), startup):
        x = static.data("x", [batch, 1, 3, 3], "float64", stop_gradient=False)
        pairs = static.append_backward(static.gradients(model(x), x)[0].square().sum())
    startup.run()
    point = torch.randn(4, 1, 3, 3, dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(model(point).sum(), point, create_graph=True)
    right = torch.autograd.grad(slope.square().sum(), list(model.parameters()))
    torch.testing.assert_close(main.run({x: point}, [grad for _, grad in pairs]), right)


def test_names_lists_callbacks_and_order(main, startup):
    first, second, unused = nn.Linear(2, 2), nn.Linear(2, 2, bias=False), static.parameter("u", torch.ones(1))
    loss = first(second(static.data("x", [None, 2]))).sum()
    before, seen = len(main.graph.nodes), []
    pairs = static.append_backward(loss.name, callbacks=[lambda program, node: seen.append((program, node))])
    assert [x.name for x, _ in pairs] == ["linear_1.weight", "linear_1.bias", "linear.weight"]
    assert seen == [(main, node) for node in list(main.graph.nodes)[before:]]
    pairs = static.append_backward(
        loss, [second.weight, unused, "linear_1.bias", first.weight], {"linear_1.weight"}
    )
    assert [grad.name for _, grad in pairs] == ["linear.weight@GRAD_1", "linear_1.bias@GRAD_1"]


def test_gradients_that_autograd_shares_can_be_changed_apart(main, startup):
    a, b = (static.parameter(name, torch.ones(2)) for name in "ab")
    grads = static.gradients(a + b, [a, b])
    startup.run()
    first, second, value = main.run(fetch=[*grads, a])
    first.zero_(), value.zero_()
    assert (second.tolist(), main.parameters()[0].tolist()) == ([1, 1], [1, 1])


@pytest.mark.parametrize(
    "make",
    [
        lambda params: torch.optim.SGD(params, 0.1, momentum=0.9, nesterov=True, foreach=True),
        lambda params: torch.optim.LBFGS(params, 0.1, max_iter=3),
        lambda params: optim.AdamW(params, 0.1, fused=True),
    ],
)
def test_minimize_steps_as_an_eager_loop_does(make, startup):
    twin = copy.deepcopy(model := nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)))
    x, eager = torch.randn(5, 3), make(twin.parameters())
    with static.program_guard(main := static.Program(), startup):
        static.minimize(model(static.data("x", [None, 3])).square().mean(), make(model.parameters()))
    startup.run()

    def closure():
        eager.zero_grad()
        (loss := twin(x).square().mean()).backward()
        return loss

    for _ in range(3):
        main.run({"x": x})
        eager.step(closure)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_the_export_compiles_whole_and_writes_the_buffers(startup):
    twin = copy.deepcopy(model := nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)))
    with static.program_guard(main := static.Program(), startup):
        loss = model(static.data("my input", [None, 3])).sin().mean()
        grads = [grad for _, grad in static.append_backward(loss)]
    startup.run()
    step = torch.compile(main.export([loss, *grads]), backend="aot_eager", fullgraph=True)
    for size in (4, 6):
        right = twin(x := torch.randn(size, 3)).sin().mean()
        torch.testing.assert_close(step(x), (right, *torch.autograd.grad(right, list(twin.parameters()))))
        torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_the_export_refuses_shapes_at_which_the_recording_is_wrong(backend):
    with static.program_guard(main := static.Program()):
        x, y = (static.data(name, [None], stop_gradient=False) for name in "xy")
        step = main.export(static.gradients((x + y)[:4].mean() + x[1:].mean(), y))
    step = torch.compile(step, backend=backend) if backend else step
    for size in (5, 6):
        assert step(torch.ones(size), torch.ones(size))[0].tolist() == [0.25] * 4 + [0] * (size - 4)
    with pytest.raises((AssertionError, RuntimeError), match="y must have the shape"):
        step(torch.ones(5), torch.ones(1))


def test_the_export_refuses_a_slice_that_comes_out_short(main):
    step = main.export((head := static.data("x", [None])[:4]).sum() / head.shape[0])
    with pytest.raises(AssertionError, match=r"%slice_1 must have the shape \[4\]"):
        step(torch.ones(3))


def test_checkpoints_halve_the_memory_and_change_no_bit():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.ReLU()) for _ in range(32)))
    x = torch.randn(512, 8)
    plain, saving = (models.as_program(model, x, every) for every in (0, 4))
    assert all(map(torch.equal, plain(), saving()))
    peaks = [
        footprint.measure(f, "cpu").peak_extra_bytes
        for f in (saving, plain, lambda: models.eagerly(model, x))
    ]
    assert 2 * peaks[0] < peaks[1] <= peaks[2]


@pytest.fixture
def short_stack():
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(250)
    yield
    sys.setrecursionlimit(usual)


def test_a_program_deeper_than_the_stack_holds_only_what_is_alive(main, short_stack):
    x = value = static.data("x", [1000], stop_gradient=False)
    for _ in range(depth := sys.getrecursionlimit() + 10):
        value = value + x
    (grad,) = static.gradients(value, x, no_grad_set=[])
    feed, found = {"x": torch.ones(1000)}, []
    peak = footprint.measure(lambda: found.extend(main.run(feed, grad)), "cpu").peak_extra_bytes
    assert (found[0][0], peak <= 4 * feed["x"].nbytes) == (depth + 1, True)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def foreign():
    with static.program_guard(static.Program()):
        return static.data("stranger", [None, 2])


def fail(program, node):
    raise OSError("from the callback")


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda p, x, y: x + foreign(), ValueError, "stranger belongs to another program"),
        (lambda p, x, y: static.gradients(y, foreign()), ValueError, "stranger belongs"),
        (lambda p, x, y: x.view(foreign().shape[0], -1), (ValueError, RuntimeError), "stranger"),
        (
            lambda p, x, y: static.gradients([y, x], x, [x]),
            ValueError,
            "1 target gradients for the 2 targets %mul, x",
        ),
        (
            lambda p, x, y: static.gradients(y, x, torch.ones(2)),
            ValueError,
            r"float32\[2\], but its target %mul",
        ),
        (lambda p, x, y: static.gradients(y, "xx"), ValueError, "'xx'.* Did you mean x[?]"),
        (lambda p, x, y: static.gradients(y, 3), TypeError, "inputs takes values"),
        (lambda p, x, y: static.append_backward(y, [x]), ValueError, "x, which is not a parameter"),
        (lambda p, x, y: static.append_backward(y, checkpoints=["nowhere"]), ValueError, "'nowhere'"),
        (lambda p, x, y: static.append_backward(y, callbacks=[fail]), OSError, "from the callback"),
        (
            lambda p, x, y: static.minimize(y, torch.optim.SGD(nn.Linear(1, 1).parameters())),
            ValueError,
            "%mul has a gradient for none",
        ),
        (lambda p, x, y: bool(y), TypeError, "`if` needs the numbers of %mul"),
        (lambda p, x, y: y.item(), TypeError, "%mul"),
        (lambda p, x, y: y.nonzero(), TypeError, "%mul"),
        (lambda p, x, y: bool(x.shape[0] > 3), TypeError, r"x.shape\[0\] > 3"),
        (lambda p, x, y: bool(x.shape[0] == 1), TypeError, r"Eq\(x.shape\[0\], 1\)"),
        (lambda p, x, y: range(x.shape[0]), TypeError, r"x.shape\[0\]"),
        (lambda p, x, y: list(x), TypeError, "length of x is free"),
        (lambda p, x, y: y.backward(), TypeError, "backward cannot be used on %mul"),
        (lambda p, x, y: nn.functional.linear(x, nn.Linear(3, 3).weight), RuntimeError, "x: float32"),
        (lambda p, x, y: copy.deepcopy(p), TypeError, "program cannot be copied"),
        (lambda p, x, y: static.data("x", [1]), ValueError, "already has a value named x"),
        (lambda p, x, y: static.data("z", [1], "float31"), TypeError, "dtype of z"),
        (lambda p, x, y: p.run({}, y), ValueError, "feed x, .* is missing"),
        (lambda p, x, y: p.run({"X": [[1, 2]]}, y), ValueError, "'X' is not among the program's data"),
        (lambda p, x, y: p.run({"x": torch.ones(2)}, y), ValueError, r"feed x has shape \[2\]"),
        (lambda p, x, y: p.run({"x": torch.ones(2, 3)}, y), ValueError, r"feed x has shape \[2, 3\]"),
        (lambda p, x, y: p.run({"x": torch.ones(2, 2).double()}, y), TypeError, "feed x is torch.float64"),
        (lambda p, x, y: p.run({"x": torch.ones(2, 2)}, foreign()), ValueError, "stranger"),
    ],
)
def test_a_failed_call_names_the_value_and_changes_nothing(main, startup, misuse, error, message):
    x = static.data("x", [None, 2], stop_gradient=False)
    y = x * static.parameter("w", torch.full((2,), 3.0))
    startup.run()
    before = list(main.graph.nodes), str(startup)
    with pytest.raises(error, match=message):
        misuse(main, x, y)
    assert (list(main.graph.nodes), str(startup)) == before
    assert main.run({x: [[1, 2]]}, static.gradients(y, x))[0].tolist() == [[3, 3]]


def test_a_custom_backward_is_refused_and_not_dropped(main):
    flipped = Reversed.apply(static.data("x", [2], stop_gradient=False))
    with pytest.raises(NotImplementedError, match="ReversedBackward"):
        flipped.sum()


@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyOptions"), reason="needs torch 2.13")
def test_a_custom_backward_inside_torch_is_refused_too(main):
    x, options = static.data("x", [2], stop_gradient=False), nn.LinearCrossEntropyOptions()
    with pytest.raises(NotImplementedError, match="custom autograd function"):
        nn.functional.linear_cross_entropy(x, torch.ones(3, 2), torch.tensor(1), options=options)


def test_a_derivative_that_needs_numbers_names_its_target(main):
    x = static.data("x", [2], stop_gradient=False)
    with pytest.raises(NotImplementedError, match="derivative of %scatter_reduce"):
        static.gradients(x.scatter_reduce(0, torch.tensor([0, 0]), x, "prod"), x)


def test_a_parameter_that_is_frozen_later_is_no_longer_stepped(main, startup):
    loss = static.parameter("a", torch.tensor(1.0)) + static.parameter("b", torch.tensor(1.0))
    static.minimize(loss, torch.optim.SGD(main.parameters(), 1))
    startup.run()
    main.run()
    main.parameters()[0].requires_grad_(False)
    main.run()
    assert [x.item() for x in main.parameters()] == [0, -1]


def test_a_sparse_gradient_is_found_for_a_batch_of_one(main, startup):
    rows = nn.Embedding(3, 1, sparse=True)(static.data("rows", [None], "int64"))
    ((_, grad),) = static.append_backward((2 * rows).sum())
    startup.run()
    assert main.run({"rows": [1]}, grad)[0].to_dense().tolist() == [[0], [2], [0]]
