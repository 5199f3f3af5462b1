"""Where values lie in memory must not matter, and the user's tensors must be left alone."""

import inspect
from collections.abc import Iterable

import torch

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.cases import CONVOLUTION
from truestep.verify.blackbox.execution import Completed, Raised
from truestep.verify.blackbox.experiments import PARAMETERS, Differed
from truestep.verify.blackbox.program import Experiment
from truestep.verify.blackbox.relations.base import Explanation, Relation
from truestep.verify.core.literals import Code


def _unless_torch_misplaces(relation: Relation, case: InputCase) -> Explanation | None:
    """`add_` of a sparse tensor may count a view's offset twice. Only torch's own classes answer for that."""
    driver = relation.runner.driver
    in_torch = type(relation.optimizer).__module__.startswith("torch.")
    if driver.needs != "sparse" or case.layout != "offset" or in_torch:
        return None
    view = torch.zeros(4, device=driver.device)[1:3]
    if view.add_(torch.ones_like(view).to_sparse()).all():
        return None
    return Explanation("untested", "torch's own add_ of a sparse tensor writes to the wrong elements")


class Layout(Relation):
    name = "layout"
    fault = "the step differs from the step on contiguous tensors"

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
        yield from self.source.cross(self.source.few_options, cases)
        yield from (cases[1].but(options=x, steps=2) for x in self.source.all_options)

    def experiment(self, case: InputCase) -> Experiment | None:
        if not (case.layout or case.grad_layout) or (
            case.grad_layout and self.runner.driver.needs != "gradients"
        ):
            return None
        expected = self.runner.plain(case, "with contiguous tensors", layout=None, grad_layout=None)
        layouts = {"parameters": case.layout, "gradients": case.grad_layout}
        about = " and ".join(f"{layout} {tensors}" for tensors, layout in layouts.items() if layout)
        return Experiment(
            case, self.runner.plain(case, f"with the same values in {about}"), expected, PARAMETERS
        )

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        return _unless_torch_misplaces(self, case) or self.unless_random(case)


class Neighbours(Relation):
    name = "layout"
    fault = "the step writes to memory outside the parameter"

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
changed = sum((buffer != 7).sum() for buffer in buffers)
return {"the number of changed elements outside the parameters": changed}
"""
        run = self.runner.plain(case, first="views = [p.detach() for p in params]", finish=finish)
        return Experiment(case, run) if case.layout else None

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        return _unless_torch_misplaces(self, case)


class Position(Relation):
    """Finds a lost tail or block where there is no other back end to compare with."""

    name = "layout"
    fault = "an element's step depends on its position in the tensor"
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
        finish = "return results(optimizer, [p.flip(0) for p in params])"
        actual = self.runner.plain(
            case, "with the elements stepped in reverse order", convert="x.flip(0)", finish=finish
        )
        return Experiment(case, actual, self.runner.plain(case), PARAMETERS)

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        ran = self.runner.run(case)
        if isinstance(ran, Completed) and any(
            x.itemsize == 1 and x.numel() > 1 for x in ran.results.values()
        ):
            return Explanation(
                "trait", "it quantises in blocks, so an element's step depends on its position"
            )
        return self.unless_random(case)


class ShapesKept(Relation):
    name = "gradients"
    fault = "the step leaves a parameter or its gradient with another shape or dtype"
    feature = "reshapes"

    def cases(self) -> Iterable[InputCase]:
        cases = [self.base.but(steps=2), self.source.half("bfloat16")]
        return self.source.cross(self.source.few_options, cases)

    def experiment(self, case: InputCase) -> Experiment:
        finish = """
pairs = [(y, x) for p, x in zip(params, starts) for y in (p, p.grad) if y is not None]
changed = sum((y.shape, y.dtype) != (x.shape, x.dtype) for y, x in pairs)
return {"the number of tensors with another shape or dtype": torch.tensor(changed)}
"""
        return Experiment(case, self.runner.plain(case, finish=finish))


class GradientsKept(Relation):
    name = "gradients"
    fault = "the step modifies .grad, which another back end leaves alone"
    feature = "edits-grad"
    needs_gradients = True

    def cases(self) -> Iterable[InputCase]:
        return self.source.cross(self.source.all_options, [self.base.but(steps=3)])

    def experiment(self, case: InputCase) -> Experiment:
        given = 'return {f"the gradient of parameter {i}": g for i, g in enumerate(gradients[-1])}'
        kept = """
grads = {f"the gradient of parameter {i}": p.grad for i, p in enumerate(params)}
return {name: grad.detach() for name, grad in grads.items() if grad is not None}
"""
        actual = self.runner.plain(case, "in .grad after the last step", finish=kept)
        return Experiment(
            case,
            actual,
            self.runner.plain(case, "as assigned to .grad before the last step", body=given),
            tolerance=0,
        )

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        if all(self.runner.differs(self.experiment(case.but(backend=x))) for x in self.source.backends):
            return Explanation("trait", "it modifies .grad in place, on every back end")
        return None


class ReusedBuffer(Relation):
    name = "gradients"
    fault = "the step differs when .grad is zeroed and refilled in place rather than replaced"
    feature = "reused-grad"
    needs_gradients = True

    def cases(self) -> Iterable[InputCase]:
        return self.source.cross(self.source.all_options, [self.base.but(steps=4)])

    def experiment(self, case: InputCase) -> Experiment | None:
        assign = """
for p, g in zip(params, gradients[step]):
    p.grad = g.clone() if p.grad is None else p.grad.zero_().add_(g)
"""
        actual = self.runner.plain(
            case, "with .grad reused, as after zero_grad(set_to_none=False)", assign=assign
        )
        return Experiment(
            case, actual, self.runner.plain(case, "with a new gradient tensor at each step"), PARAMETERS
        )


class TensorRate(Relation):
    name = "gradients"
    fault = "a tensor learning rate is modified, or gives a different step than a float"
    feature = "tensor-lr"
    doing = "a step with a tensor learning rate"

    def excuses(self, case: InputCase, error: Raised) -> bool:
        """Unless its annotation says that it takes one."""
        lr = inspect.signature(type(self.optimizer)).parameters.get("lr")
        return error.is_meant or not (lr and "Tensor" in str(lr.annotation))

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
            case, "with lr as a float", options=options, first=f"lr = {lr}", finish=finish
        )
        actual = expected.but(
            about="with lr as a tensor", first=f"lr = torch.tensor({lr}, dtype=torch.float64)"
        )
        return Experiment(case, actual, expected, f"^lr$|{PARAMETERS}")
