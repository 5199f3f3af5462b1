"""Each effect of recorded code acts on every run as it does eagerly, or is refused without a trace."""

import copy
import random
import types

import numpy as np
import program_steps
import pytest
import torch
from torch import distributions, nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune


class Holder(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.w = nn.Parameter(torch.randn(3))
        self.register_buffer("b", torch.randn(3))
        self.h, self.pair, self.none = torch.randn(3), (torch.randn(3), torch.randn(3)), None
        self.items, self.table = [torch.randn(3)], {"h": torch.randn(3), "n": 0}
        self.box, self.count = types.SimpleNamespace(h=torch.randn(3), n=0), 0
        self.generator, self.rng = torch.Generator().manual_seed(1), np.random.default_rng(0)

    def forward(self, x):
        return self.function(self, x)


def check(function, where="forward", **more):
    body = (lambda m, x: m(x)) if where == "forward" else function
    feeds = [(torch.randn(3, requires_grad=True),) for _ in range(3)]
    return program_steps.compare(lambda: Holder(function), body, feeds, **more)


def through_a_slice(m, x):
    noise = torch.zeros(3)
    noise[:2].normal_()
    return x * noise


def in_another_order(m, x):
    first, second = torch.randn(3), torch.rand(3)
    return functional.dropout(x) * second + first


def written_after_it_is_read(m, x):
    constant, noise = torch.ones(3), torch.randn(3)
    early = m.w + constant + noise
    y = x + constant
    constant.mul_(3), noise.zero_()
    return y + early + x * constant + noise


def filled_from_a_parameter(m, x):
    grid = torch.zeros(2, 3)
    grid[0] = m.w
    grid.t()[1:, 1].add_(m.b[:2])
    return grid * x


def frozen_part(m, x):
    with torch.no_grad():
        scale = m.w.norm()
    return x * m.w / scale + m.w.data.exp() + m.w.detach()[0]


def assigning(name, value):
    def function(m, x):
        setattr(m, name, value(m, x))
        return x * m.w

    return function


def in_containers(m, x):
    m.items[0] = m.items[0] + x.detach()
    m.table["h"] = m.table["h"] * x.detach()
    m.box.h = m.box.h - m.w.detach()
    return x * m.items[0] + m.table["h"] * m.w + m.box.h


def augmented(m, x):
    m.b += x.detach()
    m.h += x.detach()
    return x * m.b * m.h


def with_a_distribution(m, x):
    m.last = distributions.Normal(x * m.w, 1.0, validate_args=False)
    return m.last.rsample()


def layer_drop(rate):
    return lambda m, x: x if torch.rand([]) < rate else functional.dropout(x * m.w)


def scripted(m, x):
    noisy = torch.jit.CompilationUnit("def noisy(x):\n    return x.exp() + torch.randn(3)\n").noisy
    return noisy(x) * noisy(m.w)


SAME = {
    "beta": lambda m, x: x * distributions.Beta(0.4, 0.4).sample(),
    "gamma": lambda m, x: x * distributions.Gamma(2.0, 2.0).sample(),
    "dirichlet": lambda m, x: x * distributions.Dirichlet(torch.ones(3)).sample(),
    "dropout2d of a constant": lambda m, x: x * functional.dropout2d(torch.ones(1, 3, 1, 1)).view(3),
    "gumbel of a constant": lambda m, x: x * functional.gumbel_softmax(torch.zeros(3)),
    "nn.init": lambda m, x: x * nn.init.normal_(torch.empty(3)),
    "out=": lambda m, x: x * torch.randn(3, out=torch.empty(3)),
    "a permutation": lambda m, x: x[torch.randperm(3)] * m.w[torch.randint(3, (3,))],
    "the legacy constructor": lambda m, x: x * torch.autograd.Variable(torch.FloatTensor(3).uniform_()),
    "through a slice": through_a_slice,
    "in another order": in_another_order,
    "a generator": lambda m, x: torch.bernoulli(x.sigmoid(), generator=m.generator) * m.w,
    "a generator and no data": lambda m, x: x * torch.randn(3, generator=m.generator),
    "a generator in place": lambda m, x: x * torch.empty_like(x).uniform_(generator=m.generator),
    "a positional generator": lambda m, x: x * torch.poisson(m.b.abs(), m.generator),
    "TorchScript": scripted,
    "written after it is read": written_after_it_is_read,
    "filled from a parameter": filled_from_a_parameter,
    "no_grad, data and detach": frozen_part,
    "views of a parameter": lambda m, x: x * m.w.view(3, 1).t().chunk(3, 1)[1],
    "an attribute": assigning("h", lambda m, x: (m.h + x).detach()),
    "an attribute without data": assigning("h", lambda m, x: m.h * 2),
    "a buffer": assigning("b", lambda m, x: m.b + x.detach()),
    "a tuple": assigning("pair", lambda m, x: (m.pair[1], m.pair[0] + x.detach())),
    "a result that is only kept": assigning("none", lambda m, x: [x * 2, {"w": m.w + x}]),
    "a new attribute": assigning("new", lambda m, x: x * 2),
    "containers": in_containers,
    "augmented assignments": augmented,
    "an object": with_a_distribution,
    "a write after a read": lambda m, x: (x * (m.b * 2) + m.h.exp(), m.b.add_(x.detach()), m.h.copy_(m.b))[0],
}
ONLY_IN_FORWARD = {
    "LayerDrop that is off": layer_drop(0),
    "a counter in a buffer": lambda m, x: x * m.b.add_(1),
    "a write through data and a view": lambda m, x: (m.w.data[1:].mul_(0.5), x * m.w)[1],
    "a draw into a buffer": lambda m, x: x * m.b.normal_(),
    "a draw into an attribute": lambda m, x: x * m.h.uniform_(),
    "a flag": assigning("called", lambda m, x: True),
}
OUTSIDE_FORWARD = (
    "nn.init",
    "out=",
    "through a slice",
    "a generator",
    "an attribute",
    "item",
    "Python's random",
)


def everywhere(names):
    """Each case in a module's forward, and in the guard's own code."""
    guard = [pytest.param(x, "guard", marks=() if x in OUTSIDE_FORWARD else pytest.mark.deep) for x in names]
    return pytest.mark.parametrize(("name", "where"), [*((x, "forward") for x in names), *guard])


@everywhere(SAME)
def test_it_acts_on_every_run(name, where):
    check(SAME[name], where)


@pytest.mark.parametrize("name", ONLY_IN_FORWARD)
def test_in_a_forward_it_acts_on_every_run(name):
    check(ONLY_IN_FORWARD[name])


def test_a_deep_copy_and_a_view_reshaped_in_place_follow_their_parameter():
    check(lambda m, x: x * m.w * copy.deepcopy(m.w.detach()) + m.w.data[None].squeeze_(0), "guard")


def seeded(m, x):
    torch.manual_seed(0)
    return functional.dropout(x)


def drawn_twice(m, x):
    state = torch.get_rng_state()
    y = functional.dropout(x)
    torch.set_rng_state(state)
    return y + functional.dropout(x)


def with_a_hook(m, x):
    (scaled := m.w * 2).register_hook(torch.neg)
    return x * scaled


def setting(container, key):
    def function(m, x):
        container(m)[key] += 1
        return x * m.w

    return function


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: -grad)


