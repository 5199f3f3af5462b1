"""State that a forward or a hook keeps in Python, wherever it is, and changes to it between runs."""

import itertools
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing._internal.distributed import fake_pg

from truestep.impl import static


class Calls(nn.Module):
    def __init__(self, function, **attributes):
        super().__init__()
        self.function, self.w = function, nn.Parameter(torch.ones(1))
        vars(self).update(attributes)

    def forward(self, x, *more):
        return self.function(self, x, *more)


def build(body, shape=(1,)):
    """The program, and a function that runs it and returns the result as a list."""
    with static.program_guard(main := static.Program(), startup := static.Program()):
        y = body(static.data("x", shape))
    startup.run()
    return main, lambda x=(1.0,): main.run({"x": x}, y)[0].tolist()


class Slots:
    __slots__ = ("n",)


def with_count(holder):
    holder.n = 0
    return holder


def count_in_held(m, x):
    m.held.n += 1
    return x * m.held.n


@pytest.mark.parametrize(
    "make",
    [Slots, lambda: type("Settings", (), {}), lambda: types.ModuleType("settings"), lambda: lambda: None],
    ids=["a slot", "a class", "a Python module", "a function"],
)
def test_a_counter_in_any_object_is_refused_and_undone(make):
    model = Calls(count_in_held, held=with_count(make()))
    with pytest.raises(
        NotImplementedError, match=r"\.n is read and then changed while recording, from 0 to 1"
    ):
        build(model)
    assert model.held.n == 0


def test_a_counter_of_the_modules_class_is_refused_and_undone():
    class Counted(nn.Module):
        calls = 0

        def forward(self, x):
            type(self).calls += 1
            return x

    with pytest.raises(NotImplementedError, match=r"Counted\.calls is read and then changed"):
        build(Counted())
    assert Counted.calls == 0


def test_a_counter_in_an_argument_is_refused_unless_the_guard_has_made_that():
    def count(m, x, state):
        state.n += 1
        return x * state.n

    model, state = Calls(count), types.SimpleNamespace(n=0)
    with pytest.raises(NotImplementedError, match="given to Calls"):
        build(lambda x: model(x, state))
    _, run = build(lambda x: model(model(x, own := types.SimpleNamespace(n=1)), own))
    assert (state.n, run(), run()) == (0, [6], [6])


@pytest.mark.parametrize(
    ("make", "inner"),
    [
        (lambda: np.zeros(1), lambda held: held),
        (lambda: [[[[[[[[0]]]]]]]], lambda held: held[0][0][0][0][0][0][0]),
        (lambda: [[0] for _ in range(2000)], lambda held: held[-1]),
    ],
    ids=["an array", "deep", "long"],
)
def test_a_counter_in_any_container_is_refused_and_undone(make, inner):
    def count(m, x):
        inner(m.held)[0] += 1
        return x

    model = Calls(count, held=make())
    with pytest.raises(NotImplementedError, match="read and then changed"):
        build(model)
    assert inner(model.held)[0] == 0


def test_an_iterator_is_refused_before_it_advances():
    model = Calls(lambda m, x: x * next(m.steps), steps=itertools.count())
    with pytest.raises(NotImplementedError, match=r"the iterator calls\.steps"):
        build(model)
    assert next(model.steps) == 0


@pytest.mark.parametrize("make", [np.random.default_rng, random.Random, random.SystemRandom])
def test_a_draw_from_an_unseeded_generator_is_refused(make):
    with pytest.raises(NotImplementedError, match="drawn from a new generator"):
        build(Calls(lambda m, x: x * make().random()))


def test_state_that_is_assigned_through_vars_carries_over():
    def add(m, x):
        vars(m)["h"] = vars(m)["h"] + x
        return vars(m)["h"]

    model = Calls(add, h=torch.zeros(1))
    _, run = build(model)
    assert (run(), run(), run(), model.h.tolist()) == ([1], [2], [3], [3])


def test_state_in_an_object_that_is_no_module_carries_over():
    class Total:
        def __init__(self):
            self.value = torch.zeros(1)

        def add(self, x):
            self.value = self.value * 2 + x
            return self.value

    total = Total()
    _, run = build(total.add)
    assert (run(), run(), run(), total.value.tolist()) == ([1], [3], [7], [7])


