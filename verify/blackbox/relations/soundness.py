"""What must hold before two runs are worth comparing: it runs, repeats itself and stays finite."""

import copy
from collections.abc import Iterable, Iterator

import torch

from truestep.verify.blackbox import entries
from truestep.verify.blackbox.case import HALF, InputCase
from truestep.verify.blackbox.execution import Completed, Raised
from truestep.verify.blackbox.experiments import PARAMETERS, Differed
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.relations.base import Explanation, Relation
from truestep.verify.blackbox.wording import condition, sentence
from truestep.verify.core.results import Finding

_RUNAWAY = 7
"""Parameters that pass through this many decades, one after another, are diverging."""


class Runs(Relation):
    name = "runs"

    def cases(self) -> Iterable[InputCase]:
        source = self.source
        yield from source.cross(source.single_options)
        yield from source.cross(
            source.few_options,
            [*source.odd_shapes, *source.missing_gradients, source.float64, source.mixed_dtypes],
        )
        # With all options at once, one may switch off the code of another.
        unusual = [source.odd_shapes.many_dimensions, source.missing_gradients.late, source.mixed_dtypes]
        yield from (case.but(options=x, steps=3) for x in source.all_options for case in unusual)
        for name, option in source.known.items():
            refused = option.values[:1] if option.certain and not source.settings[name] else ()
            yield from (self.base.but(options={name: value}, steps=1) for value in refused)

    def experiment(self, case: InputCase) -> Experiment:
        return Experiment(case, self.runner.plain(case), only="^$")

    def observations(self) -> Iterator[Finding]:
        for backend, error in self.source.refused_backends.items():
            yield Finding("untested", self.name, f"The {backend} back end does not run here: {error.message}")
        for name, option in self.source.known.items():
            case = self.base.but(options={name: option.values[0]}, steps=1)
            if needed := self.source.lacking(case):
                summary = f"{condition(case)}{needed} needs a value. Left at None, it makes the step raise"
                yield Finding("untested", self.name, sentence(summary))
        if (sample := self.request.sample) > 1:
            yield Finding(
                "untested",
                self.name,
                f"One case in {sample} was tried. `truestep verify` without --quick tries all",
            )
        if (weight := self.source.weight) > 1:
            summary = f"Its steps are slow, so about one case in {weight} is tried. --thorough tries all"
            yield Finding("untested", self.name, summary, cause="thinned")
        if delay := self.runner.driver.delay:
            yield self.trait(f"Parameters barely move at first, so every run takes {delay} more steps")
        ran = self.runner.run(self.base)
        assert isinstance(ran, Completed)
        if ran.random:
            yield self.trait("It draws random numbers, so runs that are compared get the same seeds")
        for dtype in sorted(
            self.runner.operation_log(self.base).dtypes & {torch.bfloat16, torch.float16}, key=str
        ):
            yield self.trait(f"It computes in {dtype} internally, so the tolerances are those of that dtype")
        if "lr" in self.runner.signature.options:
            frozen = self.runner.run(still := self.base.but(options={"lr": 0.0}))
            if isinstance(frozen, Completed) and self.runner.moved(still, frozen):
                yield self.trait("With lr=0, the parameters still move")
        try:
            twin = copy.deepcopy(ran.optimizer)
        except Exception as error:
            yield self.trait(f"copy.deepcopy raises {type(error).__name__}")
        else:
            if any(
                name[0] != "_" and not hasattr(twin, name) for name in getattr(ran.optimizer, "__dict__", ())
            ):
                yield self.trait("copy.deepcopy and pickle lose some of its attributes")
        finally:
            self.runner.executor.restore_step()


class OwnDefaults(Relation):
    """The set-up finds a value for an argument whose default is refused. Its users have to as well."""

    name = "runs"
    feature = "own-defaults"
    doing = "building it with its own defaults"
    in_regions = False

    def _options(self, case: InputCase) -> dict[str, object]:
        defaults = self.runner.signature.defaults
        has_default = {name for name, x in defaults.items() if isinstance(x, float | int | tuple)}
        left_out = (has_default - {"lr"}) & self.runner.signature.given.keys()
        return {name: x for name, x in self.runner.options(case).items() if name not in left_out}

    def cases(self) -> Iterable[InputCase]:
        is_given = self.request.factory or self.request.fixed
        is_plain = self.runner.signature.takes == "params" and not is_given
        differs = self._options(self.base) != self.runner.options(self.base)
        return [self.base.but(steps=1)] if is_plain and differs else []

    def experiment(self, case: InputCase) -> Experiment:
        return Experiment(case, self.runner.plain(case, options=self._options(case)), only="^$")

    def excuses(self, case: InputCase, error: Raised) -> bool:
        return error.unsupported or not error.in_constructor


class Repeatable(Relation):
    name = "repeatable"
    fault = "two identical runs differ: it reads uninitialised memory, or instances share state"

    def cases(self) -> Iterable[InputCase]:
        return self.source.cross(self.source.few_options)

    def experiment(self, case: InputCase) -> Experiment:
        return self.runner.twice(case)

    def observations(self) -> Iterator[Finding]:
        for case, difference in self.runner.first_differences:
            if self.runner.agrees(self.experiment(case.but(seed=case.seed + 1))):
                wrong = "the first run in a process differs from a second one (autotuning?)"
                yield entries.differing(
                    self.runner, self.name, wrong, self.experiment(case), difference, case.features
                )

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        if self.unless_random(case):
            return Explanation("untested", "it draws random numbers that no seed controls")
        return None


class Finite(Relation):
    name = "finite"
    fault = "a parameter becomes NaN or infinite"

    def cases(self) -> Iterable[InputCase]:
        source = self.source
        yield from source.cross(source.single_options)
        yield from source.cross(source.single_options, [self.base.but(grad_size=0, steps=2)])
        both_zero = self.base.but(size=0, grad_size=0)
        smallest = [source.odd_shapes.scalar, source.odd_shapes.one_element, source.odd_shapes.thin_matrices]
        yield from source.cross(source.few_options, [*source.odd_values, both_zero, *smallest])
        halves = [source.half(dtype).but(some_zeros=zeros) for dtype in HALF for zeros in (False, True)]
        yield from source.cross([{}], halves)
        if not source.heavy:
            steady = self.base.but(shapes=self.base.shapes[:1], steps=100, steady=True)
            yield from (
                steady.but(options=x).without("weight_decay").without("eps") for x in source.few_options
            )

    def experiment(self, case: InputCase) -> Experiment:
        return finite(self, case)

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        if "float16" in case.used_dtypes:
            return Explanation(
                "trait", "small values such as eps underflow, so parameters become NaN or infinite"
            )
        watch = "sizes.append(sum(p.detach().abs().double().sum() for p in params))"
        finish = 'return {"decades": torch.stack(sizes).log10().floor().nan_to_num(0, 0, 0).unique()}'
        ran = self.runner.run(case, self.runner.plain(case, first="sizes = []", after=watch, finish=finish))
        if isinstance(ran, Completed) and len(ran.results["decades"]) >= _RUNAWAY:
            return Explanation(
                "untested", "parameters grow without limit, as they may where there is no minimum"
            )
        if "lr" in self.runner.signature.given and "lr" in self.runner.signature.defaults:
            gentle = case.but(options={**case.options, "lr": self.runner.signature.defaults["lr"]})
            if not self.runner.differs(finite(self, gentle)):
                return Explanation("untested", "it diverges at a learning rate above its default")
        return None


def finite(relation: Relation, case: InputCase) -> Experiment:
    return Experiment(case, relation.runner.plain(case), only=PARAMETERS, must_be_finite=True)
