"""Which programs this thread is building."""

import threading
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from truestep.impl.static.core import Core


class Pair(NamedTuple):
    main: "Core"
    startup: "Core"


class _Local(threading.local):
    def __init__(self) -> None:
        self.guards: list[Pair] = []
        self.modules: list[tuple[Any, dict[str, Any]]] = []
        """Those whose forward is in progress, each with the buffers that it had before."""


local = _Local()
defaults: list[Pair] = []
"""The pair that all threads share outside any guard."""


def in_torchs_module() -> bool:
    """Whether the innermost forward in progress is one that torch wrote."""
    return any(type(x).forward.__module__.startswith("torch.nn.") for x, _ in local.modules[-1:])


def main() -> "Core":
    return (local.guards or defaults)[-1].main


def startup() -> "Core":
    return (local.guards or defaults)[-1].startup
