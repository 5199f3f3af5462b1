"""How long work says where it is, without knowing who listens."""

from collections.abc import Callable
from typing import TypeAlias

Progress: TypeAlias = Callable[[str, int, int], None]
"""Called with what is going on, the units done, and the units in all."""


def silent(what: str, done: int, total: int) -> None:
    """The Progress that shows nothing."""
