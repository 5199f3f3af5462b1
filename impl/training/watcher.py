"""The hooks that count and time an optimizer's steps."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.optim import Optimizer

if TYPE_CHECKING:
    from truestep.impl.training.tracker import PhaseTracker


class Watcher:
    """A subclass that calls `super().step()` runs both hooks twice, and a step that raises only one."""

    def __init__(self, tracker: "PhaseTracker") -> None:
        self._tracker = tracker
        self._depth: int | None = None
        self.active = False
        """Hooks that an interruption has left on an optimizer must not count its steps twice."""

    def before(self, _: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tracker = self._tracker
        if not self.active or (phase := tracker.active_phase) is None:
            return None
        if self._depth is None or not tracker._sections.innermost_is("optimizer"):
            self._depth = tracker._sections.enter(phase, "optimizer")
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._as_forward(kwargs["closure"])}
        if len(args) == 2 and callable(args[1]):
            return (args[0], self._as_forward(args[1])), kwargs
        return None

    def after(self, *_: object) -> None:
        if self._depth is not None and self._tracker.active_phase:
            self._tracker._sections.leave(self._depth)
            self._tracker.optimizer_steps += 1
        self._depth = None

    def _as_forward(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            with self._tracker.timed("forward"):
                return closure(*args, **kwargs)

        return timed
