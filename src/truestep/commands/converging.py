"""The training stage of `run` and `converge`."""

from argparse import Namespace
from typing import Any

from truestep.bench.converge import curves, runs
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
        self._targets = targets.load(
            [f"{optim.__name__}:{timings.EXAMPLE}"] if brief else options.targets,
            fixed,
            request.single_target(options.factory),
        )
        against = targets.load([options.against], {}) if options.against else [None]
        if len(against) != 1:
            raise CannotRun(f"--against needs one class, and {options.against} has {len(against)}.")
        self._comparison = curves.CurveComparison(steps, device, options.seed, against[0])
        self._threads = 1 if brief else options.threads
        self.found: list[dict[str, Any]] = []
        """The "convergence" of a result file, which after Ctrl-C has the targets that were finished."""

    def run(self) -> None:
        with console.progress("converge") as progress, using_threads(self._threads):
            for done, target in enumerate(self._targets):
                progress(target.name, done, len(self._targets))
                self.found.append(self._comparison.run(target))
