"""The part of an examination that opens a subject's code, and says how much of it has run."""

from collections.abc import Iterable
from dataclasses import replace

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.cases import CaseSource
from truestep.verify.blackbox.execution import Completed
from truestep.verify.blackbox.finder import FaultFinder
from truestep.verify.blackbox.reach import coverage, regions
from truestep.verify.blackbox.relations.soundness import Runs
from truestep.verify.core.request import Request
from truestep.verify.core.results import Coverage, Finding, Tally


class _BaseCaseRuns(Runs):
    def cases(self) -> Iterable[InputCase]:
        return [self.base]


class Reach:
    def __init__(self, root: CaseSource, request: Request) -> None:
        self.regions: list[CaseSource] = []
        self._root, self._request, self._tracer = root, request, root.runner.executor.tracer
        ran = root.runner.run(root.base)
        assert isinstance(ran, Completed)
        self._cls = type(ran.optimizer)
        self._measured = 0, Coverage(0, 0)
        self._tracer.follow(self._cls)
        root.runner.executor.keep_step(self._cls)
        for case in root.cross([{}]):  # These have run unwatched, and would only be recalled.
            root.runner.run_afresh(case, root.runner.plain(case))

    def search(self, finder: FaultFinder, tally: Tally) -> None:
        """Finds the regions, and reports the inputs on which the step raises."""
        if self._request.quick:
            return
        found = regions.find(self._root)
        self.regions = self._root.regions = found.open
        for source in found.crashing:
            finder.within(source).check(_BaseCaseRuns(source, self._request), tally)
        if found.left_out:
            summary = (
                f"Beyond the {len(found.open)} inputs that open further code and got every property, "
                f"{found.left_out} more were only run. --thorough checks all"
            )
            finder.report(Finding("untested", "runs", summary, cause="regions left out"))

    def coverage(self) -> Coverage:
        compiles = self._root.runner.executor.uses_compile
        switched_off = {
            "torch.compile, for every property but `compiled`": compiles,
            "torch.compile's kernels, which only --thorough generates": compiles
            and not self._request.thorough,
            "the search for inputs that open further code (--quick)": self._request.quick,
        }
        names = tuple(name for name, applies in switched_off.items() if applies)
        seen = len(self._tracer.in_step) + sum(map(len, self._tracer.lines.values()))
        if seen != self._measured[0]:
            self._measured = seen, coverage.measure(self._tracer, self._cls)
        return replace(self._measured[1], switched_off=names)
