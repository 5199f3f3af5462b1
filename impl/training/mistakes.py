"""Names the mistakes under which a loop would run on without training as it should."""

import warnings
from typing import TYPE_CHECKING

from truestep.impl.training.tracker import Progress

if TYPE_CHECKING:
    from truestep.impl.training.loop import Loop


def check_epoch(loop: "Loop", before: Progress) -> None:
    """For an epoch that has trained nothing."""
    tracker, limits = loop.tracker, loop._limits
    if loop._stopping or limits.out_of_steps(tracker):
        return
    if (before.steps_in_epoch, before.steps) == (0, tracker.step):
        if limits.max_epochs is None:
            raise ValueError("An epoch had no batch, so training would never end. Was it an iterator?")
        if limits.per_epoch("train") != 0 and tracker.step:
            warnings.warn("An epoch had no batch, and still counts. Was it an iterator?", stacklevel=4)
    elif (
        loop.optimizers
        and not tracker.optimizer_steps
        and all(x.grad is None for x in loop.module.parameters())
    ):
        warnings.warn(
            "An epoch has ended, and no optimizer has stepped yet. training_step itself must call "
            "manual_backward, and the optimizer's step and zero_grad.",
            stacklevel=4,
        )


def warn_if_half_done(loop: "Loop") -> None:
    if loop._half_done:
        warnings.warn(
            f"Training step {loop.tracker['train'].steps} was cut short and will be taken again, but any "
            "gradients and updates that it made remain. Clear the gradients with zero_grad, or load an "
            "earlier checkpoint to go on exactly.",
            stacklevel=3,
        )
