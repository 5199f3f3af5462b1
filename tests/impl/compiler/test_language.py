"""A rule computes what the same Python does on real tensors and numbers."""

import builtins
import functools
import math
import random
import sys
from math import cos as imported_cos
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from truestep.impl import optim
from truestep.impl.runtime import triton_runtime

FLAGS = ["loop", "foreach", "differentiable", "capturable", "fused", "triton"]
FEW_FLAGS = [x if x in ("loop", "capturable") else pytest.param(x, marks=pytest.mark.deep) for x in FLAGS]


@pytest.fixture(autouse=True)
def _interpreted(monkeypatch):
    """Compiling for the emulator would take seconds for each rule."""
    monkeypatch.setattr(triton_runtime, "emulator", None)


class RealState(dict):
    def __init__(self, like):
        self.like = like

    def __missing__(self, key):
        return torch.zeros_like(self.like)

    def get(self, key, start=None):
        return self[key] if key in self or start is None else self.setdefault(key, self[key] + start)

    def __getitem__(self, key):
        return super().get(key, torch.zeros_like(self.like))

    def scalar(self, key, start=0):
        return self.setdefault(key, torch.as_tensor(start, dtype=torch.float64))


def assert_runs_as_python(rule, flag="loop", *, steps=1, given=None, reference=None, **defaults):
    """Parameters of different sizes and step counts, one of them zeros, step together."""
    if flag == "triton":
        pytest.importorskip("triton")
    weights = [torch.randn(size, dtype=torch.float64) * scale for size, scale in ((67, 1), (5, 3), (9, 0))]
    flags = {} if flag == "loop" else {flag: True}
    optimizer = optim.from_rule(**defaults)(rule)(weights, **(given or {}), **flags)
    expected = [{"param": x.clone(), "count": 0, "state": RealState(x.clone())} for x in weights]
    for step in range(steps + 1):
        for place, (weight, own) in enumerate(zip(weights, expected, strict=True)):
            weight.grad = torch.randn_like(weight) if step or not place else None
            if weight.grad is not None:
                own["count"] += 1
                h = SimpleNamespace(**{**defaults, **(given or {})}, step=own["count"])
                new = (reference or rule)(own["param"], weight.grad, own["state"], h)
                own["param"] = new.pop("param")
                own["state"].update(new)
        optimizer.step()
    for weight, own in zip(weights, expected, strict=True):
        found = {"param": weight, **optimizer.state[weight]}
        for key, value in {"param": own["param"], **own["state"]}.items():
            wanted = value.to(found[key].dtype)
            torch.testing.assert_close(
                found[key], wanted, equal_nan=True, msg=lambda x, key=key: f"{key}: {x}"
            )


def listing(*values):
    return {f"value {i}": value for i, value in enumerate(values)}


def on_elements(p, g, state, h):
    mask, odd = g > 0, torch.where(g > 1, math.inf, torch.where(g < -1, g * 0 / (g * 0), g))
    return {"param": p.data.clone().detach()} | listing(
        p.add(g, alpha=h.lr).sub(g, alpha=2).mul(h.lr).div(g).neg(),
        torch.addcdiv(p, g, g.abs() + 1, value=-h.lr).addcmul(g, p).addcmul(g, g, value=0.5),
        g.reciprocal() + g.abs().rsqrt() + g**3 + g**-1 + g.abs() ** -0.5 + (+g),
        g.clamp_min(-h.lr).clamp_max(1) + torch.clip(g, max=0.2) + g.clamp(p, p + 1) + torch.relu(g),
        torch.max(p, g) - p.min(g) + torch.lerp(p, g, weight=h.lr),
        p.masked_fill(mask, 2) + p.where(mask, g) + torch.where(~mask, 1.0, g),
        (mask & (p > 0)).to(g.dtype) + 2 * (mask | (p > 0)).float() + 4 * (mask ^ (p < 0)).type_as(g),
        torch.logical_and(p, mask) * g + torch.logical_not(p) * p.bool().logical_or(mask),
        torch.zeros_like(odd) + torch.ones_like(odd) + torch.full_like(odd, h.lr),
        torch.copysign(p, g) + g.copysign(-1) + g.sgn() + (3 * g).floor() + g.ceil() + g.round() + g.frac(),
        odd.isfinite() + 2 * odd.isnan() + 4 * torch.isinf(odd),
        odd.nan_to_num(posinf=7) + torch.nan_to_num(-odd, 3.0, 4.0, 5.0),
        g.abs() ** 0.25 + g.abs().pow(h.lr) + torch.atan2(p, g) + torch.sigmoid(g),
        torch.tensor(2.0) * g - torch.tensor(1.0) / g + torch.maximum(torch.tensor(0.5), g),
    )


