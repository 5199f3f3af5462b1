"""The check as a whole: which cases each property gets, and what each fault depends on."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch

from truestep.impl.spelling import did_you_mean
from truestep.verify.core.devices import usable_device
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.evidence import Evidence
from truestep.verify.core.hypothesis_runner import Search
from truestep.verify.core.results import Finding
from truestep.verify.embedding import options, properties, rounding, strategies
from truestep.verify.embedding.case import Case
from truestep.verify.embedding.trial import Build
from truestep.verify.forked import forked
from truestep.verify.optim.checks import DEPTHS
from truestep.verify.report import Report, reproducer

PROPERTIES: Mapping[str, Callable[[Build, str, Case, Evidence], None]] = {
    "oracle": properties.matches_oracle,
    "torch": properties.matches_torch,
    "rounding": rounding.unbiased,
    "repeatable": properties.repeatable,
    "checkpoint": properties.resumes,
    "bad-input": properties.refuses_bad_input,
}
_EXAMPLES = {"oracle": 60, "torch": 10, "repeatable": 5, "checkpoint": 5}
_TORCH_LACKS = ["rowwise_adagrad", "l2", "decoupled", "max_norm", "variable-batch", "feature_requires_grad"]
_TORCH_LACKS += ["mean+weighted", "empty-batch"]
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
        self._imports: str | None = None
        """Code that binds `build` to that name, if reproducers are wanted."""
        self._small = False
        """Whether to keep to few and small cases, for a subject that is slow on each."""
        self._timeout: float | None = None
        """If set, each example has that many seconds, in a process of its own."""

    def run(self) -> Report:
        name = getattr(self._build, "__qualname__", type(self._build).__name__)
        report = Report(
            name, "a float64 oracle and stock PyTorch", [self._device], properties=tuple(PROPERTIES)
        )
        avoided = set(self._lacks)
        with torch.random.fork_rng(devices=[]):
            for name in PROPERTIES:
                self._examine(name, report, avoided)
        report.finished = True
        return report

    def _test(self, name: str, case: Case, evidence: Evidence) -> None:
        test = functools.partial(PROPERTIES[name], self._build, self._device, case)
        if self._timeout is None:
            test(evidence)
        else:
            forked(test, evidence, self._timeout)

    def _examine(self, name: str, report: Report, faulty: set[frozenset[str]]) -> None:
        """Each fault's trigger joins `faulty`, so that the search goes on past it and finds it only once."""
        evidence, tested = Evidence(), set[str]()
        extra = _combinations(_TORCH_LACKS if name == "torch" else ())

        def test(case: Case, evidence: Evidence) -> None:
            self._test(name, case, evidence)
            tested.update(options.of(case))

        def record(search: Search[Case]) -> bool:
            if search.failure:
                trigger, finding = self._explain(name, *search.failure)
                report.findings.append(finding)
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
                search.draw(cases, examples, f"{self._seed} {name} {attempt}")
            if not (optimizers and record(search)):
                break
        report.count(name, evidence, None if applies else "it is not offered")
        if name == "oracle" and not report.findings:
            offered = {
                x for case in self._fixed(name) for x in options.of(options.avoiding(case, self._lacks))
            }
            if missed := sorted(x for x in offered - tested if frozenset([x]) not in self._lacks):
                summary = (
                    f"Every case with {', '.join(missed)} raised NotImplementedError. Name them in `lacks`"
                )
                report.findings.append(Finding("untested", name, summary))

    def _fixed(self, name: str) -> Iterator[Case]:
        """Cases that no seed can miss."""
        optimizers, seed, quick = self._optimizers(self._lacks), self._seed, DEPTHS[self._depth] < 1
        if name == "oracle":
            yield from strategies.each_option(optimizers, self._lacks, seed, rotate=quick or self._small)
        for number, optimizer in enumerate(optimizers):
            plain = strategies.plainest(optimizer, seed)
            if name == "rounding":
                for turn, dtype in enumerate(("float16", "bfloat16"), seed):
                    if number == turn % len(optimizers) or not (quick or self._small):
                        yield rounding.case_for(optimizer, dtype, seed)
            elif name in ("oracle", "repeatable") and not self._small:
                yield strategies.crowded(optimizer, seed)
            elif name == "bad-input":
                yield plain
            elif name != "oracle":
                yield options.OPTIONS["shared"].add(plain)
                if name != "torch":
                    yield options.OPTIONS["stochastic"].add(plain)

    def _explain(self, name: str, case: Case, reason: str) -> tuple[frozenset[str], Finding]:
        """Drop every option that the failure does not need. The rest is its trigger."""

        def failure(tried: Case) -> tuple[Case, str] | None:
            search: Search[Case] = Search(functools.partial(self._test, name))
            search.fails(tried)
            return search.failure

        def allowed(tried: Case) -> bool:
            lacks = self._lacks | _combinations(_TORCH_LACKS if name == "torch" else ())
            return not any(x <= options.of(tried) for x in lacks)

        needed = ("stochastic", case.settings.dtype) if name == "rounding" else ()
        for option in list(options.OPTIONS)[::-1] * 2:
            if option in options.of(case) and option not in needed:
                simpler = options.OPTIONS[option].drop(case)
                case, reason = (allowed(simpler) and failure(simpler)) or (case, reason)
        trigger = options.of(case) - ({"shared"} if "shared-apart" in options.of(case) else set())
        others = [options.configured(case, optimizer=x) for x in options.OPTIMIZERS if x not in trigger]
        if all(failure(other) for other in others if allowed(other)):
            trigger -= {case.settings.optimizer}
        script = self._imports and reproducer(
            f"{self._imports}\nfrom truestep.verify.embedding.case import Case, Settings\n"
            "from truestep.verify.embedding.check import PROPERTIES",
            f"PROPERTIES[{name!r}], build, {self._device!r}, {case!r}",
        )
        summary = (
            f"With {' and '.join(sorted(trigger))}, {reason}" if trigger else reason[0].upper() + reason[1:]
        )
        return trigger, Finding("fault", name, summary, tuple(sorted(trigger)), repr(case), script=script)

    @staticmethod
    def _optimizers(avoided: set[frozenset[str]]) -> list[str]:
        return [name for name in options.OPTIMIZERS if not any(x <= {name} for x in avoided)]


def _combinations(names: Iterable[str]) -> set[frozenset[str]]:
    found = {frozenset(name.split("+")) for name in ([names] if isinstance(names, str) else names)}
    known = [*options.OPTIMIZERS, *options.OPTIONS, *PROPERTIES]
    for name in sorted(frozenset().union(*found) - {*known}):
        raise CannotRun(
            f"There is no {name!r} to lack.{did_you_mean(name, known)} The names are {', '.join(known)}."
        )
    return found