def test_state_in_a_functions_variable_carries_over():
    def add(x):
        nonlocal total
        total = total + x
        return total

    total = torch.zeros(1)
    _, run = build(add)
    assert (run(), run(), total.tolist()) == ([1], [2], [2])


def test_a_counter_is_refused_when_forward_is_called_directly():
    def count(m, x):
        calls[0] += 1
        return x

    calls = [0]
    with pytest.raises(NotImplementedError, match="read and then changed"):
        build(Calls(count).forward)
    assert calls == [0]


def test_outside_a_guard_only_torchs_stateless_layers_can_be_called():
    with static.program_guard(main := static.Program()):
        x = static.data("x", [2, 1])
    assert main.run({x: [[-1], [1]]}, nn.Sequential(nn.ReLU())(x))[0].tolist() == [[0], [1]]
    for model in (Calls(lambda m, x: x * torch.rand(1)), nn.BatchNorm1d(1)):
        with pytest.raises(NotImplementedError, match="is called outside program_guard"):
            model(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_is_refused():
    with pytest.raises(NotImplementedError, match="Record the Python module"):
        build(torch.jit.script(nn.Linear(1, 1)))


def test_distributed_data_parallel_is_refused():
    torch.distributed.init_process_group("fake", store=fake_pg.FakeStore(), rank=0, world_size=2)
    try:
        with pytest.raises(NotImplementedError, match="would not average the gradients"):
            build(nn.parallel.DistributedDataParallel(nn.Linear(1, 1), init_sync=False))
    finally:
        torch.distributed.destroy_process_group()


def test_a_feed_may_be_drawn_in_python_once_the_program_is_built():
    with static.program_guard(main := static.Program()):
        y, feed = -static.data("x", [2], "float64"), np.random.rand(2)
    assert main.run({"x": feed}, y)[0].tolist() == list(-feed)


def test_a_recurrent_layer_may_be_moved_to_its_own_device():
    model = nn.RNN(1, 1)
    _, run = build(lambda x: model(x)[0].sum(), [1, 1])
    right = model.to("cpu")(torch.ones(1, 1))[0].item()
    assert run([[1.0]]) == pytest.approx(right)


def test_a_list_that_the_guard_makes_starts_afresh_on_each_run():
    start = torch.zeros(1)

    def unrolled(x):
        states = [start]
        states[0] = states[0] + x
        return states[0]

    _, run = build(unrolled)
    assert (run(), run()) == ([1], [1])


def test_a_forward_may_slice_its_layers_and_assign_to_a_module_that_it_makes():
    model = Calls(lambda m, x: nn.Sequential(*m.layers[:1]).eval()(x))
    model.layers = nn.ModuleList([nn.Linear(1, 1).eval(), nn.Linear(1, 1)])
    assert build(model)[1]() == model.layers[0](torch.ones(1)).tolist()


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda m, x: x * torch.randn(1, requires_grad=True), NotImplementedError, "from a draw"),
        (lambda m, x: x if m.w.grad is None else -x, TypeError, r"\.grad of calls\.w"),
    ],
)
def test_a_forward_that_makes_a_parameter_or_reads_a_grad_is_refused(function, error, message):
    with pytest.raises(error, match=message):
        build(Calls(function))


@pytest.mark.parametrize(
    "use", [lambda own: nn.utils.clip_grad_norm_(own, 1), lambda own: torch.optim.SGD(own).step()]
)
def test_clipping_or_stepping_while_recording_is_refused(use, main):
    static.append_backward(nn.Linear(1, 1)(static.data("x", [1])))
    with pytest.raises(TypeError, match="step pre-hook"):
        use(main.parameters())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda m: setattr(m, "scale", 3),
            "calls.scale has changed since the program was recorded, from 2 to 3",
        ),
        (lambda m: setattr(m.settings, "shift", 3), r"settings\.shift has changed"),
        (lambda m: m.table.fill(3), r"calls\.table has changed"),
        (lambda m: m.register_forward_hook(lambda *_: None), "_forward_hooks has changed"),
        (lambda m: m.register_full_backward_hook(lambda *_: None), "_backward_hooks has changed"),
        (lambda m: m.eval(), r"Call train\(\) before the run"),
    ],
)
def test_a_run_refuses_a_change_to_what_was_read_in_python(change, message):
    def function(m, x):
        return x * m.scale * m.training + m.settings.shift + m.table[0]

    model = Calls(function, scale=2, settings=types.SimpleNamespace(shift=1, log=[]), table=np.ones(1))
    _, run = build(model)
    model.settings.log.append("which the forward does not read")
    assert run() == [4]
    change(model)
    with pytest.raises(RuntimeError, match=message):
        run()


