"""Back ends know no optimizer by name, so they must lower any rule, and not just the built-in ones."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from truestep.impl.compiler import graph
from truestep.impl.optim.base import RuleOptimizer
from truestep.impl.optim.options import KINDS
from truestep.verify.optim.subject import FLAGS

OPTIONS = {"lr": 0.5, "rho": 0.25}


def optimizer_for(rule, params, backend):
    class Made(RuleOptimizer):
        _rule = rule
        _kinds = {name: KINDS[name] for name in OPTIONS}  # noqa: RUF012
        _interpret_triton = backend == "fused-triton"

    return Made(params, {"foreach": None, "fused": None, "differentiable": False} | OPTIONS | FLAGS[backend])


def assert_lowers(rule, backend):
    """Compares with the rule called on NumPy arrays. Small whole numbers and halves keep all of it exact."""
    rng = np.random.default_rng(0)
    counts = [2, 1]
    starts = [
        {key: rng.integers(-3, 4, 101).astype(float) for key in ("param", "grad", "a", "b")} for _ in counts
    ]
    params = [torch.tensor(start["param"]) for start in starts]
    optimizer = optimizer_for(rule, params, backend)
    for weight, start, count in zip(params, starts, counts, strict=True):
        weight.grad = torch.tensor(start["grad"])
        optimizer.state[weight] = {"step": count - 1, **{key: torch.tensor(start[key]) for key in "ab"}}
    optimizer.step()
    for weight, start, count in zip(params, starts, counts, strict=True):
        h = type("Options", (), OPTIONS | {"step": count})
        expected = start | rule(start["param"], start["grad"], start, h)
        seen = {"param": weight, "grad": weight.grad, **optimizer.state[weight]}
        assert {key: seen[key].tolist() for key in expected} == {k: x.tolist() for k, x in expected.items()}


def maximum(a, b):
    return graph.maximum(a, b) if isinstance(a, graph.Node) else np.maximum(a, b)


def swaps_its_state(param, grad, state, h):
    return {"a": state["b"], "b": state["a"], "param": param - grad}


def keeps_the_old_parameter_and_gradient(param, grad, state, h):
    return {"a": param, "b": grad, "param": state["a"] + state["b"]}


def returns_one_value_twice(param, grad, state, h):
    both = state["a"] * grad
    return {"a": both, "b": both, "param": both}


def reads_state_after_replacing_it(param, grad, state, h):
    return {"a": state["a"] + grad, "param": param - state["a"] * h.step}


def chooses(param, grad, state, h):
    choose = graph.where if isinstance(param, graph.Node) else np.where
    return {
        "a": choose(grad > state["a"], param, h.lr) + (state["b"] == grad),
        "b": choose(h.step >= 2, state["b"], -grad) * choose(grad != 0, 1, h.rho),
        "param": choose(param <= 0, abs(grad), param**2),
    }


def starts_with_scalars(param, grad, state, h):
    return {"a": 1 - state["a"], "b": h.lr / (0 * grad + 4), "param": maximum(param, h.rho) - h.step * grad}


def needs_old_values_after_several_divisions(param, grad, state, h):
    """The C kernel stores both states a few turns of its loop before it steps the parameter."""
    choose = graph.where if isinstance(param, graph.Node) else np.where
    negative = grad < 0
    half = choose(negative, grad, 1) / (0 * param + 2)
    late = half / h.lr / h.rho
    return {"a": grad, "b": half, "param": choose(negative, late, state["a"]) + state["b"] * (late + half)}


def uses_the_languages_words(param, grad, state, h):
    double = grad + grad
    mask = double * h.lr
    i = mask - double
    return {"param": param + i * i + mask}


def uses_the_templates_words(param, grad, state, h):
    splat = grad + state["a"]
    choose = splat * h.lr
    row = maximum(choose, splat)
    tl = row - choose
    INLINE = tl + tl
    return {"param": param + maximum(tl, INLINE * row)}


@pytest.mark.parametrize(
    "rule",
    [
        swaps_its_state,
        keeps_the_old_parameter_and_gradient,
        returns_one_value_twice,
        reads_state_after_replacing_it,
        chooses,
        starts_with_scalars,
        needs_old_values_after_several_divisions,
        uses_the_languages_words,
        uses_the_templates_words,
    ],
)
def test_an_awkward_rule(rule, backend):
    assert_lowers(rule, backend)


OPERATIONS = [
    lambda x, y, z, s: x + y,
    lambda x, y, z, s: x - y,
    lambda x, y, z, s: x * y,
    lambda x, y, z, s: -x,
    lambda x, y, z, s: x * s,
    lambda x, y, z, s: s - x,
    lambda x, y, z, s: x / s,
    lambda x, y, z, s: x + s * y,
    lambda x, y, z, s: x - s * y * z,
    lambda x, y, z, s: x - s * y / (0 * z + 2),
    lambda x, y, z, s: s * x + (1 - s) * y,
    lambda x, y, z, s: maximum(x, y),
    lambda x, y, z, s: abs(x),
    lambda x, y, z, s: (x < y) * z,
    lambda x, y, z, s: x + s * (y - x),
]
back = st.integers(0, 7)


@pytest.mark.parametrize(
    ("backend", "examples"),
    [
        *{"foreach": 100, "loop": 20, "fused-cpu": 5, "fused-triton": 5}.items(),
        *(
            pytest.param(*x, marks=pytest.mark.deep)
            for x in {"foreach": 400, "loop": 50, "fused-cpu": 15, "fused-triton": 15}.items()
        ),
    ],
)
def test_a_drawn_rule(backend, examples):
    if backend == "fused-triton":
        pytest.importorskip("triton")

    @settings(max_examples=examples, derandomize=True, deadline=None, database=None)
    @given(
        st.lists(
            st.tuples(st.sampled_from(OPERATIONS), back, back, back, st.sampled_from(["lr", "rho", "step"])),
            min_size=2,
            max_size=6,
        ),
        st.fixed_dictionaries({"a": back, "b": back, "param": back}),
    )
    def check(steps, outputs):
        def rule(param, grad, state, h):
            values = [param, grad, state["a"], state["b"]]
            for operation, *operands, scalar in steps:
                values.insert(0, operation(*(values[i % len(values)] for i in operands), getattr(h, scalar)))
            return {key: values[i % len(values)] for key, i in outputs.items()}

        assert_lowers(rule, backend)

    check()


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (lambda p, g, state, h: {"param": p if g else -p}, TypeError, "cannot branch on a tensor's elements"),
        (lambda p, g, state, h: {"param": p.median()}, TypeError, "cannot use median"),
        (lambda p, g, state, h: {"param": torch.erf(p)}, TypeError, "cannot use erf"),
        (lambda p, g, state, h: {"param": p.add_(g)}, TypeError, "cannot use add_"),
        (lambda p, g, state, h: {"param": p, "grad": p}, TypeError, "cannot change 'grad'"),
        (lambda p, g, state, h: {"param": p * h.gamma}, AttributeError, "option 'gamma'"),
        (lambda p, g, state, h: {"a": p}, TypeError, "must return tensors"),
    ],
)
def test_a_rule_that_cannot_be_lowered_is_refused_by_name(rule, error, message, param):
    with pytest.raises(error, match=message):
        optimizer_for(rule, [param()], "loop").step()
