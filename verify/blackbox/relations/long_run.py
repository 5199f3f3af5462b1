"""What shows only after hundreds of steps."""

import re
from collections.abc import Iterable

import torch

from truestep.verify.blackbox.case import Case
from truestep.verify.blackbox.execution import Ran
from truestep.verify.blackbox.experiments import PARAMETERS, Differed
from truestep.verify.blackbox.program import Experiment, Run
from truestep.verify.blackbox.relations.base import Meaning, Relation
from truestep.verify.blackbox.relations.soundness import Finite

LONG = 613
"""Half of it is past 256, where bfloat16 and a byte stop counting. It is no multiple of a usual period."""


class _Long(Relation):
    name = "long-run"
    feature = "many-steps"

    def inapplicable(self) -> str | None:
        return "its steps are slow, or need a closure or a graph" if self.all.heavy else None

    def cases(self) -> Iterable[Case]:
        long = self.base.but(shapes=self.base.shapes[:1], steps=LONG * (4 if self.all.thorough else 1))
        shorter = long.but(steps=long.steps // 2)
        cases = [*self.all.cross([{}], [long, shorter.but(dtypes=("bfloat16",))])]
        cases += self.all.cross(self.all.few[1 : None if self.all.thorough else 2], [shorter])
        return [case for case in cases if self.all.thorough or not self.lab.interprets(case)]

    def counters(self, case: Case) -> list[str]:
        """Code for each number in the state or the group that counts the first steps."""

        def counting(steps: int) -> set[str]:
            ran = self.lab.run(case.but(steps=steps, dtypes=("float32",)))
            if not isinstance(ran, Ran) or not hasattr(ran.optimizer, "param_groups"):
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
                and value in range(steps + self.lab.driver.delay - 1, steps + self.lab.driver.delay + 2)
            }

        return sorted(counting(3) & counting(7))

    def run(self, case: Case, about: str = "Many steps.") -> Run:
        """One run serves all three relations."""
        counters = self.counters(case)
        if not counters:
            return self.lab.plain(case, about)
        names = [re.sub(r".*\[", "the count ", code)[:-1] for code in counters]
        finish = f"""
found = results(optimizer, params)
for name, before, now in zip({names}, counts[-2], counts[-1]):
    narrow = now.element_size() == 1 and float(now) < len(gradients) - 1
    found[f"whether {{name}} has stopped or wrapped round"] = torch.tensor(float(now == before or narrow))
return found
"""
        after = f"counts = [counts[-1], [torch.as_tensor(x).clone() for x in [{', '.join(counters)}]]]"
        return self.lab.plain(case, about, first="counts = [None]", after=after, finish=finish)


class StaysFinite(_Long):
    fault = "a parameter becomes NaN or infinite after many steps"

    def experiment(self, case: Case) -> Experiment | None:
        return Experiment(case, self.run(case), only=PARAMETERS, must_be_finite=True)

    def explain(self, case: Case, difference: Differed) -> Meaning | None:
        return Finite(self.all, self.request).explain(case, difference)


class KeepsCounting(_Long):
    fault = "a step count stops or wraps round"

    def experiment(self, case: Case) -> Experiment | None:
        usable = case.steps > 1 and self.counters(case)
        return Experiment(case, self.run(case), only="^whether") if usable else None

    def explain(self, case: Case, difference: Differed) -> Meaning | None:
        plainest = self.experiment(case.but(path=None, dtypes=("float32",)))
        if "'step'" not in difference.key and plainest and not self.lab.agrees(plainest):
            return Meaning("trait", "a counter stops after some steps, as that of a warm-up does")
        return None


class NoDrift(_Long):
    fault = "over many steps, it drifts away from the {path} path"

    def experiment(self, case: Case) -> Experiment | None:
        if not case.path or "half" in case.features:
            return None
        expected = self.run(case.but(path=None), "The plainest path.")
        short = case.but(steps=self.base.steps)
        at_first = Experiment(short, self.lab.plain(short), self.lab.plain(short.but(path=None)), PARAMETERS)
        if not self.lab.agrees(at_first):
            return None
        return Experiment(case, self.run(case, f"The {case.path} path."), expected, PARAMETERS)

    def explain(self, case: Case, difference: Differed) -> Meaning | None:
        return self.unless_random(case)
