"""The checks of the training tools, for `truestep verify`."""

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
from truestep.verify.training import aggregates, counters, loops

PROPERTIES: dict[str, Callable[[Any, Evidence], None]] = {
    "counters": counters.follows_the_model,
    "aggregates": aggregates.matches_pandas,
    "plain-loop": loops.matches_a_plain_loop,
    "resume": loops.resumes_exactly,
}
_EXAMPLES = {"counters": 60, "aggregates": 60, "plain-loop": 20, "resume": 30}


def tasks(request: Request) -> list[Task]:
    return [Task(_empty(), functools.partial(examine, request), allowance=OWN_ALLOWANCE)]


def _empty() -> Result:
    evidence = "a model, pandas and a plain loop"
    return Result(components.TARGETS["training"], evidence, ["loop"], properties=tuple(PROPERTIES))


def examine(request: Request, tell: Callable[[Result], None], announce: object = None) -> None:
    result = _empty()
    for name, test in PROPERTIES.items():
        search: Search[Any] = Search(test)
        examples, seed = math.ceil(_EXAMPLES[name] * components.effort(request)), f"{request.seed} {name}"
        with torch.random.fork_rng(devices=[]):
            if name == "counters":
                search.failure = counters.search(search.evidence, examples, seed)
            else:
                strategy = aggregates.runs() if name == "aggregates" else loops.cases(request.device)
                search.draw(strategy, examples, seed)
        report.conclude(result, name, search.evidence, search.failure)
        result.finished = len(result.tallies) == len(PROPERTIES)
        tell(result)


def reproduce(name: str, example: Any, backend: str | None, device: str) -> int:
    return report.reproduce(PROPERTIES[name], example)
