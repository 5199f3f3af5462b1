"""The stages that time. Each contender is checked first, as in `truestep bench`."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from gpu_check import correctness
from gpu_check.correctness import BY_NAME, ENTRIES, check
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
_WITH_OPTIONS: tuple[tuple[str, str, dict[str, Any]], ...] = (
    ("gpt2", "float32", {"state_format": "8bit"}),
    ("gpt2", "float32", {"max_grad_norm": 1.0}),
    ("gpt2", "float32", {"state_format": "bfloat16"}),
    ("gpt2", "bfloat16", {"state_format": "8bit", "rounding": "stochastic"}),
    ("gpt2", "bfloat16", {"rounding": "kahan"}),
    ("many-small", "float32", {"state_format": "8bit", "max_grad_norm": 1.0}),
)
"""AdamW's. The summary sets each beside the plain step, which is among the first."""


def speed(device: str, seed: int) -> Iterator[Check]:
    """Beside torch's fused, foreach and compiled steps, and a copy of as many bytes."""

    def timed(optimizer: str, name: str, dtype: str, options: dict[str, Any], *, first: bool) -> Check:
        call = functools.partial(_optimizer, BY_NAME[optimizer].target, options, name, dtype, device, seed)
        label = ", ".join([f"{optimizer} on {name}", dtype, *(f"{key}={x}" for key, x in options.items())])
        return check(label, call, device, rehearsed=first and name != "gpt2", timed=True)

    others = [(entry.name, "gpt2", "float32") for entry in ENTRIES]
    others += [(entry.name, "few_large", "float32") for entry in ENTRIES if entry.peer]
    yield from (timed(*case, {}, first=True) for case in _FIRST)
    yield from (timed("AdamW", *case, first=True) for case in _WITH_OPTIONS)
    yield from (timed(*case, {}, first=False) for case in others if case not in _FIRST)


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


def _optimizer(
    text: str, options: dict[str, Any], name: str, dtype: str, device: str, seed: int, tell: Tell, _: object
) -> None:
    (target,), workload = targets.load([text], options), Workload(name, _SHAPES[name], dtype, 1)
    workload.check_room(device)
    tensors, fused_only = SharedTensors(workload, device, seed), ["truestep"] if options else []
    each = comparison(target, tensors, fused_only=fused_only, compiled=name == "few_large")
    tell({"timings": [row.as_json() for row in each.run(device, _EFFORT, seed)]})


def _embedding(index: int, device: str, seed: int, tell: Tell, _: object) -> None:
    each = next(itertools.islice(embedding_timings.comparisons(device, seed, False), index, None))
    tell({"part_timings": [row.as_json() for row in each.run(device, _EFFORT, seed)]})


def _converge(text: str, steps: int, device: str, seed: int, tell: Tell, _: object) -> None:
    (target,) = targets.load([text], {})
    tell({"convergence": [curves.CurveComparison(steps, device, seed).run(target)]})
