import copy
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional

from truestep.impl import static


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function = nn.Linear(6, 6), function
        self.register_buffer("seen", torch.randn(6))

    def forward(self, x):
        return self.function(self, self.linear(x))


def writes(module, x):
    view = x[:, 1:]
    x[:, 0] = 0
    x.t()[2:4] *= 2
    x += 1
    out = torch.zeros(x.shape[0], 6)
    out[:, 1] = view[:, 1]
    return x.view(-1, 2, 3).relu_().flatten(1) * out + view.sum() / x.shape[0] ** 0.5


def assigns(module, x):
    old = module.seen
    module.seen = 0.5 * old + x.detach().mean(0)
    return x * module.seen + old


def clips(module, x):
    module.linear.bias.data.clamp_(-0.1, 0.1)
    row = x[0]
    with torch.no_grad():
        row.clamp_(min=0)
    return functional.cosine_similarity(x + row, module.linear.bias.square()[None])


def picks(module, x):
    swapped = torch.cat(x.chunk(2, 1)[::-1], 1)
    return functional.cross_entropy(x, x.argmax(1)) + swapped.std() + x[torch.arange(x.size(0)), 1].prod()


MODELS = {
    "cnn": (
        lambda: nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Dropout2d(), nn.AvgPool2d(2)),
        (1, 6, 6),
    ),
    "norms": (
        lambda: nn.Sequential(nn.GroupNorm(2, 4), nn.InstanceNorm1d(4, track_running_stats=True)),
        (4, 5),
    ),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 16, 0.1, batch_first=True), (5, 8)),
    "lstm": (lambda: nn.LSTM(3, 4, batch_first=True), (3, 3)),
    "lstm stack": (lambda: nn.LSTM(3, 4, 2, batch_first=True, dropout=0.5, bidirectional=True), (2, 3)),
    "gru stack": (lambda: nn.GRU(3, 4, 3, batch_first=True, dropout=0.5), (2, 3)),
    "spectral norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)), (3,)),
    "writes": (lambda: Around(writes), (6,)),
    "assigns": (lambda: Around(assigns), (6,)),
    "detach inside torch": (lambda: Around(lambda m, x: functional.gumbel_softmax(x, hard=True) * x), (6,)),
    "rrelu": (lambda: nn.Sequential(nn.Linear(3, 3), nn.RReLU(), nn.RReLU(inplace=True)), (3,)),
    "clips": (lambda: Around(clips), (6,)),
    "picks": (lambda: Around(picks), (6,)),
    "weights": (
        lambda: Around(lambda m, x: x @ m.linear.weight.T + torch.randn(6) * m.linear.bias.norm()),
        (6,),
    ),
}
SLOW_MODELS = ("transformer", "lstm", "gru stack")


@pytest.mark.parametrize("checkpoint", [True, pytest.param(False, marks=pytest.mark.deep)])
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.deep) if x in SLOW_MODELS else x for x in MODELS]
)
def test_a_module_does_in_a_program_what_it_does_eagerly(name, checkpoint, startup):
    def loss_of(model, x):
        output = model(x)
        return (output[0] if isinstance(output, tuple) else output).sin().mean()

    make, shape = MODELS[name]
    twin = copy.deepcopy(model := make())
    with static.program_guard(main := static.Program(), startup):
        loss = loss_of(model, static.data("x", [None, *shape]))
        pairs = static.append_backward(loss, checkpoints=[loss] * checkpoint)
    startup.run()
    for size in (4, 1, 17):
        x = torch.randn(size, *shape)
        torch.manual_seed(size)
        found = main.run({"x": x}, [loss, *(grad for _, grad in pairs)])
        torch.manual_seed(size)
        right = loss_of(twin, x)
        torch.testing.assert_close(found, [right, *torch.autograd.grad(right, list(twin.parameters()))])
        torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_what_is_made_from_parameters_or_at_random_is_made_again_on_each_run(main, startup):
    w = nn.Parameter(torch.randn(3))
    noise, fixed = torch.empty(3).uniform_() * 2, torch.arange(3.0)
    total = static.data("x", [3]) + (w * 2).square().sum() + fixed
    ((_, grad),) = static.append_backward(total.sum())
    startup.run()
    w.data.fill_(1)
    first, again = (main.run({"x": [0, 0, 0]}, [total, grad, noise, noise + total - total]) for _ in range(2))
    assert [x.tolist() for x in first[:2]] == [[12, 13, 14], [24, 24, 24]]
    assert not torch.equal(first[2], again[2])
    torch.testing.assert_close(first[2], first[3])


