"""Finds the hooks that a module and its callbacks define."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from truestep.impl.spelling import did_you_mean

PREFIXES = {"train": "on_train", "evaluate": "on_eval", "predict": "on_predict"}
_MOMENTS = ("start", "epoch_start", "step_start", "step_end", "epoch_end", "end")
NAMES = [f"{prefix}_{moment}" for prefix in PREFIXES.values() for moment in _MOMENTS]


def collect(module: Any, callbacks: Sequence[Any], loop: Any) -> dict[str, list[Callable[[], object]]]:
    """By name, the module's first. A misspelt hook would never run, so it is refused."""
    found: dict[str, list[Callable[[], object]]] = {name: [] for name in NAMES}
    for owner in [module, *callbacks]:
        if isinstance(owner, type):
            raise TypeError(f"A callback is an object, so call the class: {owner.__name__}().")
        own = [x for x in dir(owner) if x.startswith("on_") and callable(getattr(owner, x))]
        has_state = hasattr(owner, "state_dict")
        if has_state and not hasattr(owner, "load_state_dict"):
            raise TypeError(
                f"{type(owner).__name__} has a state_dict, so it needs a load_state_dict to resume."
            )
        if not (own or has_state):
            raise TypeError(f"The callback {owner!r:.60} has no hook, such as on_train_step_end(loop).")
        for name in own:
            if name not in found:
                ours = name.replace("validation", "eval").replace("batch", "step")
                hint = did_you_mean(ours, NAMES)
                raise TypeError(f"{type(owner).__name__}.{name} is not a hook of this loop.{hint}")
            hook = getattr(owner, name)
            found[name].append(hook if owner is module else functools.partial(hook, loop))
    return found
