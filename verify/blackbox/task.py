"""The black-box checks of one class as a task for the queue."""

import functools

from truestep.verify.blackbox import program
from truestep.verify.blackbox.examine import examine
from truestep.verify.blackbox.runner import Attempt
from truestep.verify.core.literals import keywords
from truestep.verify.core.request import Request
from truestep.verify.core.results import Finding, Result
from truestep.verify.core.targets import Target
from truestep.verify.core.tasks import Task
from truestep.verify.core.worker import Limits


def task(target: Target, request: Request) -> Task:
    return Task(Result(str(target)), functools.partial(examine, target, request), _death)


def _death(what: str, attempt: Attempt | None, limits: Limits) -> Finding:
    summary = f"It {what}"
    if attempt is None:
        return Finding("fault", "runs", f"{summary}, as it is imported", ("fatal",), cause=summary)
    experiment = attempt.experiment
    verdict = program.merely_running(experiment)
    source = program.script(
        f"{summary}.",
        experiment,
        attempt.driver,
        verdict,
        seeded=attempt.seeded,
        interpreted=attempt.interpreted,
    )
    described = f"{keywords(experiment.actual.options) or 'default options'}; {experiment.case.describe()}"
    script = program.supervised(source, limits.seconds + 20, limits.memory_bytes)
    return Finding(
        "fault", "runs", summary, ("fatal",), described, "the step returns", f"it {what}", script, summary
    )