def test_an_accumulator_starts_afresh_on_each_run(main):
    total = torch.zeros(2)
    total.add_(static.data("x", [2]))
    assert [main.run({"x": [1, 2]}, total * 2)[0].tolist() for _ in range(2)] == [[2, 4]] * 2


def test_an_update_written_by_hand_is_part_of_the_graph(main, startup):
    w = static.parameter("w", torch.tensor(1.0))
    ((_, grad),) = static.append_backward(w * w)
    with torch.no_grad():
        w -= 0.25 * grad
    startup.run()
    assert [main.run(fetch="w")[0].item() for _ in range(3)] == [1, 0.5, 0.25]
    assert "to w" in str(main)
    assert main.run(fetch=static.gradients(w * w, w))[0].item() == 2 * 0.0625


def test_startup_sets_parameters_and_buffers_back(main, startup):
    norm, w = nn.BatchNorm1d(2), static.parameter("w", torch.empty(2), initializer=nn.init.ones_)
    y = norm(static.data("x", [None, 2])) * w
    with pytest.raises(RuntimeError, match="w has not been initialised"):
        main.run({"x": torch.ones(2, 2)}, y)
    startup.run()
    main.run({"x": torch.ones(2, 2)}, update=False)
    assert norm.num_batches_tracked == 0
    main.run({"x": torch.ones(2, 2)})
    assert (norm.num_batches_tracked, norm.running_mean[0]) == (1, pytest.approx(0.1))
    startup.run()
    assert (norm.num_batches_tracked, norm.running_mean[0], main.run(fetch=w, update=False)[0][0]) == (
        0,
        0,
        1,
    )


def test_free_sizes_are_tied_only_where_an_operation_ties_them(main):
    a, b, c = (static.data(name, [None, None]) for name in "abc")
    tied, apart = (a + b).sum() / b.shape[0], a.mean() + c.mean()
    feed = {"a": torch.ones(2, 3), "b": torch.ones(2, 3), "c": torch.ones(5, 1)}
    assert [x.item() for x in main.run(feed, [tied, apart])] == [6, 2]
    with pytest.raises(ValueError, match=r"feed b has shape \[1, 3\]"):
        main.run(feed | {"b": torch.ones(1, 3)}, tied)


def test_a_size_at_which_the_recording_is_wrong_is_refused(main):
    x = static.data("x", [None], stop_gradient=False)
    (grad,) = static.gradients(x[:4].mean(), x)
    assert main.run({"x": torch.ones(5)}, grad)[0].tolist() == [0.25] * 4 + [0]
    with pytest.raises(ValueError, match=r"With x of shape \[3\], %slice"):
        main.run({"x": torch.ones(3)}, grad)


def test_guards_nest_and_restore():
    def defaults():
        return static.default_main_program(), static.default_startup_program()

    before, (outer, setup, inner) = defaults(), (static.Program() for _ in range(3))
    with static.program_guard(outer, setup) as given:
        with pytest.raises(KeyboardInterrupt), static.program_guard(inner):  # noqa: PT012
            assert defaults() == (inner, setup)
            static.data("x", [1])
            raise KeyboardInterrupt
        with pytest.raises(TypeError, match="startup must be a Program"), static.program_guard(inner, "no"):
            pass
        assert (given, defaults()) == (None, (outer, setup))
    assert (defaults(), inner["x"].program) == (before, inner)
    assert not nn.modules.module._global_forward_pre_hooks


