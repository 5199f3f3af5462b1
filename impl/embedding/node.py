"""A lookup, and its node in autograd. The node steps nothing: it gives its gradient to the backward pass."""

import dataclasses
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn

from truestep.impl.embedding import lookups, passes, recomputation, scaling
from truestep.impl.embedding.backend import Work
from truestep.impl.embedding.gradients import OutputGradient
from truestep.impl.embedding.untraced import untraced
from truestep.impl.errors import StepRefused
from truestep.impl.tensors import COMPUTE_DTYPE

if TYPE_CHECKING:
    from truestep.impl.embedding.module import TableBatchedEmbedding


@untraced
def look_up(module: "TableBatchedEmbedding", indices: Tensor, offsets: Tensor, *others: Any) -> Tensor:
    first, trainable = module._first_table(), module.trainable
    output_dtype = module._output_dtype or first.dtype
    if first.is_meta:
        if not (indices.is_meta and offsets.is_meta):
            raise StepRefused(
                "The tables are on the meta device, which holds no values. Load them with assign=True, or "
                "call to_empty and reset_parameters."
            )
        shape = lookups.output_shape(module._settings, indices, offsets, others[-1])
        return trainable.sum().to(output_dtype).expand(shape).contiguous()
    if trainable.is_meta:
        module._place_trainable()
        trainable = module.trainable
    if trainable.requires_grad and torch.is_grad_enabled():
        _check_owned(module, trainable)
        _check_no_hook(trainable)
        scaling.watch_scalers()
    tables = module._tables()
    batch, sample_weights = lookups.prepare(tables.settings, first.device, indices, offsets, *others)
    if sample_weights is not None:
        sample_weights = sample_weights.to(
            COMPUTE_DTYPE[first.dtype], copy=True, memory_format=torch.contiguous_format
        )
    work = Work(tables.settings, tables.weights, tables.state, batch, sample_weights)
    output: Tensor = _Lookup.apply(trainable, sample_weights, module, work, tables.backend)  # type: ignore[no-untyped-call]
    if torch._C._current_graph_task_id() >= 0:
        # Activation checkpointing repeats a lookup. A reentrant one goes on to run a pass within this pass,
        # which may end on another device's thread.
        if output.grad_fn is not None:
            output.grad_fn.enclosing_task = passes.current().task  # type: ignore[attr-defined]
        passes.current().repeat_lookup(module)
    else:
        recomputation.note_lookup(module)
        if batch.skipped:
            module.skipped_indices += batch.skipped
    return output if output.dtype == output_dtype else output.to(output_dtype)


def _check_owned(module: "TableBatchedEmbedding", trainable: Tensor) -> None:
    """These tools replace or reduce parameters, and know nothing of tables that are kept in buffers."""
    sharded = module.__dict__.get("_is_fsdp_managed_module") and torch.distributed.get_world_size() > 1
    if sharded or not isinstance(trainable, nn.Parameter):
        raise StepRefused(
            "A TableBatchedEmbedding cannot be trained under FSDP, nn.DataParallel or torch.func. Use "
            "DistributedDataParallel, or freeze the tables with requires_grad_(False)."
        )


def _check_no_hook(trainable: Tensor) -> None:
    """Autograd would call it with None, before the rows' gradient is known."""
    if trainable._backward_hooks:
        raise StepRefused(
            "A hook on `trainable` cannot see or change the gradient of a TableBatchedEmbedding. Register "
            "hooks only on the other parameters. To read or clip that gradient, use an EmbeddingOptimizer, "
            "and `trainable.grad` after backward."
        )


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, trainable: Tensor, sample_weights: Any, module: Any, work: Work, backend: Any
    ) -> Tensor:
        ctx.module, ctx.work, ctx.placed = module, work, (work.dtype, work.device)
        ctx.set_materialize_grads(False)
        ctx.has_stepped, ctx.enclosing_task, ctx.updates = False, -1, module._progress.updates
        if ctx.needs_input_grad[1]:
            ctx.versions = _versions(work)
        output: Tensor = backend.forward(work)
        return output

    @staticmethod
    @untraced
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None, None, None, None]:
        if grad is None:  # An output of DistributedDataParallel that the loss has not used.
            return None, None, None, None, None
        module: TableBatchedEmbedding = ctx.module
        if (work := ctx.work) is None:
            raise StepRefused(
                "Trying to backward through a lookup a second time, after its indices were freed. Pass "
                "retain_graph=True to the first backward."
            )
        tables = module._tables()
        if (tables.weights[0].dtype, tables.weights[0].device) != ctx.placed:
            raise StepRefused("The tables were moved or converted between forward and backward.")
        trains = ctx.needs_input_grad[0] and module.trainable.requires_grad and _accumulates(ctx)
        if trains and ctx.has_stepped:
            raise StepRefused(
                "An earlier backward pass through this lookup has stepped the tables already. Add the losses "
                f"and call backward once, or {passes.USE_DEFERRED}"
            )
        values = grad.detach().to_dense().resolve_neg().contiguous()

        sample_grad = None
        if ctx.needs_input_grad[1] and torch._C._will_engine_execute_node(ctx.next_functions[1][0]):
            now = dataclasses.replace(work, weights=tables.weights, state=tables.state)
            if _versions(now) != ctx.versions:
                raise StepRefused(
                    "The gradient of per_sample_weights needs the rows that forward saw, but the tables have "
                    "been stepped or modified in place since. Call backward once for all lookups, or "
                    f"{passes.USE_DEFERRED}"
                )
            with torch.no_grad():
                sample_grad = tables.backend.sample_gradient(now, values)
            if torch.is_grad_enabled():
                sample_grad = _NoSecondDerivative.apply(sample_grad, grad, module.trainable)  # type: ignore[no-untyped-call]

        if trains:
            running, replicas = passes.current(ctx.enclosing_task), passes.replicas_of(module)
            if module in running.repeated and ctx.updates != module._progress.updates and not module.deferred:
                raise StepRefused(passes.ROWS_HAVE_MOVED)
            if replicas:
                running.replicas.add(replicas)
            if replicas or module.deferred:
                # A parameter's `.grad` may share its memory, and be reduced in place.
                values = values.clone()
            gradient = OutputGradient(work.lookups, work.sample_weights, values)
            running.calls.setdefault(module, []).append(passes.Call(ctx, tables, gradient, values._version))
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.work = None
        return None, sample_grad, None, None, None


class _NoSecondDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sample_grad: Tensor, *depends_on: Tensor) -> Tensor:
        return sample_grad.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise StepRefused(
            "As with nn.EmbeddingBag, the gradient of per_sample_weights cannot be differentiated. Detach it."
        )


def _accumulates(ctx: Any) -> bool:
    """Whether this pass would fill the `.grad` of an nn.EmbeddingBag's weight."""
    try:
        return torch._C._will_engine_execute_node(ctx.next_functions[0][0])
    except RuntimeError:  # torch's answer for a leaf among the inputs of torch.autograd.grad.
        raise StepRefused(
            "torch.autograd.grad cannot return the gradient of a TableBatchedEmbedding. Leave `trainable` "
            "out of its inputs, or call backward. In the deferred mode of EmbeddingOptimizer, that only "
            "fills `trainable.grad`."
        ) from None


def _versions(work: Work) -> list[tuple[int, int]]:
    """Tables that were made in inference mode have no version."""
    return [(x.data_ptr(), 0 if x.is_inference() else x._version) for x in work.weights]
