"""A program's fx graph, with its names and the real tensors that it reads, and a way to undo changes.

Every operation in the graph is one of ATen's, and changes nothing in place. A node's `meta` has:

- "val": a fake tensor, a list of them, or a symbolic number
- "name": what users call it
- "stopped": whether no gradient passes it, and "cut": the arguments that were stopped when it read them
- "items": the nodes that take apart a result of several tensors
- "tensor": the real one behind a parameter, buffer or constant
- "replaces": the value that this one was written over unseen by autograd, and which gets its gradient
- "origin": the node that this one computes again, to save memory
- "time": when the user's code made it, which is the order of a run, so that draws come as they do eagerly
- "generator": the one that it draws from, which generated code cannot name
- "gradient_of": the parameter whose hooks it passes through
"""

import contextlib
import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.optim import Optimizer

from truestep.impl.static.fakes import Fakes
from truestep.impl.static.sizes import Sizes

_ABSENT = object()
clock = itertools.count()


class Core:
    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.graph = fx.Graph()
        self.sizes = Sizes()
        self.fakes = Fakes(self.sizes)
        self.names: dict[str, fx.Node] = {}
        self.size_nodes: dict[Any, fx.Node] = {}
        self.lifted: dict[int, tuple[Tensor, Any]] = {}
        """By id, each real tensor that has been met, and the Variable that stands for it."""
        self.updates: dict[fx.Node, fx.Node] = {}
        """What a run leaves in parameters and buffers. It is written last, so a failed run writes nothing."""
        self.optimizers: dict[Optimizer, tuple[fx.Node, list[tuple[Tensor, fx.Node]]]] = {}
        """The loss of each, and its parameters with their gradients."""
        self.step_time = 0
        """The time of the last `minimize`."""
        self.after_step: dict[fx.Node, Any] = {}
        """The writes that follow the steps, or None for one that a later write has taken in."""
        self.left_out: dict[Optimizer, dict[int, str]] = {}
        """The parameters that were frozen or not the optimizer's, and so have no gradient for it."""
        self.unstepped: dict[fx.Node, None] = {}
        """The gradients from `append_backward`, which reach no `.grad`."""
        self.differentiated: dict[fx.Node, None] = {}
        """The parameters' gradients through which another derivative passes."""
        self.assignments: dict[tuple[int, Any], Any] = {}
        """What a run assigns to attributes and other places in Python."""
        self.watch: Any = None
        """What the recorded code has read of those."""
        self.observers: dict[Any, None] = {}
        """The calls of module hooks that a run makes."""
        self.initializers: dict[int, Any] = {}
        """What this program sets up, if it is another's startup program."""
        self.served: weakref.WeakSet[Core] = weakref.WeakSet()
        """Those others."""
        self.recorded_steps: dict[Any, list[Any]] = {}
        """The results of the operations on real tensors that have been recorded after all."""
        self.replaying: int | None = None
        """The time of the one that is being recorded."""
        self.draws: dict[fx.Node, None] = {}
        """Those that a forward made from no data. Each run makes them, needed or not, as a forward would."""
        self.checks: dict[fx.Node, None] = {}
        """The operations with no result, which are there to raise, as for a matrix that is singular."""
        self.storages: dict[int, list[fx.Node]] = {}
        """The real tensors' nodes, by the address of their storage."""
        self.relied_on: dict[int, tuple[Tensor, int]] = {}
        """The plain tensors whose numbers Python has read, each with its version then."""
        self.replaced = 0
        """How often another real tensor has taken the place of one."""
        self.autocast = False
        """Whether anything was recorded under autocast."""
        self.module_paths: dict[Any, str] = {}
        self.module_counts: dict[str, int] = {}
        self.version = 0
        self._undo: list[Callable[[], object]] | None = None

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        outermost = self._undo is None
        undo = self._undo = [] if self._undo is None else self._undo
        mark = len(undo)
        try:
            yield
        except BaseException:
            while len(undo) > mark:
                undo.pop()()
            raise
        finally:
            self.version += len(undo) > mark
            if outermost:
                self._undo = None

    def put(self, mapping: MutableMapping[Any, Any], key: Any, value: Any) -> None:
        """`mapping[key] = value`, for as long as the call in progress succeeds."""
        old = mapping.get(key, _ABSENT)
        mapping[key] = value
        self._on_failure(lambda: mapping.pop(key, None) if old is _ABSENT else mapping.update({key: old}))

    def add(self, op: str, target: Any, args: Any = (), kwargs: Any = None, **meta: Any) -> fx.Node:
        base = getattr(getattr(target, "overloadpacket", target), "__name__", None)
        node = self.graph.create_node(op, target, tuple(args), kwargs, name=base)
        node.meta.update({"name": f"%{node.name}", "stopped": True} | meta)
        node.meta["time"] = next(clock) if self.replaying is None else self.replaying
        self._on_failure(lambda: node._erased or self.graph.erase_node(node))
        self.put(self.names, node.meta["name"], node)
        return node

    def remove(self, node: fx.Node) -> None:
        del self.names[node.meta["name"]]
        self.graph.erase_node(node)

    def renamed(self, node: fx.Node, name: str, **meta: Any) -> fx.Node:
        """A node of that name with the same value, which can be stopped without stopping any other."""
        meta |= {"val": node.meta["val"], "stopped": is_stopped(node)}
        return self.add("call_function", torch.ops.aten.alias.default, (node,), name=name, **meta)

    def unused_name(self, wanted: str) -> str:
        name, count = wanted, 1
        while name in self.names:
            name, count = f"{wanted}_{count}", count + 1
        return name

    def _on_failure(self, undo: Callable[[], object]) -> None:
        if self._undo is not None:
            self._undo.append(undo)


def name_of(node: fx.Node) -> str:
    return str(node.meta["name"])


def is_stopped(node: fx.Node) -> bool:
    tensor = node.meta.get("tensor")
    return bool(node.meta["stopped"] or (tensor is not None and not tensor.requires_grad))


def can_have_gradient(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def maker_of(node: fx.Node) -> Any:
    """The node of the operation that computes it, which is another for one item of several results."""
    return node.args[0] if node.target is operator.getitem else node


def first_version(node: fx.Node) -> fx.Node:
    """The value before any writes that autograd did not see. Its gradient is that of all the versions."""
    while "replaces" in node.meta:
        node = node.meta["replaces"]
    return node


def ancestors(roots: Iterable[fx.Node], parents: Callable[[fx.Node], Iterable[fx.Node]]) -> list[fx.Node]:
    """The roots and all that `parents` leads to, in the graph's order. A graph may be too deep to recurse."""
    found = set(pending := list(roots))
    while pending:
        new = set(parents(pending.pop())) - found
        found |= new
        pending += new
    return sorted(found)
