"""The stages that time. Each contender is checked first, as in `truestep bench`."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from gpu_check import correctness
from gpu_check.correctness import ENTRIES, check
from gpu_check.stage import Check
from truestep.bench.components import embedding as embedding_timings
from truestep.bench.converge import curves
from truestep.bench.measure import harness
from truestep.bench.optim import targets
from truestep.bench.optim.comparison import comparison
from truestep.bench.optim.workload import SharedTensors, Workload
from truestep.bench.suites.workloads import WORKLOADS, few_large

Tell: TypeAlias = Callable[[dict[str, list[dict[str, Any]]]], None]

_EFFORT = harness.Effort(seconds_each=0.3, least_samples=5)
_SHAPES = {**WORKLOADS, "few_large": few_large()}
_FIRST = (
    ("AdamW", "gpt2", "float32"),
    ("AdamW", "resnet50", "float32"),
    ("AdamW", "gpt2", "bfloat16"),
    ("AdamW", "many-small", "float32"),
    ("AdamW", "few_large", "float32"),
    ("SGD", "resnet50", "float32"),
    ("Adagrad", "resnet50", "float32"),
)
"""`few_large` is also timed under `torch.compile`, which takes minutes over hundreds of tensors."""


def speed(device: str, seed: int) -> Iterator[Check]:
    """Beside torch's fused, foreach and compiled steps, and a copy of as many bytes."""
    others = [(entry.name, name, "float32") for name in ("gpt2", "few_large") for entry in ENTRIES]
    entries = {entry.name: entry for entry in ENTRIES}
    for case in dict.fromkeys([*_FIRST, *others]):
        optimizer, name, dtype = case
        call = functools.partial(_optimizer, entries[optimizer].target, name, dtype, device, seed)
        rehearsed = case in _FIRST and name != "gpt2"
        yield check(f"{optimizer} on {name}, {dtype}", call, device, rehearsed=rehearsed, timed=True)


def embedding(device: str, seed: int) -> Iterator[Check]:
    """The first timings, the checks of every option, and the other timings."""
    timed = []
    for index, each in enumerate(embedding_timings.comparisons(device, seed, False)):
        call = functools.partial(_embedding, index, device, seed)
        timed.append(check(f"time of {each.labels['case']}", call, device, rehearsed=index == 0, timed=True))
    return itertools.chain(timed[:2], correctness.embedding(device, seed), timed[2:])


def converge(device: str, seed: int) -> Iterator[Check]:
    """A small transformer trains alike with every back end and with torch's."""
    steps = curves.BRIEF_STEPS if device == "cpu" else curves.USUAL_STEPS
    for turn, entry in enumerate(ENTRIES):
        call = functools.partial(_converge, entry.target, steps, device, seed)
        yield check(f"{entry.name}, {steps} steps", call, device, rehearsed=turn < 3, timed=True)


def _optimizer(text: str, name: str, dtype: str, device: str, seed: int, tell: Tell, _: object) -> None:
    (target,), workload = targets.load([text], {}), Workload(name, _SHAPES[name], dtype, 1)
    workload.check_room(device)
    each = comparison(target, SharedTensors(workload, device, seed), compiled=name == "few_large")
    tell({"timings": [row.as_json() for row in each.run(device, _EFFORT, seed)]})


def _embedding(index: int, device: str, seed: int, tell: Tell, _: object) -> None:
    each = next(itertools.islice(embedding_timings.comparisons(device, seed, False), index, None))
    tell({"part_timings": [row.as_json() for row in each.run(device, _EFFORT, seed)]})


def _converge(text: str, steps: int, device: str, seed: int, tell: Tell, _: object) -> None:
    (target,) = targets.load([text], {})
    tell({"convergence": [curves.CurveComparison(steps, device, seed).run(target)]})
