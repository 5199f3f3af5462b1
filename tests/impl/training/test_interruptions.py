"""Whenever a run is cut short, a checkpoint from after it resumes exactly, or is refused."""

import contextlib
import os
import random
import signal
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from truestep.impl import training
from truestep.impl.training import Checkpoint, Loop, Module

TRACED = (os.fspath(training.__path__[0]), __file__, torch.optim.__path__[0], nn.modules.batchnorm.__file__)
pytestmark = pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
DATA = torch.linspace(-1, 1, 12).view(6, 2)


class Net(Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), nn.Linear(2, 1)

    def configure_optimizers(self):
        first = torch.optim.Adam(self.first.parameters(), 0.1)
        second = torch.optim.SGD(self.second.parameters(), 0.1, 0.5)
        return [first, second], [torch.optim.lr_scheduler.ExponentialLR(x, 0.5) for x in (first, second)]

    def loss(self, batch):
        noise = torch.rand(()) + random.random() + np.random.rand()
        return (self.second(self.first(batch)) - noise).square().mean()

    def on_train_start(self):
        torch.rand(())

    def training_step(self, batch, batch_idx):
        self.manual_backward(loss := self.loss(batch))
        self.log("loss", loss, on_epoch=True)
        if batch_idx != 0:
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()
            self.lr_schedulers()[0].step()
        self.log("sum", loss, on_epoch=True, reduce_fx="sum")

    def on_train_epoch_end(self):
        self.lr_schedulers()[1].step()

    def validation_step(self, batch, batch_idx):
        self.log("val", self.loss(batch))


class Average:
    total = 0.0

    def on_train_step_end(self, loop):
        self.total /= 2
        self.total += loop.module.second.bias.item()

    def on_eval_step_end(self, loop):
        self.total += 1

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Hook:
    def __init__(self, **hooks):
        vars(self).update(hooks)


def new_loop(folder, *callbacks):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    path = folder / "metrics.csv"
    return Loop(Net(), callbacks=[Average(), *callbacks], metrics_path=path, log_every_n_steps=2)


def fit(loop):
    loop.fit(DataLoader(DATA, 2, shuffle=True), DATA.split(3), max_epochs=2)
    return outcome(loop)


def outcome(loop):
    states = [x.state_dict() for x in (loop.module, *loop.optimizers, *loop.schedulers, loop.callbacks[0])]
    plain = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.tolist, states)
    counts = loop.tracker["train"], loop.tracker["evaluate"], loop.tracker.optimizer_steps
    return plain, counts, loop.metrics._file.path.read_text(), torch.get_rng_state().tolist()


@contextlib.contextmanager
def at_line(number, action):
    """Acts before that line of the loop, the module, an optimizer or a scheduler. Gives the lines' count."""
    count = [0]

    def trace(frame, event, _):
        count[0] += event == "line"
        if (event, count[0]) == ("line", number):
            sys.settrace(None)
            action()
        return trace if frame.f_code.co_filename.startswith(TRACED) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield count
    finally:
        sys.settrace(before)


