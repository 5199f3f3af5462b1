import pytest
import torch

from truestep.impl import optim
from truestep.impl.training import PhaseTracker, stopwatch


@pytest.fixture
def clock(monkeypatch):
    """Moves only when it is called with some seconds."""
    now = [0.0]
    monkeypatch.setattr(stopwatch, "perf_counter", lambda: now[0])
    return lambda seconds: now.append(now.pop() + seconds)


def steps(tracker, count):
    for _ in range(count):
        with tracker.in_step():
            pass


def test_the_step_is_the_active_phases_and_the_entry_view_is_torchtnts():
    tracker = PhaseTracker("fit")
    with tracker.in_phase("train"):
        steps(tracker, 4)
        tracker.end_epoch()
        steps(tracker, 3)
        with tracker.in_phase("evaluate"):
            steps(tracker, 2)
            assert (tracker.active_phase, tracker.epoch, tracker.step) == ("evaluate", 0, 2)
            assert (tracker.entry_epoch, tracker.entry_steps) == (1, {"train": 7, "evaluate": 2})
            assert tracker.checkpoint_name == "epoch_1_train_step_7_eval_step_2"
        assert (tracker.epoch, tracker.step, tracker["train"].steps_in_epoch) == (1, 7, 3)


def test_every_moment_goes_to_one_section_of_one_phase(clock):
    class Slow(torch.optim.SGD):
        def step(self, closure):
            clock(1)
            super().step(closure)

    def batches():
        clock(2)
        yield None

    def closure():
        clock(4)
        with tracker.timed("backward"):
            clock(8)

    tracker = PhaseTracker()
    torch.optim.SGD([torch.zeros(1)])  # Its step now runs the hooks too.
    tracker.watch(optimizer := Slow([torch.zeros(1)]))
    with tracker.in_phase("train"):
        for _ in tracker.fetching(batches()):
            optimizer.step(closure)
            clock(16)
        with tracker.in_phase("evaluate"), tracker.timed("decoding"):
            clock(32)
    clock(64)
    found = tracker.timings()
    assert found["train"] == {"data": 2, "forward": 4, "backward": 8, "optimizer": 1, "other": 16}
    assert (sum(found["evaluate"].values()), found["evaluate"]["decoding"]) == (32, 32)
    assert tracker.optimizer_steps == 1
    (resumed := PhaseTracker()).load_state_dict(tracker.state_dict())
    assert resumed.timings() == found


@pytest.mark.parametrize("make", [torch.optim.AdamW, lambda params: optim.AdamW(params, fused=True)])
def test_only_steps_that_succeed_while_watched_are_counted(make, param):
    tracker, optimizer = PhaseTracker(), make([param()])
    stop = tracker.watch(optimizer)
    tracker.watch(optimizer)
    with tracker.in_phase("train"):
        with pytest.raises(ZeroDivisionError):
            optimizer.step(lambda: 1 / 0)
        optimizer.step()
        optimizer.step()
        stop()
        optimizer.step()
    assert (tracker.optimizer_steps, tracker["train"].steps) == (2, 0)


def test_sections_show_in_a_profile(param):
    tracker = PhaseTracker()
    tracker.watch(optimizer := torch.optim.SGD([param()]))
    with torch.profiler.profile() as profile, tracker.in_phase("train"):
        for _ in tracker.fetching([0]):
            with tracker.timed("forward"):
                torch.ones(2).tanh()
            optimizer.step()
    events = {event.name: event for event in profile.events()}
    assert {"train", "train/data", "train/forward", "train/optimizer"} <= events.keys()
    assert events["aten::tanh"].cpu_parent.name == "train/forward"


def test_a_device_is_timed_by_events_and_waited_for_only_on_request(monkeypatch):
    """On a stand-in for CUDA, whose events are a millisecond apart."""
    recorded, reached = [], [0]

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self, stream):
            recorded.append(self)
            self.place = len(recorded)

        def query(self):
            return self.place <= reached[0]

        def synchronize(self):
            reached[0] = max(reached[0], self.place)

        def elapsed_time(self, end):
            assert end.query()
            return end.place - self.place

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: device)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    tracker = PhaseTracker(device="cuda:0")
    with tracker.in_phase("train"):
        for _ in range(3):
            with tracker.in_step(), tracker.timed("forward"):
                pass
    assert (tracker.timings(wait=False), reached) == ({}, [0])
    reached[0] = 3
    assert tracker.timings(wait=False)["train"]["forward"] == 0.001
    assert tracker.timings()["train"]["forward"] == pytest.approx(0.003)


@pytest.mark.parametrize(
    ("misuse", "said"),
    [
        (lambda t: steps(t, 1), "A step needs an active phase"),
        (lambda t: t.end_epoch(), "Ending an epoch needs an active phase"),
        (lambda t: t.step, "`step` needs an active phase"),
        (lambda t: t.timed("forward"), "Timing needs"),
        (lambda t: t.in_phase("predict").__enter__(), "A phase of fit must be one of 'train', 'evaluate'"),
        (lambda t: t["eval"], "not 'eval'"),
        (lambda t: PhaseTracker("test"), "The entry point must be"),
        (lambda t: t.load_state_dict({}), "not a state of a PhaseTracker"),
        (lambda t: t.load_state_dict(t.state_dict() | {"format": 2}), "Upgrade"),
        (lambda t: t.load_state_dict(t.state_dict() | {"optimizer_steps": -1}), "damaged: optimizer_steps"),
        (lambda t: t.load_state_dict(t.state_dict() | {"progress": {"train": [1, 1, 1]}}), "damaged"),
    ],
)
def test_misuse_is_named_and_changes_nothing(misuse, said):
    tracker = PhaseTracker()
    with pytest.raises((RuntimeError, ValueError), match=said):
        misuse(tracker)
    assert tracker.state_dict() == PhaseTracker().state_dict()
