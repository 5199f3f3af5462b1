"""One backward pass: it collects the gradients of all its lookups, and uses them once it has ended.

Until then no row changes, so a lookup that activation checkpointing repeats finds the rows of the forward
call, and a pass that raises half way leaves the tables alone.
"""

import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.autograd import Variable

from truestep.impl.embedding import gradients, recomputation
from truestep.impl.embedding.backend import Tables
from truestep.impl.embedding.deferred import DeferredParameter
from truestep.impl.embedding.gradients import OutputGradient, RowGradient
from truestep.impl.embedding.untraced import untraced
from truestep.impl.errors import StepRefused

if TYPE_CHECKING:
    from truestep.impl.embedding.module import TableBatchedEmbedding
    from truestep.impl.embedding.replicas import Replicas

USE_DEFERRED = (
    "use the deferred mode, in which the tables wait for optimizer.step(): "
    "optimizer = truestep.impl.embedding.EmbeddingOptimizer(model, optimizer)."
)
ROWS_HAVE_MOVED = (
    "Activation checkpointing repeats a lookup, but an earlier backward pass has stepped the tables since "
    f"its forward call. Add the losses and call backward once, or {USE_DEFERRED}"
)

REPLICATED: "weakref.WeakKeyDictionary[TableBatchedEmbedding, weakref.ref[Replicas]]" = (
    weakref.WeakKeyDictionary()
)
"""Kept outside the modules, since a copy of one is no replica."""

# Only autograd's callback owns a pass, so one that raises is forgotten together with its gradients.
_RUNNING: "weakref.WeakValueDictionary[int, BackwardPass]" = weakref.WeakValueDictionary()


class Call(NamedTuple):
    """One lookup that backward has reached."""

    node: Any
    tables: Tables
    gradient: OutputGradient
    version: int
    """Of the gradient's values, which autograd may have given to others too."""


@dataclass(eq=False)
class BackwardPass:
    task: int
    calls: "dict[TableBatchedEmbedding, list[Call]]" = field(default_factory=dict)
    replicas: "set[Replicas]" = field(default_factory=set)
    """Those with a parameter that has got a gradient. A rank joins the exchange even if it made no lookup."""
    scaled: bool = False
    """Whether a `GradScaler` has scaled the loss."""
    repeated: "set[TableBatchedEmbedding]" = field(default_factory=set)
    """Those whose lookups activation checkpointing has repeated."""

    def repeat_lookup(self, module: "TableBatchedEmbedding") -> None:
        # The nodes of a checkpoint within a checkpoint were made in backward, and the outer one has passed.
        others = filter(None, (reference() for reference in _RUNNING.valuerefs()))
        nested = any(other.task < self.task and module in other.repeated for other in others)
        if not nested and recomputation.stepped_since_running_node(module):
            raise StepRefused(ROWS_HAVE_MOVED)
        self.repeated.add(module)

    @untraced
    def _end(self) -> None:
        outer = torch._C._current_autograd_node()
        if outer is None:
            # This goes after the callbacks of DistributedDataParallel, which a refusal must not cut off.
            Variable._execution_engine.queue_callback(self._finish)
            return

        # A node of another pass has run this one, as a reentrant checkpoint does.
        @untraced
        def hand_over(*_: Any) -> None:
            handle.remove()
            # A pass that is younger than this one is a new attempt, after the node has raised.
            if (target := current()).task < self.task:
                target.replicas |= self.replicas
                target.scaled |= self.scaled
                for module, calls in self.calls.items():
                    target.calls.setdefault(module, []).extend(calls)

        handle = outer.register_hook(hand_over)

    @untraced
    def _finish(self) -> None:
        del _RUNNING[self.task]
        if self.calls or self.replicas:
            # Autograd turns gradients on in its callbacks for create_graph=True.
            with torch.set_grad_enabled(False):
                self._use_gradients()

    def _use_gradients(self) -> None:
        pending = {module: _Pending.of(module, calls) for module, calls in self.calls.items()}
        # Every rank must reach the exchange, so any refusal comes after it.
        for replicas in sorted(self.replicas, key=lambda x: x.number):
            if replicas.take_turn():
                for module in replicas.modules:
                    if module not in pending:
                        pending[module] = _Pending(module, module._tables(), [], None)
                    pending[module].exchange(replicas)
        for each in pending.values():
            each.check(scaled=self.scaled)
        for each in pending.values():
            each.use()


