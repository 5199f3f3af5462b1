"""Checks the step that keeps its numbers on the device, and on a GPU its replays from a CUDA graph."""

from collections.abc import Callable

import torch

from truestep.verify.core.errors import blaming
from truestep.verify.core.evidence import Evidence
from truestep.verify.optim.step_recorder import StepRecorder
from truestep.verify.optim.subject import Subject
from truestep.verify.scenario import Scenario

_WARM_UP = 2


def replays(subject: Subject, scenario: Scenario, evidence: Evidence) -> None:
    """Each step is the oracle's, while the count, the learning rate and the gradients change in place."""
    recorder = StepRecorder(subject, scenario)
    for group in recorder.optimizer.param_groups:
        group.update(capturable=True, lr=group["lr"].to(subject.device))
    take, moved = None, False
    for step in range(scenario.steps):
        recorder.set_up(step)
        if step == _WARM_UP and subject.device != "cpu":
            take = _captured(recorder)
        for change in recorder.step(take):
            evidence.judge(change.after, change.expected(subject), change.locate, "the oracle")
            moved |= change.moved
    evidence.moved += moved


def _captured(recorder: StepRecorder) -> Callable[[], None]:
    device = recorder.subject.device
    with blaming(f"capturing a step of {recorder.subject}"), torch.cuda.device(device):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(device)):
            recorder.optimizer.step()

    def replay() -> None:
        graph.replay()
        torch.autograd.graph.increment_version(recorder.params)  # No graph does that.

    return replay
