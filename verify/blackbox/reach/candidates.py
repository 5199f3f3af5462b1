"""Changes of the input that may open code, made from what the subject's conditions compare."""

import math
import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from truestep.verify.blackbox.case import NO_FLAGS, Shape
from truestep.verify.blackbox.cases import CONVOLUTION, CaseSource
from truestep.verify.blackbox.program import Driver
from truestep.verify.blackbox.reach.conditions import Conditions, Operand
from truestep.verify.core import signature
from truestep.verify.core.signature import GROUP

MOST_ELEMENTS = 2**20 + 2**13
MOST_DELAY = 1100
_BOOLEAN = re.compile(r"^(use|is|has|do|no|with|skip|enable|disable|apply|allow)_|ed$")


@dataclass(frozen=True)
class Change:
    kind: str
    """A region has at most one change of a kind."""
    options: Mapping[str, Any] = field(default_factory=dict)
    case: Mapping[str, Any] = field(default_factory=dict)
    driver: Mapping[str, Any] = field(default_factory=dict)
    feature: tuple[str, str] | None = None
    """For a change that is no option and no part of the tensors: its name in a trigger, and in words."""
    valid: bool = True
    """Whether the input is surely valid, and not only guessed."""


def changes(
    source: CaseSource,
    shapes: tuple[Shape, ...],
    driver: Driver,
    conditions: Conditions,
    group: Mapping[str, Any],
) -> Iterator[Change]:
    """Of an input with these shapes and this driver, which has left this parameter group."""
    yield from _shapes()
    yield from _option_values(source, conditions)
    yield from _group_keys(conditions, group, source.runner.signature.defaults)
    yield Change("dtype", case={"dtypes": ("bfloat16",), "size": 2**-4})
    yield Change("dtype", case={"dtypes": ("float64",)})
    for gradients in ({"steady": True}, {"grad_size": 1e4}, {"grad_size": 1e-4}):
        yield Change("gradients", case=gradients)
    if next(iter(source.runner.signature.paths.values())):
        yield Change("flags", feature=NO_FLAGS)
    if driver.needs == "gradients":
        yield Change("sparse", driver={"needs": "sparse"}, feature=("sparse", "sparse gradients"))
    yield from _sizes(shapes, conditions)
    yield from _delays(driver.delay + source.base.steps, conditions)


def _shapes() -> Iterator[Change]:
    for shapes in (
        ((4, 3), (5, 3)),
        ((3, 4), (3, 5)),
        ((3, 3), (4, 4)),
        (CONVOLUTION, (3, 2, 3, 3)),
        ((4, 3, 2), (2, 3, 3)),
        ((3, 2, 2, 2, 2), (2, 3, 2, 1, 2)),
        ((4, 3, 1, 1), (3, 5, 1, 1)),
    ):
        yield Change("shapes", case={"shapes": shapes})


def _both_ways(conditions: Conditions) -> Iterator[tuple[Operand, Operand]]:
    for one, other in conditions.comparisons:
        yield from ((one, other), (other, one))


def _compared_with(conditions: Conditions, name: str, value: Any) -> Iterator[Operand]:
    """The other side wherever one names the option, or has its string value under another name."""
    for one, other in _both_ways(conditions):
        if one.text == repr(name):  # As in `"rank" in group`, which says nothing of its value.
            continue
        named = re.search(rf"(?<![A-Za-z0-9]){re.escape(name)}\b", one.text)
        if named or (one.code and isinstance(value, str) and one.strings == [value]):
            yield other


def _option_values(source: CaseSource, conditions: Conditions) -> Iterator[Change]:
    known = source.runner.signature
    for name, settings in source.settings.items():
        if name not in ("lr", "maximize"):  # Relations set these two themselves.
            yield from (Change(name, x, valid=source.certain(source.base.but(options=x))) for x in settings)
    backend_flags = {name for flags in known.paths.values() for name in flags}
    for name, default in known.defaults.items():
        if name in known.given or name in backend_flags or signature.is_path_flag(name):
            continue
        others = list(_compared_with(conditions, name, default))
        if isinstance(default, str | None):
            strings = dict.fromkeys(x for other in others for x in other.strings if x != default)
            yield from (Change(name, {name: x}) for x in strings)
        if default is not None and _may_be_none(conditions, name, default):
            yield Change(name, {name: None})
        if default is None and name not in known.options:
            yield from (Change(name, {name: x}, valid=False) for x in _guesses(name))
        elif type(default) in (int, float):
            limits = (x for other in others if other.in_step and not other.code for x in other.numbers)
            values = dict.fromkeys([0, *(y for x in limits for y in (x, x + 1))])
            yield from (Change(name, {name: type(default)(x)}, valid=False) for x in values if x != default)
        elif name == "betas" and isinstance(default, tuple):
            for i in range(len(default)):
                yield Change(name, {name: (*default[:i], 0.0, *default[i + 1 :])}, valid=False)


