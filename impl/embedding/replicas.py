"""Tables under DistributedDataParallel: the ranks average their rows' gradients, and so stay equal.

The wrapper itself would take the tables for ordinary buffers, and copy rank 0's over the others before every
forward call. It has no hook for the modules inside it, so torch's hook for any new submodule finds it.
"""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.utils import _verify_param_shape_across_processes
from torch.nn.parallel import DistributedDataParallel

from truestep.impl.embedding import checkpoint, gradients, passes
from truestep.impl.embedding.backend import Tables
from truestep.impl.embedding.gradients import RowGradient
from truestep.impl.embedding.module import TableBatchedEmbedding
from truestep.impl.embedding.untraced import not_compiled_alone, untraced
from truestep.impl.errors import StepRefused
from truestep.impl.tensors import COMPUTE_DTYPE

_NUMBERS = itertools.count()


class Replicas:
    """The tables inside one wrapper. It is the wrapper's forward pre-hook, and so lives as long as that."""

    def __init__(self, modules: Sequence[TableBatchedEmbedding]) -> None:
        self.modules = modules
        self.number = next(_NUMBERS)
        """Orders the exchanges of several wrappers alike on all ranks."""
        self._wrapper: Any = None
        self._awaited = False

    def __reduce__(self) -> Any:
        """A copy serves the copy of the wrapper, which it meets at the first forward call."""
        return Replicas, (self.modules,)

    def link(self, wrapper: DistributedDataParallel) -> None:
        link = weakref.ref(self)
        passes.REPLICATED.update(dict.fromkeys(self.modules, link))
        if self._wrapper is not None:
            return
        self._wrapper = weakref.ref(wrapper)

        @untraced
        def join_the_exchange(parameter: Tensor) -> None:
            if replicas := link():
                passes.current().replicas.add(replicas)

        for parameter in wrapper._module_parameters:
            if parameter.requires_grad:
                weakref.finalize(self, parameter.register_post_accumulate_grad_hook(join_the_exchange).remove)

    def take_turn(self) -> bool:
        """Whether the wrapper averages the gradients of this pass. It does so once for a forward call."""
        wrapper = self._wrapper()
        if wrapper is None or not (self._awaited or _awaits_backward(wrapper)):
            return False
        self._awaited = False
        if wrapper.require_forward_param_sync:
            wrapper.require_forward_param_sync = 1
        return True

    def mean(self, tables: Tables, local: RowGradient | None) -> RowGradient | None:
        """The same bits on every rank. It is None if no rank has a gradient."""
        group, first = self._wrapper().process_group, tables.weights[0]
        nothing = RowGradient(
            first.new_empty(0, dtype=torch.int64), first.new_empty(0, dtype=COMPUTE_DTYPE[first.dtype])
        )
        rows, values = local or nothing
        header = rows.new_tensor([local is not None, len(rows), len(values)])
        present, counts, sizes = torch.stack(_gathered(header, [3] * group.size(), group)).T.tolist()
        if not any(counts):
            return nothing if any(present) else None
        parts = zip(
            _gathered(rows, counts, group), _gathered(values / group.size(), sizes, group), strict=True
        )
        return gradients.added(tables, [RowGradient(*part) for part in parts])

    @untraced
    def __call__(self, wrapper: DistributedDataParallel, args: Any) -> None:
        self.link(wrapper)
        self._awaited |= _awaits_backward(wrapper)  # A forward call under no_grad would hide it.
        joining = wrapper._join_config
        trains = torch.is_grad_enabled() and any(module.trainable.requires_grad for module in self.modules)
        if trains and joining.enable and not joining.throw_on_early_termination:
            raise StepRefused(
                "A rank that has joined cannot take part in a TableBatchedEmbedding's exchange. Give every "
                "rank the same number of batches, which may be empty, or pass "
                "throw_on_early_termination=True."
            )


def _awaits_backward(wrapper: DistributedDataParallel) -> bool:
    """Whether the wrapper's reducer has been prepared for a backward pass since the last exchange.

    The reducer does not say. But whoever prepares it, the wrapper or Lightning, also sets this flag to
    True, and `take_turn` changes that to 1, which means the same to the wrapper.
    """
    return wrapper.require_forward_param_sync is True and wrapper._lazy_init_ran


def _gathered(own: Tensor, lengths: Sequence[int], group: Any) -> list[Tensor]:
    """Every rank's vector. Gloo gathers only those of one length."""
    padded = nn.functional.pad(own, (0, max(lengths) - len(own)))
    parts = [torch.empty_like(padded) for _ in lengths]
    dist.all_gather(parts, padded, group)
    return [part[:length] for part, length in zip(parts, lengths, strict=True)]


@not_compiled_alone
def _on_new_submodule(parent: nn.Module, name: str, model: nn.Module | None) -> None:
    """The wrapper's constructor sets `module` after its process group, and before it looks at any buffer."""
    is_wrapped = name == "module" and model is not None and isinstance(parent, DistributedDataParallel)
    if is_wrapped and not hasattr(parent, "reducer"):
        _replicate(parent, model)


def _replicate(wrapper: Any, model: Any) -> None:
    ignored, modules, trainables = wrapper.parameters_to_ignore, [], set()
    for path, module in model.named_modules():
        if isinstance(module, TableBatchedEmbedding):
            buffers = {name for name, _ in module.named_buffers(path, recurse=False)}
            trainable = f"{path}.trainable".removeprefix(".")
            if not ignored & {*buffers, trainable}:  # What the user has the wrapper ignore stays on its rank.
                modules.append(module)
            ignored |= buffers
            trainables.add(trainable)
    if not trainables:
        return
    # The reducer has no use for these, but it wants at least one parameter.
    if any(x.requires_grad and name not in ignored | trainables for name, x in model.named_parameters()):
        ignored |= trainables
    for module in modules:
        _copy_from_first_rank(module, wrapper.process_group)
    replicas = Replicas(modules)
    replicas.link(wrapper)
    wrapper.register_forward_pre_hook(replicas)


def _copy_from_first_rank(module: TableBatchedEmbedding, group: Any) -> None:
    """As the wrapper does for parameters. Perhaps only rank 0 has loaded a checkpoint."""
    tensors = module.weights + module.state
    if tensors[0].is_meta:
        return
    _verify_param_shape_across_processes(group, tensors)
    progress = tensors[0].new_tensor([module._progress.seed, module._progress.updates], dtype=torch.int64)
    lr = tensors[0].new_tensor(module._progress.lr, dtype=torch.float64)
    for tensor in (*tensors, progress, lr):
        dist.broadcast(tensor, group=group, group_src=0)
    module._progress = checkpoint.Progress(lr.item(), *progress.tolist())


nn.modules.module.register_module_module_registration_hook(_on_new_submodule)
