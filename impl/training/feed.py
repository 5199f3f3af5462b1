"""A phase's batches, and the way back to the same place in them after a resume."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from truestep.impl.training import randomness


class Feed:
    def __init__(self) -> None:
        self.taken = 0
        """How many of this epoch's batches have been through a whole step."""
        self._batches: Any = None
        self._entry_point: str | None = None
        self._at_start: dict[str, Any] | None = None
        self._loaded: Mapping[str, Any] | None = None

    @property
    def mid_epoch(self) -> bool:
        return self._at_start is not None

    def is_stale(self, entry_point: str) -> bool:
        """Whether an evaluation or a prediction that was cut short may have been of other batches."""
        continues = entry_point == self._entry_point and (entry_point == "fit" or self._loaded is not None)
        return self.mid_epoch and not continues

    def open(self, batches: Iterable[Any], entry_point: str, epoch: int) -> Iterator[Any]:
        """What is left of the epoch."""
        same_entry_point, self._entry_point = self._entry_point == entry_point, entry_point
        loaded, self._loaded, self._batches = self._loaded, None, batches
        for sampler in randomness.samplers(batches):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        keeps_own_position = isinstance(batches, Iterator)
        if loaded and (same_entry_point or entry_point in ("fit", "train")):
            randomness.restore_loader(loaded["generators"], batches)
            if loaded["loader"] is not None and _is_stateful(batches):
                self._batches.load_state_dict(loaded["loader"])
                keeps_own_position = True
        if self._at_start is None:
            self._at_start, self.taken = randomness.capture(batches), 0
            return iter(batches)
        now = randomness.capture()
        try:
            if keeps_own_position:
                return iter(batches)
            randomness.restore(self._at_start, batches)  # So that it shuffles as it did.
            iterator = iter(batches)
            if (found := sum(1 for _ in itertools.islice(iterator, self.taken))) < self.taken:
                raise ValueError(
                    f"The epoch is to go on after batch {self.taken}, but there are only {found}."
                )
            return iterator
        finally:
            if self.taken:
                randomness.restore(now)

    def close(self) -> None:
        self._at_start, self.taken = None, 0

    def state_dict(self) -> dict[str, Any]:
        loader = self._loaded or {
            "loader": self._batches.state_dict() if _is_stateful(self._batches) else None,
            "generators": randomness.capture(self._batches)["loader"],
        }
        return {**loader, "taken": self.taken, "at_start": self._at_start, "entry_point": self._entry_point}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.taken, self._at_start, self._loaded = state["taken"], state["at_start"], state
        self._entry_point = state["entry_point"]


def _is_stateful(batches: Any) -> bool:
    return hasattr(batches, "state_dict") and hasattr(batches, "load_state_dict")
