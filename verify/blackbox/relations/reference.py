"""Self-consistency is not correctness. These compare a subject with an oracle, or another optimizer."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from truestep.verify.blackbox import program, storage
from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.experiments import PARAMETERS, Differed
from truestep.verify.blackbox.likeness import meanings, search
from truestep.verify.blackbox.likeness.departures import Departure, Variant
from truestep.verify.blackbox.program import Experiment, TrainingRun
from truestep.verify.blackbox.relations.base import Explanation, Relation
from truestep.verify.blackbox.relations.independence import IdleSteps
from truestep.verify.blackbox.relations.long_run import LONG
from truestep.verify.blackbox.tolerance import MOST_SHARE
from truestep.verify.core import signature
from truestep.verify.core.evidence import flat
from truestep.verify.core.results import Finding, Result


class _Reference(Relation):
    name = "reference"
    needs_gradients = True

    def shared(self) -> set[str]:
        """The options that the reference has too."""
        raise NotImplementedError

    def cases(self) -> Iterable[InputCase]:
        source, shared = self.source, self.shared()

        def common(options: Mapping[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in options.items() if name in shared}

        few_options = [common(options) for options in source.few_options]
        yield from source.cross(map(common, [*source.all_options, *source.option_pairs]))
        absent = source.missing_gradients
        unusual = [*source.odd_values, absent.late, absent.first_late, absent.skipping, source.float64]
        yield from source.cross(few_options, [*unusual, *source.missing_among_equals])
        yield self.base.but(shapes=self.base.shapes[:1], steps=LONG)
        yield from (case.but(options=common(case.options)) for case in source.drawn)

    def settings(self, case: InputCase) -> dict[str, Any]:
        """The subject's value for each shared option, since the reference's defaults may differ."""
        return {name: value for name, value in self.runner.settings(case).items() if name in self.shared()}

    def culprit(self, case: InputCase) -> str | None:
        """An option that the subject ignores, while it steps as the reference does without it."""
        usual = self.runner.plain(case)
        for name in case.options:
            both = Experiment(case, usual, self.runner.plain(case.without(name)), must_differ=True)
            if self.runner.differs(both) and self.runner.agrees(self.experiment(case.without(name))):
                return name
        return None

    def wrong(self, case: InputCase) -> str:
        name = self.culprit(case)
        return f"{self.fault}: the option {name} is ignored" if name else self.fault

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        if bits := storage.state_bits(self.runner.run(case)):
            if difference.gap <= MOST_SHARE * difference.scale:
                summary = f"its state is quantised, so {MOST_SHARE:.0%} of the update is allowed as its error"
                return Explanation("trait", summary, general=False)
            # A value far below the largest of its block may be stored as zero.
            uneven = case.some_zeros or case.grad_size != 1 or case.steps > self.base.steps
            if bits < 8 or uneven:
                summary = "its state is quantised too coarsely for some comparisons with the reference"
                return Explanation("untested", summary, general=False)
        idle = IdleSteps(self.source, self.request)
        if case.missing and any(self.runner.differs(idle.experiment(x)) for x in idle.cases()):
            return Explanation(
                "untested", "it keeps one step count for a group, so it cannot be compared with the reference"
            )
        return None


class AgainstOracle(_Reference):
    fault = "the step differs from the oracle's step"

    @property
    def spec(self) -> str:
        return str(self.request.spec)

    @property
    def conventions(self) -> tuple[Departure, ...]:
        """Departures from the oracle that are expected of the subject."""
        return ()

    @functools.cached_property
    def names(self) -> dict[str, tuple[str, ...]]:
        return meanings.names(self.spec, self.runner.settings(self.base))

    def inapplicable(self) -> str | None:
        if self.request.spec is None or self.base.region_options:
            return "no reference was given"
        defaults = meanings.defaults(self.spec)
        wanted = defaults.keys() - meanings.NEUTRAL.keys() - self.names.keys()
        if lacking := [name for name in wanted if not isinstance(defaults[name], bool | None)]:
            return f"it has no option {min(lacking)!r}, which the oracle needs"
        return None

    def shared(self) -> set[str]:
        return {part for parts in self.names.values() for part in parts}

    def describe(self, result: Result) -> None:
        if result.likeness is None and (found := search.likenesses(self.source)):
            result.matches, result.likeness = search.matches(found), search.in_words(found)
            if found[0].followed and not result.matches:
                result.add(Finding("trait", "reference", result.likeness))

    def experiment(self, case: InputCase) -> Experiment | None:
        if not case.used_dtypes <= {"float32", "float64"}:
            return None
        options = {**meanings.defaults(self.spec), **meanings.translated(self.spec, self.settings(case))}
        starts, gradients = self.runner.inputs(case)
        variant, ends = Variant(self.spec, options, self.conventions), []
        for i, start in enumerate(starts):
            given = (flat(grad) for row in gradients if (grad := row[i]) is not None)
            *_, end = (flat(start), *variant.steps(flat(start), given, options))
            ends.append(torch.tensor(end).view(start.shape).tolist())
        how = "".join(f", {x.words}" for x in self.conventions)
        expected = program.constants(f"by the {self.spec} oracle, in float64{how}", ends)
        return Experiment(case, self.runner.on_backend(case), expected, PARAMETERS)


class AgainstOther(_Reference):
    fault = "the step differs from the reference optimizer's step"
    needs_gradients = False

    def inapplicable(self) -> str | None:
        if self.request.against and self.runner.driver.needs not in ("gradients", "sparse"):
            return "it needs its own backward, a closure or a graph"
        return None if self.request.against and not self.base.region_options else "no reference was given"

    @functools.cached_property
    def imports(self) -> str:
        assert self.request.against
        code = self.request.against.import_code("Reference")
        self.runner.executor.load(code)
        return code

    @functools.cached_property
    def _signature(self) -> signature.Signature:
        assert self.imports
        return signature.read(self.runner.executor.names["Reference"], {})

    def shared(self) -> set[str]:
        theirs = self._signature
        return {name for name in (*theirs.defaults, *theirs.given) if not signature.is_path_flag(name)}

    def experiment(self, case: InputCase) -> Experiment | None:
        expected = self.by_reference(case, self.runner.plain(case, "by the reference optimizer"))
        return Experiment(case, self.runner.on_backend(case), expected, PARAMETERS, imports=self.imports)

    def on_reference(self, experiment: Experiment | None) -> Experiment | None:
        """Another relation's experiment, with the reference in the subject's place."""
        if not (experiment and experiment.expected):
            return None
        expected, actual = (self.by_reference(experiment.case, run) for run in experiment.runs)
        return experiment.but(expected=expected, actual=actual, imports=self.imports)

    def by_reference(self, case: InputCase, run: TrainingRun) -> TrainingRun:
        theirs = self._signature
        differing = {
            k: x
            for k, x in self.settings(case).items()
            if k not in theirs.defaults or x != theirs.defaults[k]
        }
        options = {**differing, **next(iter(theirs.paths.values()))}
        return run.but(options=options, build="Reference({arguments}{options})")
