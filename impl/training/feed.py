"""A phase's batches, and the way back to the same place in them after a resume."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from truestep.impl.training import randomness


class Feed:
    def __init__(self) -> None:
        self.taken = 0
        """How many of this epoch's batches have been through a whole step."""
        self._batches: Any = None
        self._entry_point: str | None = None
        self._at_start: dict[str, Any] | None = None
        self._loaded: Mapping[str, Any] | None = None
        self._had_workers = False
        """Whether persistent workers were running when the epoch began, or will be for the next."""

    @property
    def mid_epoch(self) -> bool:
        return self._at_start is not None

    def is_stale(self, entry_point: str) -> bool:
        """Whether an evaluation or a prediction that was cut short may have been of other batches."""
        continues = entry_point == self._entry_point and (entry_point == "fit" or self._loaded is not None)
        return self.mid_epoch and not continues

    @staticmethod
    def can_replay(batches: Iterable[Any]) -> bool:
        """Whether `open` finds the place again after a batch has been fetched and not used."""
        return not (isinstance(batches, Iterator) or _is_stateful(batches))

    def check(self, batches: Iterable[Any], entry_point: str) -> None:
        """Raise if the epoch in progress cannot go on with those."""
        goes_on = self._loaded is None and batches is self._batches
        if self.taken and isinstance(batches, Iterator) and not (goes_on or _is_stateful(batches)):
            raise TypeError(
                f"{entry_point} is to go on after batch {self.taken} of an epoch, but there is no telling "
                "where an iterator stands. Pass something that can be iterated again, such as a list or a "
                "DataLoader, or give the iterator a state_dict and a load_state_dict."
            )

    def open(self, batches: Iterable[Any], entry_point: str, epoch: int) -> Iterator[Any]:
        """What is left of the epoch."""
        loaded = self._loaded or (self.state_dict() if self.mid_epoch else None)
        same_entry_point, self._entry_point = self._entry_point == entry_point, entry_point
        self._loaded, self._batches = None, batches
        for sampler in randomness.samplers(batches):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        keeps_own_position = isinstance(batches, Iterator)
        if loaded and (same_entry_point or entry_point in ("fit", "train")):
            randomness.restore_loader(loaded["generators"], batches)
            _set_workers(batches, running=self._had_workers)
            if loaded["loader"] is not None and _is_stateful(batches):
                self._batches.load_state_dict(loaded["loader"])
                keeps_own_position = True
        if self._at_start is None:
            self._had_workers = _has_workers(batches)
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
        self._at_start, self.taken, self._had_workers = None, 0, True

    def state_dict(self) -> dict[str, Any]:
        loader = self._loaded or {
            "loader": self._batches.state_dict() if _is_stateful(self._batches) else None,
            "generators": randomness.capture(self._batches)["loader"],
        }
        place = {"taken": self.taken, "at_start": self._at_start, "had_workers": self._had_workers}
        return {**loader, **place, "entry_point": self._entry_point}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.taken, self._at_start, self._loaded = state["taken"], state["at_start"], state
        self._entry_point, self._had_workers = state["entry_point"], state["had_workers"]


def _has_workers(batches: Any) -> bool:
    return isinstance(batches, DataLoader) and batches._iterator is not None


def _set_workers(batches: Any, *, running: bool) -> None:
    """Starting persistent workers draws a seed, which shifts the shuffle and all draws after it."""
    if not isinstance(batches, DataLoader) or not batches.persistent_workers or _is_stateful(batches):
        return
    if not running:
        batches._iterator = None
    elif not _has_workers(batches):
        with randomness.preserved(batches):
            iter(batches)


def _is_stateful(batches: Any) -> bool:
    return hasattr(batches, "state_dict") and hasattr(batches, "load_state_dict")
