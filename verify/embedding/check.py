"""The check as a whole: which cases each property gets, and what each fault depends on."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from truestep.impl.spelling import did_you_mean
from truestep.verify import report
from truestep.verify.core import worker
from truestep.verify.core.devices import usable_device
from truestep.verify.core.errors import CannotRun, Violation
from truestep.verify.core.evidence import Evidence
from truestep.verify.core.hypothesis_runner import DEPTHS, Failure, Search
from truestep.verify.core.results import Finding, Result, Tally
from truestep.verify.embedding import options, properties, rounding, strategies
from truestep.verify.embedding.case import Case
from truestep.verify.embedding.driver import Build
from truestep.verify.ptx import KernelFault, launches

PROPERTIES: Mapping[str, Callable[[Build, str, Case, Evidence], None]] = {
    "oracle": properties.matches_oracle,
    "torch": properties.matches_torch,
    "rounding": rounding.unbiased,
    "repeatable": properties.repeatable,
    "checkpoint": properties.resumes,
    "bad-input": properties.refuses_bad_input,
}
EVIDENCE = "a float64 oracle and stock PyTorch"
_EXAMPLES = {"oracle": 60, "torch": 10, "repeatable": 5, "checkpoint": 5}
_TORCH_LACKS = ["rowwise_adagrad", "l2", "decoupled", "max_norm", "variable-batch", "feature_requires_grad"]
_TORCH_LACKS += ["mean+weighted", "empty-batch"]
_RETURNS = "the step returns"
_MOST_FAULTS = 8
"""Of those that only drawn cases show, for each property."""


class EmbeddingCheck:
    """Looks for faults in anything that is built and called as `TableBatchedEmbedding` is.

    `lacks` names the optimizers, options, combinations (as "sgd+l2") and properties that `build` does not
    offer, beside those in its own attribute `lacks`. docs/embedding.md lists the names.
    """

    def __init__(
        self,
        build: Build,
        *,
        lacks: Iterable[str] = (),
        device: str = "cpu",
        seed: int = 0,
        depth: str = "usual",
    ) -> None:
        if not callable(build):
            raise CannotRun(f"The check needs a class or function that builds the module, not {build!r}.")
        if depth not in DEPTHS:
            raise CannotRun(f"depth must be one of {', '.join(DEPTHS)}, not {depth!r}.")
        self._build, self._device, self._seed, self._depth = build, usable_device(device), seed, depth
        self._lacks = _combinations(lacks) | _combinations(getattr(build, "lacks", ()))
        if not self._optimizers(self._lacks):
            raise CannotRun("It lacks every optimizer, so there is nothing to check.")
        self._script: Callable[..., str] | None = None
        """Writes the reproducer for a property and a case, if reproducers are wanted."""
        self._small = False
        """Whether to keep to few and small cases, for a subject that is slow on each."""
        self._draws = True
        """Whether Hypothesis adds cases to the fixed ones."""
        self._limits: worker.Limits | None = None
        """If set, each example runs within these, in a process of its own."""

    def run(self) -> Result:
        name = getattr(self._build, "__qualname__", type(self._build).__name__)
        result = Result(name, EVIDENCE, [self._device], properties=tuple(PROPERTIES))
        self._fill(result, lambda result: None)
        return result

    def _fill(self, result: Result, tell: Callable[[Result], None]) -> None:
        avoided = set(self._lacks)
        with torch.random.fork_rng(devices=[]):
            for name in PROPERTIES:
                self._examine(name, result, avoided)
                result.finished = len(result.tallies) == len(result.properties)
                tell(result)

    def _test(self, name: str, case: Case, evidence: Evidence) -> None:
        test = functools.partial(check_case, name, self._build, self._device, case)
        if self._limits is None:
            test(evidence)
        else:
            _isolated(test, evidence, self._limits)

    def _examine(self, name: str, result: Result, faulty: set[frozenset[str]]) -> None:
        """Each fault's trigger joins `faulty`, so that the search goes on past it and finds it only once."""
        evidence, tested = Evidence(), set[str]()
        extra = _combinations(_TORCH_LACKS if name == "torch" else ())

        def test(case: Case, evidence: Evidence) -> None:
            self._test(name, case, evidence)
            tested.update(options.of(case))

        def record(search: Search[Case]) -> bool:
            if search.failure:
                trigger, finding = self._explain(name, search.failure)
                result.findings.append(finding)
                faulty.add(trigger | {name} if name not in ("oracle", "torch") else trigger)
            return bool(search.failure)

        def avoided() -> set[frozenset[str]]:
            return {x - {name} for x in faulty} | extra

        applies = False
        for case in self._fixed(name):
            applies |= not any(x - {name} <= options.of(case) for x in self._lacks | extra)
            if not any(x <= options.of(case) for x in avoided()):
                search = Search(test, evidence)
                search.fails(case)
                record(search)
        examples = math.ceil(_EXAMPLES.get(name, 0) * DEPTHS[self._depth] / (4 if self._small else 1))
        for attempt in range(_MOST_FAULTS):
            if optimizers := self._optimizers(avoided()):
                search = Search(test, evidence)
                cases = strategies.cases(optimizers, avoided(), small=self._small)
                search.draw(cases, examples if self._draws else 0, f"{self._seed} {name} {attempt}")
            if not (optimizers and record(search)):
                break
        faults = {finding.property for finding in result.findings if finding.kind == "fault"}
        tally = evidence.tally(found_fault=name in faults)
        if not applies:
            tally = Tally(inapplicable="it is not offered")
        elif faults:  # The cases that avoid those faults may be few.
            tally = replace(tally, required=name in faults)
        elif name == "oracle" and (missed := self._never_tested(tested)):
            tally.shortfall = f"every case with {missed} raised NotImplementedError. Name them in `lacks`"
        if tally.required and (gap := tally.gap()):
            result.findings.append(Finding("untested", name, gap[0].upper() + gap[1:]))
        result.tallies[name] = tally

    def _never_tested(self, tested: set[str]) -> str:
        """The options that the subject claims to offer, and that no example has had."""
        cases = (options.avoiding(case, self._lacks) for case in self._fixed("oracle"))
        offered = {name for case in cases for name in options.of(case)}
        return ", ".join(sorted(x for x in offered - tested if frozenset([x]) not in self._lacks))

    def _fixed(self, name: str) -> Iterator[Case]:
        """Cases that no seed can miss."""
        optimizers, seed, quick = self._optimizers(self._lacks), self._seed, self._depth == "quick"
        if name == "oracle":
            yield from strategies.each_option(optimizers, self._lacks, seed, rotate=quick or self._small)
        for number, optimizer in enumerate(optimizers):
            plain = strategies.simplest(optimizer, seed)
            if name == "rounding":
                for turn, dtype in enumerate(("float16", "bfloat16"), seed):
                    if number == turn % len(optimizers) or not (quick or self._small):
                        yield rounding.case_for(optimizer, dtype, seed)
            elif name in ("oracle", "repeatable") and not self._small:
                yield strategies.crowded(optimizer, seed)
            elif name == "oracle" and (optimizer == "rowwise_adagrad" or not quick):
                yield strategies.one_frequent_row(optimizer, seed)
            elif name == "bad-input":
                yield plain
            elif name != "oracle":
                yield options.OPTIONS["shared"].add(plain)
                if name != "torch":
                    yield options.OPTIONS["stochastic"].add(plain)

    def _explain(self, name: str, failure: Failure[Case]) -> tuple[frozenset[str], Finding]:
        """Drop every option that the failure does not need. The rest is its trigger."""

        def attempt(tried: Case) -> Failure[Case] | None:
            search: Search[Case] = Search(functools.partial(self._test, name))
            search.fails(tried)
            return search.failure

        def allowed(tried: Case) -> bool:
            lacks = self._lacks | _combinations(_TORCH_LACKS if name == "torch" else ())
            return not any(x <= options.of(tried) for x in lacks)

        case = failure.example
        needed = ("stochastic", case.settings.dtype) if name == "rounding" else ()
        for option in list(options.OPTIONS)[::-1] * 2:
            if option in options.of(case) and option not in needed:
                simpler = options.OPTIONS[option].drop(case)
                if allowed(simpler) and (smaller := attempt(simpler)):
                    case, failure = simpler, smaller
        trigger = options.of(case) - ({"shared"} if "shared-apart" in options.of(case) else set())
        others = [options.configured(case, optimizer=x) for x in options.OPTIMIZERS if x not in trigger]
        if all(attempt(other) for other in others if allowed(other)):
            trigger -= {case.settings.optimizer}
        opening = f"With {' and '.join(sorted(trigger))}, " if trigger else ""
        fatal = {"isolated": True} if failure.violation.expected == _RETURNS else {}
        script = self._script(name, case, **fatal) if self._script else None
        return trigger, report.fault(name, failure, opening, trigger=tuple(sorted(trigger)), script=script)

    @staticmethod
    def _optimizers(avoided: set[frozenset[str]]) -> list[str]:
        return [name for name in options.OPTIMIZERS if not any(x <= {name} for x in avoided)]


