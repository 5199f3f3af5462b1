"""The back end for sparse gradients: the loop, on only the elements that a gradient lists."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from truestep.impl.compiler.program import Program
from truestep.impl.errors import StepRefused
from truestep.impl.optim.backends.base import Backend, Description, Lists, Scalars
from truestep.impl.optim.backends.loop import Loop
from truestep.impl.tensors import real


class Rows(Loop):
    takes_sparse = True

    def __init__(self, program: Program, entries: Sequence[Description]) -> None:
        super().__init__(program, entries)
        self._wide = self.compute_dtype.to_complex() if self._complex else self.compute_dtype
        first, *others = self.calls
        adds = (first.op, first.result, first.operands) == ("add", "param", ("param", "grad")) and not others
        self._rate = None
        """If the whole step is `param += rate * grad`, the place of `rate` among the scalars."""
        if adds and first.scalar is not None and self._on_cpu and not self._widens and not self._complex:
            self._rate = [x is first.scalar for x in self.scalars].index(True)

    def prepare(self, lists: Lists) -> Lists:
        if self._rate is None:
            return {**lists, "grad": [grad.to(self._wide).coalesce() for grad in lists["grad"]]}
        for grad in lists["grad"]:  # torch's sparse addition would write outside the parameter.
            if grad.sparse_dim() == 1 and (indices := grad._indices()).numel():
                least, most = indices.aminmax()
                if least.item() < 0 or most.item() >= grad.shape[0]:
                    raise StepRefused(
                        f"A sparse gradient of shape {tuple(grad.shape)} lists a row outside that."
                    )
        return lists

    def step(self, lists: Lists, scalars: Scalars) -> None:
        rows, steps = scalars.rows, self.steps_by_row(scalars)
        rate = None if isinstance(rows, Tensor) else self._rate
        for row, (param, grad, *state) in zip(scalars.which, zip(*lists.values(), strict=True), strict=True):
            # torch's sparse addition counts a parameter's offset in its storage twice.
            plain = param.is_contiguous() and not param.storage_offset()
            if rate is not None and grad.sparse_dim() == 1 and plain:
                param.add_(grad, alpha=rows[row][rate])
            else:  # A rule is not linear in general, so the entries for one element are added up first.
                self._step_listed(steps[row], param, grad.coalesce(), state)

    def _step_listed(
        self, step: Callable[..., None], param: Tensor, grad: Tensor, state: list[Tensor]
    ) -> None:
        indices, whole = grad._indices(), [param, *state]
        if by_rows := len(indices) == 1:
            index = indices[0]
            parts = [tensor.index_select(0, index) for tensor in whole]
        else:  # A leading axis of one gives the entries theirs, even with no sparse dimension.
            where = (indices.new_zeros(indices.shape[1]), *indices)
            parts = [tensor.unsqueeze(0)[where] for tensor in whole]
        values = grad._values().clone() if "grad" in self.program.outputs else grad._values()
        entry = [parts[0], values, *parts[1:]]
        step(*(map(real, entry) if self._complex else entry))
        for name, tensor, part in zip(["param", *self.program.state_keys], whole, parts, strict=True):
            if name not in self.program.outputs:
                continue
            if by_rows:
                tensor.index_copy_(0, index, part)
            else:
                torch.index_put_(tensor.unsqueeze(0), where, part)


class SparseSquares(Backend):
    """Stands in for the pass that gives the gradients' norm."""

    def step(self, lists: Lists, scalars: Scalars) -> None:
        raise NotImplementedError("This pass only reads.")

    def reduce(self, lists: Lists, scalars: Scalars) -> Tensor:
        squares = []
        for grad in lists["grad"]:
            wide = torch.promote_types(grad.dtype, self.compute_dtype)
            values = real(grad.to(wide).coalesce()._values()).double().flatten()
            squares.append((values * values).cumsum(0)[-1:].sum())  # A plain sum is split among threads.
        return torch.stack(squares).unsqueeze(0)
