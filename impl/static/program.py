"""A program as users hold it."""

from collections.abc import Mapping
from typing import Any, NoReturn

from torch import Tensor, fx

from truestep.impl.static import capture, execution, export, feeds, printing, startup, tensors
from truestep.impl.static.core import Core
from truestep.impl.static.values import Values, listed, node_of
from truestep.impl.static.variable import Variable, variable_of


class Program:
    """Operations that were recorded under `program_guard`, to be read, differentiated and run."""

    def __init__(self) -> None:
        self._core = Core(self)
        self._plans: dict[Any, execution.Plan] = {}

    @property
    def graph(self) -> fx.Graph:
        """For reading only."""
        return self._core.graph

    def __getitem__(self, name: str) -> Variable:
        (node,) = self._nodes(name, "The key")
        variable = tensors.lift(self._core, node.meta["tensor"]) if "tensor" in node.meta else None
        return variable_of(self._core, node) if variable is None else variable

    def __str__(self) -> str:
        return printing.listing(self._core)

    def __getstate__(self) -> NoReturn:
        raise TypeError("A program cannot be copied or pickled. Build it again, or use its export.")

    def parameters(self) -> list[Tensor]:
        """The real tensors, in the order of their creation, as an optimizer takes them."""
        return [node.meta["tensor"] for node in self._parameters()]

    def run(
        self, feed: Mapping[Any, Any] | None = None, fetch: Values | None = None, *, update: bool = True
    ) -> list[Tensor]:
        """Compute `fetch` from `feed`. With `update`, also write the buffers and step the optimizers."""
        core = self._core
        fetched = self._nodes(fetch, "fetch")
        with execution.unrecorded(core):
            fed = feeds.read(core, feed or {})
            key = (core.version, tuple(fed), tuple(fetched), update)
            if core.watch:
                core.watch.check()
            if key not in self._plans or self._plans[key].hooks_differ():
                self._plans = {old: plan for old, plan in self._plans.items() if old[0] == core.version}
                self._plans[key] = execution.Plan(core, list(fed), fetched, update)
            if update and core.initializers:
                startup.run(core)
            return self._plans[key](list(fed.values()))

    def export(self, fetch: Values, *, update: bool = True) -> fx.GraphModule:
        """A module that takes the data that `fetch` needs, in the order of declaration, and returns a tuple.

        It shares the parameters and buffers. With `update` it writes the buffers. It steps no optimizer.
        """
        fetched = self._nodes(fetch, "fetch")
        with execution.unrecorded(None):
            if self._core.watch:
                self._core.watch.check()
            return export.module(self._core, fetched, update)

    def _parameters(self) -> list[fx.Node]:
        nodes = [node for node in self.graph.find_nodes(op="get_attr") if node.meta["state"]]
        own = [node for node in nodes if tensors.is_parameter(node.meta["tensor"])]
        return sorted(own, key=lambda node: node.meta["facts"].rank)

    def _nodes(self, values: Any, role: str) -> list[fx.Node]:
        values = listed(values)
        if all(type(x) is Variable and x._core is self._core and x._view is None for x in values):
            return [x._node for x in values]  # The usual case, on every run.
        with capture.building(self._core):
            return [node_of(self._core, value, role) for value in values]