def functions_of_elements(p, g, state, h):
    return {"param": p} | listing(
        g.exp() + g.expm1() + torch.exp2(g) + h.lr**g,
        g.abs().log() + g.abs().log1p() + g.abs().log2() + g.abs().log10(),
        g.sin() + torch.cos(g) + g.tan() + g.atan() + g.tanh(),
    )


def cosine(step, period):
    return imported_cos(math.pi * step / period)


class Schedules:
    @staticmethod
    def root(step):
        return math.sqrt(step)

    def logarithm(self, step):
        return math.log(step + 1, 3)


SCHEDULES, HALF_TURN = Schedules(), functools.partial(cosine, period=2)


def on_numbers(p, g, state, h):
    step, lr = h.step, h.lr
    numbers = (
        math.sqrt(step) + math.log(step) + math.exp(-step) + math.pow(lr, step) + math.hypot(lr, step),
        math.sin(step) + math.tan(lr) + math.atan2(step, lr) + math.tanh(lr) + math.copysign(lr, -step),
        math.log2(step) + math.log10(step) + math.log1p(lr) + math.expm1(lr) + math.fabs(-lr),
        math.floor(-step / 2) + 3 * math.ceil(step / 3) + 9 * round(step / 2) + 27 * int(-step / 2),
        step % 2 + -step % 3 + step // 2 + 7 // step + 7 % step + sum(divmod(step, 2)) + float(step),
        min(1, step / 3) + max(step, 2, lr) + min([lr, step]) + abs(2 - step) + pow(lr, step) + pow(2, step),
        cosine(step, 5) + Schedules.root(step) + SCHEDULES.logarithm(step) + HALF_TURN(step),
        sum(math.sqrt(step + i) for i in range(2)) + (lambda: math.exp(lr))(),
        np.sqrt(step) + np.minimum(step, 2) + np.float32(2) * step + np.clip(step, 2, 3),
        (step in (1, 3))
        + 2 * isinstance(lr, torch.Tensor)
        + 4 * isinstance(g, torch.Tensor)
        + 8 * math.isfinite(lr),
    )
    return {"param": p} | listing(*(g * x for x in numbers))


def reducing(p, g, state, h):
    numbers = (
        g.sum() + g.mean() + g.amax() - g.amin() + torch.max(g) * g.min() + g.numel(),
        g.norm() + torch.norm(g, 1) + g.norm(p=math.inf) + g.norm(3) + g.norm(-math.inf) + p.norm(0),
        torch.linalg.vector_norm(g) + torch.linalg.vector_norm(g, ord=1) + torch.linalg.norm(g),
        g.std() + torch.var(g, correction=0) + g.var(unbiased=False) + torch.dot(p.view(-1), g.flatten()),
        (g > 2).any() + 2 * (p == 0).all() + torch.count_nonzero(p) + (g > 0).sum(),
        math.sqrt(g.square().mean().item()) + max(1.0, float(p.norm())) + g.sum() % 2 + g.norm().log(),
    )
    return {"param": p} | listing(*(g * x for x in numbers))


def keeping(p, g, state, h):
    anchor = state.get("anchor", p)
    first_norm, size = state.scalar("first_norm", g.norm()), 0.5 * state.scalar("size", 1) + g.abs().mean()
    buffer = g if (buffer := state.get("buffer")) is None else buffer * 0.5 + g
    new = {"anchor": anchor, "first_norm": first_norm, "size": size, "buffer": buffer}
    return new | {"param": p.lerp(anchor, 0.25) - buffer * first_norm / size}


def branching(p, g, state, h):
    slow, count = state.get("slow", p), state.scalar("count")
    if h.step == 1:
        return {"second": g * g, "param": p}
    new = {"second": state["second"].lerp(g * g, 0.5)}
    if h.step > 3:  # Neither the root nor the quotient has a value before.
        p = p - math.sqrt(h.step - 3) / (h.step - 2) * g / new["second"].sqrt()
    elif (norm := p.norm()) > 0 and h.lr > 0:
        p, new["count"] = p - g / norm, count + 1
    if not h.step % 2:
        p = new["slow"] = slow.lerp(p, 0.5)
    return new | {"param": p / max(1, p.abs().max())}


