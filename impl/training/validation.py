"""Checks of arguments and of saved states that the training tools share."""

from collections.abc import Collection, Mapping
from typing import Any

from truestep.impl.arguments import whole


def limit(name: str, value: Any) -> int | None:
    try:
        return None if value is None else whole(name, value)
    except ValueError as error:
        raise ValueError(f"{error} None turns it off.") from None


def name(what: str, value: Any) -> str:
    """As a plain string. A subclass, such as an enum or NumPy's, would not load from a checkpoint."""
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a string, not {value!r:.60}.")
    return str.__str__(value)


def check_saved(what: str, state: Any, keys: Collection[str], version: int) -> None:
    """Raise unless `state` has that format, and all its keys."""
    found = state.get("format") if isinstance(state, Mapping) else None
    if type(found) is int and found > version:
        raise ValueError(f"This {what} has format {found}, and truestep reads up to {version}. Upgrade it.")
    if type(found) is not int or found < 1:
        raise ValueError(f"This is not a {what}, which is a dict with a format number.")
    if missing := [key for key in keys if key not in state]:
        raise ValueError(f"This {what} is incomplete: it lacks {missing[0]!r}.")
