"""The properties of a step's values. Each raises a Violation, or adds to the evidence."""

import dataclasses

import torch

from truestep.verify.bounds import Bounded
from truestep.verify.core.errors import Violation
from truestep.verify.core.evidence import Evidence, real_name
from truestep.verify.optim.step_recorder import Trial
from truestep.verify.optim.subject import Subject
from truestep.verify.scenario import Scenario


def matches_oracle(subject: Subject, scenario: Scenario, evidence: Evidence) -> None:
    """Every step, from the first, is within the oracle's bounds."""
    trial = Trial(subject, scenario)
    main_dtype = real_name(getattr(torch, scenario.dtype))
    moved = False
    for step in range(scenario.steps):
        trial.set_up(step)
        for change in trial.step():
            expected = change.expected(subject)
            evidence.judge(
                change.after, expected, change.locate, "the oracle", record=change.dtype == main_dtype
            )
            moved |= change.moved
    evidence.moved += moved


def matches_loop(subject: Subject, scenario: Scenario, evidence: Evidence) -> None:
    """A back end takes the same step as the loop."""
    _agree(subject, dataclasses.replace(subject, backend="loop"), scenario, evidence)


def matches_torch(subject: Subject, scenario: Scenario, evidence: Evidence) -> None:
    """A back end takes the same step as torch.optim's loop, and each resumes from the other's checkpoints."""
    _agree(subject, dataclasses.replace(subject, backend="loop", peer=True), scenario, evidence)


def _agree(subject: Subject, witness: Subject, scenario: Scenario, evidence: Evidence) -> None:
    """Before each step one of the two, in turn, resumes from the other, so both start from equal state.

    Only the oracle's bounds are used here, and not its values.
    """
    ours, theirs = Trial(subject, scenario), Trial(witness, scenario)
    moved = False
    for step in range(scenario.steps):
        ours.set_up(step)
        theirs.set_up(step)
        receiver, giver = (ours, theirs) if step % 2 else (theirs, ours)
        # A lone group starts on its own. Of several, torch's Adagrad ignores each one's initial value.
        if step or len(scenario.groups) > 1:
            receiver.resume_from(giver)
        changes, references = ours.step(), theirs.step()
        if [list(x.members) for x in changes] != [list(x.members) for x in references]:
            raise Violation(f"it does not keep the same state keys and step counts as {witness}")
        for change, reference in zip(changes, references, strict=True):
            own = change.expected(subject)
            other = own if witness.rounding == subject.rounding else reference.expected(witness)
            expected = {
                key: Bounded(value, own[key].error + other[key].error if key in own else 0 * value)
                for key, value in reference.after.items()
            }
            evidence.judge(change.after, expected, change.locate, str(witness))
            moved |= change.moved
    evidence.moved += moved
