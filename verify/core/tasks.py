"""The queue of tasks that all checks share. A task checks one subject, or one side of it, in a worker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from truestep.verify.core.errors import CannotRun
from truestep.verify.core.pool import Job, Pool
from truestep.verify.core.progress import Progress, silent
from truestep.verify.core.results import Finding, Result, merged
from truestep.verify.core.worker import Call, Ended, Limits

OWN_ALLOWANCE = 10
"""For the checks of truestep's own code, in which one example may compile kernels or fill a GPU."""


@dataclass(frozen=True)
class Task:
    empty: Result
    """Its result before it has told any: the target and the properties to check."""
    call: Call
    """It tells a Result after each property, since its process may not live to the next."""
    explain_death: Callable[[Ended, Limits], Finding] | None = None
    """Makes the finding from what the subject did to its process, and the task's last announcement."""
    allowance: int = 1
    warm_up: Callable[[], None] | None = None
    after_deaths: Callable[[Sequence[Ended]], Call | None] | None = None
    """As a Job's."""


class TaskQueue:
    """Its `results` can be read at any time, such as after Ctrl-C. They do not depend on the pool's size."""

    def __init__(self, pool: Pool, tasks: Sequence[Task]) -> None:
        self._pool = pool
        self._jobs = [
            (task, Job(task.call, task.allowance, task.warm_up, task.after_deaths)) for task in tasks
        ]

    def run(
        self, progress: Progress = silent, finished: Callable[[Result], None] = lambda result: None
    ) -> list[Result]:
        """Starts the tasks in their order. `finished` gets each subject's result as soon as it is whole."""
        total = sum(len(task.empty.properties) for task, _ in self._jobs)

        def heard(job: Job) -> None:
            if job.ended and job.ended.error:
                raise CannotRun(job.ended.error)
            target = next(task.empty.target for task, each in self._jobs if each is job)
            progress(target, sum(_properties_done(*pair) for pair in self._jobs), total)
            if all(each.ended for task, each in self._jobs if task.empty.target == target):
                finished(self.result(target))

        self._pool.run([job for _, job in self._jobs], heard)
        return self.results

    @property
    def results(self) -> list[Result]:
        return [self.result(name) for name in dict.fromkeys(task.empty.target for task, _ in self._jobs)]

    def result(self, target: str) -> Result:
        return merged([self._so_far(task, job) for task, job in self._jobs if task.empty.target == target])

    def _so_far(self, task: Task, job: Job) -> Result:
        told: Result = job.told or task.empty
        name = next((name for name in told.properties if name not in told.tallies), told.properties[0])
        fatal = bool(job.ended and job.ended.death)
        deaths = [self._explained(task, x, name) for x in (*job.deaths, job.ended) if x and x.death]
        last = [x for i, x in enumerate(deaths) if x.summary not in [y.summary for y in deaths[:i]]]
        if job.ended is None and not told.finished:
            last.append(Finding("untested", name, "The run was interrupted"))
        elif job.ended and job.ended.bug:
            last.append(Finding("untested", name, f"The verifier itself failed here. {job.ended.bug}"))
            fatal = True
        return replace(told, findings=[*told.findings, *last], finished=told.finished and not fatal)

    def _explained(self, task: Task, ended: Ended, name: str) -> Finding:
        if task.explain_death:
            return task.explain_death(ended, self._pool.limits)
        death = ended.death
        return Finding("fault", name, f"It {death}", ("fatal",), right="it returns", seen=f"it {death}")


def _properties_done(task: Task, job: Job) -> int:
    return len(task.empty.properties) if job.ended else len(job.told.tallies) if job.told else 0
