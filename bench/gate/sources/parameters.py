"""Knows a benchmark's parameter again in another process, where it may have another address or place.

A source's script loads this in the project's environment, whose Python may be 3.8.
"""

from __future__ import annotations

import json
import os
import re
from typing import Any

_LITERAL = (str, bytes, int, float, complex, bool, type(None))
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+|\b0x[0-9a-fA-F]{10,}\b")
_OWN_FOLDERS = sorted(filter(None, json.loads(os.environ.get("TRUESTEP_OWN_FOLDERS", "[]"))), key=len)[::-1]


def portable(text: str) -> str:
    """Without addresses, and without the folders that each side has of its own."""
    return _relative(_ADDRESS.sub("", text))


def _relative(text: str) -> str:
    for folder in _OWN_FOLDERS:
        for spelling in (folder, folder.encode("unicode_escape").decode()):
            text = text.replace(spelling + os.sep, "").replace(spelling, ".")
    return text


def describe(values: list[Any]) -> list[dict[str, Any]]:
    """For each value of one parameter: its `name` in a case's, and what else tells it from the others."""
    labels = list(map(_label, values))
    found = []
    for place, (value, label) in enumerate(zip(values, labels)):  # noqa: B905
        repeated = labels.count(label) > 1
        found.append(
            {
                "name": f"{label} ({labels[:place].count(label)})" if repeated else label,
                "label": label,
                "inside": _inside(value) if repeated else "",
                "kind": None if _is_literal(value) else type(value).__qualname__,
                "place": place,
                "others": labels if not _is_literal(value) else [],
            }
        )
    return found


def find(wanted: dict[str, Any], offered: list[dict[str, Any]]) -> int | None:
    """The place of the one that is `wanted`.

    An object's repr may list a set in another order, or have changed altogether. If so, the one is taken that
    has the same letters, or else the same place and type.
    """
    alike = [x for x in offered if x["label"] == wanted["label"]]
    for same in (alike, [x for x in alike if x["inside"] == wanted["inside"]]):
        if len(same) == 1:
            return int(same[0]["place"])
    if same := [x for x in alike if x["name"] == wanted["name"]]:
        return int(same[0]["place"])
    kin = [x for x in offered if wanted["kind"] and x["kind"] == wanted["kind"]]
    kin = [x for x in kin if len(offered) == len(wanted["others"]) and x["label"] not in wanted["others"]]
    shuffled = [x for x in kin if sorted(x["label"]) == sorted(wanted["label"])]
    same = shuffled if len(shuffled) == 1 else [x for x in kin if x["place"] == wanted["place"]]
    return int(same[0]["place"]) if same else None


def _is_literal(value: Any) -> bool:
    if type(value) is dict:
        value = list(value.items())
    return (
        all(map(_is_literal, value))
        if type(value) in (tuple, list, set, frozenset)
        else type(value) in _LITERAL
    )


def _label(value: Any) -> str:
    """Its repr, with no address and with sets in order."""
    kind = type(value)
    if kind in _LITERAL:
        return _relative(repr(value))
    if kind in (set, frozenset) and value:
        listed = ", ".join(sorted(map(_label, value)))
        return f"{{{listed}}}" if kind is set else f"frozenset({{{listed}}})"
    if kind is dict:
        return "{" + ", ".join(f"{_label(key)}: {_label(x)}" for key, x in value.items()) + "}"
    if kind in (tuple, list):
        listed = ", ".join(map(_label, value))
        return f"[{listed}]" if kind is list else f"({listed}{',' * (len(value) == 1)})"
    return portable(repr(value))


def _inside(value: Any) -> str:
    """What an object or a function holds."""
    if (code := getattr(value, "__code__", None)) is None:
        return _label(dict(getattr(value, "__dict__", {})))
    cells = [cell.cell_contents for cell in value.__closure__ or ()]
    return _label([code.co_code, code.co_names, code.co_consts, value.__defaults__, cells])
