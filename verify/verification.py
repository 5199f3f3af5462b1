"""`verify(request)`, which stands behind the command line, `truestep.check` and the pytest plugin."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from truestep.impl.optim.options import STEP_OPTIONS
from truestep.verify import components, ptx, runner
from truestep.verify.blackbox.task import task as black_box_task
from truestep.verify.core import discovery
from truestep.verify.core.baseline import Baseline
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.pool import Pool
from truestep.verify.core.progress import Progress, silent
from truestep.verify.core.request import Request
from truestep.verify.core.results import Result
from truestep.verify.core.targets import Target
from truestep.verify.core.tasks import Task, TaskQueue
from truestep.verify.optim import registry
from truestep.verify.scenario import Scenario

Item = TypeVar("Item")


@dataclass(frozen=True)
class Results:
    subjects: list[Result]
    peers: list[Result]
    interrupted: bool
    """Whether Ctrl-C ended the work. The results then have what was found so far."""
    baseline: Baseline | None
    """The request's, with the faults that it was asked to accept."""
    stale: list[str]
    """A line for each entry of the baseline that accepts nothing."""


def verify(
    request: Request, progress: Progress = silent, finished: Callable[[Result], None] = lambda result: None
) -> Results:
    """Run every check that applies to the request's targets, on one pool of workers. This writes no file.

    `finished` gets each result as soon as it is whole. Raises CannotRun if the request is at fault.
    """
    optimizers, component_names = _subjects(request)
    baseline, interrupted = request.baseline, False
    with Pool(request.jobs, request.limits, request.device) as pool:
        pool.start(len(optimizers) + len(component_names))  # They import torch while the checks load here.
        # A subject's tasks stay together in one shard.
        by_subject = [
            [components.checks_of(name).tasks(request) for name in component_names],
            [[components.checks_of("embedding").task_for(text, request)] for text in request.embeddings],
        ]
        around = functools.partial(ptx.for_subjects_on, request.device)
        classes = discovery.resolve(pool, optimizers, request, around) if optimizers else []
        baseline = baseline and discovery.with_spellings(pool, baseline, classes)
        by_subject.insert(0, [_optimizer_tasks(target, request) for target in classes])
        all_targets = [tasks[0].empty.target for kind in by_subject for tasks in kind]
        ours = [{tasks[0].empty.target: tasks for tasks in _shard(kind, request)} for kind in by_subject]
        for_peers = replace(request, quick=request.quick and not request.peers_in_full)
        peer_tasks = [black_box_task(target, for_peers) for target in request.peers]
        queue = TaskQueue(pool, _in_starting_order(*ours) + peer_tasks)
        try:
            queue.run(progress, lambda result: finished(baseline.applied_to(result) if baseline else result))
        except KeyboardInterrupt:
            interrupted = True
    subjects = [queue.result(target) for kind in ours for target in kind]
    peers = [queue.result(str(target)) for target in request.peers]
    if baseline is None:
        return Results(subjects, peers, interrupted, None, [])
    if request.accept and not interrupted:
        baseline = baseline.accepting(subjects, request.accept)
    subjects = [baseline.applied_to(subject) for subject in subjects]
    return Results(subjects, peers, interrupted, baseline, baseline.stale(subjects, all_targets))


def _subjects(request: Request) -> tuple[list[Target], list[str]]:
    """The targets that are optimizers, and the names of the components among the targets."""
    only_for_optimizers = request.fixed or request.factory or request.against or request.spec
    targets = list(request.targets)
    if not (targets or request.embeddings):
        texts = [*registry.targets(), *(() if only_for_optimizers else components.TARGETS.values())]
        targets = list(map(Target.parse, texts))
    optimizers = [target for target in targets if not components.named_by(target)]
    if only_for_optimizers and not optimizers:
        raise CannotRun("--set, --factory, --against and --spec apply only to optimizers.")
    return optimizers, list(dict.fromkeys(filter(None, map(components.named_by, targets))))


def _optimizer_tasks(target: Target, request: Request) -> list[Task]:
    """A built-in optimizer is checked from outside like any other, and also against its references."""
    limited = any(entry.target == str(target) for entry in registry.LIMITED)
    if limited and not (request.spec or request.against or request.factory):
        request = replace(request, against=Target("torch.optim", target.name))
    entries = [] if request.fixed or request.factory else [*registry.ENTRIES, *registry.LIMITED]
    if (entry := next((x for x in entries if x.target == str(target)), None)) is None:
        return [black_box_task(target, request)]
    if request.brief and entry.sampled_in:
        return [runner.task(entry, request, alone=True)]
    if request.brief and not limited and entry.name != "AdamW":
        request = replace(request, fixed=STEP_OPTIONS)
    return [runner.task(entry, request), black_box_task(target, request)]


def _shard(items: Sequence[Item], request: Request) -> Sequence[Item]:
    index, count = request.shard
    return items[index - 1 :: count]


def _in_starting_order(optimizers: dict[str, list[Task]], *others: dict[str, list[Task]]) -> list[Task]:
    """Optimizers with one task give the first results soon. The components take longest, so they are next."""
    groups = [
        *(tasks for tasks in optimizers.values() if len(tasks) == 1),
        *(tasks for kind in others for tasks in kind.values()),
        *(tasks for tasks in optimizers.values() if len(tasks) > 1),
    ]
    return [task for tasks in groups for task in tasks]


def reproduce(target: Any, name: str, example: Any, backend: str | None, device: str) -> int:
    """See `truestep.reproduce`."""
    if callable(target) or target == "fbgemm":
        embedding = components.checks_of("embedding")
        other = target if callable(target) else embedding.fbgemm.Fbgemm
        return int(embedding.reproduce(name, example, backend, device, other))
    if component := components.named_by(Target.parse(target)):
        return int(components.checks_of(component).reproduce(name, example, backend, device))
    return runner.reproduce(target, str(backend), device, name, Scenario.from_dict(example))