@pytest.mark.parametrize("flag", [*FLAGS[:-1], pytest.param("triton", marks=pytest.mark.deep)])
@pytest.mark.parametrize(("rule", "steps"), [(on_elements, 1), (reducing, 1), (keeping, 2), (branching, 5)])
def test_a_rule_runs_as_python(rule, steps, flag):
    assert_runs_as_python(rule, flag, steps=steps, lr=0.3)


@pytest.mark.parametrize("flag", FEW_FLAGS)
@pytest.mark.parametrize(("rule", "steps"), [(on_numbers, 4), (functions_of_elements, 1)])
def test_functions_run_as_python(rule, steps, flag):
    assert_runs_as_python(rule, flag, steps=steps, lr=0.3)


@pytest.mark.parametrize("flag", FEW_FLAGS)
def test_torchs_functions_take_numbers_anywhere(flag):
    def rule(p, g, state, h):
        warm = torch.minimum(h.step / h.warmup, 1.0) + torch.clamp(2, max=h.step) + torch.max(2, h.step)
        choice = torch.where(h.on, 1.0, 2.0) + torch.sqrt(4.0) + torch.tensor(h.step, device=p.device)
        return {"param": p + warm * torch.maximum(0.0, g) + choice * torch.atan2(1, g)}

    def reference(p, g, state, h):
        warm = min(h.step / h.warmup, 1) + min(2, h.step) + max(2, h.step)
        return {"param": p + warm * g.relu() + (3 + h.step) * torch.atan2(torch.ones_like(g), g)}

    assert_runs_as_python(rule, flag, steps=3, reference=reference, warmup=3, on=True)


CONDITIONS = [
    lambda x, h: h.step > 2,
    lambda x, h: h.step % 2,
    lambda x, h: h.lr > 0,
    lambda x, h: x.sum() > 0,
    lambda x, h: x.abs().max() > 1 and h.step != 2,
]
STATEMENTS = [
    lambda x, y, h: x,
    lambda x, y, h: y,
    lambda x, y, h: x + h.lr * y,
    lambda x, y, h: x + h.step * x,
    lambda x, y, h: 2 - x * y.tanh(),
    lambda x, y, h: x / (1 + y.norm()),
    lambda x, y, h: x * h.step**0.5 - y.mean(),
    lambda x, y, h: torch.where(x > 0, y, -x),
    lambda x, y, h: torch.where(y < h.lr, x, 1.0),
    lambda x, y, h: (x > y).to(x.dtype),
]


@pytest.mark.parametrize(
    ("flag", "seeds"),
    [("loop", range(12)), *(pytest.param(x, range(12, 72), marks=pytest.mark.deep) for x in FLAGS[:4])],
)
def test_drawn_branches_run_as_python(flag, seeds):
    def rule(lines, p, g, state, h):
        values, new = [p, g, state["a"]], {"a": state["a"]}
        for condition, (target, x, y), (one, other) in lines:
            holds = condition(values[x], h)
            values[target] = (one if holds else other)(values[x], values[y], h)
            if holds and target == 2:
                new["a"] = values[2]
        return new | {"param": values[0] - values[1]}

    for draw in map(random.Random, seeds):
        lines = [
            (draw.choice(CONDITIONS), draw.choices(range(3), k=3), draw.choices(STATEMENTS, k=2))
            for _ in range(3)
        ]
        assert_runs_as_python(lambda *given, lines=lines: rule(lines, *given), flag, steps=3, lr=0.3)


def with_options(p, g, state, h):
    beta1, beta2 = h.betas
    if h.clip is not None:
        g = g.clamp(-h.clip, h.clip)
    if h.mode in ("sign", "both"):
        g = g.sign()
    scale = beta1 + beta2 * h.beta3 + (h.nesterov is True) + (2 if h.clip else 4) + (h.clip == None)  # noqa: E711
    if h.shift > 0:
        scale += 8
    elif h.shift < -1 or h.weight_decay > 0:
        scale += 16
    return {"param": p - scale * g}


