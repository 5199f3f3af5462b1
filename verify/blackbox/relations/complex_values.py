"""A complex parameter should step as its real and imaginary parts would."""

from collections.abc import Iterable

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.experiments import PARAMETERS, Differed
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.relations.base import Explanation, Relation
from truestep.verify.blackbox.relations.reference import AgainstOther
from truestep.verify.blackbox.source_code import mentioned_by_step
from truestep.verify.blackbox.tolerance import OperationLog

_FIRST_PARTS = 'return {{"real parts": torch.cat([{}.detach().flatten() for p in params])}}'
_REAL = ("float32",)
_HANDLING = {"view_as_real", "view_as_complex", "sgn", "real", "imag"}
_NOT_HANDLED = Explanation(
    "trait",
    "it neither handles nor refuses them: the step differs from stepping the real and imaginary parts",
)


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
        real = case.but(dtypes=_REAL, shapes=tuple((*shape, 2) for shape in self.base.shapes), missing=())
        finish = f"return results(optimizer, [p.view(*shape) for p, shape in zip(params, {real.shapes})])"
        flat = self.runner.plain(real, convert="x.flatten()", finish=finish)
        if not self.runner.agrees(Experiment(real, flat, self.runner.plain(real), PARAMETERS)):
            return Explanation(
                "untested",
                "its step depends on the shape, so it cannot be compared with a step on pairs of reals",
            )
        if explanation := self.unless_random(case) or self._convention(case, real):
            return explanation
        return None if self._is_claimed(case) else _NOT_HANDLED

    def _is_claimed(self, case: InputCase) -> bool:
        """Whether a user has reason to expect the right step: the subject's code deals with complex values,
        another back end steps them differently, or the reference handles them."""
        usual = self.runner.plain(case)
        for code in mentioned_by_step(type(self.optimizer)):
            # A function that computes nothing asks only in order to choose a back end.
            if _HANDLING & code.attributes or (code.computes and "is_complex" in code.attributes):
                return True
        for backend in self.source.backends:
            both = Experiment(case, self.runner.plain(case.but(backend=backend)), usual, PARAMETERS)
            if self.runner.differs(both) and not self.runner.differs(both.but(case=case.but(dtypes=_REAL))):
                return True
        if self.request.against:
            return self.runner.agrees(
                AgainstOther(self.source, self.request).on_reference(self.experiment(case))
            )
        return self.request.spec is not None

    def _convention(self, case: InputCase, real: InputCase) -> Explanation | None:
        """Some other ways to step a complex number are deliberate, if the simplest back end has them too.
        They treat both parts alike, which a step that squares a value whole or drops a part does not."""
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
        rotated = usual.but(convert="(0.6 + 0.8j) * x", finish=back.replace("-1j", "(0.6 - 0.8j)"))
        is_compared = self.request.spec or self.request.against
        on_the_axis = case.but(dtypes=_REAL)
        as_complex = usual.but(convert="x + 0j", finish="return results(optimizer, [p.real for p in params])")
        same_on_reals = Experiment(on_the_axis, as_complex, self.runner.plain(on_the_axis), PARAMETERS)
        if not is_compared and all(map(self.runner.agrees, (turned.but(actual=rotated), same_on_reals))):
            return Explanation("trait", "it scales both parts by their modulus, and not each by itself")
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
