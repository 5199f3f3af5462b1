"""When training ends, and when it evaluates. Every count is a total, and not one since the call."""

from dataclasses import dataclass

from truestep.impl.training import validation
from truestep.impl.training.tracker import PhaseTracker


@dataclass(frozen=True)
class Limits:
    max_epochs: int | None = None
    max_steps: int | None = None
    max_optimizer_steps: int | None = None
    max_steps_per_epoch: int | None = None
    max_train_steps_per_epoch: int | None = None
    max_eval_steps_per_epoch: int | None = None
    evaluate_every_n_steps: int | None = None
    evaluate_every_n_epochs: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            validation.limit(name, value)

    def per_epoch(self, phase: str) -> int | None:
        own = self.max_train_steps_per_epoch if phase == "train" else self.max_eval_steps_per_epoch
        return self.max_steps_per_epoch if own is None else own

    def out_of_steps(self, tracker: PhaseTracker) -> bool:
        return reached(tracker._progress["train"].steps, self.max_steps) or reached(
            tracker.optimizer_steps, self.max_optimizer_steps
        )

    def out_of_training(self, tracker: PhaseTracker) -> bool:
        return self.out_of_steps(tracker) or reached(tracker["train"].epochs, self.max_epochs)


def reached(count: int, limit: int | None) -> bool:
    return limit is not None and count >= limit


def is_due(count: int, every: int | None) -> bool:
    return bool(every and count % every == 0)
