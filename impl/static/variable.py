"""The symbolic tensor that a program is built with."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, fx

from truestep.impl.static.core import Core, can_have_gradient, is_stopped, name_of

if TYPE_CHECKING:
    from truestep.impl.static.program import Program


class View(NamedTuple):
    """How a Variable shows part of another, so that each sees what is written to the other."""

    parent: "Variable"
    parent_node: fx.Node | None
    """The parent's value when this was last worked out, if it has been."""
    op: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    item: int | None


class Variable(Tensor):
    """A value of a program. It has a shape and a dtype, and no numbers until the program runs."""

    _core: Core
    _node: fx.Node
    _view: View | None

    @staticmethod
    def __new__(cls, core: Core, node: fx.Node, view: View | None = None) -> "Variable":
        made: Variable = core.fakes.wrapper(cls, node.meta["val"])
        made._core, made._node, made._view = core, node, view
        return made

    @property
    def name(self) -> str:
        return name_of(self._node)

    @property
    def program(self) -> "Program":
        return self._core.owner  # type: ignore[no-any-return]

    @property
    def stop_gradient(self) -> bool:
        """Setting it cuts every path through this value. Clearing it opens only those built later."""
        return is_stopped(self._node)

    @stop_gradient.setter
    def stop_gradient(self, stop: bool) -> None:
        fake, tensor = self._node.meta["val"], self._node.meta.get("tensor")
        if not (stop or can_have_gradient(fake)):
            raise TypeError(f"{self.name} is {fake.dtype}, so it can have no gradient.")
        self._node.meta["stopped"] = bool(stop)
        if not stop and tensor is not None:
            tensor.requires_grad_()
        with torch._C.DisableTorchFunction():  # Some operations choose their kernel by this.
            if self.is_leaf and self._view is None:
                self.requires_grad_(not stop)

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Variable({self.name}: {describe(self._core, self._node.meta['val'])})"

    def __len__(self) -> int:
        if isinstance(size := self.shape[:1] and self.shape[0], torch.SymInt):
            raise TypeError(
                f"The length of {self.name} is free, and Python needs a number. Use its shape[0]."
            )
        if isinstance(size, tuple):
            raise TypeError(f"{self.name} has no dimensions, and so no length.")
        return size

    def __iter__(self) -> Iterator[Tensor]:
        return iter([self[i] for i in range(len(self))])

    def __format__(self, _: str) -> str:
        return repr(self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from truestep.impl.static import capture

        return capture.record(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only when autograd works a view out again, on its own."""
        from truestep.impl.static import recorder

        return recorder.dispatch(args[0]._core, func, args, kwargs or {})


def variable_of(core: Core, node: fx.Node) -> Variable:
    """One that a user gets for a node. It wants a gradient as the result of an operation would."""
    variable = Variable(core, node)
    with torch._C.DisableTorchFunction():
        variable.requires_grad = not is_stopped(node)
    return variable


def describe(core: Core, fake: Tensor) -> str:
    return str(fake.dtype).removeprefix("torch.") + core.sizes.format_shape(fake.shape)
