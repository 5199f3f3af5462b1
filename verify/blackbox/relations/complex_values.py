"""A complex parameter should step as its real and imaginary parts would."""

from collections.abc import Iterable

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.experiments import PARAMETERS, Differed
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.relations.base import Explanation, Relation
from truestep.verify.blackbox.tolerance import OperationLog

_FIRST_PARTS = 'return {{"real parts": torch.cat([{}.detach().flatten() for p in params])}}'


class Complex(Relation):
    name = "complex"
    fault = (
        "the step differs from stepping the real and imaginary parts as real numbers. "
        "Use torch.view_as_real, or refuse complex parameters"
    )
    needs_gradients = True

    def cases(self) -> Iterable[InputCase]:
        return self.source.cross(self.source.few_options, [self.base.but(dtypes=("complex64",))])

    def experiment(self, case: InputCase) -> Experiment | None:
        if case.used_dtypes != {"complex64"}:
            return None
        finish = "return results(optimizer, [torch.view_as_complex(p.detach().contiguous()) for p in params])"
        expected = self.runner.plain(
            case, "stepped as pairs of real numbers", convert="torch.view_as_real(x)", finish=finish
        )
        return Experiment(case, self.runner.plain(case, "stepped as complex numbers"), expected, PARAMETERS)

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        real = case.but(
            dtypes=("float32",), shapes=tuple((*shape, 2) for shape in self.base.shapes), missing=()
        )
        finish = f"return results(optimizer, [p.view(*shape) for p, shape in zip(params, {real.shapes})])"
        flat = self.runner.plain(real, convert="x.flatten()", finish=finish)
        if not self.runner.agrees(Experiment(real, flat, self.runner.plain(real), PARAMETERS)):
            return Explanation(
                "untested",
                "its step depends on the shape, so it cannot be compared with a step on pairs of reals",
            )
        return self.unless_random(case) or self._convention(case, real)

    def _convention(self, case: InputCase, real: InputCase) -> Explanation | None:
        """Two other ways to step a complex number are deliberate, if the simplest back end has them too. They
        treat both parts alike, which a step that squares a value whole or drops a part does not."""
        simplest, usual = self.experiment(case.but(backend=None)), self.runner.plain(case)
        back = "return results(optimizer, [-1j * p for p in params])"
        turned = Experiment(case, usual.but(convert="1j * x", finish=back), usual, PARAMETERS)
        if not (self.runner.differs(simplest) and self.runner.agrees(turned)):
            return None
        with OperationLog() as seen:
            self.runner.run_afresh(case, usual)
        if seen.complex_sign:  # torch.sign refuses a complex tensor, so this was asked for.
            return Explanation(
                "trait", "it steps by the complex sign, z / |z|, and not by the sign of each part"
            )
        pairs = self.runner.plain(real, finish=_FIRST_PARTS.format("p[..., 0]"))
        coupled = pairs.but(convert="x * x.new_tensor([1, -9])")
        parts = usual.but(finish=_FIRST_PARTS.format("p.real"))
        apart = parts.but(convert="torch.complex(x.real, -9 * x.imag)")
        if self.runner.differs(Experiment(real, coupled, pairs)) and self.runner.agrees(
            Experiment(case, apart, parts)
        ):
            return Explanation(
                "trait",
                "it skips the part of its rule that makes a real tensor's elements depend on each other",
            )
        return None
