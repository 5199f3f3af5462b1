"""The scenarios for the optimizers that take only some tensors: Adafactor, Muon and SparseAdam."""

import math
from collections.abc import Sequence
from dataclasses import replace

from hypothesis import strategies as st

from truestep.verify.optim import strategies
from truestep.verify.optim.registry import Entry
from truestep.verify.scenario import Param, Scenario

DTYPES = ("float32", "float64", "float16", "bfloat16")


def fixed(entry: Entry, dtype: str, *, for_torch: bool = False) -> list[Scenario]:
    """Every option on small matrices, two of which make a stack, and then every kind of tensor."""
    groups = ({}, *entry.variants)
    kinds = [((3, 5), "ordinary"), ((3, 5), "mixed"), ((5, 2), "ordinary")]
    params = [Param(shape, x, x, group=group) for group in range(len(groups)) for shape, x in kinds]
    awkward = strategies.awkward_tensors(entry, dtype)
    more = (Param((20, 24), "ordinary", "ordinary"), Param((2, 3), grads="zero"), Param((2, 3), grads="tiny"))
    found = (
        Scenario(dtype, tuple(params), groups, lr_factor=0.5),
        replace(awkward, params=(*awkward.params, *more)),
    )
    return [_fitted(entry, scenario, for_torch) for scenario in found]


def scenarios(entry: Entry, dtypes: Sequence[str], *, for_torch: bool = False) -> st.SearchStrategy[Scenario]:
    return strategies.scenarios(entry, dtypes, DTYPES).map(lambda x: _fitted(entry, x, for_torch))


def _fitted(entry: Entry, scenario: Scenario, for_torch: bool) -> Scenario:
    params = [replace(x, shape=_shape(entry, x.shape)) for x in scenario.params]
    if for_torch and entry.sparse:  # torch's SparseAdam refuses a rate of zero.
        groups = [{**group, "lr": group.get("lr") or entry.defaults["lr"]} for group in scenario.groups]
        scenario = replace(scenario, groups=tuple(groups))
    if for_torch:
        # torch divides by the size of an empty tensor, and its Adafactor takes one dtype's eps for a group.
        params = [replace(x, shape=tuple(max(n, 1) for n in x.shape), dtype=None) for x in params]
    return replace(scenario, params=tuple(params))


def _shape(entry: Entry, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Muon takes matrices, and its oracle can judge small ones. A sparse gradient needs a dimension."""
    if entry.name == "Muon" and len(shape) != 2:
        return 1 + math.prod(shape) % 4, 1 + math.prod(shape) % 7
    return shape or ((1,) if entry.sparse else ())
