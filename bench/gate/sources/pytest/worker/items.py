"""Knows a test again in another process, where its parameters may have another order or other IDs."""

from __future__ import annotations

import hashlib
import re
import runpy
from pathlib import Path
from typing import Any

_parameters = runpy.run_path(str(Path(__file__).parents[2] / "parameters.py"))
_SHOWN_IN_ID = (str, bytes, int, float, complex, bool, type(None))
_LIKENESSES = (
    ("label", "inside", "id"),
    ("label", "inside"),
    ("label", "id"),
    ("label",),
    ("letters",),
    ("id",),
)
"""What two descriptions of one test may share, the surest first."""


def describe(session: Any, addresses: Any = None) -> list[tuple[dict[str, Any], Any]]:
    """Each benchmark's description, with pytest's item. `addresses` narrows it to those tests' functions."""
    wanted = addresses and {(x["file"], x["function"]) for x in addresses}
    functions: dict[tuple[str, str], list[tuple[str, Any]]] = {}
    for file, item in session.benchmarks:
        function, bracket, rest = item.nodeid.partition("::")[2].partition("[")
        if not wanted or (file, function) in wanted:
            functions.setdefault((file, function), []).append((_parameters["portable"](bracket + rest), item))
    found = []
    for (file, function), cases in functions.items():
        ids = [name for name, _ in cases]
        values = _values(ids, [getattr(getattr(item, "callspec", None), "params", {}) for _, item in cases])
        for place, (name, item) in enumerate(cases):
            unique = f"{name} ({ids[:place].count(name)})" if ids.count(name) > 1 else name
            found.append(({"file": file, "function": function, "id": unique, **values[place]}, item))
    return found


def _values(ids: list[str], cases: list[dict[str, Any]]) -> list[dict[str, str]]:
    """Digests of each case's parameters. There are none if the IDs say it all, or if a repr fails."""
    objects = {name for case in cases for name, value in case.items() if type(value) not in _SHOWN_IN_ID}
    # pytest numbers an object that has no ID, and IDs that are equal. An ID may also list a set.
    numbered = len({re.sub(r"_?\d*\]$", "", x) for x in ids}) < len(ids)
    unsure = "|".join([r"\{", *(rf"{re.escape(name)}\d" for name in objects)])
    if not (objects and (numbered or any(re.search(unsure, x) for x in ids))):
        return [{} for _ in cases]
    try:
        columns = [_parameters["describe"]([x.get(name) for x in cases]) for name in sorted(cases[0])]
    except Exception:
        return [{} for _ in cases]
    return [
        {
            "label": _digest([x["label"] for x in row]),
            "inside": _digest([x["inside"] for x in row]),
            "letters": _digest(
                [(sorted(x["label"]) if x["kind"] and len(x["label"]) < 9999 else x["label"]) for x in row]
            ),
        }
        for row in zip(*columns)  # noqa: B905
    ]


def _digest(value: Any) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def match(wanted: list[dict[str, Any]], offered: list[dict[str, Any]]) -> dict[int, int]:
    """For the cases of one function, each one's place among those `offered`, by its place in `wanted`."""
    places: dict[int, int] = {}
    for keys in _LIKENESSES:
        taken = set(places.values())
        free: dict[tuple[str, ...], list[int]] = {}
        for place, each in enumerate(offered):
            if place not in taken and all(key in each for key in keys):
                free.setdefault(tuple(each[key] for key in keys), []).append(place)
        for place, each in enumerate(wanted):
            alike = free.get(tuple(each.get(key, "?") for key in keys), [])
            if place not in places and len(alike) == 1:
                places[place] = alike.pop()
    return places


def find(address: Any, listed: list[tuple[dict[str, Any], Any]]) -> Any:
    kin = [x for x in listed if (x[0]["file"], x[0]["function"]) == (address["file"], address["function"])]
    if not (places := match([address], [described for described, _ in kin])):
        name = address["function"] + address["id"]
        raise LookupError(f"pytest finds no {name} in this process, so its parameters vary")
    return kin[places[0]][1]
