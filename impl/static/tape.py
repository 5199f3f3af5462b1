"""How each real tensor in a guard was computed, kept so that the program can compute it again on every run.

Steps are ATen operations. They refer to values and never to tensors that may be written later, so any of them
can be recorded at any time.
"""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.autograd.function import BackwardCFunction
from torch.utils import _pytree as pytree

from truestep.impl.static import context, tensors
from truestep.impl.static.core import Core, clock

_OPAQUE_DERIVATIVES = ("DifferentiableGraphBackward", "CppNode")
_others: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class Origin(NamedTuple):
    """What a value depends on that may differ from run to run."""

    state: frozenset[int] = frozenset()
    """The ids of parameters and buffers."""
    others: frozenset[int] = frozenset()
    """The ids of other tensors that outlive a run."""
    random: bool = False

    @property
    def varies(self) -> bool:
        return bool(self.state or self.random)


@dataclass(eq=False)
class Step:
    op: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    """An `Operand` stands for each tensor."""
    origin: Origin
    written: Sequence["Operand"] = ()
    problem: str | None = None
    """Why it cannot be recorded."""
    with_grad: bool = field(default_factory=torch.is_grad_enabled)
    time: int = field(default_factory=lambda: next(clock))
    checks: list["Step"] = field(default_factory=list)
    """The later steps that only raise if this one has failed, and so are recorded with it."""


class Result(NamedTuple):
    step: Step
    item: int
    """Among the new values of what the step writes, or else among its results."""


class View(NamedTuple):
    parent: Tensor
    op: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    item: int
    with_grad: bool


@dataclass(eq=False)
class Constant:
    tensor: Tensor
    """Replaced by a copy before it is written."""


@dataclass(eq=False)
class Operand:
    value: Result | Constant | Tensor
    """A tensor here outlives runs, and stands for what it holds when a run starts."""
    node: fx.Node | None
    """The value at that moment in the program being built, if that had used it."""
    views: Sequence[View]


def base_of(tensor: Tensor) -> tuple[Tensor, list[View]]:
    """The tensor that it shows a part of, and the views that lead from there."""
    views: list[View] = []
    while not tensors.is_state(tensor) and (view := tensors.facts(tensor).view):
        views.insert(0, view)
        tensor = view.parent
    return tensor, views


def origin_of(tensor: Tensor) -> Origin:
    base, _ = base_of(tensor)
    if tensors.is_state(base):
        return Origin(state=frozenset([id(base)]))
    if (known := tensors.facts(base)).made_by:
        return known.made_by.step.origin
    if known.temporary:
        return Origin()
    _others[id(base)] = base
    return Origin(others=frozenset([id(base)]))


def rely_on(core: Core, origin: Origin) -> None:
    """The program has taken in numbers of plain tensors, and is right only while those stay as they are."""
    for tensor in (_others[key] for key in origin.others if key in _others):
        if not tensor.is_inference():
            core.put(core.relied_on, id(tensor), (tensor, tensor._version))


def joined(origins: Iterable[Origin]) -> Origin:
    found = Origin()
    for x in origins:
        found = Origin(found.state | x.state, found.others | x.others, found.random or x.random)
    return found


def step(core: Core, op: Any, args: Any, kwargs: Any, origin: Origin, written: Sequence[Tensor]) -> Step:
    """Call this before the operation runs."""
    real = [x for x in pytree.arg_tree_leaves(*args, **kwargs) if isinstance(x, Tensor)]
    operands = {id(x): _operand(core, x) for x in real}
    args, kwargs = pytree.tree_map_only(Tensor, lambda x: operands[id(x)], (args, kwargs))
    problem = next(filter(None, map(unrecordable, real)), None)
    if torch._C._current_graph_task_id() != -1:
        problem = "A gradient from torch.autograd cannot be used in a program. Use static.gradients."
    return Step(op, args, kwargs, origin, [operands[id(x)] for x in written], problem)


def unrecordable(tensor: Tensor) -> str | None:
    """Why the gradient of a computed tensor would be lost in a program, if it would."""
    while (node := tensor.grad_fn) is not None:
        if isinstance(node, BackwardCFunction) or any(x in node.name() for x in _OPAQUE_DERIVATIVES):
            return (
                f"A tensor comes from a custom autograd function or from TorchScript, whose {node.name()} "
                "cannot be recorded. Write it with plain torch operations."
            )
        if tensor._backward_hooks:
            return "A hook on a computed tensor cannot be recorded. Register it on the parameter."
        if not (view := tensors.facts(tensor).view):
            break
        tensor = view.parent
    return None


def before_write(base: Tensor) -> None:
    """Earlier steps keep the numbers that they read."""
    known = tensors.facts(base)
    if constant := known.constant and known.constant():
        with context.unobserved():
            constant.tensor = base.detach().clone()
        tensors.facts(constant.tensor).temporary = True
    known.constant = None


def _operand(core: Core, tensor: Tensor) -> Operand:
    base, views = base_of(tensor)
    known, node = tensors.facts(base), core.lifted[id(base)][1]._node if id(base) in core.lifted else None
    if tensors.lasts(base):
        return Operand(base, node, views)
    if known.made_by:
        return Operand(known.made_by, node, views)
    constant = (known.constant and known.constant()) or Constant(base)
    known.constant = weakref.ref(constant)
    return Operand(constant, node, views)
