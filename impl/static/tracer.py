"""Writes the ATen operations on fake tensors into an fx graph.

It gives the graph that `make_fx` would, without what makes that slow: a copy and a description of every
result, and a node for each step of arithmetic on sizes.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, autograd_would_have_decomposed
from torch.utils._pytree import arg_tree_leaves

from truestep.impl.static.sizes import SYMBOLIC

aten = torch.ops.aten


class Tracer(TorchDispatchMode):
    """Enter it inside the tensors' fake mode."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = fx.Graph()
        self._nodes: dict[int, tuple[Tensor, fx.Node]] = {}

    def input(self, tensor: Tensor) -> fx.Node:
        return self._note(tensor, self.graph.placeholder("input"))

    def node_of(self, tensor: Tensor) -> fx.Node:
        """That of its latest value."""
        return self._nodes[id(tensor)][1]

    def _operand(self, value: Any) -> Any:
        """A symbolic size, or a real tensor that a formula has made, is a node with it as its "constant"."""
        if isinstance(value, FakeTensor):
            return self.node_of(value)
        if isinstance(value, (Tensor, *SYMBOLIC)):
            node = self.graph.placeholder("constant")
            node.meta["constant"] = value
            return node
        return value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return args[0].device
        kwargs = kwargs or {}
        if func._can_decompose() and autograd_would_have_decomposed(func, arg_tree_leaves(*args, **kwargs)):
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        func = aten.lift_fresh_copy.default if func is aten.lift_fresh.default else func
        given = fx.node.map_aggregate((args, kwargs), self._operand)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor | tuple | list):
            self._note(result, self.graph.create_node("call_function", func, *given, name="op"))
        return result

    def _note(self, value: Any, node: fx.Node) -> fx.Node:
        if isinstance(value, Tensor):
            self._nodes[id(value)] = value, node
        elif isinstance(value, tuple | list):
            for i, item in enumerate(value):
                self._note(item, self.graph.call_function(operator.getitem, (node, i)))
        return node
