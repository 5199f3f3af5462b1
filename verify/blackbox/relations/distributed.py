"""Replicas and shards. No second process is started."""

import functools
import inspect
import re
from collections.abc import Iterable

import torch

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.execution import Raised
from truestep.verify.blackbox.experiments import PARAMETERS, Differed
from truestep.verify.blackbox.program import Experiment, block
from truestep.verify.blackbox.program import body as code_of
from truestep.verify.blackbox.relations.base import Explanation, Relation
from truestep.verify.blackbox.source_code import text_of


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
    sparing = True
    fault = "DTensor parameters, as under FSDP2, step differently from plain tensors"
    feature = "dtensor"
    doing = "a step on DTensor parameters, as under FSDP2,"
    needs_gradients = True

    _RANKS = 1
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
        """Whether its classes, or the functions beside them that they name, provide for DTensors."""
        for owner in type(self.optimizer).__mro__:
            if owner not in (torch.optim.Optimizer, object):
                text, module = text_of(owner), inspect.getmodule(owner)
                named = [getattr(module, name, None) for name in set(re.findall(r"\w+", text))]
                text += "".join(
                    text_of(x) for x in named if inspect.isfunction(x) and inspect.getmodule(x) is module
                )
                if re.search(r"DTensor|to_local|_local_tensor|full_tensor", text):
                    return True
        return False

    def experiment(self, case: InputCase) -> Experiment | None:
        run = self.runner.plain(
            case,
            "on DTensors",
            convert="DTensor.from_local(x, mesh, [Shard(0)])",
            finish='return {f"parameter {i}": p.detach().to_local() for i, p in enumerate(params)}',
        )
        expected = self.runner.plain(case, "on plain tensors")
        seeded = self.runner.is_random(Experiment(case, expected))
        mesh = f"mesh = init_device_mesh({self.runner.driver.device.partition(':')[0]!r}, ({self._RANKS},))"
        group = f'"fake", store=FakeStore(), rank=0, world_size={self._RANKS}'
        lines = [
            f"torch.distributed.init_process_group({group})",
            block("try", mesh, code_of(run, case, self.runner.driver, seeded=seeded)),
            block("finally", "torch.distributed.destroy_process_group()"),
        ]
        return Experiment(case, run.but(body="\n".join(lines)), expected, PARAMETERS, imports=self._IMPORTS)

    def excuses(self, case: InputCase, error: Raised) -> bool:
        return error.refusal or not self._claimed

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        return self.unless_random(case)


class OneOfTwoShards(Sharded):
    """A shard's shape now differs from its parameter's. The fake group exchanges nothing, so the values mean
    nothing, and only an error counts."""

    doing = "a step on DTensor parameters that are sharded over two ranks"
    _RANKS = 2

    def cases(self) -> Iterable[InputCase]:
        return [case for case in super().cases() if self._claimed]

    def experiment(self, case: InputCase) -> Experiment | None:
        experiment = super().experiment(case)
        return experiment and experiment.but(expected=None, only="^$")

    def applies(self, case: InputCase) -> bool:
        """It may exchange tensors itself, and fail on what the fake group leaves in them."""
        experiment = self.experiment(case)
        ran = experiment and self.runner.outcomes(experiment)[-1]
        return isinstance(ran, Raised) and bool(re.search(r"\b(shape|size|dimension)", ran.message))
