"""The process around the optimizer: its default dtype, its ranks and torch.compile."""

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.execution import Completed, Raised
from truestep.verify.blackbox.experiments import PARAMETERS, Differed
from truestep.verify.blackbox.program import Experiment, TrainingRun, block
from truestep.verify.blackbox.program import body as code_of
from truestep.verify.blackbox.relations import schedules
from truestep.verify.blackbox.relations.base import Explanation, Relation
from truestep.verify.blackbox.relations.long_run import LONG, KeepsCounting

_BFLOAT16_DEFAULT = "torch.set_default_dtype(torch.bfloat16)"


def _source(code: Callable[..., Any]) -> str:
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):
        return ""


def _is_torchs(function: Callable[..., Any]) -> bool:
    return function.__module__ == torch.optim.Optimizer.__module__


class DefaultDtype(Relation):
    name = "default-dtype"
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

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        if difference.gap < difference.scale / 20:
            return Explanation("trait", "it works out some scalars in torch's default dtype")
        return self.unless_random(case)


class CountsInDefaultDtype(KeepsCounting):
    name = "default-dtype"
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

    def run(self, case: InputCase) -> TrainingRun:
        usual = super().run(case)
        return usual.but(first=f"{_BFLOAT16_DEFAULT}\n{usual.first}")

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        return None


class Replicas(Relation):
    """Data-parallel replicas get the same gradients and never exchange parameters, and each has its own seed.
    A rule that is random by design needs equal seeds, but nobody expects that of rounding."""

    name = "distributed"
    fault = "it rounds with the global random generator, so replicas that have their own seeds diverge"
    feature = "replicas"

    def cases(self) -> Iterable[InputCase]:
        source = self.source
        yield from source.cross([{}])
        yield from source.cross(source.few_options, [source.half("bfloat16")])

    def experiment(self, case: InputCase) -> Experiment | None:
        expected = self.runner.plain(case, "on one replica")
        actual = expected.but(about="on a replica with another seed", seed=1000)
        return Experiment(case, actual, expected, PARAMETERS, tolerance=0)

    def applies(self, case: InputCase) -> bool:
        return self.runner.agrees(self.runner.twice(case).but(tolerance=0))

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        wide = case.but(dtypes=("float32",), steps=max(case.steps, self.base.steps))
        if self.runner.differs(self.experiment(wide)):
            return Explanation("trait", "its rule is random, so data-parallel replicas need the same seed")
        return None


class Sharded(Relation):
    """The process group is torch's fake one, with one rank: it opens no socket, and its sums are right."""

    name = "distributed"
    fault = "DTensor parameters, as under FSDP2, step differently from plain tensors"
    feature = "dtensor"
    doing = "a step on DTensor parameters, as under FSDP2,"
    needs_gradients = True

    _IMPORTS = (
        "from torch.distributed.tensor import DTensor, Shard, init_device_mesh\n"
        "from torch.testing._internal.distributed.fake_pg import FakeStore"
    )

    def cases(self) -> Iterable[InputCase]:
        if self.request.quick or not torch.distributed.is_available() or torch.distributed.is_initialized():
            return []
        source, shapes = self.source, self.base.shapes[:1]
        cases = [self.base.but(steps=2, shapes=shapes), source.half("bfloat16").but(shapes=shapes)]
        if self._claimed:
            return source.cross(source.few_options[:2], cases)
        return cases[:1]

    @functools.cached_property
    def _claimed(self) -> bool:
        """Whether its classes, or the functions that they name, provide for DTensors."""
        for owner in type(self.optimizer).__mro__:
            if owner not in (torch.optim.Optimizer, object):
                text, module = _source(owner), inspect.getmodule(owner)
                named = [getattr(module, name, None) for name in set(re.findall(r"\w+", text))]
                text += "".join(_source(x) for x in named if inspect.isfunction(x) and not _is_torchs(x))
                if re.search(r"DTensor|to_local|_local_tensor|full_tensor", text):
                    return True
        return False

    def experiment(self, case: InputCase) -> Experiment | None:
        if self.runner.interprets(case):
            return None
        run = self.runner.plain(
            case,
            "on DTensors",
            convert="DTensor.from_local(x, mesh, [Shard(0)])",
            finish='return {f"parameter {i}": p.detach().to_local() for i, p in enumerate(params)}',
        )
        expected = self.runner.plain(case, "on plain tensors")
        seeded = self.runner.is_random(Experiment(case, expected))
        mesh = f"mesh = init_device_mesh({self.runner.driver.device.partition(':')[0]!r}, (1,))"
        lines = [
            'torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)',
            block("try", mesh, code_of(run, case, self.runner.driver, seeded=seeded)),
            block("finally", "torch.distributed.destroy_process_group()"),
        ]
        return Experiment(case, run.but(body="\n".join(lines)), expected, PARAMETERS, imports=self._IMPORTS)

    def excuses(self, case: InputCase, error: Raised) -> bool:
        return error.refusal or not self._claimed

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        return self.unless_random(case)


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
