"""Takes a run back to where a checkpoint can describe it, after a failure outside a training step."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from truestep.impl.training import hooks, randomness
from truestep.impl.training.tracker import Progress

if TYPE_CHECKING:
    from truestep.impl.training.loop import Loop


class Rollback:
    """Is made before the phase's first hook. It keeps no copy of the module, so it cannot undo a change."""

    def __init__(self, loop: "Loop", phase: str) -> None:
        self._loop, self._phase, prefix = loop, phase, hooks.PREFIXES[phase]
        self._follows_hooks = bool(loop._hooks[f"{prefix}_start"] or loop._hooks[f"{prefix}_epoch_start"])
        self._weights = self._fingerprint()
        self._mark: Progress | None = None
        self._random: dict[str, Any] | None = None
        """The generators at the mark, if this epoch's batches can be fetched again."""
        self._in_use: set[str] | None = None
        """Those that its first step drew from. Reading all of them at each step would take 0.1 ms."""

    def module_changed(self) -> bool:
        return self._fingerprint() != self._weights

    def mark(self) -> None:
        """A failure from here, until the step is counted or `unmark`, comes back to here."""
        if self._random is None or (progress := self._loop.tracker._progress[self._phase]) == self._mark:
            return
        if self._in_use is None:
            self._in_use = randomness.drawn_since(self._random)
        for name in self._in_use:
            self._random[name] = randomness.READERS[name]()
        self._mark = progress

    def unmark(self) -> None:
        self._mark = None

    @contextlib.contextmanager
    def to_the_mark(self) -> Iterator[None]:
        """For the batches of an epoch under `fit` or `train`."""
        loop, phase, tracker = self._loop, self._phase, self._loop.tracker
        batches, feed = loop._batches[phase], loop._feeds[phase]
        cannot_fail = phase == "train" and type(batches) in (list, tuple)
        if cannot_fail or "train" not in loop._batches or not feed.can_replay(batches):
            yield
            return
        self._random = random = randomness.capture()
        self._mark, self._in_use = tracker[phase], None
        try:
            yield
        except BaseException:
            between_steps = feed.mid_epoch and tracker._step is None and not tracker._updating
            is_known = self._in_use is None or randomness.drawn_since(random) <= self._in_use
            if between_steps and self._mark == tracker[phase] and is_known and not self.module_changed():
                randomness.restore(random)
                loop._interruptions.whole = True
            raise

    @contextlib.contextmanager
    def to_the_start(self) -> Iterator[None]:
        """For `evaluate` and `predict`, which begin anew after a failure."""
        loop, phase, tracker = self._loop, self._phase, self._loop.tracker
        progress, random = tracker[phase], randomness.capture()
        try:
            yield
        except BaseException:
            if not (loop._interruptions.whole or tracker._updating or self.module_changed()):
                tracker._step, tracker._progress[phase] = None, progress
                tracker._restart_epoch(phase)
                loop._feeds[phase].close()
                loop.metrics._step_failed()
                loop.metrics._forget(phase)
                randomness.restore(random)
                loop._interruptions.whole = True
            raise

    def _fingerprint(self) -> list[Any]:
        """A hook that swaps in averaged weights may write through `.data`, which changes no version."""
        found: list[Any] = []
        module = self._loop.module
        for x in () if self._phase == "train" else (*module.parameters(), *module.buffers()):
            if nn.parameter.is_lazy(x):
                continue
            found.append((id(x), 0 if x.is_inference() else x._version))
            is_plain = type(x) in (torch.Tensor, nn.Parameter) and x.layout == torch.strided and not x.is_meta
            if self._follows_hooks and is_plain and x.is_floating_point() and x.element_size() > 1:
                found.append(repr(x.detach().sum(dtype=torch.promote_types(x.dtype, torch.float32)).item()))
        return found
