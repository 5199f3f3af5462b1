"""Writes up a fault: what was run, what was expected, what came out, and the reproducer."""

from dataclasses import replace

from truestep.verify.blackbox import program
from truestep.verify.blackbox.execution import Raised
from truestep.verify.blackbox.experiments import Differed, ExperimentRunner
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.wording import condition, distinguished, sentence
from truestep.verify.core.literals import keywords
from truestep.verify.core.results import Finding
from truestep.verify.ptx import KernelFault


def differing(
    runner: ExperimentRunner,
    name: str,
    wrong: str,
    experiment: Experiment,
    difference: Differed,
    trigger: frozenset[str],
) -> Finding:
    summary = sentence(condition(experiment.case) + wrong)
    given, (expected, actual) = _input(runner, experiment), _values(experiment, difference)
    finding = Finding("fault", name, summary, tuple(sorted(trigger)), given, expected, actual, cause=summary)
    # Well under the difference, but with room for a fix that rounds differently.
    tolerance = max(difference.tolerance, min(difference.gap, difference.scale) / 20)
    ending = program.comparing(experiment, difference.key, tolerance)
    return _with_reproducer(finding, runner, experiment, ending)


def raising(
    runner: ExperimentRunner,
    name: str,
    doing: str,
    experiment: Experiment,
    error: Raised,
    trigger: frozenset[str],
) -> Finding:
    if error.kernel_fault:
        return _in_a_kernel(runner, experiment, error.kernel_fault, error.place, trigger)
    summary = sentence(f"{condition(experiment.case)}{doing} raises {error.message}")
    given = _input(runner, experiment)
    site = f"at {error.site}" if error.in_subject else f"in the line `{error.site}`"
    expected, actual = f"{doing} raises no error", f"{error.message} ({site})"
    cause = error.place if error.in_subject else summary
    finding = Finding("fault", name, summary, tuple(sorted(trigger)), given, expected, actual, cause=cause)
    return _with_reproducer(finding, runner, experiment, program.merely_running(experiment))


def _in_a_kernel(
    runner: ExperimentRunner, experiment: Experiment, fault: KernelFault, cause: str, trigger: frozenset[str]
) -> Finding:
    summary, given = sentence(f"{condition(experiment.case)}{fault}"), _input(runner, experiment)
    named = tuple(sorted({*trigger, fault.hazard}))
    finding = Finding("fault", "kernels", summary, named, given, fault.expected, fault.actual, cause=cause)
    return _with_reproducer(finding, runner, experiment, program.merely_running(experiment))


def _input(runner: ExperimentRunner, experiment: Experiment) -> str:
    case = experiment.case
    steps = case.steps + runner.driver.delay
    is_one_run = experiment.expected is not None and experiment.expected.constant
    parts = [keywords(experiment.actual.options if is_one_run else runner.options(case)) or "default options"]
    if case.under_test:
        parts.append(f"the option tested is {keywords(dict([case.under_test]))}")
    parts.append(case.describe())
    if experiment.float64_default:
        parts.append("all converted to float64")
    return "; ".join([*parts, "1 step" if steps == 1 else f"{steps} steps"])


def _values(experiment: Experiment, difference: Differed) -> tuple[str, str]:
    """What was expected and what came out, each with the run that it is from."""
    what = f"{difference.key}{difference.where}"
    expected, actual = distinguished(difference.expected, difference.actual)
    if experiment.expected is None:
        return f"{what} is {'finite' if experiment.must_be_finite else 0}", f"{what} is {actual}"
    if experiment.must_differ:
        return (
            f"the parameters end differently {experiment.actual.about} than {experiment.expected.about}",
            "both runs end with exactly the same parameters",
        )
    return (
        f"{what} is {expected} ({experiment.expected.about})",
        f"{what} is {actual} ({experiment.actual.about})",
    )


def _with_reproducer(
    finding: Finding, runner: ExperimentRunner, experiment: Experiment, ending: str
) -> Finding:
    heading = [
        f"{finding.summary.rstrip('.')}.",
        f"Input: {finding.input}",
        f"Expected: {finding.right}",
        f"Actual: {finding.seen}",
    ]
    return replace(finding, script=runner.script("\n".join(heading), experiment, ending))
