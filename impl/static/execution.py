"""Runs a program: checks the feeds, computes what is needed, and then writes and steps."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensorMode

from truestep.impl.static import context, export, tensors
from truestep.impl.static.core import Core, name_of
from truestep.impl.static.values import hint
from truestep.impl.static.variable import Variable, describe

aten = torch.ops.aten
# Python's own bindings of these take a third of the time of a call through torch.ops.
_BINDINGS = {
    **{
        getattr(aten, x).default: getattr(torch, x)
        for x in ("t", "mm", "addmm", "bmm", "relu", "tanh", "reshape", "permute")
    },
    aten.transpose.int: torch.transpose,
    aten.sum.dim_IntList: torch.sum,
}


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """A program may be run inside a guard. Its dtypes were settled when it was recorded."""
    guards = context.local.guards
    context.local.guards = []
    try:
        with (
            torch._C.DisableTorchFunction() if guards else contextlib.nullcontext(),
            torch._C._DisableAutocast(),
        ):
            yield
    finally:
        context.local.guards = guards


@torch.no_grad()
def initialize(core: Core) -> None:
    for _, tensor, start in core.initializers.values():
        start(tensor)
        tensors.facts(tensor).initialized = True


def feeds(core: Core, given: Mapping[Any, Any]) -> dict[fx.Node, Tensor]:
    if not isinstance(given, Mapping):
        raise TypeError(f"feed must be a dict from the names of data to their values, not {given!r:.60}.")
    found = {}
    for key, value in given.items():
        if isinstance(key, Variable) and key._core is not core:
            raise ValueError(f"The feed {key.name} belongs to another program.")
        name = key.name if isinstance(key, Variable) else key
        if (node := core.names.get(name)) is None or node.op != "placeholder":
            known = [name_of(x) for x in core.graph.find_nodes(op="placeholder")]
            raise ValueError(
                f"The feed {name!r} is none of the program's data, {known}.{hint(str(name), known)}"
            )
        found[node] = _as_declared(name, value, node.meta["val"])
    return found


def _as_declared(name: str, value: Any, fake: Tensor) -> Tensor:
    if isinstance(value, Variable):
        raise TypeError(f"The feed {name} needs numbers, and {value.name} is a value of a program.")
    if not isinstance(value, Tensor):
        try:
            plain = not isinstance(value, np.ndarray | np.generic) and fake.is_floating_point()
            value = torch.tensor(np.array(value), dtype=fake.dtype if plain else None, device=fake.device)
        except (TypeError, ValueError) as error:
            raise TypeError(f"The feed {name} cannot be made a tensor: {error}") from None
    if (value.dtype, value.device) != (fake.dtype, fake.device):
        raise TypeError(
            f"The feed {name} is {value.dtype} on {value.device}, not {fake.dtype} on {fake.device}."
        )
    return value.contiguous()


class Plan:
    """One way to run a program: for these feeds and fetches. fx's code frees each value after its last use."""

    def __init__(self, core: Core, fed: list[fx.Node], fetched: list[fx.Node], update: bool) -> None:
        self._core, self._fed = core, fed
        self._updates = dict(core.updates) if update else {}
        self._optimizers = dict(core.optimizers) if update else {}
        stepping = [
            x for loss, pairs in self._optimizers.values() for x in (loss, *(grad for _, grad in pairs))
        ]
        results = [*fetched, *self._updates.values(), *stepping]
        self._nodes, sizes = export.needed(core, results, fed)
        if missing := [x for x in self._nodes if x.op == "placeholder" and x not in fed]:
            raise ValueError(
                f"The feed {name_of(missing[0])}, {describe(core, missing[0].meta['val'])}, is missing."
            )
        self._state = [node for node in self._nodes if node.op == "get_attr"]
        self._tensors = [node.meta["tensor"] for node in self._state]
        self._forms = [(x.meta["val"].shape, x.meta["val"].dtype, x.meta["val"].device) for x in self._state]
        self._waiting = [node for node in self._state if node.meta["state"]]
        self._checked: set[tuple[torch.Size, ...]] = set()
        self._count = len(fetched)

        graph = fx.Graph()
        self._copies = {node: graph.placeholder(f"input_{i}") for i, node in enumerate([*fed, *self._state])}
        export.copied(self._nodes, sizes, graph, self._copies)
        bases, outputs = set[fx.Node](), []
        for node in results:  # No result shares memory with another, with a feed, or with what may change.
            base = export.base_of(node)
            shared = base in bases or base.op != "call_function"
            outputs.append(
                graph.call_function(torch.clone, (self._copies[node],)) if shared else self._copies[node]
            )
            bases.add(base)
        graph.output(outputs)
        _speed_up(graph)
        self._module = fx.GraphModule({}, graph)

    def __call__(self, feeds: list[Tensor]) -> list[Tensor]:
        self._check(feeds)
        fetched, losses = self._evaluate(feeds)
        for optimizer in self._optimizers:
            for param, grad in losses[optimizer][1]:
                param.grad = grad
            closure = inspect.signature(optimizer.step).parameters.get("closure")
            if closure is None or closure.default is not closure.empty:
                optimizer.step()
            else:
                optimizer.step(_Closure(self, optimizer, feeds, losses[optimizer]))
        return fetched

    def _evaluate(self, feeds: list[Tensor]) -> tuple[list[Tensor], dict[Any, Any]]:
        """The fetches, and each optimizer's loss and gradients."""
        # Not no_grad, under which some kernels, such as LSTM's, keep nothing for their backward pass.
        with torch.enable_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
            results = self._module.forward(*feeds, *self._tensors)
        with torch.no_grad():
            rest, losses = iter(results[self._count :]), {}
            for node, value in zip(self._updates, rest, strict=False):
                node.meta["tensor"].copy_(value)
            for optimizer, (_, pairs) in self._optimizers.items():
                loss, grads = next(rest), {id(param): _laid_out(next(rest), param) for param, _ in pairs}
                own = [x for group in optimizer.param_groups for x in group["params"]]
                losses[optimizer] = loss, [(param, grads.get(id(param))) for param in own]
        return results[: self._count], losses

    def _check(self, feeds: list[Tensor]) -> None:
        self._waiting = [x for x in self._waiting if not tensors.facts(x.meta["tensor"]).initialized]
        if self._waiting:
            raise RuntimeError(
                f"{name_of(self._waiting[0])} has not been initialised. Run the startup program first."
            )
        for node, tensor, form in zip(self._state, self._tensors, self._forms, strict=True):
            if (tensor.shape, tensor.dtype, tensor.device) != form:
                raise RuntimeError(
                    f"{name_of(node)} was {describe(self._core, node.meta['val'])} on {form[2]} when it was "
                    f"recorded, and is now {describe(self._core, tensor)} on {tensor.device}. Build the program again."
                )
        if (shapes := tuple(x.shape for x in feeds)) not in self._checked:
            given = self._free_sizes(shapes)
            if not self._core.sizes.assumptions_hold(given):
                self._rehearse(feeds, given)
            self._checked.add(shapes)

    def _free_sizes(self, shapes: Sequence[torch.Size]) -> dict[Any, int]:
        sizes, given = self._core.sizes, dict[Any, int]()
        for node, shape in zip(self._fed, shapes, strict=True):
            declared = node.meta["val"].shape
            wanted = [
                given.setdefault(x.node.expr, size) if isinstance(x, torch.SymInt) else x
                for x, size in zip(declared, shape, strict=False)
            ]
            if wanted != list(shape) or len(declared) != len(shape):
                bound = "".join(
                    f", and {sizes.spell(x)} is {given[x.node.expr]}"
                    for x in declared
                    if isinstance(x, torch.SymInt) and x.node.expr in given
                )
                raise ValueError(
                    f"The feed {name_of(node)} has shape {list(shape)}, but must have {sizes.spell_shape(declared)}{bound}."
                )
        return given

    def _rehearse(self, feeds: list[Tensor], given: Mapping[Any, int]) -> None:
        """Most of what torch assumes only picks a kernel. The program holds if every shape is as recorded."""
        sizes = self._core.sizes
        fed = " and ".join(
            f"{name_of(x)} of shape {list(y.shape)}" for x, y in zip(self._fed, feeds, strict=True)
        )
        with FakeTensorMode():
            values: dict[fx.Node, Any] = {
                node: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
                for node, x in zip([*self._fed, *self._state], [*feeds, *self._tensors], strict=True)
            }
            for node in self._nodes:
                recorded = node.meta.get("val")
                if node.target is aten.sym_size.int:
                    values[node] = given[node.meta["val"].node.expr]
                elif node not in values:
                    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
                    target: Any = aten.reshape.default if node.target in export.VIEWS else node.target
                    try:
                        value = values[node] = target(*args, **kwargs)
                    except (RuntimeError, ValueError, IndexError) as error:
                        raise ValueError(f"With {fed}, {name_of(node)} cannot be computed: {error}") from None
                    if isinstance(recorded, Tensor):
                        shape = [
                            x.node.expr.xreplace(given) if isinstance(x, torch.SymInt) else x
                            for x in recorded.shape
                        ]
                        if shape != list(value.shape):
                            raise ValueError(
                                f"With {fed}, {name_of(node)} would have shape {list(value.shape)}, but it was "
                                f"recorded as {sizes.spell_shape(recorded.shape)}. Give `data` this fixed size."
                            )


