"""torchtnt's recorded runs, hook by hook, with `truestep.impl.training.Loop`."""

import functools
import inspect
import itertools
import warnings
from typing import Any

from truestep.impl.training import Loop, Module, hooks
from truestep.verify.core.errors import Violation
from truestep.verify.replay.recorded import Cases, Fields, Malformed

_PHASES = {"train": "train", "eval": "evaluate", "predict": "predict"}
_LOADERS = {"fit": 2, "train": 1, "evaluate": 1, "predict": 1}
_MOST_EVENTS = 100_000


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


def cases(file: Fields, device: str) -> Cases:
    for case in file["cases"]:
        yield str(case["name"]), functools.partial(_replay, file, case)


def _replay(file: Fields, case: Fields) -> None:
    recorded, recorder = case.object("upstream"), _Recorder(_optional(case, "stop_after_train_step"))
    loop = Loop(_Idle(), callbacks=[recorder], progress_bar=False)
    call = _call(loop, case)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This loop has predicted")
            for _ in range(_optional(case, "calls") or 1):
                call()
    except Exception as error:
        if type(error).__name__ != recorded.get("error"):
            raise
        return
    if recorded.get("error"):
        raise Violation(f"it raised nothing, where {recorded['error']} is recorded")
    for number, (ours, theirs) in enumerate(itertools.zip_longest(recorder.events, _events(file, recorded))):
        if ours is None or theirs is None:
            found, right = (x["hook"] if x else "none" for x in (ours, theirs))
            raise Violation(f"hook {number} is {found}, where {right} is recorded")
        for key, value in ours.items():
            _require(f"{key!r} at hook {number}, {ours['hook']},", value, theirs[key])
    for key, value in _counters(loop).items():
        _require(f"the last count of {key}", value, recorded.object("final")[key])
    _require("the last checkpoint name", recorder.checkpoint_name, recorded["last_checkpoint_name"])


def _call(loop: Loop, case: Fields) -> Any:
    count, lengths, limits = (
        case.choice("entry_point", _LOADERS),
        case.numbers("batches"),
        case.object("args"),
    )
    if lengths.shape != (count,) or (lengths % 1).any():
        raise Malformed(f"'batches' is not a list of {count} lengths")
    method = getattr(loop, case["entry_point"])
    for key in limits:
        if key not in inspect.signature(method).parameters:
            raise Malformed(f"{case['entry_point']} has no argument {key!r}")
        limits.whole(key, may_be_null=True)
    state = loop.tracker.state_dict()
    state["evaluation_pending"] = bool(case.get("eval_pending"))
    resumed = case.object("resume") if case.get("resume") else {}
    try:
        state["progress"] |= {_PHASES[phase]: counts for phase, counts in resumed.items()}
        loop.tracker.load_state_dict(state)
    except (KeyError, ValueError):
        raise Malformed("'resume' does not have three counts for each of train, eval or predict") from None
    return functools.partial(method, *(range(int(x)) for x in lengths), **limits)


def _events(file: Fields, recorded: Fields) -> list[Fields]:
    try:
        return [Fields(zip(file["event_columns"], row, strict=True)) for row in recorded["events"]]
    except (TypeError, ValueError):
        raise Malformed("'events' is not a list of rows with a value for each of 'event_columns'") from None


def _counters(loop: Loop) -> dict[str, list[int]]:
    return {key: list(loop.tracker[phase]) for key, phase in _PHASES.items()}


def _optional(case: Fields, key: str) -> int | None:
    return case.whole(key, may_be_null=True) if key in case else None


def _require(what: str, ours: Any, theirs: Any) -> None:
    if ours != theirs:
        raise Violation(f"{what} is {ours}, where {theirs} is recorded")
