"""Paddle's recorded programs, built and run with `truestep.impl.static`. The numbers are those of 3.3.1."""

from collections.abc import Iterator
from typing import Any, Required, TypedDict

from msgspec import Struct

from truestep.verify.core.errors import Violation
from truestep.verify.replay.recorded import Malformed, Numbers, parse, require_close
from truestep.verify.static import script
from truestep.verify.static.script import Built, Script, Statement

_ABSOLUTE, _RELATIVE = 1e-9, 1e-8
"""The recordings are of float64, written with fewer digits than it has."""
_NAMED = ("args", "targets", "inputs", "target_gradients", "no_grad_set", "parameter_list", "checkpoints")
_NEEDED = {
    **dict.fromkeys(script.OPERATIONS, ("out", "args")),
    "data": ("out", "value", "stop_gradient"),
    "parameter": ("out", "value", "trainable"),
    "set_stop_gradient": ("name", "value"),
    "gradients": ("targets", "inputs", "outs"),
    "append_backward": ("loss",),
}


class _Statement(TypedDict, total=False):
    """Every key that `script.build` reads. Reading a file drops the others."""

    op: Required[str]
    out: str
    outs: list[str]
    name: str
    loss: str
    value: Any
    stop_gradient: bool
    trainable: bool
    free: bool
    callbacks: bool | None
    args: list[str]
    targets: list[str]
    inputs: list[str]
    target_gradients: list[str | None] | None
    no_grad_set: list[str] | None
    no_grad_names: list[str] | None
    parameter_list: list[str] | None
    parameter_names: list[str] | None
    checkpoints: list[str] | None


class _Upstream(Struct):
    error: str | None = None
    values: dict[str, Numbers | None] | None = None
    pair_order: list[str] | None = None
    callback_calls: int | None = None


class Recorded(Struct):
    program: list[_Statement]
    pir: _Upstream
    legacy: _Upstream | None = None


def replay(case: Recorded, device: str) -> list[str]:
    statements: Script = case.program
    _check_program(statements)
    recorded, reasons = case.pir, []
    if recorded.error == "TypeError" and any(
        x.keys() & {"no_grad_names", "parameter_names"} for x in statements
    ):
        if case.legacy is None:
            raise Malformed("3.3.1 refuses its names, and `legacy` is missing")
        recorded = case.legacy
        reasons.append("3.3.1 refuses names, which are accepted here; the result is that of 2.6.2")
    try:
        built = script.build(statements)
    except Exception as error:
        if type(error).__name__ != recorded.error:
            raise
        return reasons
    if recorded.error:
        raise Violation(f"it raised nothing, where {recorded.error} is recorded")

    if (values := recorded.values) is None:
        raise Malformed("neither `values` nor `error` is recorded")
    found = built.run(built.results)
    for name in dict.fromkeys([*values, *found]):
        ours, theirs = found.get(name), values.get(name)
        if (ours is None) != (theirs is None):
            raise Violation(
                f"{name} is {'None' if ours is None else 'there'}, where the record has the opposite"
            )
        if name not in values and not name.endswith("@GRAD"):
            raise Malformed(f"no result is recorded for {name}")
        if ours is not None:
            require_close(name, ours, theirs, _ABSOLUTE, _RELATIVE)
    for each in [x for x in statements if x["op"] == "append_backward"][-1:]:
        reasons += _conventions(each, statements, recorded, built)
    return reasons


def _conventions(each: Statement, statements: Script, recorded: _Upstream, built: Built) -> Iterator[str]:
    """Checks `append_backward`'s own conventions, and says where the record has others."""
    if recorded.pair_order is None or recorded.values is None:
        raise Malformed("`pair_order` is missing")
    listed = each.get("parameter_list") or each.get("parameter_names")
    order = listed or [x["out"] for x in statements if x["op"] == "parameter"]
    theirs = [name for name in recorded.pair_order if recorded.values.get(f"{name}@GRAD") is not None]
    if built.pair_order != (right := [name for name in order if name in theirs]):
        raise Violation(f"the pairs are of {built.pair_order}, and not {right}")
    if theirs != right:
        if listed or theirs != right[::-1]:
            raise Violation(f"the pairs are of {right}, where {theirs} is recorded")
        yield "pairs come in the order of creation, which 3.3.1 reverses"
    if theirs != recorded.pair_order:
        yield "parameters without a gradient are left out, where 3.3.1 pairs them with None"
    if each.get("callbacks"):
        if not built.callback_calls:
            raise Violation("the callback was not called")
        if not recorded.callback_calls:
            yield "callbacks are called, which 3.3.1 ignores"


def _check_program(statements: Script) -> None:
    known = {None}
    for each in statements:
        if each["op"] not in _NEEDED:
            raise Malformed(f"the op {each['op']!r:.40} is not one of {', '.join(_NEEDED)}")
        if missing := [key for key in _NEEDED[each["op"]] if each.get(key) is None]:
            raise Malformed(f"{each['op']} lacks `{missing[0]}`")
        if each["op"] in ("data", "parameter"):
            parse(each["value"], Numbers)
        used = [*(x for key in _NAMED for x in each.get(key) or ()), each.get("loss"), each.get("name")]
        if unknown := [name for name in used if name not in known]:
            raise Malformed(f"{each['op']} uses {unknown[0]!r}, which no statement before it makes")
        known |= {each.get("out"), *each.get("outs", ())}
