"""The black-box checks of one class as a task for the queue, and what follows if its process dies."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from truestep.verify import ptx
from truestep.verify.blackbox import program
from truestep.verify.blackbox.examine import examine
from truestep.verify.blackbox.runner import Announce, Attempt, Avoided
from truestep.verify.core.literals import keywords, literal
from truestep.verify.core.request import Request
from truestep.verify.core.results import Finding, Result
from truestep.verify.core.targets import Target
from truestep.verify.core.tasks import Task
from truestep.verify.core.worker import Call, Ended, Limits

LARGE = 2048
"""Elements. From here on, running out of time or memory may be the honest cost of the rule."""
LONG = 200
"""Steps, likewise."""
MOST_RESTARTS = 3


def task(target: Target, request: Request) -> Task:
    return Task(
        Result(str(target)),
        functools.partial(examine, target, request),
        _death,
        warm_up=ptx.warm_up,
        after_deaths=functools.partial(_restart, target, request),
    )


def _restart(target: Target, request: Request, deaths: Sequence[Ended]) -> Call | None:
    """The same checks from the start, without the runs that are like those which died."""
    last = deaths[-1]
    if last.attempt is None or len(deaths) > MOST_RESTARTS or (request.first_fault and not _too_much(last)):
        return None
    return functools.partial(_examine_avoiding, target, request, tuple(deaths))


def _examine_avoiding(
    target: Target,
    request: Request,
    deaths: Sequence[Ended],
    tell: Callable[[Result], None],
    announce: Announce,
) -> None:
    def unless_fatal(attempt: Attempt) -> None:
        if any(_is_like(attempt, death) for death in deaths):
            raise Avoided
        announce(attempt)

    def without_avoided(result: Result) -> None:
        """The death's own finding says what was left out."""
        tell(replace(result, findings=[x for x in result.findings if Avoided.MESSAGE not in x.summary]))

    examine(target, request, without_avoided, unless_fatal)


def _is_like(attempt: Attempt, death: Ended) -> bool:
    if not _too_much(death):
        return _marks(death.attempt) <= _marks(attempt)
    if _elements(death.attempt) >= LARGE:
        return _elements(attempt) >= max(LARGE, _elements(death.attempt) // 8)
    return _steps(attempt) >= LONG


def _marks(attempt: Attempt) -> set[str]:
    """What sets a run apart: its input's features, its options and what it does beside stepping."""
    case, run = attempt.experiment.case, attempt.experiment.actual
    marks = {*case.features, *(f"{name}={literal(x)}" for name, x in run.options.items())}
    marks |= {f"{len(shape)} dimensions" for shape in case.shapes if len(shape) > 2}
    sizes = {"large": _elements(attempt) >= LARGE, "long": _steps(attempt) >= LONG}
    marks |= {name for name, holds in sizes.items() if holds}
    # Without numbers, since a relation does the same at several steps.
    actions = (run.first, run.before, run.assign, run.step, run.after, run.body, run.convert)
    marks |= {
        "".join(x for x in code if not x.isdigit()).partition("optimizer = ")[0] for code in actions if code
    }
    return marks | ({run.groups} - {"params"})


def _elements(attempt: Attempt) -> int:
    return sum(map(math.prod, attempt.experiment.case.shapes))


def _steps(attempt: Attempt) -> int:
    return attempt.experiment.case.steps + attempt.driver.delay


def _too_much(death: Ended) -> bool:
    """Whether it ran out of time or memory on an input that the verifier chose to make large."""
    return death.exhausted and (_elements(death.attempt) >= LARGE or _steps(death.attempt) >= LONG)


def _death(death: Ended, limits: Limits) -> Finding:
    what, attempt = death.death, death.attempt
    summary = f"It {what}"
    if attempt is None:
        return Finding("fault", "runs", f"{summary}, as it is imported", ("fatal",), cause=summary)
    experiment = attempt.experiment
    described = f"{keywords(experiment.actual.options) or 'default options'}; {experiment.case.describe()}"
    if _too_much(death):
        summary = (
            f"{_steps(attempt)} steps with {experiment.case.describe()} need more time or memory than "
            "--timeout and --memory allow, so inputs of that size were left out"
        )
        return Finding("untested", "runs", summary, cause=summary)
    source = program.script(
        f"{summary}.",
        experiment,
        attempt.driver,
        program.merely_running(experiment),
        seeded=attempt.seeded,
        context=attempt.launch_context,
    )
    script = program.supervised(source, limits.seconds + 20, limits.memory_bytes)
    return Finding(
        "fault", "runs", summary, ("fatal",), described, "the step returns", f"it {what}", script, summary
    )
