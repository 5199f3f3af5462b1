"""Checks of arguments and of saved states that the training tools share."""

import operator
from collections.abc import Collection, Mapping
from typing import Any


def whole(name: str, value: Any, least: int = 0) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r:.60}.")
    if (number := operator.index(value)) < least:
        raise ValueError(f"{name} must be {least} or more, not {number}.")
    return number


def limit(name: str, value: Any) -> int | None:
    try:
        return None if value is None else whole(name, value)
    except ValueError as error:
        raise ValueError(f"{error} None turns it off.") from None


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r:.60}.")
    return value


def saved_by(what: str, state: Any, keys: Collection[str], version: int) -> None:
    """Raise unless `state` has that format, and all its keys."""
    found = state.get("format") if isinstance(state, Mapping) else None
    if type(found) is int and found > version:
        raise ValueError(f"This {what} has format {found}, and truestep reads up to {version}. Upgrade it.")
    if type(found) is not int or found < 1:
        raise ValueError(f"This is no {what}, which is a dict with a format number.")
    if missing := [key for key in keys if key not in state]:
        raise ValueError(f"This is no whole {what}: it lacks {missing[0]!r}.")
