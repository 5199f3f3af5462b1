"""A hint for a misspelt name."""

import difflib
from collections.abc import Iterable


def did_you_mean(wanted: str, names: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence, after a space, that offers the nearest name whatever its case. Empty if none is near."""
    by_lower = {name.lower(): name for name in names}
    nearest = difflib.get_close_matches(wanted.lower(), by_lower, 1, cutoff)
    return f" Did you mean {by_lower[nearest[0]]}?" if nearest else ""
