"""Which programs this thread is building."""

import threading
from typing import Any, NamedTuple

from truestep.impl.static.core import Core


class Pair(NamedTuple):
    main: Core
    startup: Core


class _Local(threading.local):
    def __init__(self) -> None:
        self.guards: list[Pair] = []
        self.modules: list[tuple[object, dict[str, Any]]] = []
        """Those whose forward is in progress, each with the buffers that it had before."""


local = _Local()
defaults: list[Pair] = []
"""The pair that all threads share outside any guard."""


def guards() -> list[Pair]:
    return local.guards


def main() -> Core:
    return (local.guards or defaults)[-1].main


def startup() -> Core:
    return (local.guards or defaults)[-1].startup
