"""What a checkpoint can hold, and what a full disk does to the files."""

import contextlib
import enum
import errno
import resource
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch

from truestep.impl.training import Checkpoint, Loop, MetricLog, Module, PhaseTracker, randomness


class Name(enum.StrEnum):
    LOSS, TRAIN = "loss", "train"


class Mode(enum.Enum):
    LOWEST = 1


class Loud(str):
    def __str__(self):
        return "something else"


class Named(Module):
    """Its batches are the names to log."""

    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.ones(10_000))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([self.w], np.float32(0.1).item())
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 7))]

    def training_step(self, name, batch_idx):
        with self.loop.tracker.timed(name):
            self.manual_backward(self.w.sum())
        self.optimizers().step()
        self.lr_schedulers().step()
        self.log(name, np.float32(batch_idx), on_epoch=np.True_, batch_size=np.int8(2), prog_bar=True)


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, state):
        self.state = state["state"]


def new_loop(folder, *callbacks):
    return Loop(Named(), callbacks=callbacks, metrics_path=folder / "metrics.csv", log_every_n_steps=1)


@pytest.mark.parametrize(
    "name", [Name.LOSS, np.array(["cat"])[0], Loud("loss"), '=é,"x" ', "n" * 100_000], ids=len
)
def test_any_name_that_is_accepted_resumes_with_a_numpy_schedule(name, tmp_path):
    (whole := new_loop(tmp_path / "whole")).train([str.__str__(name)] * 2, max_epochs=2)
    new_loop(tmp_path, Checkpoint(path := tmp_path / "last.pt")).train([name] * 2, max_epochs=1)
    assert torch.load(path, weights_only=True)["format"] == 2
    (resumed := new_loop(tmp_path)).load(path)
    resumed.train([name] * 2, max_epochs=2)
    assert (tmp_path / "metrics.csv").read_bytes() == (tmp_path / "whole/metrics.csv").read_bytes()
    assert torch.equal(resumed.module.w, whole.module.w)


def test_a_trackers_state_is_plain_whatever_named_its_phases_and_sections(tmp_path):
    metrics = MetricLog(tracker := PhaseTracker(Name.TRAIN))
    with tracker.in_phase(Name.TRAIN), tracker.in_step(), tracker.timed(np.str_("\ud800\n")):
        metrics.log("x", 1)
    tracker.evaluation_pending = np.False_
    torch.save(saved := [tracker.state_dict(), metrics.state_dict()], tmp_path / "own.pt")
    assert torch.load(tmp_path / "own.pt", weights_only=True) == saved


@pytest.mark.parametrize(
    "state",
    [
        [np.float32(0.1), np.float64(0.1), np.int8(-3), np.True_, np.str_("a"), np.datetime64("2020-01-01")],
        [np.arange(6.0).reshape(2, 3).T, np.zeros((0, 2), np.uint8), np.array(1.5)],
        {Name.LOSS: Mode.LOWEST, np.int64(1): {Name.LOSS}, (1, Mode.LOWEST): frozenset([2])},
        [Path("best.pt"), deque([np.float16(1)], 3), defaultdict(list, a=[1]), b"", b"\xff", "\ud800"],
        np.random.default_rng(0).bit_generator.state,
    ],
)
def test_a_callbacks_state_comes_back_with_its_types(state, tmp_path):
    Loop(Named(), callbacks=[Holder(state)]).save(tmp_path / "last.pt")
    Loop(Named(), callbacks=[holder := Holder()]).load(tmp_path / "last.pt")
    assert repr(holder.state) == repr(state)


@pytest.mark.parametrize("state", [range(3), lambda: 0, Holder(), 2**3000, np.array([None])], ids=type)
def test_a_state_that_could_not_be_loaded_is_refused_before_the_first_step(state, tmp_path):
    Loop(Named()).save(path := tmp_path / "last.pt")
    before, loop = path.read_bytes(), Loop(Named(), callbacks=[holder := Holder(state), Checkpoint(path)])
    with pytest.raises(TypeError, match="state_dict of Holder could not be loaded"):
        loop.train(["x"], max_epochs=1)
    with pytest.raises(TypeError, match=r"last\.pt was not written"):
        loop.save(path)
    assert (loop.tracker["train"].steps, list(tmp_path.iterdir()), path.read_bytes()) == (0, [path], before)
    holder.state = None
    loop.train(["x"], max_epochs=1)


def test_the_longest_file_name_is_saved_and_the_metrics_file_is_not_overwritten(tmp_path):
    Loop(Named()).save(path := tmp_path / ("x" * 255))
    assert list(tmp_path.iterdir()) == [path]
    with pytest.raises(ValueError, match="also the metrics_path"):
        new_loop(tmp_path, Checkpoint(tmp_path / "metrics.csv")).train(["x"], max_epochs=1)


