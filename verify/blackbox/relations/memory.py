"""Where values lie must not matter, and the user's tensors must be left alone."""

from collections.abc import Iterable

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.cases import CONVOLUTION
from truestep.verify.blackbox.execution import Completed
from truestep.verify.blackbox.experiments import PARAMETERS, Differed
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.relations.base import Explanation, Relation
from truestep.verify.core.literals import Code


class Layout(Relation):
    name = "layout"
    fault = "the step differs from that on contiguous tensors"

    def cases(self) -> Iterable[InputCase]:
        short = self.base.but(steps=3)
        cases = [
            short.but(grad_layout="transposed"),
            short.but(shapes=(CONVOLUTION,), layout="channels_last", grad_layout="channels_last"),
            short.but(layout="transposed", grad_layout="transposed"),
            short.but(layout="strided"),
            short.but(grad_layout="strided"),
            short.but(layout="transposed"),
            short.but(layout="offset", grad_layout="offset", shapes=(self.source.sized(35), (4, 3))),
        ]
        return self.source.cross(self.source.few_options, cases)

    def experiment(self, case: InputCase) -> Experiment | None:
        if not (case.layout or case.grad_layout) or (
            case.grad_layout and self.runner.driver.needs != "gradients"
        ):
            return None
        expected = self.runner.plain(case, "On contiguous tensors.", layout=None, grad_layout=None)
        return Experiment(
            case, self.runner.plain(case, "The same values, laid out otherwise."), expected, PARAMETERS
        )

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        return self.unless_random(case)


class Neighbours(Relation):
    name = "layout"
    fault = "memory outside the parameter is written to"

    def cases(self) -> Iterable[InputCase]:
        short = self.base.but(steps=2, shapes=(self.source.sized(35), (4, 3)))
        return self.source.cross(
            self.source.few_options, [short.but(layout="offset"), short.but(layout="strided")]
        )

    def experiment(self, case: InputCase) -> Experiment | None:
        finish = """
results(optimizer, [p.detach().clone() for p in params])
for view in views:
    view.fill_(7)
buffers = [view.new_empty(0).set_(view.untyped_storage()) for view in views]
return {"the number of changed elements outside": sum((buffer != 7).sum() for buffer in buffers)}
"""
        run = self.runner.plain(case, first="views = [p.detach() for p in params]", finish=finish)
        return Experiment(case, run) if case.layout else None


class Position(Relation):
    """Finds a lost tail or block where there is no other path to compare with."""

    name = "layout"
    fault = "an element's step depends on its place in the tensor"
    feature = "reversed-elements"

    def cases(self) -> Iterable[InputCase]:
        small = self.base.but(steps=2, shapes=(self.source.sized(12),))
        usual = self.runner.plain(small, finish='return {"first elements": params[0].detach().flatten()[:3]}')
        others_changed = "torch.cat([x.flatten()[:3], 9 * x.flatten()[3:].roll(1)]).view(x.shape)"
        experiment = Experiment(small, usual.but(convert=others_changed), usual, tolerance=0)
        elementwise = self.runner.agrees(experiment) and not self.unless_random(small)
        sizes = (1027, 70_001) if elementwise else ()
        return self.source.cross([{}], [small.but(shapes=(self.source.sized(size),)) for size in sizes])

    def experiment(self, case: InputCase) -> Experiment | None:
        if case.shapes[0][0] > 5000 and self.runner.interprets(case):
            return None
        finish = "return results(optimizer, [p.flip(0) for p in params])"
        actual = self.runner.plain(case, "With the elements reversed.", convert="x.flip(0)", finish=finish)
        return Experiment(case, actual, self.runner.plain(case), PARAMETERS)

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        ran = self.runner.run(case)
        if isinstance(ran, Completed) and any(
            x.itemsize == 1 and x.numel() > 1 for x in ran.results.values()
        ):
            return Explanation("trait", "it quantises in blocks, so an element's step depends on its place")
        return self.unless_random(case)


class GradientsKept(Relation):
    name = "gradients"
    fault = "the step edits .grad, which another path does not"
    feature = "edits-grad"
    needs_gradients = True

    def cases(self) -> Iterable[InputCase]:
        return self.source.cross(self.source.all_options, [self.base.but(steps=3)])

    def experiment(self, case: InputCase) -> Experiment:
        given = 'return {f"gradient {i}": g for i, g in enumerate(gradients[-1])}'
        kept = 'return {f"gradient {i}": p.grad.detach() for i, p in enumerate(params) if p.grad is not None}'
        actual = self.runner.plain(case, "What .grad holds after the last step.", finish=kept)
        return Experiment(
            case, actual, self.runner.plain(case, "What it was given.", body=given), tolerance=0
        )

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        if all(self.runner.differs(self.experiment(case.but(backend=x))) for x in self.source.backends):
            return Explanation("trait", "it edits .grad in place, on every path")
        return None


class ReusedBuffer(Relation):
    name = "gradients"
    fault = "the step differs when .grad is zeroed and refilled, and not replaced"
    feature = "reused-grad"
    needs_gradients = True

    def cases(self) -> Iterable[InputCase]:
        return self.source.cross(self.source.all_options, [self.base.but(steps=4)])

    def experiment(self, case: InputCase) -> Experiment | None:
        assign = """
for p, g in zip(params, gradients[step]):
    p.grad = g.clone() if p.grad is None else p.grad.zero_().add_(g)
"""
        actual = self.runner.plain(case, "As after zero_grad(set_to_none=False).", assign=assign)
        return Experiment(
            case, actual, self.runner.plain(case, "With a new gradient tensor at each step."), PARAMETERS
        )


class TensorRate(Relation):
    name = "gradients"
    fault = "the step changes a learning rate that is a tensor, or uses it otherwise than a number"
    feature = "tensor-lr"
    doing = "a learning rate that is a tensor"
    may_crash = True

    def cases(self) -> Iterable[InputCase]:
        return (
            self.source.cross(self.source.few_options, [self.base.but(steps=3)])
            if "lr" in self.runner.signature.options
            else []
        )

    def experiment(self, case: InputCase) -> Experiment | None:
        lr = self.runner.options(case).get("lr", self.runner.signature.defaults.get("lr"))
        if not isinstance(lr, float | int):
            return None
        finish = 'return {"lr": torch.as_tensor(lr, dtype=torch.float64), **results(optimizer, params)}'
        options = {**self.runner.options(case), "lr": Code("lr")}
        expected = self.runner.plain(
            case, "With a number.", options=options, first=f"lr = {lr}", finish=finish
        )
        actual = expected.but(about="With a tensor.", first=f"lr = torch.tensor({lr}, dtype=torch.float64)")
        return Experiment(case, actual, expected, f"^lr$|{PARAMETERS}")
