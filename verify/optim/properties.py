"""The properties of a step's values. A scenario is recorded once, and each of them judges the recording."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

from truestep.verify.bounds import Bounded, formats
from truestep.verify.core.errors import Violation
from truestep.verify.core.evidence import Evidence, real_name
from truestep.verify.optim.snapshots import Snapshot
from truestep.verify.optim.step_recorder import Checkpoint, StepRecorder
from truestep.verify.optim.subject import Subject
from truestep.verify.optim.transition import Transition
from truestep.verify.oracle import storage
from truestep.verify.scenario import Scenario


class Recording:
    """A subject's run through a scenario. With `checkpoints`, another optimizer can retake each step."""

    def __init__(self, subject: Subject, scenario: Scenario, *, checkpoints: bool = True) -> None:
        self.subject, self.scenario = subject, scenario
        self.recorder = StepRecorder(subject, scenario)
        self.before: list[Checkpoint] = []
        self.after: list[list[Snapshot]] = []
        self.steps: list[list[Transition]] = []
        for step in range(scenario.steps):
            self.recorder.set_up(step)
            if checkpoints:
                self.before.append(self.recorder.checkpoint())
            self.steps.append(self.recorder.step())
            self.after.append(self.recorder.latest)

    @property
    def moved(self) -> bool:
        return any(change.moved for changes in self.steps for change in changes)


def matches_oracle(recording: Recording, evidence: Evidence) -> None:
    """Every step, from the first, is within the oracle's bounds."""
    main_dtype = real_name(getattr(torch, recording.scenario.dtype))
    for changes in recording.steps:
        for change in changes:
            expected = change.expected(recording.subject)
            evidence.judge(
                change.after, expected, change.locate, "the oracle", record=change.dtype == main_dtype
            )
    evidence.moved += recording.moved


def matches_loop(recording: Recording, evidence: Evidence) -> None:
    """A back end takes the same step as the loop."""
    _retake(recording, dataclasses.replace(recording.subject, backend="loop"), evidence)


def matches_torch(recording: Recording, evidence: Evidence) -> None:
    """A back end takes the same step as torch.optim's loop, and each resumes from the other's checkpoints."""
    _retake(recording, dataclasses.replace(recording.subject, backend="loop", peer=True), evidence)


def stores_as_specified(recording: Recording, evidence: Evidence) -> None:
    """Every step is within its format's bound. It has the loop's very bits, also after a resume."""
    matches_oracle(recording, evidence)
    for change in (x for changes in recording.steps for x in changes):
        if change.options.get("state_format") == "8bit":
            _check_none_vanished(change, recording.subject)
    reference = dataclasses.replace(recording.subject, backend="loop")
    ours, theirs = recording.recorder, StepRecorder(reference, recording.scenario)
    for step, seen in enumerate(recording.after):
        theirs.set_up(step)
        if step == recording.scenario.steps - 1:
            before_last = theirs.checkpoint(through_file=True)
        theirs.step()
        _check_same_bits(seen, theirs, f"in step {step + 1}")
    if all(_is_encoded(ours, i) for i in range(len(ours.params))):
        ours.resume(before_last)
        ours.step()
        _check_same_bits(ours.latest, theirs, "after a resume from its checkpoint")


def _check_none_vanished(change: Transition, subject: Subject) -> None:
    for key, values in change.after.items():
        if key != "param" and not values.all():
            exact = change.unrounded(subject)[key]
            if (lost := np.flatnonzero(formats.kept_positive(exact) & (values == 0))).size:
                at = int(lost[0])
                raise Violation(
                    f"{key!r} of {change.locate(at)} is 0, where the oracle has {exact.value[at]:.3g} "
                    "and its block has no negative value"
                )


def _is_encoded(recorder: StepRecorder, index: int) -> bool:
    """Otherwise a back end may order its arithmetic as it likes."""
    dtype, options = recorder.dtype_of(index), recorder.options_of(index)
    has_state = len(recorder.latest[index].values) > 1
    forms = [storage.of_param(dtype, options), *[storage.of_state(dtype, options)] * has_state]
    return any(form.encoding != "nearest" for form in forms)


def _check_same_bits(seen: Sequence[Snapshot], reference: StepRecorder, when: str) -> None:
    for i, (ours, theirs) in enumerate(zip(seen, reference.latest, strict=True)):
        if _is_encoded(reference, i) and (key := ours.difference(theirs)):
            raise Violation(f"{key!r} of tensor {i} does not have the bits of {reference.subject} {when}")


def _retake(recording: Recording, reference: Subject, evidence: Evidence) -> None:
    """The reference takes each step from the subject's state before it.

    Then the subject goes back one step, by loading the reference's checkpoint, and takes that step again.
    """
    subject, scenario = recording.subject, recording.scenario
    ours, theirs = recording.recorder, StepRecorder(reference, scenario)
    for step, changes in enumerate(recording.steps):
        theirs.set_up(step)
        # A lone group starts on its own. Of several, torch's Adagrad ignores each one's initial value.
        if step or len(scenario.groups) > 1:
            theirs.resume(recording.before[step])
        if step == scenario.steps - 1:
            before_last = theirs.checkpoint(through_file=reference.peer)
        expected = theirs.step()
        _compare(changes, expected, subject, reference, evidence)
    ours.resume(before_last)
    _compare(ours.step(), expected, subject, reference, evidence)
    if reference.peer:
        theirs.resume(ours.checkpoint(through_file=True))
    evidence.moved += recording.moved


def _compare(
    changes: Sequence[Transition],
    expected: Sequence[Transition],
    subject: Subject,
    reference: Subject,
    evidence: Evidence,
) -> None:
    """Only the oracle's bounds are used here, and not its values."""
    if [list(x.members) for x in changes] != [list(x.members) for x in expected]:
        raise Violation(f"it does not keep the same state keys and step counts as {reference}")
    for change, theirs in zip(changes, expected, strict=True):
        own, other = change.expected(subject), theirs.expected(reference)
        values = {
            key: Bounded(value, own[key].error + other[key].error if key in own else 0 * value)
            for key, value in theirs.after.items()
        }
        evidence.judge(change.after, values, change.locate, str(reference))
