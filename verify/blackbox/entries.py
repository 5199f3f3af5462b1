"""Writes up a fault: what is wrong, on which input, the values, and the reproducer."""

from truestep.verify.blackbox import program
from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.execution import Raised
from truestep.verify.blackbox.experiments import Differed, ExperimentRunner
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.wording import condition, distinguished, sentence
from truestep.verify.core.literals import keywords
from truestep.verify.core.results import Finding


def differing(
    runner: ExperimentRunner,
    name: str,
    wrong: str,
    experiment: Experiment,
    difference: Differed,
    trigger: frozenset[str],
) -> Finding:
    summary = sentence(condition(experiment.case) + wrong)
    # Well under what was seen, but with room for a fix that rounds otherwise.
    tolerance = max(difference.tolerance, min(difference.gap, difference.scale) / 20)
    script = runner.script(
        f"{summary}.", experiment, program.comparing(experiment, difference.key, tolerance)
    )
    right, seen = distinguished(difference.right, difference.seen)
    if experiment.must_differ or experiment.must_be_finite:
        right = "any other value" if experiment.must_differ else "a finite value"
    place = f"{difference.key}{difference.where}"
    given = _input(runner, experiment.case)
    return Finding(
        "fault", name, summary, tuple(sorted(trigger)), given, right, f"{place} is {seen}", script, summary
    )


def raising(
    runner: ExperimentRunner,
    name: str,
    doing: str,
    experiment: Experiment,
    error: Raised,
    trigger: frozenset[str],
) -> Finding:
    summary = sentence(f"{condition(experiment.case)}{doing} raises {error.message}")
    script = runner.script(summary, experiment, program.merely_running(experiment))
    given, seen = _input(runner, experiment.case), f"{error.message} (at {error.site})"
    cause = error.place if error.in_subject else summary
    return Finding("fault", name, summary, tuple(sorted(trigger)), given, "no error", seen, script, cause)


def _input(runner: ExperimentRunner, case: InputCase) -> str:
    steps = case.steps + runner.driver.delay
    arguments = keywords(runner.options(case)) or "default options"
    arguments += f"; under test: {keywords(dict([case.under_test]))}" if case.under_test else ""
    return f"{arguments}; {case.describe()}; {steps} step{'s' * (steps > 1)}"