class _Closure:
    """For an optimizer that evaluates the loss again, as LBFGS does. The first evaluation has been made."""

    def __init__(self, plan: Plan, optimizer: Any, feeds: list[Tensor], first: Any) -> None:
        self._plan, self._optimizer, self._feeds, self._first = plan, optimizer, feeds, first

    def __call__(self) -> Any:
        loss, grads = self._first or self._plan._evaluate(self._feeds)[1][self._optimizer]
        self._first = None
        for param, grad in grads:
            param.grad = grad
        return loss.sum()


def _laid_out(grad: Tensor, param: Tensor) -> Tensor:
    """As autograd leaves a `.grad`, which fused optimizers count on."""
    return grad if grad.is_sparse or grad.stride() == param.stride() else torch.empty_like(param).copy_(grad)


def _speed_up(graph: fx.Graph) -> None:
    for node in graph.nodes:
        inner = node.args[0] if node.target is aten.t.default else None
        if isinstance(inner, fx.Node) and inner.target is aten.t.default:
            node.replace_all_uses_with(inner.args[0])  # type: ignore[arg-type]
    for node in reversed(graph.nodes):
        if node.target is aten.t.default and not node.users:
            graph.erase_node(node)
        elif node.target is aten.sym_size.int:
            node.op, node.target = "call_method", "size"
        else:
            node.target = _BINDINGS.get(node.target, node.target)
