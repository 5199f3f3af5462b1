"""The scenarios for the options that every rule takes: storage formats and clipping."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from hypothesis import strategies as st

from truestep.verify.optim import strategies
from truestep.verify.optim.registry import Entry
from truestep.verify.scenario import DTYPES, Param, Scenario

CLIPPING, UNBIASED = "clipping", "unbiased"


class _Storage(NamedTuple):
    options: Mapping[str, str]
    dtypes: tuple[str, ...]
    """Of the parameters, the usual one first."""


FORMATS = {
    "float32 state": _Storage({"state_format": "float32"}, ("bfloat16", "float16", "float64")),
    "bfloat16 state": _Storage({"state_format": "bfloat16"}, ("float32", "bfloat16", "float16", "float64")),
    "8-bit state": _Storage({"state_format": "8bit"}, ("float32", "bfloat16", "float64", "complex64")),
    "stochastic rounding": _Storage({"rounding": "stochastic"}, ("bfloat16", "float16")),
    "kahan rounding": _Storage({"rounding": "kahan"}, ("bfloat16", "float16")),
}
NAMES = (*FORMATS, CLIPPING, UNBIASED)

_SPREAD = {
    "AdamW": NAMES,
    "Adagrad": ("8-bit state",),  # Its state does not start at zero.
    "Lamb": ("8-bit state", "kahan rounding", CLIPPING),  # Its reductions read decoded values.
    "Lion": ("bfloat16 state",),
    "Rprop": (CLIPPING,),  # It stores the gradient itself.
    "SGD": ("stochastic rounding", CLIPPING),  # It counts steps only for the noise.
    "ScheduleFreeAdamW": ("float32 state", "kahan rounding"),  # Its state starts as the parameter.
}
_HOLD_WEIGHTS = ("ASGD", "ScheduleFreeAdamW")


def checked_of(entry: Entry, depth: str) -> tuple[str, ...]:
    """No back end knows a rule by name, so only a thorough run takes every pair of a rule and an option."""
    if depth != "thorough":
        return _SPREAD.get(entry.name, ())
    return tuple(name for name in NAMES if name != "8-bit state" or entry.name not in _HOLD_WEIGHTS)


def with_options(scenario: Scenario, options: Mapping[str, Any]) -> Scenario:
    """A centered variance is refused in few bits, since its two terms would be rounded apart."""
    narrow = options.get("state_format") in ("bfloat16", "8bit")
    groups = [
        {k: x for k, x in group.items() if not (narrow and k == "centered")} for group in scenario.groups
    ]
    return replace(scenario, groups=tuple({**group, **options} for group in groups))


def stored_in(entry: Entry, name: str, dtype: str) -> Scenario:
    """Blocks of every coding, and tensors whose blocks are not where their memory's are."""
    params = (
        Param((34, 64), values="ordinary", grads="banded"),
        Param((1041,), values="zero", grads="banded"),
        Param((200,)),
        Param((70,), values="tiny", grads="tiny", missing=(0,)),
        Param((7, 19), values="ordinary", grads="ordinary", layout="transposed", missing=(1,)),
        Param((), values="ordinary", grads="ordinary"),
        Param((0, 3)),
    )
    return with_options(Scenario(dtype, params, (entry.variants[0],)), FORMATS[name].options)


def stored_at_scale(entry: Entry, name: str) -> Scenario:
    options, dtypes = FORMATS[name]
    return with_options(strategies.at_scale(entry, dtypes[0]), options)


def clipped(entry: Entry, dtype: str) -> Scenario:
    """Groups above and below their limits, a second dtype, and steps with an infinity and with a NaN."""
    groups = tuple({**entry.variants[0], "max_grad_norm": limit} for limit in (0.7, 20.0, 1e3))
    params = (
        Param((2065,), grads="ordinary", not_finite=(1,)),
        Param((3, 5), grads="ordinary", grad_layout="transposed", missing=(2,), group=1),
        Param((70,), grads="ordinary", group=1, not_finite=(4,)),
        Param((9,), grads="ordinary", layout="strided", group=2),
        Param((16,), grads="ordinary", dtype="bfloat16" if dtype == "float32" else None),
        Param((0, 3)),
    )
    return Scenario(dtype, params, groups, steps=5)


def replayed(entry: Entry, names: Sequence[str]) -> list[Scenario]:
    """A step on the device, with the norm and the noise worked out there too."""
    options = {"max_grad_norm": 0.7} if CLIPPING in names else {}
    scenario = replace(strategies.replayed(entry), params=(Param((500,), grads="ordinary"),), steps=4)
    scenario = replace(scenario, groups=(entry.variants[0],))
    found = [with_options(scenario, options)] if options else []
    return found + [with_options(scenario, FORMATS[name].options) for name in names if name == "8-bit state"]


def compiled(plain: Scenario, names: Sequence[str]) -> list[Scenario]:
    """`plain` in each of the formats among `names`."""
    chosen = [FORMATS[name] for name in names if name in FORMATS]
    return [with_options(replace(plain, dtype=x.dtypes[0]), x.options) for x in chosen]


def for_statistics(entry: Entry) -> list[Scenario]:
    """One parameter, since parameters share their noise."""
    params = (Param((256, 64), values="ordinary", grads="ordinary"),)
    narrow = "bfloat16" if entry.name in _HOLD_WEIGHTS else "8bit"
    return [
        Scenario(
            dtype, params, ({**entry.timed_with, "lr": 0.013, "rounding": "stochastic", **more},), steps=4
        )
        for dtype, more in (("bfloat16", {}), ("float16", {"state_format": narrow}))
    ]


def scenarios(entry: Entry, name: str) -> st.SearchStrategy[Scenario]:
    if name == CLIPPING:
        limits = st.fixed_dictionaries({"max_grad_norm": st.sampled_from([1.0, 1e-5, 1e4])})
        return st.builds(with_options, strategies.scenarios(entry, DTYPES), limits)
    options, dtypes = FORMATS[name]
    others = st.fixed_dictionaries(
        {
            "rounding": st.sampled_from(["nearest", "stochastic", "kahan"]),
            "max_grad_norm": st.sampled_from([None, None, 1.0]),
        }
    )
    drawn = others.map(lambda chosen: {**chosen, **options})
    return st.builds(with_options, strategies.scenarios(entry, dtypes, dtypes), drawn)
