"""Where values lie must not matter, and the user's tensors must be left alone."""

from collections.abc import Iterable

from truestep.verify.blackbox.case import Case
from truestep.verify.blackbox.cases import CONVOLUTION
from truestep.verify.blackbox.execution import Ran
from truestep.verify.blackbox.experiments import PARAMETERS, Differed
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.relations.base import Meaning, Relation
from truestep.verify.core.literals import Code


class Layout(Relation):
    name = "layout"
    fault = "the step differs from that on contiguous tensors"

    def cases(self) -> Iterable[Case]:
        short = self.base.but(steps=3)
        cases = [
            short.but(grad_layout="transposed"),
            short.but(shapes=(CONVOLUTION,), layout="channels_last", grad_layout="channels_last"),
            short.but(layout="transposed", grad_layout="transposed"),
            short.but(layout="strided"),
            short.but(grad_layout="strided"),
            short.but(layout="transposed"),
            short.but(layout="offset", grad_layout="offset", shapes=(self.all.sized(35), (4, 3))),
        ]
        return self.all.cross(self.all.few, cases)

    def experiment(self, case: Case) -> Experiment | None:
        if not (case.layout or case.grad_layout) or (
            case.grad_layout and self.lab.driver.needs != "gradients"
        ):
            return None
        expected = self.lab.plain(case, "On contiguous tensors.", layout=None, grad_layout=None)
        return Experiment(
            case, self.lab.plain(case, "The same values, laid out otherwise."), expected, PARAMETERS
        )

    def explain(self, case: Case, difference: Differed) -> Meaning | None:
        return self.unless_random(case)


class Neighbours(Relation):
    name = "layout"
    fault = "memory outside the parameter is written to"

    def cases(self) -> Iterable[Case]:
        short = self.base.but(steps=2, shapes=(self.all.sized(35), (4, 3)))
        return self.all.cross(self.all.few, [short.but(layout="offset"), short.but(layout="strided")])

    def experiment(self, case: Case) -> Experiment | None:
        finish = """
results(optimizer, [p.detach().clone() for p in params])
for view in views:
    view.fill_(7)
buffers = [view.new_empty(0).set_(view.untyped_storage()) for view in views]
return {"the number of changed elements outside": sum((buffer != 7).sum() for buffer in buffers)}
"""
        run = self.lab.plain(case, first="views = [p.detach() for p in params]", finish=finish)
        return Experiment(case, run) if case.layout else None


class Position(Relation):
    """Finds a lost tail or block where there is no other path to compare with."""

    name = "layout"
    fault = "an element's step depends on its place in the tensor"
    feature = "reversed-elements"

    def cases(self) -> Iterable[Case]:
        small = self.base.but(steps=2, shapes=(self.all.sized(12),))
        usual = self.lab.plain(small, finish='return {"first elements": params[0].detach().flatten()[:3]}')
        others_changed = "torch.cat([x.flatten()[:3], 9 * x.flatten()[3:].roll(1)]).view(x.shape)"
        experiment = Experiment(small, usual.but(convert=others_changed), usual, tolerance=0)
        elementwise = self.lab.agrees(experiment) and not self.unless_random(small)
        sizes = (1027, 70_001) if elementwise else ()
        return self.all.cross([{}], [small.but(shapes=(self.all.sized(size),)) for size in sizes])

    def experiment(self, case: Case) -> Experiment | None:
        if case.shapes[0][0] > 5000 and self.lab.interprets(case):
            return None
        finish = "return results(optimizer, [p.flip(0) for p in params])"
        actual = self.lab.plain(case, "With the elements reversed.", convert="x.flip(0)", finish=finish)
        return Experiment(case, actual, self.lab.plain(case), PARAMETERS)

    def explain(self, case: Case, difference: Differed) -> Meaning | None:
        ran = self.lab.run(case)
        if isinstance(ran, Ran) and any(x.itemsize == 1 and x.numel() > 1 for x in ran.results.values()):
            return Meaning("trait", "it quantises in blocks, so an element's step depends on its place")
        return self.unless_random(case)


class GradientsKept(Relation):
    name = "gradients"
    fault = "the step edits .grad, which another path does not"
    feature = "edits-grad"
    needs_gradients = True

    def cases(self) -> Iterable[Case]:
        return self.all.cross(self.all.every, [self.base.but(steps=3)])

    def experiment(self, case: Case) -> Experiment:
        given = 'return {f"gradient {i}": g for i, g in enumerate(gradients[-1])}'
        kept = 'return {f"gradient {i}": p.grad.detach() for i, p in enumerate(params) if p.grad is not None}'
        actual = self.lab.plain(case, "What .grad holds after the last step.", finish=kept)
        return Experiment(case, actual, self.lab.plain(case, "What it was given.", body=given), tolerance=0)

    def explain(self, case: Case, difference: Differed) -> Meaning | None:
        if all(self.lab.differs(self.experiment(case.but(path=x))) for x in self.all.paths):
            return Meaning("trait", "it edits .grad in place, on every path")
        return None


class ReusedBuffer(Relation):
    name = "gradients"
    fault = "the step differs when .grad is zeroed and refilled, and not replaced"
    feature = "reused-grad"
    needs_gradients = True

    def cases(self) -> Iterable[Case]:
        return self.all.cross(self.all.every, [self.base.but(steps=4)])

    def experiment(self, case: Case) -> Experiment | None:
        assign = """
for p, g in zip(params, gradients[step]):
    p.grad = g.clone() if p.grad is None else p.grad.zero_().add_(g)
"""
        actual = self.lab.plain(case, "As after zero_grad(set_to_none=False).", assign=assign)
        return Experiment(
            case, actual, self.lab.plain(case, "With a new gradient tensor at each step."), PARAMETERS
        )


class TensorRate(Relation):
    name = "gradients"
    fault = "the step changes a learning rate that is a tensor, or uses it otherwise than a number"
    feature = "tensor-lr"
    doing = "a learning rate that is a tensor"
    may_crash = True

    def cases(self) -> Iterable[Case]:
        return (
            self.all.cross(self.all.few, [self.base.but(steps=3)])
            if "lr" in self.lab.signature.options
            else []
        )

    def experiment(self, case: Case) -> Experiment | None:
        lr = self.lab.options(case).get("lr", self.lab.signature.defaults.get("lr"))
        if not isinstance(lr, float | int):
            return None
        finish = 'return {"lr": torch.as_tensor(lr, dtype=torch.float64), **results(optimizer, params)}'
        options = {**self.lab.options(case), "lr": Code("lr")}
        expected = self.lab.plain(case, "With a number.", options=options, first=f"lr = {lr}", finish=finish)
        actual = expected.but(about="With a tensor.", first=f"lr = torch.tensor({lr}, dtype=torch.float64)")
        return Experiment(case, actual, expected, f"^lr$|{PARAMETERS}")
