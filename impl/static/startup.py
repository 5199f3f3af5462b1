"""What a startup program does: give parameters their first values, and later set them back to those."""

import collections
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx, nn

from truestep.impl.static import context
from truestep.impl.static.core import Core


class Start:
    """The first value of one parameter or buffer."""

    def __init__(self, node: fx.Node, initializer: Callable[[Tensor], object] | None) -> None:
        self.name: str = node.meta["name"]
        self.facts, self._meta = node.meta["facts"], node.meta
        self._initializer = initializer
        self._saved: Tensor | None = None
        self._placeholder = self.tensor.detach().clone() if initializer else None

    @property
    def tensor(self) -> Tensor:
        return self._meta["tensor"]  # type: ignore[no-any-return]

    def keep(self, tensor: Tensor) -> None:
        with context.unobserved():
            self._saved, self._initializer = tensor.detach().clone(), None

    def run(self) -> None:
        """The first run overwrites nothing that has been loaded or set since the program was built."""
        placeholder, self._placeholder = self._placeholder, None
        if placeholder is not None and not placeholder.isclose(self.tensor, 0, 0, equal_nan=True).all():
            self._initializer = None
        if self._initializer:
            self._initializer(self.tensor)
        elif self._saved is None:
            self.keep(self.tensor)
        else:
            self.tensor.copy_(self._saved)
        self.facts.initialized = True


class _KeepLoaded:
    """A module's hook after `load_state_dict`."""

    def __init__(self) -> None:
        self.names: weakref.WeakKeyDictionary[Start, str] = weakref.WeakKeyDictionary()

    def __call__(self, module: nn.Module, keys: Any) -> None:
        for start, name in self.names.items():
            if (loaded := _saved_by(module).get(name)) is not None:
                start.keep(loaded)


def _saved_by(module: nn.Module) -> dict[str, Tensor | None]:
    own: dict[str, Tensor | None] = dict([*module._parameters.items(), *module._buffers.items()])
    return {name: x for name, x in own.items() if name not in module._non_persistent_buffers_set}


def _without_ours(hooks: dict[Any, Any], protocol: int) -> Any:
    return collections.OrderedDict, ([x for x in hooks.items() if x[0] is not _KeepLoaded],)


def follow_checkpoints(core: Core, main: Core, modules: Iterable[nn.Module]) -> None:
    """Make what `load_state_dict` loads the first value of the modules' tensors."""
    core.served.add(main)
    starts = {id(x.tensor): x for x in core.initializers.values()}
    for module in modules:
        if not (names := {starts[id(x)]: name for name, x in _saved_by(module).items() if id(x) in starts}):
            continue
        hooks: Any = module._load_state_dict_post_hooks
        hooks.setdefault(_KeepLoaded, _KeepLoaded()).names.update(names)
        # A copy or a pickle of the module leaves this hook out. The dict stays, for the handles of others.
        vars(hooks)["__reduce_ex__"] = functools.partial(_without_ours, hooks)


@torch.no_grad()
def run(core: Core) -> None:
    for main in core.served:
        main.watch.follow_tensors()  # A run may have put another tensor in a buffer's place.
    for start in core.initializers.values():
        start.run()
