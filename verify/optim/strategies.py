"""The scenarios that the properties run on: drawn ones, and fixed ones that no seed can miss."""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from hypothesis import strategies as st

from truestep.verify.optim.registry import Entry
from truestep.verify.scenario import DTYPES, LAYOUTS, VALUES, Param, Scenario


def _number(*usual: float, low: float, high: float) -> st.SearchStrategy[float]:
    return st.sampled_from(usual) | st.floats(low, high)


def _decades(low: int, high: int) -> st.SearchStrategy[float]:
    return st.floats(low, high).map(lambda exponent: float(f"{10**exponent:.3g}"))


OPTIONS: Mapping[str, st.SearchStrategy[Any]] = {
    "lr": st.sampled_from([0.1, 1.0, 0.0]) | _decades(-6, 1),
    "eps": st.just(1e-8) | _decades(-12, 0),
    "weight_decay": _number(0.0, 0.1, low=1e-6, high=1),
    "betas": st.tuples(_number(0.9, 0.0, low=1e-3, high=0.999), _number(0.999, 0.0, low=1e-3, high=0.99999)),
    "rho": _number(0.9, 0.0, 1.0, low=1e-3, high=1),
    "lr_decay": _number(0.0, 0.1, low=1e-6, high=2),
    "initial_accumulator_value": _number(0.0, 0.1, low=1e-6, high=10),
    "momentum": _number(0.9, 0.0, low=1e-3, high=1),
    "dampening": _number(0.0, 1.0, low=1e-3, high=1),
    "alpha": _number(0.75, 0.0, low=1e-3, high=0.999),
    "lambd": _number(1e-4, 0.0, low=1e-6, high=1),
    "t0": _number(1e6, 0.0, low=0, high=2000),
    "momentum_decay": _number(4e-3, 0.0, low=1e-6, high=1),
    "etas": st.tuples(_number(0.5, low=0.01, high=0.99), _number(1.2, low=1.01, high=4)),
    "step_sizes": st.tuples(_number(1e-6, 0.0, low=1e-6, high=0.01), _number(50.0, low=0.01, high=1)),
    "t_alpha": st.sampled_from([None, 3, 2000]),
    "t_beta3": st.sampled_from([None, 3, 2000]),
    "warmup_steps": st.sampled_from([0, 3, 2000]),
    "r": _number(0.0, 1.0, low=1e-3, high=2),
    "weight_lr_power": _number(2.0, 0.0, low=1e-3, high=3),
    "beta2_decay": _number(-0.8, 0.0, low=-2, high=-1e-3),
    "d": _number(1.0, low=1, high=3),
    "ns_steps": st.integers(0, 6),
    "adjust_lr_fn": st.sampled_from([None, "original", "match_rms_adamw"]),
    "trust_clip": st.booleans(),
    "always_adapt": st.booleans(),
    "centered": st.booleans(),
    "nesterov": st.booleans(),
    "amsgrad": st.booleans(),
    "maximize": st.booleans(),
    "decoupled_weight_decay": st.booleans(),
}

_BETA = _number(0.9, low=1e-3, high=0.999)
_OWN_OPTIONS: Mapping[str, Mapping[str, st.SearchStrategy[Any]]] = {
    "Adafactor": {"eps": st.tuples(st.none() | _decades(-12, 0), _decades(-6, 1))},
    "AdEMAMix": {
        "betas": st.tuples(_BETA, _BETA, _number(0.9999, low=1e-3, high=0.99999)),
        "alpha": _number(5.0, 0.0, low=1e-3, high=10),
    },
    "Lamb": {"max_grad_norm": st.sampled_from([1.0, None, 1e4])},
    "ScheduleFreeAdamW": {"betas": st.tuples(_BETA, _number(0.999, 0.0, low=1e-3, high=0.99999))},
}
"""Where a class means something else by a name."""

# Around the widths of a vector, a C block and a Triton block.
_EDGE_SIZES = (1, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 255, 256, 257, 1023, 1024, 1025, 2049)