def test_threads_build_their_own_programs_and_others_stay_eager(main):
    barrier, found = threading.Barrier(3), {}

    def build(power):
        with static.program_guard(program := static.Program(), static.Program()):
            barrier.wait()
            x = static.data("x", [None], stop_gradient=False)
            found[power] = program.run({"x": [2.0]}, static.gradients(x**power, x))[0].item()

    def eager():
        barrier.wait()
        found["eager"] = type(nn.Linear(1, 1)(torch.ones(1))), static.default_main_program() is main

    threads = [threading.Thread(target=eager), *(threading.Thread(target=build, args=[n]) for n in (2, 3))]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert (found, str(main)) == ({2: 4, 3: 12, "eager": (torch.Tensor, False)}, "")


def test_a_program_prints_a_line_for_each_operation(main):
    x, w = static.data("x", [None, 2]), static.parameter("w", torch.ones(2))
    static.append_backward((x * w).sum())
    lines = str(main).splitlines()
    assert lines[:3] == [
        "data x: float32[x.shape[0], 2]  # stop_gradient",
        "parameter w: float32[2]",
        "%mul: float32[x.shape[0], 2] = mul.Tensor(x, w)",
    ]
    assert lines[-1].startswith("w@GRAD: float32[2] = ")


def test_a_buffer_that_the_program_writes_is_real_outside_it_and_new_inside(main, startup):
    norm = nn.BatchNorm1d(1)
    x = static.data("x", [None, 1])
    norm(x)
    doubled = norm.running_mean * 2
    norm(x)
    assert not any(isinstance(value, static.Variable) for value in [doubled, *norm.state_dict().values()])
    used = doubled + x.sum() * 0
    startup.run()
    assert main.run({"x": torch.ones(2, 1)}, used)[0].item() == pytest.approx(0.2)
    assert norm.running_mean.item() == pytest.approx(0.19)


@pytest.mark.parametrize("freeze", [False, True])
def test_an_embedding_with_max_norm_trains_as_it_does_eagerly(freeze, startup):
    table = nn.Embedding.from_pretrained(3 * torch.randn(4, 2), freeze, max_norm=1)
    twin = copy.deepcopy(model := nn.Sequential(table, nn.Linear(2, 1)))
    with static.program_guard(main := static.Program(), startup):
        loss = model(static.data("rows", [None], "int64")).square().sum()
        static.minimize(loss, torch.optim.SGD(model.parameters(), 0.1))
    startup.run()
    eager = torch.optim.SGD(twin.parameters(), 0.1)
    for rows in ([0, 0, 2], [1], [2, 1]):
        main.run({"rows": rows})
        eager.zero_grad()
        twin(torch.tensor(rows)).square().sum().backward()
        eager.step()
        torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_batch_norm_refuses_a_batch_of_one(main, startup):
    y = nn.BatchNorm1d(2)(static.data("x", [None, 2]))
    startup.run()
    with pytest.raises(ValueError, match=r"With x of shape \[1, 2\], .*batch_norm"):
        main.run({"x": torch.ones(1, 2)}, y)


def test_only_torchs_own_modules_may_compare_free_sizes(startup):
    model = nn.Transformer(4, 2, 1, 1, 4, dropout=0, batch_first=True)
    with static.program_guard(main := static.Program(), startup):
        y = model(source := static.data("source", [None, 3, 4]), static.data("target", [None, 2, 4]))
        with pytest.raises(TypeError, match="needed as a Python value"):
            nn.Sequential(Around(lambda m, x: x if x.shape[0] > 3 else -x))(source.view(-1, 6))
    startup.run()
    feed = {"source": torch.randn(5, 3, 4), "target": torch.randn(5, 2, 4)}
    torch.testing.assert_close(main.run(feed, y)[0], model(*feed.values()))
    with pytest.raises(ValueError, match="feed target has shape"):
        main.run(feed | {"target": torch.ones(1, 2, 4)}, y)


def test_an_lstms_last_states_have_their_eager_shape(startup):
    model, point = nn.LSTM(3, 4).double(), torch.randn(2, 5, 3, dtype=torch.float64)
    with static.program_guard(main := static.Program(), startup):
        states = model(static.data("x", [2, None, 3], "float64"))[1]
    startup.run()
    torch.testing.assert_close(main.run({"x": point}, list(states)), list(model(point)[1]))