@pytest.mark.parametrize("flag", FEW_FLAGS)
@pytest.mark.parametrize(
    "given",
    [
        {},
        {"clip": 0.5, "shift": -2},
        {"clip": 0, "shift": 1},
        {"mode": "sign", "nesterov": True, "shift": -1},
    ],
)
@pytest.mark.parametrize("weight_decay", [0, 0.1])
def test_options_of_every_kind(given, weight_decay, flag):
    defaults = {
        "betas": (0.5, 0.25),
        "beta3": 3,
        "clip": None,
        "mode": "plain",
        "nesterov": False,
        "shift": 0,
    }
    assert_runs_as_python(with_options, flag, given=given, weight_decay=weight_decay, **defaults)


def test_a_string_or_none_may_change_between_steps(param):
    @optim.from_rule(mode="up", scale=None)
    def Moving(p, g, state, h):
        return {"param": p + g * (1 if h["mode"] == "up" else -10) * (1 if h.scale is None else h.scale)}

    optimizer, seen = Moving([weight := param(0.0)]), []
    for change in [{}, {"mode": "down"}, {"scale": 0}, {"scale": 2}, {"mode": "up"}, {"scale": None}]:
        optimizer.param_groups[0].update(change)
        optimizer.step()
        seen.append(weight[0].item())
    assert seen == [1, -9, -9, -29, -27, -26]
    with pytest.raises(TypeError, match=r"Invalid mode: 1\. Pass a string"):
        Moving([weight], mode=1)


def test_a_branch_on_an_option_that_is_never_negative_costs_nothing(param):
    @optim.from_rule(momentum=0.0)
    def Heavy(p, g, state, h):
        if h.momentum > 0:
            return {"buffer": (buffer := h.momentum * state["buffer"] + g), "param": p - buffer}
        return {"param": p - g}

    for momentum, keys in ((0, {"step"}), (0.5, {"step", "buffer"})):
        optimizer = Heavy([weight := param()], momentum, fused=True)
        optimizer.step()
        assert set(optimizer.state[weight]) == keys
        assert "= choose(" not in optimizer.kernel_source().partition("step_whole")[2]


def test_a_way_that_is_not_taken_leaves_derivatives_finite():
    @optim.from_rule()
    def Normalised(p, g, state, h):
        return {"param": p - (g / g.abs().sum() if g.abs().sum() > 0 else g)}

    weight, grad = torch.ones(2, requires_grad=True).clone(), torch.zeros(2, requires_grad=True)
    weight.grad = grad.clone()
    Normalised([weight], differentiable=True).step()
    assert torch.autograd.grad(weight.sum(), grad)[0].tolist() == [-1, -1]


def test_nothing_is_patched_while_a_rule_is_traced():
    def snapshot():
        return sys.modules["math"].__dict__["sqrt"], vars(builtins)["min"], globals()["math"], sys.gettrace()

    before, during = snapshot(), []

    @optim.from_rule()
    def Looking(p, g, state, h):
        during.append(snapshot())
        return {"param": p - min(1, math.sqrt(h.step)) * g}

    assert during
    assert all(a is b for seen in during for a, b in zip(seen, before, strict=True))


ACTIVATIONS, CALLS = {"chosen": torch.tanh}, 0


def test_code_that_could_tell_a_stand_in_gets_none():
    def by_identity(p, g, state, h):
        return {"param": p + (g if ACTIVATIONS["chosen"] is torch.tanh else -g)}

    def by_equality(p, g, state, h):
        same = ACTIVATIONS["chosen"] == torch.tanh and type(0.5) == float  # noqa: E721, UP003
        return {"param": p + (g if same else -g) * math.sqrt(h.step)}

    assert_runs_as_python(by_identity)
    assert_runs_as_python(by_equality)


def test_a_rule_that_counts_its_calls_is_still_found_stale(param):
    def count():
        global CALLS
        CALLS += 1

    @optim.from_rule()
    def Counting(p, g, state, h):
        count()
        return {"param": p - CALLS * math.sqrt(h.step) * g}

    with pytest.raises(optim.StepRefused, match="variable that has changed"):
        Counting([param()]).step()


def test_a_variable_that_only_a_later_branch_reads_is_watched(param, capsys):
    period = 4

    @optim.from_rule()
    def Late(p, g, state, h):
        print("traced")
        return {"param": p - (cosine(h.step, period) if h.step > 100 else 1) * g}

    optimizer = Late([param()])
    for _ in range(2):
        capsys.readouterr()
        optimizer.step()
    assert not capsys.readouterr().out
    period = 5
    with pytest.raises(optim.StepRefused, match="variable that has changed"):
        optimizer.step()
