"""What the processes of a torch.distributed group tell each other."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from truestep.impl.training.aggregates import Aggregate, merged


class Ranks:
    """The default group is looked up on each use, since it may be set up later than this."""

    def __init__(self, group: Any = None) -> None:
        self.group = group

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

    def reduce(self, phase: str, own: Mapping[str, Aggregate], *, at_epoch_end: bool) -> dict[str, Aggregate]:
        """Over the ranks that have each name. One that has run out of batches sits out the others' steps."""
        while True:
            messages = self.gather((phase, at_epoch_end, own))
            if len(phases := {message[0] for message in messages}) > 1:
                raise RuntimeError(
                    f"sync_dist needs the ranks in one phase, but they are in {sorted(phases)}."
                )
            parts = [values for _, ended, values in messages if ended == at_epoch_end]
            if not at_epoch_end or len(parts) == len(messages):
                names = dict.fromkeys(name for part in parts for name in part)
                return {name: merged(name, [x[name] for x in parts if name in x]) for name in names}
