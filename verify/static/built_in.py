"""The checks of the backward helpers, for `truestep verify`."""

import math
from collections.abc import Callable
from typing import Any

import torch

from truestep.verify.core.evidence import Evidence
from truestep.verify.core.hypothesis_runner import Search
from truestep.verify.optim.checks import DEPTHS
from truestep.verify.report import Report
from truestep.verify.static import properties, strategies

_TESTS: dict[str, Callable[[Any, Evidence], None]] = {
    "autograd": properties.matches_autograd,
    "differences": properties.matches_differences,
    "training": properties.trains_as_eagerly,
}


def paths(device: str) -> list[str]:
    return ["fx"]


def examine(path: str, device: str, seed: int, depth: str) -> Report:
    report = Report("", "eager autograd and finite differences", [path], properties=tuple(_TESTS))
    effort = max(DEPTHS[depth], 0.2)
    for name, test in _TESTS.items():
        search: Search[Any] = Search(test)
        if name == "training":
            with torch.random.fork_rng(devices=[]):
                any(search.fails((*case, device, seed)) for case in (("SGD", False), ("AdamW", True)))
        else:
            smooth = name == "differences"
            search.draw(
                strategies.scripts(smooth=smooth),
                math.ceil((25 if smooth else 75) * effort),
                f"{seed} {name}",
            )
        report.conclude(name, test, search.failure, search.evidence)
    report.finished = True
    return report
