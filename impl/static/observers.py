"""Forward hooks that change nothing that a recording can see, such as those that print or log.

Any other hook is recorded like a part of its module. These are called by each run, with real tensors.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils import _pytree as pytree

from truestep.impl.static import capture, context, recorder
from truestep.impl.static.attributes import contents
from truestep.impl.static.core import Core
from truestep.impl.static.journal import Journal
from truestep.impl.static.sizes import SYMBOLIC
from truestep.impl.static.variable import Variable

Hook = Callable[..., Any]


class Observer:
    """One call of a hook."""

    def __init__(self, core: Core, hooks: dict[int, Hook], key: int, module: nn.Module, given: Any) -> None:
        self.label = f"a hook of {core.module_paths.get(module, type(module).__name__)}"
        self._hooks, self._key, self._module = hooks, key, module
        self._leaves, self._structure = pytree.tree_flatten(given)
        symbolic = {i: x for i, x in enumerate(self._leaves) if isinstance(x, (Tensor, *SYMBOLIC))}
        self._positions = list(symbolic)
        self.nodes = [capture.node_for(core, x) for x in symbolic.values()]

    def apply(self, results: Sequence[Any]) -> None:
        if (hook := self._hooks.get(self._key)) is None:  # It was removed while the program was built.
            return
        real = dict(zip(self._positions, results, strict=True))
        leaves = [real.get(i, x) for i, x in enumerate(self._leaves)]
        if hook(self._module, *pytree.tree_unflatten(leaves, self._structure)) is not None:
            raise RuntimeError(
                f"{self.label.capitalize()} returned None when it was recorded, and now returns a value. Let "
                "it always return one, and choose with torch.where."
            )


@contextlib.contextmanager
def found_among_hooks(module: nn.Module, journal: Journal) -> Iterator[None]:
    """Around a module's call. Each of its hooks is wrapped meanwhile."""
    tables = [module._forward_pre_hooks, module._forward_hooks]
    tables += [torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks]
    plain = [
        (x, key, hook) for x in tables for key, hook in x.items() if getattr(hook, "func", 0) is not _call
    ]
    for hooks, key, hook in plain:
        hooks[key] = functools.partial(_call, journal, hooks, key, hook)
    try:
        yield
    finally:
        for hooks, key, hook in plain:
            if key in hooks:
                hooks[key] = hook


def _call(
    journal: Journal, hooks: dict[int, Hook], key: int, hook: Hook, module: nn.Module, *given: Any
) -> Any:
    if (recording := context.watcher()) is None:
        return hook(module, *given)
    core = recording.main
    before = _effects(core, journal, given)
    result = hook(module, *given)
    after = _effects(core, journal, given)
    if result is None and len(before) == len(after) and all(map(operator.is_, before, after)):
        with capture.building(core):
            core.put(core.observers, Observer(core, hooks, key, module, given), None)
    return result


def _effects(core: Core, journal: Journal, given: Any) -> list[Any]:
    """All that a hook can change by other means than its result."""
    with context.watching(False), torch._C.DisableTorchFunction():
        values = [recorder.current(x) if isinstance(x, Variable) else x for x in contents(given)]
        values += [x.get() for x in journal.changed_places()]
        values += [x for container in journal.resized() for x in container.value]
        return [*values, *core.updates.values(), *core.after_step.values(), *core.draws]
