"""The checks of the training tools, for `truestep verify`."""

import math
from typing import Any

import torch

from truestep.verify.core.hypothesis_runner import Search
from truestep.verify.optim.checks import DEPTHS
from truestep.verify.report import Report
from truestep.verify.training import aggregates, counters, loops


def paths(device: str) -> list[str]:
    return ["loop"]


def examine(path: str, device: str, seed: int, depth: str) -> Report:
    tests: dict[str, tuple[Any, Any, int]] = {
        "counters": (counters.follows_the_model, None, 60),
        "aggregates": (aggregates.matches_pandas, aggregates.runs(), 60),
        "plain-loop": (loops.matches_a_plain_loop, loops.cases(device), 20),
        "resume": (loops.resumes_exactly, loops.cases(device), 30),
    }
    report = Report("", "a model, pandas and a plain loop", [path], properties=tuple(tests))
    for name, (test, strategy, usual) in tests.items():
        search: Search[Any] = Search(test)
        examples = math.ceil(usual * max(DEPTHS[depth], 0.2))
        with torch.random.fork_rng(devices=[]):
            if strategy is None:
                search.failure = counters.search(search.evidence, examples, f"{seed} {name}")
            else:
                search.draw(strategy, examples, f"{seed} {name}")
        report.conclude(name, test, search.failure, search.evidence)
    report.finished = True
    return report
