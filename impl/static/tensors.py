"""Real tensors in a program: parameters, buffers and constants, and what has been learnt about each."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from truestep.impl.static import context
from truestep.impl.static.core import Core
from truestep.impl.static.variable import Variable

_counter = itertools.count()


@dataclass
class Facts:
    rank: int = field(default_factory=lambda: next(_counter))
    """Its place in the order of creation, or else of being met."""
    name: str | None = None
    """Set for what a module holds or `parameter` made."""
    temporary: bool = False
    """Whether it was computed inside a guard, so that writing into it ends with the run."""
    made_by: Any = None
    """How it was computed, if each run should do that again."""
    initializer: Callable[[Tensor], object] | None = None
    initialized: bool = False


_facts: Any = WeakIdKeyDictionary()


def facts(tensor: Tensor) -> Facts:
    found: Facts = _facts.get(tensor) or _facts.setdefault(tensor, Facts())
    return found


def is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or tensor.requires_grad


def is_state(tensor: Tensor) -> bool:
    """Whether it is a parameter or a buffer."""
    named = tensor in _facts and facts(tensor).name is not None
    return named or isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def lift(core: Core, tensor: Tensor) -> Variable:
    """The Variable for a real tensor. The program reads the tensor itself on every run, and not a copy."""
    if id(tensor) in core.lifted:
        return core.lifted[id(tensor)][1]  # type: ignore[no-any-return]
    if tensor.grad_fn is not None:
        raise ValueError(
            f"A tensor of shape {list(tensor.shape)} was computed from parameters, by "
            f"{tensor.grad_fn.name()}, where that could not be recorded. Compute it inside program_guard, "
            "or detach it."
        )
    known, state = facts(tensor), is_state(tensor)
    name = core.unused_name(known.name or ("parameter" if state else "constant"))
    with torch.utils._python_dispatch._disable_current_modes():
        with core.fakes:
            fake = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
            )
        if state and id(tensor) not in (setup := context.startup().initializers):
            start = known.initializer or functools.partial(_restore, tensor.detach().clone())
            core.put(setup, id(tensor), (name, tensor, start))
    node = core.add("get_attr", f"tensor_{len(core.lifted)}", val=fake, name=name, tensor=tensor, state=state)
    node.meta["stopped"] = False  # The tensor's own requires_grad decides.
    variable = Variable(core, node)
    variable.requires_grad = tensor.requires_grad
    vars(variable)["_source"] = node
    core.put(core.lifted, id(tensor), (tensor, variable))
    return variable


def source(variable: Variable) -> fx.Node | None:
    """The node of the real tensor that it stands for, whatever has been written to it since."""
    return vars(variable).get("_source")


def written(variable: Variable, new: fx.Node, *, statistic: bool) -> None:
    """Note that runs must leave `new` in the real tensor, if there is one that outlives them."""
    if (node := source(variable)) is None:
        return
    tensor = node.meta["tensor"]
    if node.meta["state"] or statistic or (context.local.guards and not facts(tensor).temporary):
        variable._core.put(variable._core.updates, node, new)
    elif tensor._base is not None or not context.local.guards:
        where = "is a view of another tensor" if context.local.guards else "was made outside program_guard"
        raise NotImplementedError(
            f"Writing into {variable.name}, which {where}, cannot be recorded. Start from x.new_zeros(...) "
            "for a Variable x, or write it out of place."
        )


def _restore(saved: Tensor, tensor: Tensor) -> None:
    tensor.copy_(saved)