NUMBERS, CHANGED = "numbers of", "read and then changed"
REFUSED = {
    "LayerDrop": (layer_drop(0.5), "numbers of a random draw"),
    "a random length": (lambda m, x: x[: torch.randint(1, 3, ())], NUMBERS),
    "a random mask": (lambda m, x: x * len(torch.ones(3)[torch.rand(3) < 0.5]), NUMBERS),
    "Python's random": (lambda m, x: x * random.random(), "drawn from random"),
    "a random choice": (lambda m, x: random.choice([x * 2, x * 3]), "drawn from random"),
    "NumPy's random": (lambda m, x: x * torch.tensor(np.random.rand(3)), "drawn from numpy.random"),
    "a NumPy generator": (lambda m, x: x * m.rng.random(), "drawn from a Generator"),
    "a seed": (seeded, "seed or state was set"),
    "a state": (drawn_twice, "seed or state was set"),
    "a new generator": (lambda m, x: x * torch.rand(3, generator=torch.Generator()), "made while recording"),
    "a generator's seed": (lambda m, x: x * torch.rand(3, generator=m.generator.manual_seed(1)), "seed"),
    "item": (lambda m, x: x * m.w.sum().item(), NUMBERS),
    "bool": (lambda m, x: x if m.b[0] > 0 else -x, NUMBERS),
    "float of an attribute": (lambda m, x: x * float(m.h[0]), NUMBERS),
    "tolist": (lambda m, x: x * m.b.tolist()[0], NUMBERS),
    "numpy": (lambda m, x: x * float(m.w.detach().numpy()[0]), NUMBERS),
    "a list of elements": (lambda m, x: x * torch.tensor([m.b[0], m.b[1], 1.0]), NUMBERS),
    "a list of variables": (lambda m, x: torch.tensor([x[0], x[1]]), NUMBERS),
    "a tensor as a scalar": (lambda m, x: x * torch.full((3,), m.b[0]), NUMBERS),
    "equal": (lambda m, x: x * torch.equal(m.b, m.h), NUMBERS),
    "a counter": (assigning("count", lambda m, x: m.count + 1), CHANGED),
    "a counter in a dict": (setting(lambda m: m.table, "n"), CHANGED),
    "a counter in an object": (setting(lambda m: vars(m.box), "n"), CHANGED),
    "state that starts as None": (assigning("none", lambda m, x: x if m.none is None else m.none), CHANGED),
    "state that grows": (assigning("h", lambda m, x: torch.cat([m.h, x])), CHANGED),
    "a list that grows": (lambda m, x: m.items.append(x) or x, "grows or shrinks"),
    "new data": (lambda m, x: setattr(m.w, "data", m.w.data * 2) or x * m.w, "data"),
    "a hook on a tensor": (with_a_hook, "hook"),
    "a hook on a node": (lambda m, x: (y := x * m.w, y.grad_fn.register_prehook(print))[0], "grad_fn"),
    "a custom function": (lambda m, x: x * (Reversed.apply(m.w) * 2), "ReversedBackward"),
    "autograd": (lambda m, x: x * torch.autograd.grad(m.w.square().sum(), m.w)[0], "gradients"),
}


