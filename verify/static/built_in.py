"""The checks of the backward helpers, for `truestep verify`."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from truestep.verify import components, report
from truestep.verify.core.evidence import Evidence
from truestep.verify.core.hypothesis_runner import Search
from truestep.verify.core.request import Request
from truestep.verify.core.results import Result
from truestep.verify.core.tasks import OWN_ALLOWANCE, Task
from truestep.verify.static import properties, strategies

PROPERTIES: dict[str, Callable[[Any, Evidence], None]] = {
    "autograd": properties.matches_autograd,
    "differences": properties.matches_differences,
    "training": properties.trains_as_eagerly,
}


def tasks(request: Request) -> list[Task]:
    return [Task(_empty(), functools.partial(examine, request), allowance=OWN_ALLOWANCE)]


def _empty() -> Result:
    evidence = "eager autograd and finite differences"
    return Result(components.TARGETS["static"], evidence, ["fx"], properties=tuple(PROPERTIES))


def examine(request: Request, tell: Callable[[Result], None], announce: object = None) -> None:
    result, seed = _empty(), request.seed
    for name, test in PROPERTIES.items():
        search: Search[Any] = Search(test)
        if name == "training":
            with torch.random.fork_rng(devices=[]):
                for optimizer, fused in (("SGD", False), ("AdamW", True)):
                    if search.fails((optimizer, fused, request.device, seed)):
                        break
        else:
            smooth = name == "differences"
            examples = math.ceil((25 if smooth else 75) * components.effort(request))
            search.draw(strategies.scripts(smooth=smooth), examples, f"{seed} {name}")
        report.conclude(result, name, search.evidence, search.failure)
        result.finished = len(result.tallies) == len(PROPERTIES)
        tell(result)


def reproduce(name: str, example: Any, backend: str | None, device: str) -> int:
    return report.reproduce(PROPERTIES[name], example)
