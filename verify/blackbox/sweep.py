"""Verifies many targets, each in a process of its own."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from truestep.impl.spelling import did_you_mean
from truestep.verify.blackbox import program
from truestep.verify.blackbox.examine import examine
from truestep.verify.blackbox.runner import Attempt
from truestep.verify.core import signature, targets
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.literals import keywords
from truestep.verify.core.pool import Job, Pool
from truestep.verify.core.progress import Progress, silent
from truestep.verify.core.request import Request
from truestep.verify.core.results import PROPERTIES, Finding, Result
from truestep.verify.core.targets import Target
from truestep.verify.core.worker import Limits


def resolve(pool: Pool, given: Sequence[Target], request: Request) -> list[Target]:
    """Each class that the targets name, once. Even the import happens in a worker."""
    jobs = {
        each: Job(
            functools.partial(
                _expand, each, [] if request.factory or each not in given else list(request.fixed)
            )
        )
        for each in (*given, request.factory, request.against)
        if each
    }
    pool.start(pool.jobs if len(given) > 1 or not given[0].name else 1)
    pool.run(list(jobs.values()))
    for each, job in jobs.items():
        assert job.ended
        if job.ended.death and each in given:
            job.told = [each]  # It will die again, and that is a finding about it alone.
        elif job.ended.death:
            raise CannotRun(f"Importing {each.source} failed: it {job.ended.death}.")
        if problem := job.ended.error or job.ended.bug:
            raise CannotRun(problem)
    return list(dict.fromkeys(found for each in given for found in jobs[each].told))


def _expand(each: Target, fixed: list[str], tell: Callable[[Any], None], announce: object) -> None:
    found = targets.expand(each)
    for name in fixed if each.name else ():  # In a whole module, some classes may lack the argument.
        if not signature.accepts(cls := getattr(targets.load(each), each.name), name):
            known = list(signature.read(cls, {}).defaults)
            raise CannotRun(f"{each} has no argument {name!r} to set.{did_you_mean(name, known)}")
    tell(found)


class Sweep:
    """Its `subjects` can be read at any time, such as after Ctrl-C."""

    def __init__(self, pool: Pool, work: Sequence[tuple[Target, Request]]) -> None:
        self._pool = pool
        self._jobs = [(each, Job(functools.partial(examine, each, request))) for each, request in work]

    def run(self, progress: Progress = silent) -> list[Result]:
        def heard(job: Job) -> None:
            if job.ended and job.ended.error:
                raise CannotRun(job.ended.error)
            done = sum(
                len(PROPERTIES) if x.ended else len(x.told.tallies) if x.told else 0 for _, x in self._jobs
            )
            progress(job.told.target if job.told else "", done, len(self._jobs) * len(PROPERTIES))

        self._pool.run([job for _, job in self._jobs], heard)
        return self.subjects

    @property
    def subjects(self) -> list[Result]:
        return [_subject(each, job, self._pool.limits) for each, job in self._jobs]


def _subject(each: Target, job: Job, limits: Limits) -> Result:
    told: Result = job.told or Result(str(each))
    name = next((name for name in PROPERTIES if name not in told.tallies), "runs")
    last = []
    if job.ended is None:
        last = [] if told.finished else [Finding("untested", name, "The run was interrupted")]
    elif job.ended.bug:
        last = [Finding("untested", name, f"The verifier itself failed here. {job.ended.bug}")]
    elif job.ended.death:
        last = [_death(job.ended.death, job.ended.attempt, limits)]
    return dataclasses.replace(told, findings=told.findings + last)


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
    return Finding("fault", "runs", summary, ("fatal",), described, "it returns", what, script, summary)
