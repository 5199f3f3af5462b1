"""A complex parameter should step as two reals."""

from collections.abc import Iterable

from truestep.verify.blackbox.case import Case
from truestep.verify.blackbox.experiments import PARAMETERS, Differed
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.relations.base import Meaning, Relation
from truestep.verify.blackbox.tolerance import Watch

_FIRST_PARTS = 'return {{"real parts": torch.cat([{}.detach().flatten() for p in params])}}'


class Complex(Relation):
    name = "complex"
    fault = "the step is not that of two reals. Use torch.view_as_real, or refuse complex parameters"
    needs_gradients = True

    def cases(self) -> Iterable[Case]:
        return self.all.cross(self.all.few, [self.base.but(dtypes=("complex64",))])

    def experiment(self, case: Case) -> Experiment | None:
        if case.used_dtypes != {"complex64"}:
            return None
        finish = "return results(optimizer, [torch.view_as_complex(p.detach().contiguous()) for p in params])"
        expected = self.lab.plain(case, "As pairs of reals.", convert="torch.view_as_real(x)", finish=finish)
        return Experiment(case, self.lab.plain(case, "As complex numbers."), expected, PARAMETERS)

    def explain(self, case: Case, difference: Differed) -> Meaning | None:
        real = case.but(
            dtypes=("float32",), shapes=tuple((*shape, 2) for shape in self.base.shapes), missing=()
        )
        finish = f"return results(optimizer, [p.view(*shape) for p, shape in zip(params, {real.shapes})])"
        flat = self.lab.plain(real, convert="x.flatten()", finish=finish)
        if not self.lab.agrees(Experiment(real, flat, self.lab.plain(real), PARAMETERS)):
            return Meaning("untested", "its step depends on the shape, so two reals are no witness")
        return self.unless_random(case) or self._convention(case, real)

    def _convention(self, case: Case, real: Case) -> Meaning | None:
        """Two other ways to step a complex number are deliberate. They treat both parts alike, which a step
        that squares a value whole or drops a part does not, and so does the plainest path."""
        plainest, usual = self.experiment(case.but(path=None)), self.lab.plain(case)
        back = "return results(optimizer, [-1j * p for p in params])"
        turned = Experiment(case, usual.but(convert="1j * x", finish=back), usual, PARAMETERS)
        if not (self.lab.differs(plainest) and self.lab.agrees(turned)):
            return None
        with Watch() as seen:
            self.lab.run_afresh(case, usual)
        if seen.complex_sign:  # torch.sign refuses a complex tensor, so this was asked for.
            return Meaning("trait", "it steps by the complex sign, z / |z|, and not by the sign of each part")
        pairs = self.lab.plain(real, finish=_FIRST_PARTS.format("p[..., 0]"))
        coupled = pairs.but(convert="x * x.new_tensor([1, -9])")
        parts = usual.but(finish=_FIRST_PARTS.format("p.real"))
        apart = parts.but(convert="torch.complex(x.real, -9 * x.imag)")
        if self.lab.differs(Experiment(real, coupled, pairs)) and self.lab.agrees(
            Experiment(case, apart, parts)
        ):
            return Meaning(
                "trait", "it leaves out the part of its rule that couples a real tensor's elements"
            )
        return None
