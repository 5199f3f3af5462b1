"""The training stage of `run` and `converge`."""

from argparse import Namespace
from typing import Any

from truestep.bench.converge import curves, formats, runs
from truestep.bench.optim import targets, timings
from truestep.impl import optim
from truestep.reports import console
from truestep.verify import components
from truestep.verify.core import request
from truestep.verify.core.devices import using_threads
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.targets import Target


class Convergence:
    """Made before the long work starts, to find what is wrong with the request."""

    def __init__(self, options: Namespace, device: str) -> None:
        brief = options.command == "run"
        steps = curves.BRIEF_STEPS if brief else options.steps or curves.USUAL_STEPS
        if steps % runs.TURN:
            raise CannotRun(f"--steps must be a multiple of {runs.TURN}, and not {steps}.")
        if others := [text for text in options.targets if components.named_by(Target.parse(text))]:
            raise CannotRun(f"converge trains with optimizers, and {others[0]} is none.")
        fixed = request.assignments(options.set)
        example = [f"{optim.__name__}:{timings.EXAMPLE}"] if brief or options.formats else []
        self._targets = targets.load(
            options.targets or example, fixed, request.single_target(options.factory)
        )
        if brief:
            self._targets += list(formats.variants(self._targets[0], [formats.SMALLEST]))
        elif options.formats:
            self._targets = [x for target in self._targets for x in _in_each_format(target)]
        if options.against and any(map(formats.Formats.of, self._targets)):
            raise CannotRun(
                "A storage format is compared with its own class in float32. Leave out --against."
            )
        against = targets.load([options.against], {}) if options.against else [None]
        if len(against) != 1:
            raise CannotRun(f"--against needs one class, and {options.against} has {len(against)}.")
        self._comparison = curves.CurveComparison(steps, device, options.seed, against[0], brief)
        self._threads = 1 if brief else options.threads
        self.found: list[dict[str, Any]] = []
        """The "convergence" of a result file, which after Ctrl-C has the targets that were finished."""

    def run(self) -> None:
        with console.progress("converge") as progress, using_threads(self._threads):
            for done, target in enumerate(self._targets):
                progress(target.name, done, len(self._targets))
                self.found.append(self._comparison.run(target))


def _in_each_format(target: targets.BenchTarget) -> list[targets.BenchTarget]:
    if formats.without(target.step_options) != target.step_options:
        raise CannotRun("--formats sets state_format and rounding itself. Leave them out of --set.")
    if not (found := list(formats.variants(target, formats.EACH))):
        raise CannotRun(f"--formats needs truestep's state_format and rounding, which {target.name} lacks.")
    return found