def check_case(name: str, build: Build, device: str, case: Case, evidence: Evidence) -> None:
    """One property on one case. An emulated launch that fails decides, even if its error was caught."""
    try:
        PROPERTIES[name](build, device, case, evidence)
    finally:
        failure = launches.log.take_failure()
        asserted = isinstance(failure, KernelFault) and failure.hazard == "assertion"
        if failure and not (asserted and name == "bad-input"):  # That is how a kernel refuses.
            raise failure


def _isolated(test: Callable[[Evidence], None], evidence: Evidence, limits: worker.Limits) -> None:
    """`test(evidence)` in a child process, so that a crash, a hang or a spoilt heap is only a finding."""

    def call(tell: Callable[[Any], None], announce: object) -> None:
        try:
            test(evidence)
        except Exception as error:
            tell((evidence, error))
        else:
            tell((evidence, None))

    told: list[tuple[Evidence, Exception | None]] = []
    ended = worker.supervise(call, limits, told.append)
    if ended.death:
        raise Violation(f"it {ended.death}", _RETURNS, f"it {ended.death}")
    if not told:
        raise RuntimeError(ended.bug)
    counted, error = told[0]
    vars(evidence).update(vars(counted))
    if error:
        raise error


def _combinations(names: Iterable[str]) -> set[frozenset[str]]:
    found = {frozenset(name.split("+")) for name in ([names] if isinstance(names, str) else names)}
    known = [*options.OPTIMIZERS, *options.OPTIONS, *PROPERTIES]
    for name in sorted(frozenset().union(*found) - {*known}):
        raise CannotRun(
            f"There is no {name!r} to lack.{did_you_mean(name, known)} The names are {', '.join(known)}."
        )
    return found