def test_with_a_program_for_each_mode_both_run_in_either():
    model = Calls(lambda m, x: x * 2 if m.training else x)
    runs = [build(model.train(mode))[1] for mode in (True, False)]
    assert [(model.train(mode), run())[1] for mode in (True, False) for run in runs] == [[2], [1]] * 2


def test_a_hook_that_only_prints_is_called_by_each_run(capsys):
    model = nn.Sequential(Calls(lambda m, x: x * 2), nn.ReLU(inplace=True))
    model[0].register_forward_hook(lambda m, given, y: print(given[0], y))
    main, run = build(model)
    capsys.readouterr()
    assert (run([-1.0]), run([2.0])) == ([0], [4])
    assert capsys.readouterr().out == "tensor([-1.]) tensor([-2.])\ntensor([2.]) tensor([4.])\n"
    assert "call a hook of sequential.0" in str(main)


def test_what_a_hook_keeps_can_be_computed_with_and_each_run_keeps_it_again():
    class Keep:
        output = None

        def __call__(self, module, given, y):
            self.output = y

    def keep(module, given, y):
        nonlocal kept
        kept = table["y"] = y

    model, hook, kept, table = Calls(lambda m, x: x * 2), Keep(), None, {}
    model.register_forward_hook(hook), model.register_forward_hook(keep)
    _, run = build(lambda x: model(x) + hook.output + kept + table["y"])
    for x in (1.0, 2.0):
        assert (run([x]), hook.output.item(), kept.item(), table["y"].item()) == ([8 * x], *[2 * x] * 3)


def test_a_dict_that_a_hook_stores_into_and_the_forward_reads_carries_over():
    def keep(module, given, y):
        table["y"] = y

    model, table = Calls(lambda m, x: x + table["y"]), {"y": torch.zeros(1)}
    model.register_forward_hook(keep)
    _, run = build(model)
    assert (run(), run(), run()) == ([1], [2], [3])


@pytest.mark.parametrize(
    "question",
    [
        lambda x: x.shape[0] == 0,
        lambda x: x.size(0) > 0,
        lambda x: x.numel() < 1,
        lambda x: x.shape[0] * 1.0 > 0,
        lambda x: x.shape[0],
    ],
)
def test_a_branch_on_whether_a_free_size_is_zero_is_refused(question):
    with pytest.raises(TypeError, match=r"x\.shape\[0\]"):
        build(lambda x: x if question(x) else -x, [None])


def test_an_assertion_that_a_free_size_is_positive_is_checked_by_each_run():
    def checked(x):
        assert x.shape[0] > 0
        return x if x.shape[0] != 0 else -x

    _, run = build(checked, [None])
    assert run() == [1]
    with pytest.raises(ValueError, match=r"x\.shape\[0\] is 0"):
        run([])


@pytest.mark.parametrize("on_class", [False, True])
def test_a_run_refuses_a_forward_that_was_replaced(on_class):
    class Doubles(nn.Module):
        def forward(self, x):
            return x * 2

    _, run = build(model := Doubles())
    assert run() == [2]
    (Doubles if on_class else model).forward = lambda *args: args[-1] * 3
    with pytest.raises(RuntimeError, match=r"\.forward has changed"):
        run()


def test_entries_of_a_list_that_start_as_one_tensor_are_refused_before_any_run():
    def forward(m, x):
        m.states[0] = m.states[0] + x
        return m.states[0] + m.states[1]

    with pytest.raises(NotImplementedError, match="Give each its own"):
        build(Calls(forward, states=[torch.zeros(1)] * 2))
