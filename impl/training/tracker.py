"""Which phase, epoch and step a run is in, and where its time goes."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch.optim import Optimizer

from truestep.impl import arguments
from truestep.impl.training import validation
from truestep.impl.training.sections import OTHER, Sections, Timed
from truestep.impl.training.stopwatch import stopwatch_for
from truestep.impl.training.watcher import Watcher

FORMAT = 1
PHASES = ("train", "evaluate", "predict")
SECTIONS = ("data", "forward", "backward", "optimizer", OTHER)
_ENTRY_POINTS = {"fit": ("train", "evaluate"), **{phase: (phase,) for phase in PHASES}}
Batch = TypeVar("Batch")


class Progress(NamedTuple):
    """What a phase has completed. A step is a batch."""

    epochs: int = 0
    steps: int = 0
    steps_in_epoch: int = 0


class Listener(Protocol):
    def _step_ended(self, phase: str) -> None: ...
    def _step_failed(self) -> None: ...
    def _epoch_ended(self, phase: str) -> None: ...


class PhaseTracker:
    """Counts and times the phases of any loop. On a CUDA `device`, the times are the device's."""

    # These defaults also serve a tracker that was pickled without them.
    _unended: str | None = None
    """Why an evaluation is open: it has "logged" between steps, its block was "left", or it was "loaded"."""
    _updating = 0
    """Above 0 while the counters and the logs are out of step, and for good if Ctrl-C struck then."""

    def __init__(self, entry_point: str = "fit", *, device: torch.device | str | None = None) -> None:
        self.optimizer_steps = 0
        self.evaluation_pending = False
        """Whether `fit` owes an evaluation that has not reached its end."""
        self._progress = dict.fromkeys(PHASES, Progress())
        self._phases: list[str] = []
        self._step: _Step | None = None
        self._sections = Sections(stopwatch_for(device))
        self._listeners: list[Listener] = []
        self._watched: set[Optimizer] = set()
        self.entry_point = entry_point

    def __getitem__(self, phase: str) -> Progress:
        return self._progress[arguments.one_of("The phase", phase, PHASES)]

    def __repr__(self) -> str:
        return (
            f"PhaseTracker({self.entry_point}, in {self.active_phase or 'no phase'}, {self.checkpoint_name})"
        )

    @property
    def entry_point(self) -> str:
        return self._entry_point

    @entry_point.setter
    def entry_point(self, name: str) -> None:
        if self._phases:
            raise RuntimeError(f"The entry point cannot change while {self._phases[-1]} is active.")
        self._entry_point = str.__str__(arguments.one_of("The entry point", name, _ENTRY_POINTS))

    @property
    def active_phase(self) -> str | None:
        return self._phases[-1] if self._phases else None

    @property
    def step(self) -> int:
        """The steps that the active phase has completed, which is the number of the one in progress."""
        return self._progress[self._active("`step`")].steps

    @property
    def epoch(self) -> int:
        return self._progress[self._active("`epoch`")].epochs

    @property
    def entry_epoch(self) -> int:
        """torchtnt's epoch, which under `fit` is that of training even during an evaluation."""
        return self._progress[_ENTRY_POINTS[self._entry_point][0]].epochs

    @property
    def entry_steps(self) -> dict[str, int]:
        """torchtnt's step mapping: the steps of each phase that the entry point has."""
        return {phase: self._progress[phase].steps for phase in _ENTRY_POINTS[self._entry_point]}

    @property
    def checkpoint_name(self) -> str:
        steps = (f"{phase.replace('evaluate', 'eval')}_step_{n}" for phase, n in self.entry_steps.items())
        return "_".join([f"epoch_{self.entry_epoch}", *steps])

    @contextlib.contextmanager
    def in_phase(self, phase: str) -> Iterator[None]:
        """Under `fit`, an evaluation may lie inside training, between two steps."""
        arguments.one_of(f"A phase of {self._entry_point}", phase, _ENTRY_POINTS[self._entry_point])
        phase = str.__str__(phase)
        self._between_steps(f"Entering {phase}")
        if self._phases and [*self._phases, phase] != ["train", "evaluate"]:
            raise RuntimeError(f"{phase} cannot be entered while {self._phases[-1]} is active.")
        self.evaluation_pending |= (self._entry_point, phase) == ("fit", "evaluate")
        self._phases.append(phase)
        try:
            with Timed(self._sections, phase, OTHER):
                yield
        finally:
            self._phases.pop()
            if phase == "evaluate" and (self._unended or self._progress[phase].steps_in_epoch):
                self._unended = "left"

    def in_step(self, batch: Any = None) -> AbstractContextManager[object]:
        """The step counts when the block ends without an exception. `batch` gives metrics their weight."""
        if self._unended:
            self._check_ended()
        return _Step(self, batch)

    def end_epoch(self) -> None:
        self._updating += 1
        try:
            self._close_epoch(self._count_epoch())
        except Exception:
            self._updating -= 1
            raise
        self._updating -= 1

    def timed(self, section: str) -> AbstractContextManager[None]:
        """The block's time goes to `section` of the active phase, less that of any section inside it."""
        if type(section) is not str:
            section = validation.name("A section's name", section)
        return Timed(self._sections, self._active("Timing"), section)

    def fetching(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The same batches, with the wait for each timed as "data"."""
        with self.timed("data"):
            iterator = iter(batches)
        while True:
            with self.timed("data"):
                try:
                    batch = next(iterator)
                except StopIteration:
                    return
            yield batch

    def watch(self, optimizer: Optimizer) -> Callable[[], None]:
        """Count and time its steps inside any phase. Returns a function that stops this."""
        if optimizer in self._watched:
            return lambda: None
        watcher = Watcher(self)
        handles = (
            optimizer.register_step_pre_hook(watcher.before),
            optimizer.register_step_post_hook(watcher.after),
        )
        self._watched, watcher.active = self._watched | {optimizer}, True

        def stop() -> None:
            if watcher.active:
                self._watched, watcher.active = self._watched - {optimizer}, False
            for handle in handles:
                handle.remove()

        return stop

    def timings(self, *, wait: bool = True) -> dict[str, dict[str, float]]:
        """Seconds by phase and section. Without `wait`, what a device has not finished is left for later."""
        found: dict[str, dict[str, float]] = {}
        for (phase, section), seconds in self._sections.stopwatch.read(wait=wait).items():
            found.setdefault(phase, dict.fromkeys(SECTIONS, 0.0))[section] = seconds
        return found

    def state_dict(self) -> dict[str, Any]:
        """Plain data. A step in progress is not in it, and neither is the entry point."""
        self._check_whole()
        return {
            "format": FORMAT,
            "progress": {phase: list(progress) for phase, progress in self._progress.items()},
            "optimizer_steps": self.optimizer_steps,
            "evaluation_pending": bool(self.evaluation_pending),
            "seconds": self.timings(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._between_steps("Loading")
        keys = ("progress", "optimizer_steps", "evaluation_pending", "seconds")
        validation.check_saved("state of a PhaseTracker", state, keys, FORMAT)
        try:
            progress = {
                phase: Progress._make(
                    arguments.whole(f"a count of {phase}", x) for x in state["progress"][phase]
                )
                for phase in PHASES
            }
            optimizer_steps = arguments.whole("optimizer_steps", state["optimizer_steps"])
            seconds = {
                (str.__str__(phase), str.__str__(key)): float(x)
                for phase, own in state["seconds"].items()
                for key, x in own.items()
            }
            if not isinstance(state["evaluation_pending"], bool):
                raise TypeError("evaluation_pending must be true or false.")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"The state of the PhaseTracker is damaged: {error}") from None
        self._progress, self.optimizer_steps = progress, optimizer_steps
        self.evaluation_pending = state["evaluation_pending"]
        self._unended, self._updating = "loaded" if progress["evaluate"].steps_in_epoch else None, 0
        self.timings()
        self._sections.stopwatch.seconds.clear()
        self._sections.stopwatch.seconds.update(seconds)

    def _time_on(self, device: torch.device | None) -> None:
        seconds = self._sections.stopwatch.read(wait=True)
        self._sections.stopwatch = stopwatch_for(device)
        self._sections.stopwatch.seconds.update(seconds)

    def _restart_epoch(self, phase: str) -> None:
        self._progress[phase] = self._progress[phase]._replace(steps_in_epoch=0)
        if phase == "evaluate":
            self._unended = None

    def _check_ended(self) -> None:
        """Raise if what comes next would be mixed into an evaluation that lacks its `end_epoch`."""
        trains = (self._entry_point, self.active_phase) == ("fit", "train")
        if trains or (self.active_phase, self._unended) == ("evaluate", "left"):
            raise RuntimeError(
                "The last evaluation has not ended, so the next one would be mixed into it. Call "
                "tracker.end_epoch() inside the evaluate phase, also after a break or an exception."
            )

    def _check_whole(self) -> None:
        if self._updating:
            raise RuntimeError(
                "An interruption struck while a step or an epoch was being recorded, so the state holds only "
                "part of it. Go on from an earlier state, with load_state_dict."
            )

    def _active(self, what: str) -> str:
        if not self._phases:
            raise RuntimeError(f"{what} needs an active phase. Put it inside `with tracker.in_phase(...)`.")
        return self._phases[-1]

    def _between_steps(self, what: str) -> None:
        if self._step is not None:
            raise RuntimeError(f"{what} must wait for the end of the {self._phases[-1]} step in progress.")

    def _count_epoch(self) -> str:
        phase = self._active("Ending an epoch")
        self._between_steps("Ending an epoch")
        epochs, steps, _ = self._progress[phase]
        self._progress[phase] = Progress(epochs + 1, steps, 0)
        if phase == "evaluate":
            self._unended = None
        if (self._entry_point, phase) == ("fit", "evaluate"):
            self.evaluation_pending = False
        return phase

    def _close_epoch(self, phase: str) -> None:
        for listener in self._listeners:
            listener._epoch_ended(phase)


class _Step:
    __slots__ = ("_counted", "_tracker", "batch", "number", "phase", "size")

    def __init__(self, tracker: PhaseTracker, batch: Any) -> None:
        self._tracker, self.batch, self._counted = tracker, batch, False
        self.size: int | None = None

    def __enter__(self) -> None:
        tracker = self._tracker
        self.phase = tracker._active("A step")
        if tracker._step is not None:
            tracker._between_steps("Another step")
        self.number, tracker._step = tracker._progress[self.phase].steps, self

    def count(self) -> None:
        """The loop counts before its step-end hooks, which may still log into the step's row."""
        if not self._counted:
            epochs, steps, in_epoch = self._tracker._progress[self.phase]
            self._tracker._progress[self.phase] = Progress(epochs, steps + 1, in_epoch + 1)
            self._counted = True

    def __exit__(self, kind: object, *_: object) -> None:
        tracker = self._tracker
        tracker._updating += 1
        tracker._step = None
        try:
            if kind is None:
                self.count()
            for listener in tracker._listeners:
                listener._step_ended(self.phase) if self._counted else listener._step_failed()
        except Exception:  # Such as a full disk, which leaves the counters and the sums whole.
            tracker._updating -= 1
            raise
        tracker._updating -= 1
