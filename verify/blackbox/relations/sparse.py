"""Sparse gradients as an embedding gives them: with rows named twice, and beside dense ones."""

import math
from collections.abc import Iterable

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.cases import MOST_SPARSE
from truestep.verify.blackbox.execution import Completed
from truestep.verify.blackbox.experiments import PARAMETERS, Differed
from truestep.verify.blackbox.program import Experiment, TrainingRun, block
from truestep.verify.blackbox.relations.base import Explanation, Relation
from truestep.verify.blackbox.relations.independence import Alone

SPARSE = "g.to_sparse(1)"


def with_gradients(relation: Relation, case: InputCase, about: str, gradient: str) -> TrainingRun:
    """The run whose gradients are an expression of the dense one, `g`, and its parameter, `p`."""
    assign = block("for p, g in zip(params, gradients[step])", f"p.grad = {gradient}")
    return relation.runner.plain(case, about, assign=assign)


def takes_sparse(relation: Relation, case: InputCase) -> bool:
    if relation.runner.driver.needs not in ("gradients", "sparse"):
        return False
    if max(map(math.prod, case.shapes)) > MOST_SPARSE:
        return False
    short = case.but(steps=2)
    return isinstance(relation.runner.run(short, with_gradients(relation, short, "", SPARSE)), Completed)


class _OfSparse(Relation):
    name = "gradients"
    sparing = True

    def cases(self) -> Iterable[InputCase]:
        source, short = self.source, self.base.but(steps=3)
        if not any(takes_sparse(self, short.but(options=x)) for x in source.few_options):
            return []
        return (case for case in source.cross(source.all_options, [short]) if takes_sparse(self, case))

    def applies(self, case: InputCase) -> bool:
        return takes_sparse(self, case)


class Uncoalesced(_OfSparse):
    fault = "a sparse gradient that names a row twice gives another step than the same gradient coalesced"
    feature = "uncoalesced"
    doing = "a step with an uncoalesced sparse gradient"

    def experiment(self, case: InputCase) -> Experiment | None:
        actual = with_gradients(self, case, "with each row given in two halves", "uncoalesced(g)")
        return Experiment(case, actual, with_gradients(self, case, "coalesced", SPARSE), PARAMETERS)


class SparseBesideDense(_OfSparse):
    """The two kinds may follow different rules, so each parameter is compared with its own kind."""

    fault = "a parameter steps differently when its group has both sparse and dense gradients"
    feature = "sparse-and-dense"
    doing = "a step with sparse and dense gradients in one group"
    needs_gradients = True

    def cases(self) -> Iterable[InputCase]:
        few = self.source.few_options
        return (x.but(at=at) for x in super().cases() if x.options in few for at in (0, 1))

    def experiment(self, case: InputCase) -> Experiment | None:
        """`at` is the parameter whose gradient is sparse."""
        if len(case.shapes) != 2:
            return None
        mixed = f"{SPARSE} if p is params[{case.at}] else g.clone()"
        actual = with_gradients(self, case, f"with a sparse gradient for parameter {case.at} only", mixed)
        alike = with_gradients(
            self, case, "with gradients of one kind", "g.clone()" if case.at == 0 else SPARSE
        )
        return Experiment(case, actual, alike, "^parameter 1$")

    def explain(self, case: InputCase, difference: Differed) -> Explanation | None:
        if Alone(self.source, self.request).pools(case.options):
            return Explanation("trait", "it uses a statistic over all parameters")
        return self.unless_random(case)
