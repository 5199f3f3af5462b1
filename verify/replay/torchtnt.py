"""torchtnt's recorded runs, hook by hook, with `truestep.impl.training.Loop`."""

import contextlib
import functools
import inspect
import itertools
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from truestep.impl.training import Loop, Module, hooks
from truestep.impl.training.loop import PredictedAlready
from truestep.verify.core.errors import Violation
from truestep.verify.replay.recorded import Malformed

_PHASES = {"train": "train", "eval": "evaluate", "predict": "predict"}
_LOADERS = {"fit": 2, "train": 1, "evaluate": 1, "predict": 1}
_MOST_EVENTS = 100_000


class _Upstream(Struct):
    error: str | None = None
    events: list[list[Any]] | None = None
    final: dict[str, list[int]] | None = None
    last_checkpoint_name: str | UnsetType | None = UNSET


class Recorded(Struct):
    entry_point: Literal["fit", "train", "evaluate", "predict"]
    batches: list[Annotated[int, Meta(ge=0)]]
    args: dict[str, int | None]
    upstream: _Upstream
    event_columns: list[str]
    """The file's, for all its cases."""
    resume: dict[Literal["train", "eval", "predict"], tuple[int, int, int]] | None = None
    eval_pending: bool | None = None
    calls: int | None = None
    stop_after_train_step: int | None = None


class _Idle(Module):
    def training_step(self, batch: int, batch_idx: int) -> None:
        pass

    validation_step = predict_step = training_step


class _Recorder:
    def __init__(self, stop_after: int | None) -> None:
        self.events: list[dict[str, Any]] = []
        self.checkpoint_name: str | None = None
        self._stop_after = stop_after
        for name in hooks.NAMES:
            setattr(self, name, functools.partial(self._record, name.removeprefix("on_")))

    def _record(self, hook: str, loop: Loop) -> None:
        tracker = loop.tracker
        if len(self.events) > _MOST_EVENTS:
            raise Violation(f"the run has not ended after {_MOST_EVENTS:,} hooks")
        self.checkpoint_name = tracker.checkpoint_name
        self.events.append(
            {
                "hook": hook,
                "active_phase": str(tracker.active_phase).upper(),
                "epoch": tracker.entry_epoch,
                "steps": {phase.upper(): steps for phase, steps in tracker.entry_steps.items()},
                **_counters(loop),
                "batch": loop.batch if hook.endswith("step_end") else None,
            }
        )
        if hook == "train_step_end" and tracker.step == self._stop_after:
            loop.stop()


def replay(case: Recorded, device: str) -> list[str]:
    recorded, recorder = case.upstream, _Recorder(case.stop_after_train_step)
    loop = Loop(_Idle(), callbacks=[recorder], progress_bar=False)
    call = _call(loop, case)
    try:
        with contextlib.suppress(PredictedAlready):  # torchtnt does nothing, and does not say so.
            for _ in range(case.calls or 1):
                call()
    except Exception as error:
        if type(error).__name__ != recorded.error:
            raise
        return []
    if recorded.error:
        raise Violation(f"it raised nothing, where {recorded.error} is recorded")
    if recorded.events is None or recorded.final is None or recorded.final.keys() != _PHASES.keys():
        raise Malformed("it has no `error`, and lacks `events` or a phase's `final` counts")
    if recorded.last_checkpoint_name is UNSET:
        raise Malformed("`last_checkpoint_name` is missing")
    if any(len(row) != len(case.event_columns) for row in recorded.events):
        raise Malformed("a row of `events` does not have one value for each of `event_columns`")
    if missing := [key for event in recorder.events for key in event if key not in case.event_columns]:
        raise Malformed(f"`event_columns` lacks {missing[0]!r}")
    events = [dict(zip(case.event_columns, row, strict=True)) for row in recorded.events]
    for number, (ours, theirs) in enumerate(itertools.zip_longest(recorder.events, events)):
        if ours is None or theirs is None:
            actual, expected = (x["hook"] if x else "none" for x in (ours, theirs))
            raise Violation(f"hook {number} is {actual}, where {expected} is recorded")
        for key, value in ours.items():
            _require(f"{key!r} at hook {number}, {ours['hook']},", value, theirs[key])
    for key, value in _counters(loop).items():
        _require(f"the last count of {key}", value, recorded.final[key])
    _require("the last checkpoint name", recorder.checkpoint_name, recorded.last_checkpoint_name)
    return []


def _call(loop: Loop, case: Recorded) -> Any:
    if len(case.batches) != (count := _LOADERS[case.entry_point]):
        raise Malformed(f"`batches` is not a list of {count} lengths")
    method = getattr(loop, case.entry_point)
    if unknown := sorted(case.args.keys() - inspect.signature(method).parameters.keys()):
        raise Malformed(f"{case.entry_point} has no argument {unknown[0]!r}")
    state = loop.tracker.state_dict()
    state["evaluation_pending"] = bool(case.eval_pending)
    state["progress"] |= {_PHASES[phase]: list(counts) for phase, counts in (case.resume or {}).items()}
    try:
        loop.tracker.load_state_dict(state)
    except ValueError as error:
        raise Malformed(f"`resume` is not valid: {error}") from None
    return functools.partial(method, *map(range, case.batches), **case.args)


def _counters(loop: Loop) -> dict[str, list[int]]:
    return {key: list(loop.tracker[phase]) for key, phase in _PHASES.items()}


def _require(what: str, ours: Any, theirs: Any) -> None:
    if ours != theirs:
        raise Violation(f"{what} is {ours}, where {theirs} is recorded")