def _may_be_none(conditions: Conditions, name: str, default: Any) -> bool:
    spelling = re.compile(rf"(self\.)?{re.escape(name)}|\w+\['{re.escape(name)}'\]")
    pairs = _both_ways(conditions)
    return any(y.text == "None" and spelling.fullmatch(x.text) and default in x.values for x, y in pairs)


def _guesses(name: str) -> tuple[Any, ...]:
    if _BOOLEAN.search(name):
        return (True,)
    return (2, 0.5) if re.search(r"rank|gap|steps?|freq|interval|size|dim|^n(um)?_", name) else (0.5, 2)


def key_values(conditions: Conditions, key: str) -> tuple[Any, ...]:
    """Values for a key of a parameter group, the likeliest first."""
    default = conditions.group_keys.get(key)
    if isinstance(default, bool):
        return (not default,)
    if default is None and key in conditions.switches:
        return (True,)
    strings = [x for other in _compared_with(conditions, key, default) for x in other.strings]
    return tuple(x for x in dict.fromkeys(strings) if x not in (default, key)) or _guesses(key)


def _group_keys(
    conditions: Conditions, group: Mapping[str, Any], arguments: Container[str]
) -> Iterator[Change]:
    """Those that the group lacks, and other strings for those that are no argument of the constructor."""
    for key in list(conditions.group_keys):
        if key in ("params", "param_names", "initial_lr") or signature.is_path_flag(key):
            continue
        if key not in group or (isinstance(group[key], str) and key not in arguments):
            values = (x for x in key_values(conditions, key) if x != group.get(key))
            yield from (Change(GROUP + key, {GROUP + key: value}, valid=False) for value in values)


def _sizes(shapes: tuple[Shape, ...], conditions: Conditions) -> Iterator[Change]:
    """Tensors on the far side of each number that a size of the base case is compared with, the smallest
    first."""
    sides = {side for shape in shapes if len(shape) > 1 for side in shape}
    sizes = sides | set(map(math.prod, shapes))
    sizes |= {4 * size for size in sizes}  # In bytes.
    with_vectors = any(len(shape) == 1 for shape in shapes)
    found: list[tuple[Shape, ...]] = []
    for one, other in _both_ways(conditions):
        if one.code and not one.counts_steps and not sizes.isdisjoint(one.whole_numbers):
            limits = {x for x in other.whole_numbers if x > 5 and x not in sizes}
            for limit in sorted(limits | {x // 4 for x in limits if x > MOST_ELEMENTS}):
                found += _with_more_elements(limit, with_vectors)
                found += _with_longer_sides(limit) if sides.intersection(one.whole_numbers) else ()
    for each in sorted(dict.fromkeys(found), key=_elements):
        if _elements(each) <= MOST_ELEMENTS:
            yield Change("size", case={"shapes": each})


def _elements(shapes: tuple[Shape, ...]) -> int:
    return max(map(math.prod, shapes))


def _with_more_elements(limit: int, with_vectors: bool) -> Iterator[tuple[Shape, ...]]:
    """A ragged number of them, and a multiple of the limit."""
    side = math.isqrt(limit) + 1
    ragged = (side + 2, side)
    rows = 2 ** (limit.bit_length() // 2)
    width = math.lcm(limit, rows) // rows
    round_ = (rows, 2 * width)
    if with_vectors:
        yield from ((ragged, (limit + 3,)), (round_, (2 * limit,)))
    yield from ((ragged, (side + 3, side)), (round_, (2 * rows, width)))


def _with_longer_sides(limit: int) -> Iterator[tuple[Shape, ...]]:
    yield from (((limit + 3, 3), (limit + 1, 5)), ((3, limit + 3), (5, limit + 1)))
    yield from (((limit + 3, limit + 1), (limit + 2, limit + 1)), ((2 * limit, limit), (limit, limit)))


def _delays(passed: int, conditions: Conditions) -> Iterator[Change]:
    """So many steps first that every case passes a number with which the step count is compared."""
    limits = {x for one, other in _both_ways(conditions) if one.counts_steps for x in other.whole_numbers}
    for limit in sorted(x for x in limits if passed <= x <= MOST_DELAY):
        yield Change("delay", driver={"delay": limit - 1}, feature=("late", f"{limit - 1:,} earlier steps"))
