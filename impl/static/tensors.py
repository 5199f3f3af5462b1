"""Real tensors in a program: parameters, buffers and constants, and what has been learnt about each."""

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from truestep.impl.static import after_step, context
from truestep.impl.static.core import Core, name_of
from truestep.impl.static.startup import Start
from truestep.impl.static.variable import Variable

if TYPE_CHECKING:
    from truestep.impl.static import tape

_counter = itertools.count()


@dataclass
class Facts:
    rank: int = field(default_factory=lambda: next(_counter))
    """Its place in the order of creation, or else of being met."""
    name: str | None = None
    """Set for what a module holds or `parameter` made."""
    temporary: bool = False
    """Whether it was computed inside a guard, so that writing into it ends with the run."""
    made_by: "tape.Result | None" = None
    """How it was computed, if each run should do that again."""
    view: "tape.View | None" = None
    constant: "weakref.ref[tape.Constant] | None" = None
    """What the tape has read of it, if it is the same on every run."""
    initializer: Callable[[Tensor], object] | None = None
    initialized: bool = False


_facts: Any = WeakIdKeyDictionary()
_computed: weakref.WeakKeyDictionary[torch.UntypedStorage, bool] = weakref.WeakKeyDictionary()
"""The memory of the tensors that have a `made_by`, and whether a forward computed them."""


def facts(tensor: Tensor) -> Facts:
    found: Facts = _facts.get(tensor) or _facts.setdefault(tensor, Facts())
    return found


def is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or tensor.requires_grad


def is_state(tensor: Tensor) -> bool:
    """Whether it is a parameter or a buffer."""
    named = tensor in _facts and facts(tensor).name is not None
    return named or isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def lasts(tensor: Tensor) -> bool:
    """Whether a tensor that is no view keeps its numbers from run to run."""
    return is_state(tensor) or not facts(tensor).temporary


def label(tensor: Tensor) -> str:
    kind = "a parameter" if is_parameter(tensor) else "a tensor"
    return facts(tensor).name or f"{kind} of shape {list(tensor.shape)}"


def note_result(tensor: Tensor, result: "tape.Result") -> None:
    facts(tensor).made_by = result
    if tensor.layout == torch.strided:
        _computed[tensor.untyped_storage()] = context.in_forward()


def hold(tensor: Tensor, name: str) -> None:
    """Count it as a module's parameter or buffer, however it was made."""
    if not isinstance(tensor, Variable) and tensor.grad_fn is None:
        known = facts(tensor)
        known.name, known.made_by, known.view = known.name or name, None, None


def hold_if_lasting(tensor: Tensor, name: str) -> None:
    """For an attribute. One that the guard's own code computed is computed again on each run."""
    base = tensor
    while not is_state(base) and (view := facts(base).view):
        base = view.parent
    if (base is tensor or not is_state(base)) and lasts(base):
        hold(tensor, name)


def name_all(core: Core, root: nn.Module) -> None:
    """As `linear.weight`, and for the next such module `linear_1.weight`."""
    if root not in core.module_paths:
        kind = type(root).__name__.lower()
        count = core.module_counts[kind] = core.module_counts.get(kind, -1) + 1
        core.module_paths[root] = f"{kind}_{count}" if count else kind
    for path, module in root.named_modules(prefix=core.module_paths[root]):
        core.module_paths.setdefault(module, path)
        if isinstance(module, torch.jit.ScriptModule):
            raise NotImplementedError(
                f"{path} is TorchScript, which hides its state. Record the Python module."
            )
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise NotImplementedError(
                f"Runs would not average the gradients of {path}. Record its .module, and average them in "
                "hooks on the parameters."
            )
        for name, tensor in (module._parameters | module._buffers).items():
            if nn.parameter.is_lazy(tensor):
                raise NotImplementedError(
                    f"{path}.{name} has no shape yet. Call the module once before the guard."
                )
            if tensor is not None:
                hold(tensor, f"{path}.{name}")


def being_initialised() -> bool:
    """Whether a function of `nn.init` is at work on a parameter or a buffer, outside any forward."""
    given = (x.f_locals.get("tensor") for x in context.frames() if x.f_globals is vars(nn.init))
    found = [x for x in given if isinstance(x, Tensor)]
    while found and not is_state(found[-1]) and (view := facts(found[-1]).view):
        found.append(view.parent)
    return bool(found) and is_state(found[-1]) and not context.in_forward()


