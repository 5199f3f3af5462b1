"""The inputs that bring out the faults of Triton kernels, which every run launches on the emulator."""

from collections.abc import Iterator

from truestep.verify.blackbox.case import HALF, InputCase, Shape
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.relations.base import Relation
from truestep.verify.core.results import Finding

_ELEMENTS = (100, 1000, 4096, 4112, 9001, 70_001)
"""Part of a block, several warps, whole blocks, and a last one that is short. Triton moves several elements
at a time only if their number is a multiple of 16."""
_MATRICES: tuple[Shape, ...] = ((33, 35), (48, 32), (3, 300), (300, 3), (5, 2064))


class Kernels(Relation):
    name = "kernels"
    doing = "a step on tensors that fill several blocks"
    thins = False

    def inapplicable(self) -> str | None:
        if self.runner.driver.device != "cpu":
            return "kernels are emulated only on the CPU"
        return None if self.runner.executor.launches else "it launches no Triton kernel"

    def cases(self) -> Iterator[InputCase]:
        source, short = self.source, self.base.but(steps=2)
        usual = short.but(shapes=(source.sized(4112), _MATRICES[0]))
        cases = [*source.cross(source.all_options, [usual])]
        # A kernel may run only in some steps, or only after the first few.
        cases += source.cross(source.few_options, [usual.but(steps=self.base.steps)])
        if self.base.shape_matters:
            cases += source.cross([{}], [short])
        if not source.is_narrow:
            shapes = [*map(source.sized, _ELEMENTS), *_MATRICES]
            inputs = [short.but(shapes=(shape,)) for shape in shapes]
            inputs += [usual.but(dtypes=(dtype,), size=2**-4) for dtype in HALF]
            inputs += [usual.but(layout="offset", grad_layout="offset"), usual.but(grad_layout="offset")]
            cases += source.cross([{}], inputs)
        return (case for case in cases if self.runner.emulates(case) or not case.backend)

    def experiment(self, case: InputCase) -> Experiment:
        return Experiment(case, self.runner.plain(case), only="^$")

    def observations(self) -> Iterator[Finding]:
        extent = ", as far as they can be" * bool(self.runner.executor.obstacles())
        yield self.trait(
            f"Its Triton kernels were compiled for sm_90 and emulated on the CPU{extent}. No GPU ran them"
        )


class SeenInPassing(Relation):
    """A run that only probes the subject, as for options that go together, takes an error for a refusal."""

    name = "kernels"
    thins = False

    def cases(self) -> list[InputCase]:
        return list(self.runner.kernel_faults.values())

    def experiment(self, case: InputCase) -> Experiment:
        return Experiment(case, self.runner.plain(case), only="^$")
