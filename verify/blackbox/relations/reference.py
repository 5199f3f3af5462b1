"""Self-consistency is not correctness. These compare a subject with an oracle, or another optimizer."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from truestep.verify import oracle
from truestep.verify.blackbox import program
from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.experiments import PARAMETERS, Differed
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.relations.base import Explanation, Relation
from truestep.verify.blackbox.relations.independence import IdleSteps
from truestep.verify.blackbox.relations.long_run import LONG
from truestep.verify.bounds import Precision
from truestep.verify.core import signature
from truestep.verify.core.evidence import flat
from truestep.verify.optim import registry

_NEUTRAL = {
    "weight_decay": 0.0,
    "momentum": 0.0,
    "dampening": 0.0,
    "lr_decay": 0.0,
    "initial_accumulator_value": 0.0,
}
"""The value of an option in a subject that does not have it."""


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
        yield from source.cross(few_options, unusual)
        yield self.base.but(shapes=self.base.shapes[:1], steps=LONG)
        yield from (case.but(options=common(case.options)) for case in source.drawn)

    def settings(self, case: InputCase) -> dict[str, Any]:
        """The subject's value for each shared option, since the reference's defaults may differ."""
        values = {**self.runner.signature.defaults, **self.runner.options(case)}
        return {name: value for name, value in values.items() if name in self.shared()}

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        idle = IdleSteps(self.source, self.request)
        if case.missing and any(self.runner.differs(idle.experiment(x)) for x in idle.cases()):
            return Explanation(
                "untested", "it keeps one step count for a group, so it cannot be compared with the reference"
            )
        return None


class AgainstOracle(_Reference):
    fault = "the step differs from the oracle's step"

    def inapplicable(self) -> str | None:
        if self.request.spec is None or self.base.region_options:
            return "no reference was given"
        wanted = self._torch_defaults.keys() - _NEUTRAL.keys() - self.settings(self.base).keys()
        if lacking := [name for name in wanted if not isinstance(self._torch_defaults[name], bool | None)]:
            return f"it has no option {min(lacking)!r}, which the oracle needs under that name"
        return None

    @functools.cached_property
    def _torch_defaults(self) -> dict[str, Any]:
        (entry,) = (entry for entry in registry.ENTRIES if entry.oracle == self.request.spec)
        defaults = dict(signature.read(entry.peer or entry.cls, {}).defaults)
        return {name: value for name, value in defaults.items() if not signature.is_path_flag(name)}

    def shared(self) -> set[str]:
        return set(self._torch_defaults)

    def experiment(self, case: InputCase) -> Experiment | None:
        if not case.used_dtypes <= {"float32", "float64"}:
            return None
        options = {**_NEUTRAL, **self.settings(case)}
        starts, gradients = self.runner.inputs(case)
        ends = []
        for i, start in enumerate(starts):
            state = {"param": flat(start)}
            for count, grad in enumerate((row[i] for row in gradients if row[i] is not None), 1):
                assert grad is not None
                param = state.pop("param")
                new = oracle.step(
                    str(self.request.spec), param, flat(grad), state, options, count, Precision("float64")
                )
                state = {key: result.value for key, result in new.items()}
            ends.append(torch.tensor(state["param"]).view(start.shape).tolist())
        expected = program.constants(f"by the {self.request.spec} oracle, in float64", ends)
        return Experiment(case, self.runner.on_backend(case), expected, PARAMETERS)


class AgainstOther(_Reference):
    fault = "the step differs from the reference optimizer's step"
    needs_gradients = False

    def inapplicable(self) -> str | None:
        if self.request.against and self.runner.driver.needs not in ("gradients", "sparse"):
            return "it needs its own backward, a closure or a graph"
        return None if self.request.against and not self.base.region_options else "no reference was given"

    @functools.cached_property
    def _imports(self) -> str:
        assert self.request.against
        code = self.request.against.import_code("Reference")
        self.runner.executor.load(code)
        return code

    @functools.cached_property
    def _signature(self) -> signature.Signature:
        assert self._imports
        return signature.read(self.runner.executor.names["Reference"], {})

    def shared(self) -> set[str]:
        theirs = self._signature
        return {name for name in (*theirs.defaults, *theirs.given) if not signature.is_path_flag(name)}

    def experiment(self, case: InputCase) -> Experiment | None:
        theirs = self._signature
        differing = {
            k: x
            for k, x in self.settings(case).items()
            if k not in theirs.defaults or x != theirs.defaults[k]
        }
        options = {**differing, **next(iter(theirs.paths.values()))}
        expected = self.runner.plain(
            case, "by the reference optimizer", options=options, build="Reference({arguments}{options})"
        )
        return Experiment(case, self.runner.on_backend(case), expected, PARAMETERS, imports=self._imports)
