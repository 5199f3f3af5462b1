"""Memory that grows with the steps, or outlives the optimizer."""

from collections.abc import Iterable, Iterator

from truestep.verify.blackbox import program
from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.execution import Completed
from truestep.verify.blackbox.experiments import Differed
from truestep.verify.blackbox.program import Experiment, TrainingRun, block
from truestep.verify.blackbox.relations.base import Explanation, Relation
from truestep.verify.blackbox.relations.sparse import takes_sparse, with_gradients
from truestep.verify.core.signature import BASE_CLASS, BASE_INSTANCE

_HELD = '''
def held(optimizer):
    """The tensors and the nodes of autograd graphs that it keeps alive, each with its size in bytes."""
    seen, found, waiting = {}, [], [optimizer, *(vars(kind) for kind in type(optimizer).__mro__[:-1])]
    while waiting:
        if id(x := waiting.pop()) in seen or isinstance(x, (type, type(torch), str, int, float)):
            continue
        seen[id(x)] = x
        if torch.is_tensor(x):
            found.append((x, (x._values() if x.is_sparse else x).numel() * x.element_size()))
            waiting.append(x.grad_fn)
        elif isinstance(x, torch.autograd.graph.Node):
            found.append((x, 1))
            waiting += [node for node, _ in x.next_functions]
        elif isinstance(x, type(held)):
            waiting.append(x.__closure__)
        else:
            waiting += gc.get_referents(x)
    return found
'''


class Grows(Relation):
    """A history may fill up for a while. So a short run only picks the cases for a long one, in which the
    memory must still grow in each of the last two quarters."""

    name = "memory"
    sparing = True
    fault = "the memory that it holds grows with every step"
    feature = "growth"

    _SHORT = 12
    _LONG = 240
    _SIZE = "sum(size for _, size in held(optimizer))"

    def run(self, case: InputCase) -> TrainingRun:
        return self.runner.plain(case)

    def candidates(self) -> Iterable[InputCase]:
        few = self.source.few_options
        return [*self.source.cross([{}]), *(self.base.but(options=x) for x in few[1:2])]

    def cases(self) -> Iterator[InputCase]:
        for case in self.candidates():
            short = case.but(shapes=case.shapes[:1], steps=self._SHORT)
            if not self.runner.options(case).get("differentiable"):  # That keeps its graph on purpose.
                grows = self.runner.differs(self._growth(short)) and self.runner.driver.needs != "closure"
                yield short.but(steps=self._LONG) if grows else short

    def _growth(self, case: InputCase) -> Experiment:
        left = "len(gradients) - 1 - step"
        marks = (case.steps // 2, case.steps // 4, 0)
        measure = block(f"if {left} in {marks}", f"sizes.append({self._SIZE})")
        finish = f"""
results(optimizer, params)
growth = max(0, min(sizes[1] - sizes[0], sizes[2] - sizes[1])) / {case.steps // 4}
return {{"the growth of its tensors and graphs, in bytes or nodes a step,": torch.tensor(growth)}}
"""
        run = self.run(case)
        return Experiment(case, run.but(first=f"{_HELD}\nsizes = []", after=measure, finish=finish))

    def experiment(self, case: InputCase) -> Experiment | None:
        if case.steps not in (self._SHORT, self._LONG):
            return None
        return self._growth(case)

    def applies(self, case: InputCase) -> bool:
        return case.steps == self._LONG and self.runner.differs(self._growth(case))

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        for name, option in self.source.known.items():
            long = type(option.default) is int and option.default > self._LONG // 2
            if long and self.runner.agrees(self._growth(case.but(options={**case.options, name: 3}))):
                return Explanation("trait", f"it keeps a history whose length is set by {name}")
        return None


class GrowsWithSparse(Grows):
    fault = "with sparse gradients, its state grows with every step, as it is never coalesced"
    feature = "sparse-growth"

    _LONG = 48
    _SIZE = "max([size for x, size in held(optimizer) if getattr(x, 'is_sparse', False)], default=0)"
    _TABLE = (16, 128)
    """torch coalesces a sum once it has as many rows as the table has elements, so the table is wide."""

    def candidates(self) -> Iterable[InputCase]:
        source, signature = self.source, self.runner.signature
        given_base = any(x is BASE_CLASS or x is BASE_INSTANCE for x in signature.given.values())
        if given_base or signature.takes == "optimizer":
            return []  # The state would be that of the optimizer which the verifier gave it to wrap.
        if not any(takes_sparse(self, self.base.but(options=x)) for x in source.few_options):
            return []
        cases = (self.base.but(options=x) for x in source.all_options)
        return [x.but(shapes=(self._TABLE,)) for x in cases if takes_sparse(self, x)]

    def run(self, case: InputCase) -> TrainingRun:
        return with_gradients(self, case, "with sparse gradients", "uncoalesced(g)")

    def experiment(self, case: InputCase) -> Experiment | None:
        return super().experiment(case) if case.shapes == (self._TABLE,) else None

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        return None


class KeepsGraphs(Grows):
    fault = "it keeps the autograd graph of every step whose gradients or loss have one"
    feature = "kept-graph"
    needs_gradients = True

    def candidates(self) -> Iterable[InputCase]:
        return [self.base.but(options=x) for x in self.source.few_options[:2]]

    def run(self, case: InputCase) -> TrainingRun:
        closure = """
def closure():
    for p, g in zip(params, gradients[step]):
        p.grad = g + 0 * p  # As after backward(create_graph=True).
    return sum((p * g).sum() for p, g in zip(params, gradients[step]))
"""
        step = "optimizer.step(torch.enable_grad()(closure))"
        return self.runner.plain(case, "with gradients that have a graph", assign=closure, step=step)

    def applies(self, case: InputCase) -> bool:
        return super().applies(case) and not Grows(self.source, self.request).applies(case)


class Freed(Relation):
    name = "memory"
    sparing = True
    fault = "its state is not freed when the optimizer is dropped: a reference cycle or a global holds it"
    feature = "outlives"

    def cases(self) -> Iterable[InputCase]:
        return self.source.cross(self.source.few_options[:2], [self.base.but(steps=2)])

    def experiment(self, case: InputCase) -> Experiment | None:
        finish = """
shared = {id(x) for x, _ in held(vars(type(optimizer))) + held((starts, gradients, params))}
own = [x for x, _ in held(optimizer) if torch.is_tensor(x) and x.numel() > 1 and id(x) not in shared]
gc.disable()  # A collection may come much later, and the lack of GPU memory does not start one.
return [weakref.ref(x) for x in own if any(x.numel() >= p.numel() for p in params)]
"""
        run = self.runner.plain(case, finish=finish)
        train = program.body(run, case, self.runner.driver, seeded=False)
        body = f"""{_HELD}
{program.function("train", train)}

try:
    train(starts, gradients)  # What a first optimizer makes torch import may hold on to it.
    alive = sum(ref() is not None for ref in train(starts, gradients))
finally:
    gc.enable()
return {{"the number of its tensors that are still alive": torch.tensor(alive)}}
"""
        return Experiment(case, run.but(body=body))

    def applies(self, case: InputCase) -> bool:
        return isinstance(self.runner.run(case), Completed)
