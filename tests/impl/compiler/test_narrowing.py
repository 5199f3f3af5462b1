"""Which state is refused a narrow format does not depend on how the rule is spelled."""

import pytest
import torch

from truestep.impl import optim


def build(rule, state_format):
    return optim.from_rule(lr=0.1, decay=0.1)(rule)([torch.zeros(3)], state_format=state_format)


def lookahead(p, g, state, h):
    slow, p = state.get("kept", p), p - h.lr * g
    if h.step % 5 == 0:
        p = slow = slow.add(p.sub(slow), alpha=0.5)
    return {"kept": slow, "param": p}


def average_of_decayed_weights(p, g, state, h):
    p = p * (1 - h.lr * h.decay * (g > 0)) - h.lr * g
    return {"kept": h.decay * state["kept"] + (1 - h.decay) * p, "param": p}


def average_in_steps_of_a_rate(p, g, state, h):
    p = p - h.lr * h.decay * p - h.lr * g
    return {"kept": state["kept"].lerp(p, h.decay), "param": p}


def average_of_weights_scaled_by_their_norm(p, g, state, h):
    p = p * (1 / p.norm()).clamp(max=1) - h.lr * g
    return {"kept": state["kept"].lerp(p, h.decay), "param": p}


def dual_averaging(p, g, state, h):
    squares = state["squares"] + g * g
    total = state["kept"] + g - g.abs() * p
    return {"squares": squares, "kept": total, "param": -h.lr * total / squares.sqrt()}


@pytest.mark.parametrize(
    "rule",
    [
        lookahead,
        average_of_decayed_weights,
        average_in_steps_of_a_rate,
        average_of_weights_scaled_by_their_norm,
        dual_averaging,
    ],
)
def test_weights_are_refused_8_bits(rule):
    with pytest.raises(ValueError, match="'kept' holds weights"):
        build(rule, "8bit")
    build(rule, "bfloat16")


def momentum_with_adaptive_decay(p, g, state, h):
    update = p.mul((g.square().mean() - h.decay) / 2).add(g, alpha=h.lr)
    return {"kept": (kept := state["kept"].lerp(update, 0.1)), "param": p - kept}


def last_displacement(p, g, state, h):
    new = p - h.lr * g + 0.9 * state["kept"]
    return {"kept": new - p, "param": new}


def multiplicative(p, g, state, h):
    return {"kept": (kept := state["kept"].lerp(g, 0.1)), "param": p * (-h.lr * kept * p.sign()).exp()}


@pytest.mark.parametrize("rule", [momentum_with_adaptive_decay, last_displacement, multiplicative])
def test_an_update_may_have_8_bits(rule):
    assert build(rule, "8bit").defaults["state_format"] == "8bit"


@pytest.mark.parametrize(
    "root",
    [
        lambda v, m, h: v.addcmul(m, m, value=-1).sqrt(),
        lambda v, m, h: (v - m * m).clamp(min=0) ** h.decay,
        lambda v, m, h: (v - m**2 if h.step > 5 else v).sqrt(),
    ],
)
def test_a_variance_is_refused_bfloat16(root):
    def rule(p, g, state, h):
        v, m = state["v"].lerp(g * g, 0.1), state["m"].lerp(g, 0.1)
        return {"v": v, "m": m, "param": p - g / root(v, m, h)}

    with pytest.raises(ValueError, match="difference between 'm' and 'v'"):
        build(rule, "bfloat16")
