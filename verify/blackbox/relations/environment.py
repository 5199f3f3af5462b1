"""The process around the optimizer: its default dtype, and torch.compile."""

import functools
import re
from collections.abc import Iterable, Iterator

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.execution import Completed, Raised
from truestep.verify.blackbox.experiments import PARAMETERS, Differed
from truestep.verify.blackbox.program import Experiment, TrainingRun, block
from truestep.verify.blackbox.relations import schedules
from truestep.verify.blackbox.relations.base import Explanation, Relation
from truestep.verify.blackbox.relations.long_run import LONG, KeepsCounting

_BFLOAT16_DEFAULT = "torch.set_default_dtype(torch.bfloat16)"


class DefaultDtype(Relation):
    name = "default-dtype"
    sparing = True
    fault = "under torch.set_default_dtype(torch.float64), the same parameters step differently"
    feature = "default-dtype"
    doing = "a step under torch.set_default_dtype(torch.float64)"

    def cases(self) -> Iterable[InputCase]:
        return self.source.cross(self.source.few_options[:2])

    def experiment(self, case: InputCase) -> Experiment | None:
        actual = self.runner.plain(
            case, "with float64 as the default", first="torch.set_default_dtype(torch.float64)"
        )
        return Experiment(case, actual, self.runner.plain(case, "with float32 as the default"), PARAMETERS)

    def applies(self, case: InputCase) -> bool:
        """A class that mixes the default dtype with the parameter's has shown that under `runs`."""
        return isinstance(self.runner.run(case.but(dtypes=("float64",))), Completed)

    def excuses(self, case: InputCase, error: Raised) -> bool:
        """A check of its own that trips over its own tensors is no refusal of the setting."""
        return error.unsupported or (error.is_meant and "default" in error.message)

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        if difference.gap < difference.scale / 20:
            return Explanation("trait", "it works out some scalars in torch's default dtype")
        return self.unless_random(case)


class CountsInDefaultDtype(KeepsCounting):
    name = "default-dtype"
    sparing = True
    fault = "a step count takes torch's default dtype, and stops at 256 if that is bfloat16"
    feature = "default-bfloat16"
    doing = "a step under torch.set_default_dtype(torch.bfloat16)"
    may_crash = True

    def cases(self) -> Iterator[InputCase]:
        for case in self.source.cross([{}], [self.base.but(shapes=self.base.shapes[:1], steps=1)]):
            if counters := self.counters(case):
                narrow = f"any(getattr(x, 'dtype', None) == torch.bfloat16 for x in [{', '.join(counters)}])"
                finish = f'return {{"narrow": torch.tensor({narrow})}}'
                ran = self.runner.run(case, self.runner.plain(case, first=_BFLOAT16_DEFAULT, finish=finish))
                if isinstance(ran, Completed) and ran.results["narrow"]:
                    yield case.but(steps=LONG // 2)

    def experiment(self, case: InputCase) -> Experiment | None:
        return super().experiment(case) if case.steps == LONG // 2 else None

    def run(self, case: InputCase) -> TrainingRun:
        usual = super().run(case)
        return usual.but(first=f"{_BFLOAT16_DEFAULT}\n{usual.first}")

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        return None


class Compiled(Relation):
    """Every other run has torch.compile switched off. Here the subject's own compiled code is traced.

    Generating kernels with inductor takes many seconds, so that is left to --thorough.
    """

    name = "compiled"
    fault = "with its torch.compile'd code switched on, the step differs from the eager step"
    feature = "compiled"
    doing = "a step with its torch.compile'd code switched on"
    thins = False

    _STEPS = 10
    """More than the eight times that torch compiles one function again."""
    _WITHOUT_KERNELS = 'mock.patch("torch._TorchCompileInductorWrapper.__call__", lambda _, gm, *a, **k: gm)'
    """Runs the graph that inductor would get. A stance's `force_backend` would also drop `fullgraph=True`."""
    _NO_COMPILER = re.compile(r"InvalidCxxCompiler|C\+\+ compiler|TritonMissing")

    @functools.cached_property
    def _compiling(self) -> list[InputCase]:
        """The simplest cases in which anything would be compiled."""
        usual = self.base.but(shapes=self.base.shapes[:1], steps=self._STEPS)
        switches = [x for x in self.source.single_options if any(value is True for value in x.values())]
        candidates = [*self.source.cross([{}], [usual]), *(usual.but(options=x) for x in switches)]
        candidates.append(usual.but(options=self.source.few_options[-1]))
        found = filter(self._compiles, candidates)
        return list(found) if self.source.thorough else list(filter(None, [next(found, None)]))

    def _compiles(self, case: InputCase) -> bool:
        step = block('with torch.compiler.set_stance("fail_on_recompile")', self.runner.driver.step)
        short = case.but(steps=1)
        ran = self.runner.outcomes(Experiment(short, self.runner.plain(short, step=step), compiled=True))[0]
        compiles = isinstance(ran, Raised) and "fail_on_recompile" in ran.message
        self.runner.executor.uses_compile |= compiles
        return compiles

    def inapplicable(self) -> str | None:
        return None if self._compiling else "it compiles nothing"

    def cases(self) -> Iterable[InputCase]:
        return self._compiling

    def experiment(self, case: InputCase) -> Experiment | None:
        if not self._compiles(case):
            return None
        step = self.runner.driver.step
        eager = block('with torch.compiler.set_stance("force_eager")', step)
        expected = self.runner.plain(case, "with torch.compile switched off", step=eager)
        if schedules.learning_rate(self.optimizer):
            expected = expected.but(after=schedules.scaling("0.9"))
        switches = ['torch.compiler.set_stance("default")']
        if not self.source.thorough:
            switches.append(self._WITHOUT_KERNELS)
        actual = expected.but(
            about="compiled",
            first="torch.compiler.reset()",
            step=block(f"with {', '.join(switches)}", step),
            finish="torch.compiler.reset()\nreturn results(optimizer, params)",
        )
        return Experiment(
            case, actual, expected, PARAMETERS, imports="from unittest import mock", compiled=True
        )

    def excuses(self, case: InputCase, error: Raised) -> bool:
        return bool(self._NO_COMPILER.search(error.message))

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        return self.unless_random(case)
