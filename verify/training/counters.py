"""A state machine drives the tracker beside a model that keeps a history and counts in it afterwards."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

import hypothesis
import torch
from hypothesis import stateful
from hypothesis import strategies as st

from truestep.impl.training import PhaseTracker
from truestep.verify.core import worker
from truestep.verify.core.errors import Violation, blaming
from truestep.verify.core.evidence import Evidence
from truestep.verify.core.hypothesis_runner import Failure, quiet_settings

Action = tuple[str, str]
_PHASES = ("train", "evaluate", "predict")
_ENTRY_POINTS = ("fit", *_PHASES)
_MARKS = ("finish", "leave")


class _Model:
    def __init__(self) -> None:
        self.entry_point, self.stepping = "fit", False
        self.inside: list[str] = []
        self.history: list[tuple[str, str]] = []

    def allows(self, verb: str, noun: str) -> bool:
        if verb == "enter":
            nests = (self.entry_point, self.inside, noun) == ("fit", ["train"], "evaluate")
            return not self.stepping and (nests or (not self.inside and noun in self.phases()))
        if verb in ("finish", "fail"):
            return self.stepping
        if verb == "begin" and self.inside and self.would_mix_evaluations():
            return False
        return verb in ("optimize", "resume") or (bool(self.inside) and not self.stepping)

    def would_mix_evaluations(self) -> bool:
        """One with steps and no end goes on only in its own block, or in the first after a resume."""
        if not self.counts("evaluate")[2]:
            return False
        if self.inside[-1] != "evaluate":
            return self.entry_point == "fit"
        marks = [x for x, where in self.history if x == "resume" or (where == "evaluate" and x in _MARKS)]
        return marks[-1] == "leave"

    def apply(self, verb: str, noun: str) -> None:
        if verb == "resume":
            self.history.append((verb, ""))
            self.entry_point, self.inside, self.stepping = noun, [], False
            return
        self.inside += [noun] * (verb == "enter")
        if self.inside:
            self.history.append((verb, self.inside[-1]))
            if (self.entry_point, self.inside[-1]) == ("fit", "evaluate") and verb in ("enter", "end_epoch"):
                self.history.append(("owes", verb))
        if verb == "leave":
            self.inside.pop()
        self.stepping = verb == "begin" or (self.stepping and verb == "optimize")

    def phases(self) -> list[str]:
        return ["train", "evaluate"] if self.entry_point == "fit" else [self.entry_point]

    def counts(self, phase: str) -> tuple[int, int, int]:
        marks = {"finish": "s", "end_epoch": "|"}
        tape = "".join(marks.get(verb, "") for verb, where in self.history if where == phase)
        return tape.count("|"), tape.count("s"), len(tape.split("|")[-1])

    def view(self) -> dict[str, Any]:
        epoch, steps = self.counts(self.phases()[0])[0], {x: self.counts(x)[1] for x in self.phases()}
        short = {"train": "train", "evaluate": "eval", "predict": "predict"}
        found = {
            "active_phase": self.inside[-1] if self.inside else None,
            "optimizer_steps": sum(verb == "optimize" for verb, _ in self.history),
            "evaluation_pending": [x for verb, x in self.history if verb == "owes"][-1:] == ["enter"],
            "entry_epoch": epoch,
            "entry_steps": steps,
            "checkpoint_name": f"epoch_{epoch}" + "".join(f"_{short[x]}_step_{n}" for x, n in steps.items()),
        }
        active = self.counts(self.inside[-1]) if self.inside else ()
        return found | dict(zip(("epoch", "step"), active, strict=False))


class _Pair:
    """The tracker and the model, which are given the same actions."""

    def __init__(self, evidence: Evidence) -> None:
        self.model, self._evidence = _Model(), evidence
        self._start(PhaseTracker("fit"))

    def apply(self, verb: str, noun: str) -> None:
        if self.model.allows(verb, noun):
            with blaming(f"{verb} {noun}".strip()):
                self._do(verb, noun)
            self.model.apply(verb, noun)
        elif verb in ("enter", "begin", "end_epoch"):
            with contextlib.suppress(RuntimeError, ValueError):
                self._do(verb, noun)
                raise Violation(f"{verb} {noun} was accepted in {self.model.inside or 'no phase'}")
        seen = {key: getattr(self._tracker, key) for key in self.model.view()}
        seen |= {phase: tuple(self._tracker[phase]) for phase in _PHASES}
        for key, right in (self.model.view() | {x: self.model.counts(x) for x in _PHASES}).items():
            self._evidence.judged += 1
            if seen[key] != right:
                actual = f"{key} is {seen[key]}"
                raise Violation(
                    f"after {verb} {noun}, {actual}, where the model has {right}", str(right), actual
                )

    def _start(self, tracker: PhaseTracker) -> None:
        self._tracker, self._optimizer = tracker, torch.optim.SGD([torch.zeros(1)])
        self._blocks: list[Any] = []
        tracker.watch(self._optimizer)

    def _do(self, verb: str, noun: str) -> None:
        tracker = self._tracker
        if verb in ("enter", "begin"):
            (block := tracker.in_phase(noun) if verb == "enter" else tracker.in_step()).__enter__()
            self._blocks.append(block)
        elif verb in ("leave", "finish"):
            self._blocks.pop().__exit__(None, None, None)
        elif verb == "fail":
            self._blocks.pop().__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)
        elif verb == "resume":
            saved = json.dumps(tracker.state_dict())
            self._start(PhaseTracker(noun))
            self._tracker.load_state_dict(json.loads(saved))
        else:
            tracker.end_epoch() if verb == "end_epoch" else self._optimizer.step()


def follows_the_model(actions: Sequence[Action], evidence: Evidence) -> None:
    pair = _Pair(evidence)
    for action in actions:
        pair.apply(*action)


def search(evidence: Evidence, examples: int, seed: str) -> Failure[list[Action]] | None:
    """The fewest actions found after which the tracker differs from the model."""
    failures: list[Failure[list[Action]]] = []

    class Machine(stateful.RuleBasedStateMachine):
        def __init__(self) -> None:
            super().__init__()
            self.pair, self.actions = _Pair(evidence), list[Action]()

        @stateful.rule(data=st.data())
        def do_what_is_allowed(self, data: st.DataObject) -> None:
            verbs = ("begin", "finish", "end_epoch", "optimize", "fail", "leave")
            actions = [*(("enter", x) for x in _PHASES), *((verb, "") for verb in verbs)]
            self.do(*data.draw(st.sampled_from([x for x in actions if self.pair.model.allows(*x)])))

        @stateful.rule(count=st.integers(1, 3))
        def take_steps(self, count: int) -> None:
            for verb in ("begin", "finish") * count:
                self.do(verb, "")

        @stateful.rule(phase=st.sampled_from(_PHASES))
        def enter(self, phase: str) -> None:
            self.do("enter", phase)

        @stateful.rule()
        def end_epoch(self) -> None:
            self.do("end_epoch", "")

        @stateful.rule(entry_point=st.none() | st.sampled_from(_ENTRY_POINTS))
        def interrupt_and_resume(self, entry_point: str | None) -> None:
            """With no new entry point, it goes back into the phases that it was in."""
            inside = self.pair.model.inside
            self.do("resume", entry_point or self.pair.model.entry_point)
            for phase in () if entry_point else inside:
                self.do("enter", phase)

        def do(self, verb: str, noun: str) -> None:
            self.actions.append((verb, noun))
            try:
                self.pair.apply(verb, noun)
            except Violation as violation:
                failures.append(Failure(self.actions, violation))
                raise

        def teardown(self) -> None:
            worker.still_alive()
            evidence.examples += 1
            evidence.moved += any(self.pair.model.counts(phase)[1] for phase in _PHASES)

    settings = hypothesis.settings(quiet_settings(), max_examples=examples, stateful_step_count=40)
    with contextlib.suppress(Violation):
        stateful.run_state_machine_as_test(hypothesis.seed(seed)(Machine), settings=settings)
    return min(failures, key=lambda failure: len(failure.example), default=None)