def current(enclosing: int = -1) -> BackwardPass:
    """The pass numbered `enclosing` if that is still running, or else the one that has called this."""
    task = torch._C._current_graph_task_id()
    found = _RUNNING.get(enclosing if enclosing in _RUNNING else task)
    if found is None:
        found = _RUNNING[task] = BackwardPass(task)
        Variable._execution_engine.queue_callback(found._end)
    return found


def replicas_of(module: "TableBatchedEmbedding") -> "Replicas | None":
    link = REPLICATED.get(module) if REPLICATED else None
    return None if link is None else link()


@dataclass(slots=True)
class _Pending:
    """One module's gradient at the end of a pass."""

    module: "TableBatchedEmbedding"
    tables: Tables
    calls: list[Call]
    gradient: OutputGradient | RowGradient | None
    """It stays an `OutputGradient` only if that is finite, and goes straight into a step."""
    exchanged: bool = False

    @classmethod
    def of(cls, module: "TableBatchedEmbedding", calls: list[Call]) -> "_Pending":
        gradient = gradients.joined([call.gradient for call in calls])
        pending = cls(module, calls[0].tables, calls, gradient)
        if module.deferred or not gradients.surely_finite(gradient):
            pending.gradient = pending._by_row()
        return pending

    def exchange(self, replicas: "Replicas") -> None:
        self.gradient, self.exchanged = replicas.mean(self.tables, self._by_row()), True

    def check(self, *, scaled: bool) -> None:
        if self.gradient is None:
            return
        if any(call.gradient.values._version != call.version for call in self.calls):
            raise StepRefused(
                "The gradient of a lookup's output was changed in place during backward. Change a copy of "
                f"it, or {USE_DEFERRED}"
            )
        if self.module.deferred:
            if scaled and self.tables.settings.max_gradient:
                raise StepRefused(
                    "max_gradient would clamp gradients that a GradScaler has scaled. Leave it out, and call "
                    "torch.nn.utils.clip_grad_value_ after scaler.unscale_."
                )
        elif scaled:
            raise StepRefused(
                "A GradScaler has scaled this loss, and a TableBatchedEmbedding that steps in backward can "
                f"neither unscale its gradient nor skip the step. So {USE_DEFERRED}"
            )
        elif not self.exchanged and replicas_of(self.module):
            raise StepRefused(
                "DistributedDataParallel does not synchronize this backward pass: it is under no_sync(), or "
                "follows no forward call of the wrapper. A TableBatchedEmbedding that steps in backward "
                f"would then differ between the ranks. So {USE_DEFERRED}"
            )
        elif isinstance(self.gradient, RowGradient) and not gradients.finite(self.gradient):
            raise StepRefused(
                "The gradient of a TableBatchedEmbedding has an infinity or a NaN, so no table was stepped. "
                f"Look for its cause in the loss. To skip such steps, {USE_DEFERRED}"
            )

    def use(self) -> None:
        if self.gradient is None:
            return
        if isinstance(holder := self.module.trainable, DeferredParameter):
            assert isinstance(self.gradient, RowGradient)
            holder.keep(self.gradient, exchanged=self.exchanged)
            return
        self.module._step(self.tables, self.gradient, self.module.lr)
        recomputation.note_step(self.module)
        for call in self.calls:
            call.node.has_stepped = True

    def _by_row(self) -> RowGradient | None:
        """This pass's gradient, added to what a deferred module has from earlier ones."""
        if isinstance(self.gradient, RowGradient):
            return self.gradient
        parts = [] if (earlier := self.module._kept_gradient()) is None else [earlier]
        if self.gradient is not None:
            parts.append(gradients.summed(self.tables, self.gradient))
        return gradients.added(self.tables, parts) if parts else None