def options(
    entry: Entry, narrower: Mapping[str, st.SearchStrategy[Any]] | None = None
) -> st.SearchStrategy[dict[str, Any]]:
    """Valid values for all of an optimizer's options."""

    def consistent(drawn: dict[str, Any]) -> dict[str, Any]:
        if drawn.get("nesterov") and "dampening" in drawn:
            return drawn | {"momentum": drawn["momentum"] or 0.9, "dampening": 0.0}
        return drawn

    known = {**OPTIONS, **_OWN_OPTIONS.get(entry.name, {}), **(narrower or {})}
    names = [name for name in inspect.signature(entry.cls).parameters if name in known]
    return st.fixed_dictionaries({name: known[name] for name in names}).map(consistent)


@st.composite
def scenarios(
    draw: st.DrawFn, entry: Entry, dtypes: Sequence[str], mixed_with: Sequence[str] = DTYPES
) -> Scenario:
    groups = draw(st.lists(options(entry), min_size=1, max_size=2))
    steps = draw(st.integers(1, 4))
    layouts = st.sampled_from(LAYOUTS)
    param = st.builds(
        Param,
        shape=st.tuples(st.sampled_from(_EDGE_SIZES)) | st.lists(st.integers(0, 5), max_size=4).map(tuple),
        values=st.sampled_from(VALUES),
        grads=st.sampled_from(VALUES),
        layout=layouts,
        grad_layout=st.none() | layouts,
        state_layout=st.none() | layouts,
        dtype=st.none() | st.sampled_from(mixed_with),
        group=st.integers(0, len(groups) - 1),
        missing=st.sets(st.integers(0, steps - 1), max_size=2).map(lambda found: tuple(sorted(found))),
    )
    first, *others = draw(st.lists(param, min_size=1, max_size=4))
    return Scenario(
        dtype=draw(st.sampled_from(dtypes)),
        params=(dataclasses.replace(first, dtype=None), *others),
        groups=tuple(groups),
        steps=steps,
        late=draw(st.sampled_from([0, 1, 1000, 10**6])),
        lr_factor=draw(st.sampled_from([1.0, 0.5])),
        tensor_lr=draw(st.booleans()),
        reuse_grads=draw(st.booleans()),
        seed=draw(st.integers(0, 2**32 - 1)),
    )


def every_option(entry: Entry, dtype: str) -> Scenario:
    """A group for the defaults and for each variant, stepped undisturbed, as in training."""
    groups = ({}, *entry.variants)
    params = tuple(Param((500,), group=group) for group in range(len(groups)))
    return Scenario(dtype, params, groups, steps=4, lr_factor=0.5)


def warming_up(entry: Entry) -> Scenario:
    """Counts between the first few and the late ones, where a warm-up ends and corrections have not faded."""
    return dataclasses.replace(every_option(entry, "float32"), steps=3, late=4)


def replayed(entry: Entry) -> Scenario:
    """Every option, with all tensors staying where they are, as a CUDA graph needs."""
    return dataclasses.replace(every_option(entry, "float32"), steps=7, tensor_lr=True, reuse_grads=True)


def awkward_tensors(entry: Entry, dtype: str) -> Scenario:
    """One group with every kind of shape, layout and absence."""
    params = (
        Param((2065,)),
        Param((0, 3)),
        Param((), values="ordinary", grads="ordinary"),
        Param((17,), missing=(0,)),
        Param((3, 5), grad_layout="transposed", missing=(1,)),
        Param((2, 3, 2, 2), layout="channels_last", state_layout="contiguous"),
        Param((9,), layout="strided"),
        Param((33,), layout="offset", state_layout="offset", values="zero"),
        Param((16,), dtype="bfloat16" if dtype == "float32" else "float32"),
    )
    return Scenario(dtype, params, (entry.variants[0],), late=1000, tensor_lr=True, reuse_grads=True)


def at_scale(entry: Entry, dtype: str) -> Scenario:
    """A long list, and enough elements to be cut into pieces and shared between threads."""
    small = [Param((1 + 7 * i % 130,)) for i in range(130)]
    return Scenario(
        dtype, (*small[:65], Param((521, 523)), *small[65:]), (entry.timed_with,), steps=2, threads=2
    )
