"""Paddle's recorded programs, built and run with `truestep.impl.static`. The numbers are those of 3.3.1."""

import functools
from collections.abc import Iterator

from truestep.verify.core.errors import Violation
from truestep.verify.replay.recorded import Cases, Fields, Malformed, require_close
from truestep.verify.static import script
from truestep.verify.static.script import Built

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


def cases(file: Fields, device: str) -> Cases:
    for case in file["cases"]:
        yield str(case["name"]), functools.partial(_replay, case)


def _replay(case: Fields) -> str | None:
    statements, recorded, reasons = _statements(case), case.object("pir"), []
    if recorded.get("error") == "TypeError" and any(
        x.keys() & {"no_grad_names", "parameter_names"} for x in statements
    ):
        recorded = case.object("legacy")
        reasons.append("3.3.1 refuses names, which are accepted here; the result is that of 2.6.2")
    try:
        built = script.build(statements)
    except Exception as error:
        if type(error).__name__ != recorded.get("error"):
            raise
        return "; ".join(reasons) or None
    if "error" in recorded:
        raise Violation(f"it raised nothing, where {recorded['error']} is recorded")

    values, found = recorded.object("values"), built.run(built.results)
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
    return "; ".join(reasons) or None


def _conventions(each: Fields, statements: list[Fields], recorded: Fields, built: Built) -> Iterator[str]:
    """Holds `append_backward` to its own conventions, and says where the record has others."""
    listed = each.get("parameter_list") or each.get("parameter_names")
    order = listed or [x["out"] for x in statements if x["op"] == "parameter"]
    theirs = [name for name in recorded["pair_order"] if recorded["values"].get(f"{name}@GRAD") is not None]
    if built.pair_order != (right := [name for name in order if name in theirs]):
        raise Violation(f"the pairs are of {built.pair_order}, and not {right}")
    if theirs != right:
        if listed or theirs != right[::-1]:
            raise Violation(f"the pairs are of {right}, where {theirs} is recorded")
        yield "pairs come in the order of creation, which 3.3.1 reverses"
    if theirs != recorded["pair_order"]:
        yield "parameters without a gradient are left out, where 3.3.1 pairs them with None"
    if each.get("callbacks"):
        if not built.callback_calls:
            raise Violation("the callback was not called")
        if not recorded.get("callback_calls"):
            yield "callbacks are called, which 3.3.1 ignores"


def _statements(case: Fields) -> list[Fields]:
    statements, known = case.objects("program"), {None}
    for each in statements:
        for key in each.choice("op", _NEEDED):
            if each[key] is None:
                raise Malformed(f"{key!r} is null")
        if each["op"] in ("data", "parameter"):
            each.numbers("value")
        used = [*(x for key in _NAMED for x in each.get(key) or ()), each.get("loss"), each.get("name")]
        if unknown := [name for name in used if name not in known]:
            raise Malformed(f"{each['op']} uses {unknown[0]!r}, which no statement before it makes")
        known |= {each.get("out"), *each.get("outs", ())}
    return statements