def lift(core: Core, tensor: Tensor) -> Variable:
    """The Variable for a real tensor. The program reads the tensor itself on every run, and not a copy."""
    if id(tensor) in core.lifted:
        return core.lifted[id(tensor)][1]  # type: ignore[no-any-return]
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        raise NotImplementedError(
            "This use of torch.vmap or torch.func cannot be recorded. Compute on the whole batch, and take "
            "derivatives with static.gradients."
        )
    if tensor.grad_fn is not None:
        raise ValueError(
            f"A tensor of shape {list(tensor.shape)} was computed from parameters, by "
            f"{tensor.grad_fn.name()}, where that could not be recorded. Compute it inside program_guard, "
            "or detach it."
        )
    known, state = facts(tensor), is_state(tensor)
    by_forward = _computed.get(tensor.untyped_storage()) if tensor.layout == torch.strided else None
    if by_forward and is_parameter(tensor):
        raise NotImplementedError(
            f"A forward makes {label(tensor)} from a draw, and every run would reuse that one. Make "
            "parameters in __init__, and leave requires_grad off for noise."
        )
    if by_forward is not None and not (state or known.made_by):
        raise NotImplementedError(
            f"{label(tensor).capitalize()} shares memory with one that each run computes again, in a way "
            "that cannot be recorded. Use that one itself."
        )
    name = core.unused_name(known.name or ("parameter" if state else "constant"))
    with torch.utils._python_dispatch._disable_current_modes():
        with core.fakes:
            fake = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
            )
        meta = {"val": fake, "name": name, "tensor": tensor, "state": state, "facts": known}
        node = core.add("get_attr", f"tensor_{len(core.lifted)}", **meta)
        if state and id(known) not in (setup := context.startup().initializers):
            core.put(setup, id(known), Start(node, known.initializer))
    node.meta["stopped"] = False  # The tensor's own requires_grad decides.
    address = tensor.untyped_storage()._cdata
    core.put(core.storages, address, [*core.storages.get(address, ()), node])
    _check_shared_memory(core, node)
    variable = Variable(core, node)
    variable.requires_grad = tensor.requires_grad
    vars(variable)["_source"] = node
    core.put(core.lifted, id(tensor), (tensor, variable))
    return variable


def replace(core: Core, node: fx.Node, tensor: Tensor) -> None:
    """Another real tensor has taken the place of the node's, as by an assignment to a module's attribute."""
    _, variable = core.lifted.pop(id(node.meta["tensor"]), (None, None))
    if variable is not None:
        core.lifted[id(tensor)] = tensor, variable
    _facts[tensor], node.meta["tensor"] = node.meta["facts"], tensor
    core.replaced += 1


def source(variable: Variable) -> fx.Node | None:
    """The node of the real tensor that it stands for, whatever has been written to it since."""
    return vars(variable).get("_source")


def written(variable: Variable, new: fx.Node, *, statistic: bool) -> None:
    """Note that runs must leave `new` in the real tensor, if there is one that outlives them."""
    if (node := source(variable)) is None:
        return
    tensor, core, guarded = node.meta["tensor"], variable._core, context.local.recording is not None
    if node.meta["state"] or statistic or (guarded and not facts(tensor).temporary):
        late = after_step.as_write(core, node, new)
        if late or node in core.after_step:
            core.put(core.after_step, node, late)
        if not late:
            core.put(core.updates, node, new)
        _check_shared_memory(core, node)
    elif tensor._base is not None or not guarded:
        where = "is a view of another tensor" if guarded else "was made outside program_guard"
        raise NotImplementedError(
            f"Writing into {variable.name}, which {where}, cannot be recorded. Start from x.new_zeros(...) "
            "for a Variable x, or write it out of place."
        )


def check_reads_are_constant(core: Core) -> None:
    for node in (*core.updates, *core.after_step):
        if id(node.meta["tensor"]) in core.relied_on:
            raise TypeError(
                f"The program writes into {label(node.meta['tensor'])}, whose first numbers Python has read, "
                "and every run would reuse those. Compute with the tensor, using torch.where for a branch."
            )


def _check_shared_memory(core: Core, node: fx.Node) -> None:
    """A run reads each real tensor as it was at the start, so none would see a write into another."""

    def extent(of: fx.Node) -> range:
        x = of.meta["tensor"]
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        start = x.storage_offset() * x.element_size()
        return range(start, start + (last + 1) * x.element_size() * bool(x.numel()))

    for other in core.storages.get(node.meta["tensor"].untyped_storage()._cdata, ()):
        if other is not node and any(x in core.updates or x in core.after_step for x in (node, other)):
            ours, theirs = extent(node), extent(other)
            if max(ours.start, theirs.start) < min(ours.stop, theirs.stop):
                raise NotImplementedError(
                    f"{name_of(node)} and {name_of(other)} share memory, and the program writes into one of "
                    "them. Keep one tensor, and take the other as a view of it where it is used."
                )
