"""The back end for sparse gradients: the loop, on only the elements that a gradient lists."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from truestep.impl.compiler import eager, encodings
from truestep.impl.compiler.encodings import BLOCK
from truestep.impl.compiler.program import Program
from truestep.impl.errors import StepRefused
from truestep.impl.optim.backends.base import Backend, Description, Lists, Scalars
from truestep.impl.optim.backends.blockwise import EXACT_OPERATIONS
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
        parts = [_listed(tensor, indices) for tensor in whole]
        values = grad._values().clone() if "grad" in self.program.outputs else grad._values()
        entry = [parts[0], values, *parts[1:]]
        step(*(map(real, entry) if self._complex else entry))
        for name, tensor, part in zip(["param", *self.program.state_keys], whole, parts, strict=True):
            if name in self.program.outputs:
                _put(tensor, indices, part)


class RoundedRows(Backend):
    """For stochastic and compensated tensors. The listed elements get the bits of a dense step."""

    takes_sparse = True
    mixes_dtypes = True

    def prepare(self, lists: Lists) -> Lists:
        wide = self.compute_dtype.to_complex() if lists["grad"][0].is_complex() else self.compute_dtype
        return {**lists, "grad": [grad.to(wide).coalesce() for grad in lists["grad"]]}

    def step(self, lists: Lists, scalars: Scalars) -> None:
        device = lists["param"][0].device
        rows = torch.as_tensor(scalars.rows, dtype=self.compute_dtype, device=device)
        for row, tensors in zip(scalars.which, zip(*lists.values(), strict=True), strict=True):
            whole = dict(zip(lists, tensors, strict=True))
            grad = whole.pop("grad")
            if not (values := real(grad._values())).numel():
                continue
            indices = grad._indices()
            # Runs of this length lie within one block.
            run = math.gcd(values.numel() // len(values), BLOCK)
            old = {name: _listed(real(x), indices) for name, x in whole.items()}
            runs = {name: x.reshape(values.numel() // run, -1) for name, x in old.items()}
            new = self._step_runs({**runs, "grad": values.reshape(-1, run)}, rows[row], _starts(grad, run))
            for name, stored in new.items():
                part = stored.view(old[name].shape)
                if scalars.skip is not None:
                    part = torch.where(scalars.skip, old[name], part)
                _put(real(whole[name]), indices, part)

    def _step_runs(self, runs: dict[str, Tensor], scalars: Tensor, starts: Tensor) -> dict[str, Tensor]:
        program = self.program
        inputs = {key: runs[key].to(self.compute_dtype) for key in program.parts}
        if program.encodings.get("param") == "kahan":
            decoded = encodings.decode_compensated(*(runs[name] for name in program.parts["param"]))
            inputs["param"] = decoded.to(self.compute_dtype)
        results = eager.run(program, inputs, scalars, EXACT_OPERATIONS)
        noise = encodings.Noise(scalars[-1], starts // BLOCK) if program.is_noisy else None
        places = (starts % BLOCK + torch.arange(runs["grad"].shape[1], device=starts.device)).int()
        new: dict[str, Tensor] = {}
        for column, key in enumerate(program.parts):
            if key != "grad" and key in results:
                encoding, dtype = program.encodings.get(key), runs[key].dtype
                stored = encodings.encode(encoding, results[key], dtype, noise, column, places)
                new |= zip(program.parts[key], stored, strict=True)
        return new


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


def _listed(tensor: Tensor, indices: Tensor) -> Tensor:
    return tensor.index_select(0, indices[0]) if len(indices) == 1 else tensor.unsqueeze(0)[_where(indices)]


def _put(tensor: Tensor, indices: Tensor, part: Tensor) -> None:
    if len(indices) == 1:
        tensor.index_copy_(0, indices[0], part)
    else:
        torch.index_put_(tensor.unsqueeze(0), _where(indices), part)


def _where(indices: Tensor) -> tuple[Tensor, ...]:
    """A leading axis of one gives the entries theirs, even with no sparse dimension."""
    return indices.new_zeros(indices.shape[1]), *indices


def _starts(grad: Tensor, run: int) -> Tensor:
    """As a column, the place in the parameter at which each `run` of the listed reals starts."""
    indices, values = grad._indices(), real(grad._values())
    entries, length = indices.new_zeros(len(values)), values.numel() // len(values)
    for index, size in zip(indices, grad.shape, strict=False):
        entries = entries * size + index
    return (entries.unsqueeze(1) * length + torch.arange(0, length, run, device=grad.device)).view(-1, 1)
