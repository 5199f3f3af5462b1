"""The two ways in which a check ends early, and a hint for a misspelt request."""

import difflib
from collections.abc import Iterable


class CannotRun(Exception):
    """The request or the machine is at fault, and nothing has been shown about the subject."""


class Violation(AssertionError):
    """The subject has been shown to be wrong."""


def did_you_mean(wanted: str, names: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence, after a space, that offers the nearest name. Empty if none is near."""
    return "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(wanted, names, 1, cutoff))