@contextlib.contextmanager
def no_file_beyond(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    return {x.name: x.read_bytes() for x in folder.iterdir()}


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.999])
def test_a_checkpoint_that_does_not_fit_is_named_and_can_be_saved_later(share, tmp_path):
    (loop := Loop(Named(), callbacks=[Checkpoint(path := tmp_path / "last.pt")])).train(["x"], max_epochs=1)
    before = contents(tmp_path)
    with (
        pytest.raises(OSError, match=r"last\.pt") as caught,
        no_file_beyond(int(share * path.stat().st_size)),
    ):
        loop.train(["x"], max_epochs=2)
    assert (caught.value.errno, caught.value.filename, contents(tmp_path)) == (errno.EFBIG, str(path), before)
    loop.save(path)
    (resumed := Loop(Named())).load(path)
    assert resumed.tracker["train"] == (2, 2, 0)


@pytest.mark.parametrize("room", [0, 3])
@pytest.mark.parametrize("write", ["a row", "a new column", "the copy of another run's"])
def test_a_row_that_does_not_fit_names_its_file_and_leaves_it_whole(write, room, tmp_path):
    def step(name):
        with tracker.in_phase("train"), tracker.in_step():
            metrics.log(name, 1.0)

    metrics = MetricLog(tracker := PhaseTracker(), path := tmp_path / "metrics.csv", every_n_steps=1)
    for _ in range(5):
        step("x")
    before, limit = contents(tmp_path), path.stat().st_size + room
    if write.startswith("the copy"):
        metrics, limit = MetricLog(tracker := PhaseTracker(), path, every_n_steps=1), limit - 10
    with pytest.raises(OSError, match=r"/metrics\.csv(\.old1)?'$") as caught, no_file_beyond(limit):
        step("y" if write == "a new column" else "x")
    assert (caught.value.errno, contents(tmp_path)) == (errno.EFBIG, before)
    step("x")
    assert len(path.read_text().splitlines()) == 1 + (2 if write.startswith("the copy") else 7)


@pytest.mark.parametrize("rows", [0, 1, 2])
def test_a_run_whose_row_does_not_fit_can_be_saved_and_loses_no_row(rows, tmp_path):
    new_loop(tmp_path / "whole").train(["x"] * 2, max_epochs=2)
    expected, loop = (tmp_path / "whole/metrics.csv").read_bytes(), new_loop(tmp_path)
    room = sum(map(len, expected.splitlines(keepends=True)[: rows + 1])) - len(",x_epoch")
    with pytest.raises(OSError, match=r"metrics\.csv"), no_file_beyond(room):
        loop.train(["x"] * 2, max_epochs=2)
    loop.save(tmp_path / "last.pt")
    (resumed := new_loop(tmp_path)).load(tmp_path / "last.pt")
    resumed.train(["x"] * 2, max_epochs=2)
    assert (tmp_path / "metrics.csv").read_bytes() == expected


@pytest.fixture
def gpus(monkeypatch):
    """A stand-in for CUDA: the generators of three devices, of which the second is current."""
    generators = [torch.Generator().manual_seed(x) for x in range(3)]
    for owner in (torch.cuda, torch.cuda.random):
        monkeypatch.setattr(owner, "device_count", lambda: len(generators))
        monkeypatch.setattr(owner, "get_rng_state", lambda at=1: generators[at].get_state())
        monkeypatch.setattr(owner, "set_rng_state", lambda state, at=1: generators[at].set_state(state))
    for name in ("is_initialized", "is_available"):
        monkeypatch.setattr(torch.cuda, name, lambda: True)
    return generators


def draws(generators):
    return [torch.rand((), generator=x).item() for x in generators]


def test_every_gpus_generator_is_restored(gpus, tmp_path):
    Loop(Named()).save(tmp_path / "last.pt")
    expected = draws(gpus)
    Loop(Named()).load(tmp_path / "last.pt")
    assert draws(gpus) == expected
    gpus.pop()
    Loop(Named()).load(tmp_path / "last.pt")
    assert draws(gpus) == expected[:2]


def test_the_one_gpu_generator_of_format_1_goes_to_the_current_gpu(gpus):
    saved = {key: x for key, x in randomness.capture().items() if key not in ("xpu", "mps")}
    saved["cuda"], first = gpus[1].get_state(), draws(gpus)
    randomness.restore(saved)
    assert [new == old for new, old in zip(draws(gpus), first, strict=True)] == [False, True, False]


def test_a_pending_gradient_keeps_its_own_dtype(tmp_path):
    saved, resumed = (Loop(Named().bfloat16()) for _ in range(2))
    saved.module.w.grad_dtype = resumed.module.w.grad_dtype = torch.float32
    saved.module.w.grad = torch.full((10_000,), 1 / 3)
    saved.save(tmp_path / "last.pt")
    resumed.load(tmp_path / "last.pt")
    assert torch.equal(resumed.module.w.grad, saved.module.w.grad)
