"""What shows only after hundreds of steps."""

import re
from collections.abc import Iterable

import torch

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.execution import Completed, Raised
from truestep.verify.blackbox.experiments import PARAMETERS, Differed
from truestep.verify.blackbox.program import Experiment, TrainingRun, block
from truestep.verify.blackbox.relations.base import Explanation, Relation
from truestep.verify.blackbox.relations.descent import Settles
from truestep.verify.blackbox.relations.soundness import Finite, finite

LONG = 613
"""Half of it is past 256, where bfloat16 and a byte stop counting. It is no multiple of a usual period."""
_LENGTH_OF_TRAINING = re.compile(r"(num|n|total|max|train\w*)_(train\w*_)?(steps|iter\w*|epochs)|^[tT]_max$")


class _Long(Relation):
    name = "long-run"
    feature = "many-steps"

    def inapplicable(self) -> str | None:
        return "its steps are slow, or need a closure or a graph" if self.source.heavy else None

    def cases(self) -> Iterable[InputCase]:
        long = self.base.but(shapes=self.base.shapes[:1], steps=LONG * (4 if self.source.thorough else 1))
        shorter = long.but(steps=long.steps // 2)
        cases = [*self.source.cross([{}], [long, shorter.but(dtypes=("bfloat16",))])]
        cases += self.source.cross(
            self.source.few_options[1 : None if self.source.thorough else 2], [shorter]
        )
        return cases

    def counters(self, case: InputCase) -> list[str]:
        """Code for each number in the state or the group that counts the first steps."""

        def counting(steps: int) -> set[str]:
            ran = self.runner.run(case.but(steps=steps, dtypes=("float32",)))
            if not isinstance(ran, Completed) or not hasattr(ran.optimizer, "param_groups"):
                return set()
            holders = {
                "optimizer.state[params[0]]": getattr(ran.optimizer, "state", {}).get(ran.params[0], {}),
                "optimizer.param_groups[0]": ran.optimizer.param_groups[0],
            }
            return {
                f"{holder}[{key!r}]"
                for holder, values in holders.items()
                for key, value in values.items()
                if isinstance(key, str)
                and (
                    isinstance(value, int | float) or (isinstance(value, torch.Tensor) and value.numel() == 1)
                )
                and value in range(steps + self.runner.driver.delay - 1, steps + self.runner.driver.delay + 2)
            }

        return sorted(counting(3) & counting(7))

    def run(self, case: InputCase) -> TrainingRun:
        """One run serves all three relations."""
        counters = self.counters(case)
        if not counters:
            return self.runner.on_backend(case)
        names = [re.sub(r".*\[", "the count ", code)[:-1] for code in counters]
        finish = f"""
found = results(optimizer, params)
for name, before, now in zip({names}, counts[-2], counts[-1]):
    narrow = now.element_size() == 1 and float(now) < len(gradients) - 1
    missed = max(abs(len(gradients) - float(now)), 1.0) if now == before or narrow else 0.0
    found[f"the number of steps missing from {{name}}"] = torch.tensor(missed)
return found
"""
        after = f"counts = [counts[-1], [torch.as_tensor(x).clone() for x in [{', '.join(counters)}]]]"
        return self.runner.on_backend(case, first="counts = [None]", after=after, finish=finish)


class StaysFinite(_Long):
    fault = "a parameter becomes NaN or infinite after many steps"

    def experiment(self, case: InputCase) -> Experiment | None:
        return Experiment(case, self.run(case), only=PARAMETERS, must_be_finite=True)

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        return Finite(self.source, self.request).explain(case, difference)


class KeepsCounting(_Long):
    fault = "a step count stops or wraps around"

    def experiment(self, case: InputCase) -> Experiment | None:
        usable = case.steps > 1 and self.counters(case)
        return Experiment(case, self.run(case), only="^the number of steps") if usable else None

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        simplest = self.experiment(case.but(backend=None, dtypes=("float32",)))
        if "'step'" not in difference.key and simplest and not self.runner.agrees(simplest):
            return Explanation("trait", "a counter stops after some steps, as that of a warm-up does")
        return None


class NoDrift(_Long):
    fault = "over many steps, the parameters drift away from those on the {backend} back end"

    def experiment(self, case: InputCase) -> Experiment | None:
        if not case.backend or "half" in case.features:
            return None
        expected = self.run(case.but(backend=None))
        short = case.but(steps=self.base.steps)
        at_first = Experiment(
            short, self.runner.plain(short), self.runner.plain(short.but(backend=None)), PARAMETERS
        )
        if not self.runner.agrees(at_first):
            return None
        return Experiment(case, self.run(case), expected, PARAMETERS)

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        return self.unless_random(case)


class LateCount(_Long):
    """`beta**step` underflows after some thousands of steps, and a division by it then fails."""

    fault = "a parameter becomes NaN or infinite when the step count is past a million"
    feature = "late-count"
    doing = "a step whose count is past a million"
    in_regions = False

    def cases(self) -> Iterable[InputCase]:
        has_an_end = any(_LENGTH_OF_TRAINING.search(x) for x in self.runner.settings(self.base))
        return [] if has_an_end else self.source.cross(self.source.few_options, [self.base.but(steps=4)])

    def experiment(self, case: InputCase) -> Experiment | None:
        if case.steps < 2 or not (counters := self.counters(case)):
            return None
        jump = block("if step == len(gradients) - 1", *(f"{x} += 1_000_000" for x in counters))
        run = self.runner.on_backend(case, before=jump)
        return Experiment(case, run, only=PARAMETERS, must_be_finite=True)

    def applies(self, case: InputCase) -> bool:
        settles = Settles(self.source, self.request)
        diverges = any(self.runner.differs(settles.experiment(x)) for x in settles.cases())
        return not diverges and self.runner.agrees(finite(self, case))

    def excuses(self, case: InputCase, error: Raised) -> bool:
        """Other state may have to fit the count."""
        return not error.message.startswith(("OverflowError", "ZeroDivisionError"))
