"""What the processes of a torch.distributed group tell each other."""

import math
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from truestep.impl.training.roll_call import RollCall

END = math.inf
"""The step at which an epoch ends, on every rank."""


class Point(NamedTuple):
    """Where the ranks may have to meet: at a step's row, at an epoch's end, or to save."""

    phase: str
    step: float
    """How many steps of the epoch lie before it. A save adds a half, as it follows that step's row."""
    train_steps: int
    train_epochs: int | None = None
    """For an evaluation under `fit`, which must be the same one on all ranks."""
    saves: Path | None = None
    can_wait: bool = True

    def described(self) -> str:
        after = "" if self.train_epochs is None else f" after {self.train_epochs} training epochs"
        return self.phase + after


class Ranks:
    """The default group is looked up on each use, since it may be set up later than this."""

    def __init__(self, group: Any = None) -> None:
        self.group = group
        self.steps_behind = 0
        """How many fewer training steps than rank 0 this one has taken in earlier epochs."""
        self.postponed: dict[Path, None] = {}
        """Checkpoints that fell due when another rank had run out of batches."""
        self._ends = Counter[str]()
        self._roll_call = RollCall(group)
        if self.count > 1:
            self._roll_call.announce(group or dist.group.WORLD)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_roll_call" not in state:  # Release 0.1 pickled the group alone.
            Ranks.__init__(self)
        vars(self).update(state)

    @property
    def count(self) -> int:
        return dist.get_world_size(self.group) if dist.is_available() and dist.is_initialized() else 1

    @property
    def own(self) -> int:
        return dist.get_rank(self.group) if self.count > 1 else 0

    def gather(self, message: Any) -> list[Any]:
        messages = [message] * self.count
        if len(messages) > 1:
            dist.all_gather_object(messages, message, self.group)
        return messages

    def meet(self, point: Point, message: Any, *, needed: bool) -> list[Any]:
        """The messages of the ranks that come to `point`, or none if no rank has `needed` the others.

        A rank that has run out of batches waits at the epoch's end, and repeats its message at their steps.
        """
        if self.count < 2:
            return [message]
        group, roll_call = self.group or dist.group.WORLD, self._roll_call
        position = [self._ends[point.phase], point.step]
        self._ends[point.phase] += point.step == END
        ends_training = (point.phase, point.step) == ("train", END)
        if ends_training:
            roll_call.own.train_steps = point.train_steps
        while needed or roll_call.is_asked(group, point.phase, position, patient=self.group is not None):
            roll_call.ask(group, point.phase, position)
            points, messages = zip(*self.gather((point, message)), strict=True)
            first = self._earliest(points)
            if point.step == first:
                if ends_training:
                    self.steps_behind = points[0].train_steps - point.train_steps
                return [x for at, x in zip(points, messages, strict=True) if at.step in (first, END)]
        if ends_training and (post := roll_call.others.get(0)) and post.reached.get("train", []) >= position:
            self.steps_behind = post.train_steps - point.train_steps
        return []

    def _earliest(self, points: tuple[Point, ...]) -> float:
        places, steps = [x.described() for x in points], [x.step for x in points]
        if len({*zip(places, steps, strict=True)}) > 1 and (
            stuck := [x.saves for x in points if not x.can_wait]
        ):
            raise RuntimeError(
                f"{stuck[0]} was not written, since the ranks have not stopped at the same step. Go on "
                "from an earlier checkpoint."
            )
        if len(set(places)) > 1:
            raise RuntimeError(
                f"sync_dist and saving need the ranks in one phase, but they are in {places}. If their "
                "numbers of batches differ, evaluate after end_epoch(), or with evaluate_every_n_epochs."
            )
        if len(set(steps)) > 1:
            self.postponed |= {x.saves: None for x in points if x.saves and x.step == min(steps)}
        return min(steps)
