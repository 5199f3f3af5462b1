"""Names the mistakes under which a loop would run on without training as it should."""

import warnings
from typing import TYPE_CHECKING, Any

from torch import Tensor

from truestep.impl.training.tracker import Progress

if TYPE_CHECKING:
    from truestep.impl.training.loop import Loop


def is_a_loss(output: Any) -> bool:
    """As a training step returns it under Lightning's automatic optimization."""
    loss = output.get("loss") if isinstance(output, dict) else output
    return isinstance(loss, Tensor) and loss.requires_grad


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
        advice = "training_step itself must call manual_backward, and the optimizer's step and zero_grad."
        if loop._returned_a_loss:
            raise RuntimeError(f"training_step returns its loss, which trains nothing. {advice}")
        warnings.warn(f"An epoch has ended, and no optimizer has stepped yet. {advice}", stacklevel=4)