@everywhere(REFUSED)
def test_it_is_refused_and_nothing_has_changed(name, where):
    function, message = REFUSED[name]

    def with_other_effects(m, x):
        m.kept, m.pair = x * torch.randn(3), m.pair[::-1]
        m.b.add_(x.detach())
        return function(m, x)

    with pytest.raises(program_steps.Refused, match=message):
        check(with_other_effects, where)


@pytest.mark.parametrize(
    "write",
    [lambda m: m.b.add_(1), lambda m: m.b.zero_(), lambda m: m.w.data[0].zero_(), lambda m: m.h.mul_(2)],
)
def test_a_write_that_could_mean_once_or_on_every_run_is_refused(write):
    with pytest.raises(program_steps.Refused, match="once or on every run"):
        check(lambda m, x: (write(m), x * m.w * m.b)[1], "guard")


@torch.no_grad()
def average(m):
    m.w.clamp_(-0.5, 0.5)
    m.b.mul_(0.9).add_(m.w, alpha=0.1)


@pytest.mark.parametrize(
    "after",
    [
        average,
        lambda m: m.h.lerp_(m.w.detach(), 0.5),
        lambda m: m.w.data[1:].add_(torch.randn(2) * m.w.data[0]),
    ],
)
def test_a_write_after_minimize_follows_the_step(after):
    check(lambda m, x: x * m.w + m.b, after=after)


def scaled_gradient(linear):
    def triple(bias):
        bias.grad.mul_(3)

    linear.weight.register_hook(lambda grad: grad * torch.tensor([1.0, 0.0, 2.0]))
    linear.bias.register_post_accumulate_grad_hook(triple)


def keep_output(module, inputs, output):
    module.kept = output.detach()


DRESSED = {
    "weight_norm": parametrizations.weight_norm,
    "the old weight_norm": nn.utils.weight_norm,
    "the old spectral_norm": nn.utils.spectral_norm,
    "orthogonal": lambda x: parametrizations.orthogonal(x, orthogonal_map="cayley"),
    "pruning": lambda x: prune.l1_unstructured(x, "weight", 0.5),
    "a forward hook": lambda x: x.register_forward_hook(lambda m, given, y: y * m.bias + torch.rand(3)),
    "a forward pre-hook": lambda x: x.register_forward_pre_hook(lambda m, given: given[0].tanh()),
    "a hook that keeps the output": lambda x: x.register_forward_hook(keep_output),
    "hooks on parameters": scaled_gradient,
}


def check_linear(dress, **more):
    def make():
        dress(linear := nn.Linear(3, 3))
        return linear

    return program_steps.compare(make, lambda m, x: m(x), [(torch.randn(2, 3),) for _ in range(3)], **more)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", DRESSED)
def test_hooks_and_parametrizations_act_on_every_run(name):
    check_linear(DRESSED[name])


def test_a_parameters_hook_acts_when_it_is_registered_after_recording():
    check_linear(lambda x: None, between=scaled_gradient)


def counting(linear):
    calls = 0

    def hook(*_):
        nonlocal calls
        calls += 1

    linear.register_forward_hook(hook)


def logging(linear):
    seen = []
    linear.register_forward_hook(lambda m, given, y: seen.append(y))


@pytest.mark.parametrize(
    ("dress", "message"),
    [
        (counting, "calls is read and then changed"),
        (logging, "seen grows"),
        (lambda x: x.register_full_backward_hook(lambda *_: None), "backward hook on Linear"),
        (lambda x: x.register_full_backward_pre_hook(lambda *_: None), "backward hook on Linear"),
        (lambda x: x.register_backward_hook(lambda *_: None), "backward hook on Linear"),
        (lambda x: x.add_module("lazy", nn.LazyLinear(2)), "no shape yet"),
    ],
)
def test_a_hook_that_runs_would_not_repeat_is_refused(dress, message):
    with pytest.raises(program_steps.Refused, match=message):
        check_linear(dress)


def test_a_tensor_that_is_assigned_between_runs_is_used_and_left_alone():
    start = torch.ones(3)

    def reset(m):
        m.h, m.b, m.items[0] = start, start * 2, start * 3

    check(lambda m, x: SAME["an attribute"](m, x) * m.h * m.b * m.items[0], between=reset)
    assert start.tolist() == [1, 1, 1]
