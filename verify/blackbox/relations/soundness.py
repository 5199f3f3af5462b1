"""What must hold before two runs are worth comparing: it runs, repeats itself and stays finite."""

import copy
from collections.abc import Iterable, Iterator

import torch

from truestep.verify.blackbox import entries
from truestep.verify.blackbox.case import HALF, Case
from truestep.verify.blackbox.execution import Ran
from truestep.verify.blackbox.experiments import PARAMETERS, Differed
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.relations.base import Meaning, Relation
from truestep.verify.core.results import Finding

_RUNAWAY = 7
"""Parameters that pass through this many decades, one after another, are diverging."""


class Runs(Relation):
    name = "runs"

    def cases(self) -> Iterable[Case]:
        every = self.all
        yield from every.cross(every.singles)
        yield from every.cross(
            every.few, [*every.odd_shapes, *every.absences, every.float64, every.mixed_dtypes]
        )

    def experiment(self, case: Case) -> Experiment:
        return Experiment(case, self.lab.plain(case), only="^$")

    def observations(self) -> Iterator[Finding]:
        for path, error in self.all.refused_paths.items():
            yield Finding("untested", self.name, f"The {path} path is refused here: {error.message}")
        if (sample := self.request.sample) > 1:
            yield Finding(
                "untested",
                self.name,
                f"One case in {sample} was tried. `truestep verify` without --quick tries all",
            )
        if (weight := self.all.weight) > 1:
            summary = f"Its steps are slow, so about one case in {weight} is tried. --thorough tries all"
            yield Finding("untested", self.name, summary, cause="thinned")
        if delay := self.lab.driver.delay:
            yield self.trait(f"Little or nothing moves at first, so every run takes {delay} more steps")
        ran = self.lab.run(self.base)
        assert isinstance(ran, Ran)
        if ran.random:
            yield self.trait("It draws random numbers, so runs that are compared get the same seeds")
        for dtype in sorted(self.lab.watched(self.base).dtypes & {torch.bfloat16, torch.float16}, key=str):
            yield self.trait(f"It computes in {dtype} inside, so it is held to that precision")
        if "lr" in self.lab.signature.options:
            frozen = self.lab.run(still := self.base.but(options={"lr": 0.0}))
            if isinstance(frozen, Ran) and self.lab.moved(still, frozen):
                yield self.trait("With lr=0 it still moves")
        try:
            twin = copy.deepcopy(ran.optimizer)
        except Exception as error:
            yield self.trait(f"copy.deepcopy raises {type(error).__name__}")
        else:
            if any(
                name[0] != "_" and not hasattr(twin, name) for name in getattr(ran.optimizer, "__dict__", ())
            ):
                yield self.trait("copy.deepcopy and pickle lose some of its attributes")


class Repeatable(Relation):
    name = "repeatable"
    fault = "two identical runs differ: it reads uninitialised memory, or instances share state"

    def cases(self) -> Iterable[Case]:
        return self.all.cross(self.all.few)

    def experiment(self, case: Case) -> Experiment:
        return self.lab.twice(case)

    def observations(self) -> Iterator[Finding]:
        for case, difference in self.lab.first_differences:
            if self.lab.agrees(self.experiment(case.but(seed=case.seed + 1))):
                wrong = "the first run in a process differs from a second one (autotuning?)"
                yield entries.differing(
                    self.lab, self.name, wrong, self.experiment(case), difference, case.features
                )

    def explain(self, case: Case, difference: Differed) -> Meaning | None:
        if self.unless_random(case):
            return Meaning("untested", "it draws random numbers that no seed controls")
        return None


class Finite(Relation):
    name = "finite"
    fault = "a parameter becomes NaN or infinite"

    def cases(self) -> Iterable[Case]:
        every = self.all
        yield from every.cross(every.singles)
        yield from every.cross(every.singles, [self.base.but(grad_size=0, steps=2)])
        both_zero = self.base.but(size=0, grad_size=0)
        smallest = [every.odd_shapes.scalar, every.odd_shapes.one_element]
        yield from every.cross(every.few, [*every.odd_values, both_zero, *smallest])
        halves = [every.half(dtype).but(some_zeros=zeros) for dtype in HALF for zeros in (False, True)]
        yield from every.cross([{}], halves)
        if not every.heavy:
            steady = self.base.but(shapes=self.base.shapes[:1], steps=100, steady=True)
            yield from (steady.but(options=x).without("weight_decay").without("eps") for x in every.few)

    def experiment(self, case: Case) -> Experiment:
        return finite(self, case)

    def explain(self, case: Case, difference: Differed) -> Meaning | None:
        if "float16" in case.used_dtypes:
            return Meaning(
                "trait", "small values such as eps underflow, and parameters become NaN or infinite"
            )
        watch = "sizes.append(sum(p.detach().abs().double().sum() for p in params))"
        finish = 'return {"decades": torch.stack(sizes).log10().floor().nan_to_num(0, 0, 0).unique()}'
        ran = self.lab.run(case, self.lab.plain(case, first="sizes = []", after=watch, finish=finish))
        if isinstance(ran, Ran) and len(ran.results["decades"]) >= _RUNAWAY:
            return Meaning("untested", "parameters grow without limit, as they may where there is no minimum")
        if "lr" in self.lab.signature.given and "lr" in self.lab.signature.defaults:
            gentle = case.but(options={**case.options, "lr": self.lab.signature.defaults["lr"]})
            if not self.lab.differs(finite(self, gentle)):
                return Meaning("untested", "it diverges at a learning rate above its default")
        return None


def finite(relation: Relation, case: Case) -> Experiment:
    return Experiment(case, relation.lab.plain(case), only=PARAMETERS, must_be_finite=True)