def fail():
    raise KeyboardInterrupt


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture(autouse=True)
def _pythons_own_handler():
    """A job in the background starts with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("points", [10, pytest.param(200, marks=pytest.mark.deep)])
@pytest.mark.parametrize("action", [fail, ctrl_c])
def test_a_checkpoint_after_an_interruption_at_any_line_resumes_exactly_or_is_refused(
    action, points, tmp_path
):
    expected, loop = fit(new_loop(tmp_path)), new_loop(tmp_path / "counted")
    loop.save(tmp_path / "counted/last.pt")
    with at_line(0, action) as lines:
        fit(loop)
    refused = 0
    for number in random.Random(0).sample(range(1, lines[0]), points):
        path = tmp_path / str(number) / "last.pt"
        (loop := new_loop(path.parent)).save(path)
        earlier = path.read_bytes()
        with pytest.raises(KeyboardInterrupt), at_line(number, action):
            fit(loop)
        try:
            loop.save(path)
        except RuntimeError:
            refused += 1
            assert path.read_bytes() == earlier
            with pytest.raises(RuntimeError, match="Training cannot go on"):
                fit(loop)
        else:
            assert loop.tracker["evaluate"].epochs == 2 or fit(loop) == expected, number
        (resumed := new_loop(path.parent)).load(path)
        assert fit(resumed) == expected, number
    assert refused == 0 if action is ctrl_c else refused > 0


def test_a_save_that_a_failing_step_asks_for_is_not_written_and_the_error_says_so(tmp_path):
    def save_and_fail(loop):
        if loop.tracker.step == 4:
            loop.save(path)
            raise MemoryError

    expected, path = fit(new_loop(tmp_path / "whole")), tmp_path / "last.pt"
    loop = new_loop(tmp_path, Checkpoint(path), hook := Hook(on_train_step_end=save_and_fail))
    with pytest.raises(MemoryError, match=r"last\.pt was not written"):
        fit(loop)
    loop.evaluate(DATA.split(3))
    loop.load(path, module_only=True)
    with pytest.raises(RuntimeError, match=r"last\.pt was not written.*load\(path\)"):
        loop.save(path)
    loop.callbacks.remove(hook)
    loop.load(path)
    assert loop.tracker["train"] == (1, 3, 0)
    assert fit(loop) == expected


def test_a_second_ctrl_c_stops_at_once(tmp_path, capfd):
    reached = []
    hook = Hook(on_train_step_start=lambda _: [ctrl_c(), reached.append(1), ctrl_c(), reached.append(2)])
    with pytest.raises(KeyboardInterrupt):
        fit(loop := new_loop(tmp_path, hook))
    assert (reached, loop.tracker["train"].steps) == ([1], 0)
    assert "Press Ctrl-C again" in capfd.readouterr().err
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_the_programs_own_handler_stays_in_charge_and_a_thread_needs_none(tmp_path):
    (thread := threading.Thread(target=fit, args=[loop := new_loop(tmp_path)])).start()
    thread.join()
    assert loop.tracker["train"].epochs == 2
    signal.signal(signal.SIGINT, lambda *_: loop.stop())
    fit(loop := new_loop(tmp_path, Hook(on_train_step_start=lambda _: ctrl_c())))
    assert loop.tracker["train"].steps == 1


def test_an_evaluation_that_fails_after_training_is_undone(tmp_path):
    expected = fit(loop := new_loop(tmp_path))
    with pytest.raises(RuntimeError, match="shapes"):
        loop.evaluate([DATA * 100, torch.ones(2, 5)])
    loop.save(tmp_path / "last.pt")
    assert outcome(loop)[1:] == expected[1:]
    found = loop.evaluate([DATA])
    fit(whole := new_loop(tmp_path / "whole"))
    assert found == whole.evaluate([DATA])


def test_an_evaluation_that_fails_with_other_weights_swapped_in_is_not_saved(tmp_path):
    loop = new_loop(tmp_path, Hook(on_eval_start=lambda loop: loop.module.second.bias.data.zero_()))
    with pytest.raises(RuntimeError, match="shapes"):
        loop.evaluate([torch.ones(2, 5)])
    with pytest.raises(RuntimeError, match="was not written"):
        loop.save(tmp_path / "last.pt")


class Noisy:
    """A data set that draws random numbers, and fails on that read."""

    def __init__(self, fails_at=0):
        self.reads_left = fails_at

    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        sample = DATA[index] + torch.rand(()) + random.random() + np.random.rand()
        self.reads_left -= 1
        if self.reads_left == 0:
            raise OSError("a damaged image")
        return sample


@pytest.mark.parametrize("in_place", [False, True], ids=["resumed", "in place"])
@pytest.mark.parametrize("read", [1, 4, 7, 10, 14, 21])
@pytest.mark.parametrize("fails", ["loader", "validation_step"])
def test_a_failure_outside_a_training_step_loses_nothing(fails, read, in_place, tmp_path):
    def start(folder):
        def count(loop):
            loop.callbacks[0].total += torch.rand(()).item()

        return new_loop(folder, Hook(on_train_epoch_start=count, on_eval_epoch_start=count))

    def run(loop, data):
        loop.fit(DataLoader(data, 2, shuffle=True), DataLoader(data, 3), max_epochs=2)
        return outcome(loop)

    def failing_step(batch, batch_idx):
        Net.validation_step(loop.module, batch, batch_idx)
        if loop.tracker.step == read % 4:
            del loop.module.validation_step
            raise OSError("a damaged image")

    expected, loop = run(start(tmp_path / "whole"), Noisy()), start(tmp_path)
    if fails == "validation_step":
        loop.module.validation_step = failing_step
    with pytest.raises(OSError, match="damaged image"):
        run(loop, Noisy(read if fails == "loader" else 0))
    loop.save(tmp_path / "last.pt")
    if not in_place:
        (loop := start(tmp_path)).load(tmp_path / "last.pt")
    assert run(loop, Noisy()) == expected


def test_ctrl_c_waits_for_weights_that_an_evaluation_has_swapped_to_be_put_back(tmp_path):
    def swap(loop):
        loop.module.second.bias.data.neg_()

    swapping = Hook(on_eval_start=swap, on_eval_end=swap)
    expected = fit(new_loop(tmp_path / "whole", swapping))
    loop = new_loop(tmp_path, swapping, Hook(on_eval_step_end=lambda loop: loop.tracker.step > 1 or ctrl_c()))
    with pytest.raises(KeyboardInterrupt):
        fit(loop)
    loop.save(tmp_path / "last.pt")
    (resumed := new_loop(tmp_path, swapping)).load(tmp_path / "last.pt")
    assert fit(resumed) == expected


def test_a_draw_that_cannot_be_undone_is_not_saved(tmp_path):
    class Late:
        def __iter__(self):
            yield from [DATA] * 2
            raise OSError(random.random())

    (loop := new_loop(tmp_path)).module.loss = lambda batch: loop.module.second(batch).mean()
    with pytest.raises(OSError, match=r"0\."):
        loop.train(Late(), max_epochs=1)
    with pytest.raises(RuntimeError, match="was not written"):
        loop.save(tmp_path / "last.pt")


def test_a_batch_that_cannot_be_fetched_again_is_not_skipped(tmp_path):
    def batches():
        yield DATA
        raise OSError("a damaged image")

    with pytest.raises(OSError, match="damaged image"):
        (loop := new_loop(tmp_path)).train(stream := batches(), max_epochs=1)
    with pytest.raises(RuntimeError, match="Training cannot go on"):
        loop.train(stream, max_epochs=1)


class Stream:
    """Goes on from where it stands, as a loader with a state does."""

    at = 0

    def __iter__(self):
        while self.at < 3:
            self.at += 1
            yield DATA.split(2)[self.at - 1]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize("make", [Stream, lambda: iter(DATA.split(2))], ids=["stateful", "iterator"])
def test_after_ctrl_c_the_same_batches_go_on_with_none_skipped(make, tmp_path):
    (whole := new_loop(tmp_path / "whole")).train(make(), max_epochs=1)
    expected, batches = outcome(whole), make()
    loop = new_loop(tmp_path, Hook(on_train_step_start=lambda loop: loop.tracker.step or ctrl_c()))
    with pytest.raises(KeyboardInterrupt):
        loop.train(batches, max_epochs=1)
    with pytest.raises(TypeError, match="no telling where an iterator stands"):
        loop.train(iter(DATA.split(2)), max_epochs=1)
    loop.train(batches, max_epochs=1)
    assert outcome(loop) == expected


@pytest.mark.parametrize("saved_at", [4, *(pytest.param(x, marks=pytest.mark.deep) for x in (1, 3))])
def test_persistent_workers_are_shuffled_as_they_were(saved_at, tmp_path):
    def train(loop):
        loop.train(DataLoader(DATA, 2, True, num_workers=1, persistent_workers=True), max_epochs=3)
        return outcome(loop)

    saving = Hook(
        on_train_step_end=lambda loop: loop.tracker.step == saved_at and loop.save(tmp_path / "a.pt")
    )
    expected = train(new_loop(tmp_path, saving))
    (resumed := new_loop(tmp_path)).load(tmp_path / "a.pt")
    assert train(resumed) == expected
