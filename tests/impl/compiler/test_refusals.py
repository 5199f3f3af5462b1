"""What a rule cannot do is refused where it is defined, with what to write in its place."""

import math

import pytest
import torch

from truestep.impl import optim
from truestep.impl.compiler.symbols import Symbol


def _imports_math(step):
    import math

    return math.sqrt(step)


def _counts_down(step):
    while step > 0:
        step = step - 1
    return step


def _assigns_by_mask(g):
    g[g > 0] = 0


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        (lambda g, state, h: min(g, -g), r"Write torch.minimum\(a, b\)"),
        (lambda g, state, h: max(g, 0), r"Write torch.maximum\(a, b\)"),
        (lambda g, state, h: g > 0 and g < 1, "Write torch.where"),
        (lambda g, state, h: torch.max(g, 0), r"as an axis.*x.maximum\(0\)"),
        (lambda g, state, h: math.sqrt(g), "Reduce it first"),
        (lambda g, state, h: g.item(), "Reduce it first"),
        (lambda g, state, h: math.gamma(h.step), r"x \*\* 0.5"),
        (lambda g, state, h: _imports_math(h.step), "imported at the top"),
        (lambda g, state, h: _counts_down(h.step), "cannot loop"),
        (lambda g, state, h: h.step in {1, 2}, r"h.step in \(1, 2\)"),
        (lambda g, state, h: [1, 2][h.step], "cannot be an index"),
        (lambda g, state, h: 1 if state else 2, '"key" in state'),
        (lambda g, state, h: g.mul_(2), r"x = x.mul\(...\)"),
        (lambda g, state, h: torch.add(g, g, out=g), "out of place"),
        (lambda g, state, h: _assigns_by_mask(g), "torch.where"),
        (lambda g, state, h: g.mean(dim=0), "groups with different options"),
        (lambda g, state, h: g.ndim, "groups with different options"),
        (lambda g, state, h: torch.linalg.norm(g, 2), "vector_norm"),
        (lambda g, state, h: g.dtype in (torch.float16, torch.bfloat16), "every dtype"),
        (lambda g, state, h: torch.finfo(g.dtype).eps, "an option"),
        (lambda g, state, h: g.to(torch.bfloat16), "Leave the conversion out"),
        (lambda g, state, h: isinstance(h.c, int), "an int from a float"),
        (lambda g, state, h: type(h.c) is int, "an int from a float"),
        (lambda g, state, h: type(h.c) in (int, float), "an int from a float"),
        (lambda g, state, h: g is h or isinstance(h.c, int), "an int from a float"),
        (lambda g, state, h: g.nonzero(), "count_nonzero"),
        (lambda g, state, h: torch.nonzero(g), "count_nonzero"),
        (lambda g, state, h: g.round(decimals=2), r"round takes \(input\).*decimals"),
        (lambda g, state, h: g == math.nan, "isnan"),
        (lambda g, state, h: g % 2, "torch.floor"),
        (lambda g, state, h: g & g, "Compare first"),
        (lambda g, state, h: torch.randn_like(g), "Add noise"),
        (lambda g, state, h: torch.ones(3) * g, "in the state"),
        (lambda g, state, h: state.get("a", h.step), "cannot depend on the step count"),
    ],
)
def test_a_misuse_behind_several_options_is_refused_where_the_rule_is_defined(value, advice):
    def rule(p, g, state, h):
        hidden = h.a and not h.b and h.c is not None and h.mode == "rare" and "seen" in state
        return {"seen": g, "param": p - (value(g, state, h) if hidden else 1) * g}

    with pytest.raises(TypeError, match=advice) as caught:
        optim.from_rule(a=False, b=1.0, c=None, mode="usual")(rule)
    assert "Node" not in str(caught.value)
    assert caught.value.__notes__[-1] == "That is with a on and b off or zero and c on and mode 'rare'."


def test_no_field_of_a_symbol_hides_a_method_of_tensors():
    methods = {name for name in dir(torch.Tensor) if callable(getattr(torch.Tensor, name))}
    assert not methods & vars(Symbol("input")).keys()


def test_the_types_that_a_rule_can_know_are_the_real_ones():
    library = math

    @optim.from_rule(betas=(0.5, 0.25), mode="a")
    def Typed(p, g, state, h):
        known = type(g) is torch.Tensor and type(h.betas) is tuple and type(h.mode) is str
        return {"param": p - (g if known and library is math else 0)}

    weight = torch.ones(2)
    weight.grad = torch.ones(2)
    Typed([weight]).step()
    assert weight.tolist() == [0, 0]


def test_state_that_would_appear_on_a_later_step_cannot_be_looked_for():
    def rule(p, g, state, h):
        if h.step < 3:
            return {"param": p}
        return {"sum": (total := state["sum"] + g if "sum" in state else 2 * g), "param": p - total}

    with pytest.raises(TypeError, match="makes it on some steps only"):
        optim.from_rule()(rule)


def test_the_rules_own_objection_waits_for_those_options(param):
    @optim.from_rule(momentum=0.0, nesterov=False)
    def Picky(p, g, state, h):
        if h.nesterov and not h.momentum:
            raise ValueError("nesterov needs momentum")
        return {"param": p - g}

    with pytest.raises(ValueError, match="needs momentum"):
        Picky([param()], nesterov=True).step()
