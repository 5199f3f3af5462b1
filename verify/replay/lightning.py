"""Lightning's recorded runs under manual optimization, with `truestep.impl.training.Loop`."""

import csv
import functools
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from truestep.impl.training import Loop, Module
from truestep.verify.core.errors import Violation
from truestep.verify.replay.recorded import Cases, Fields, Malformed, require_close

_ABSOLUTE, _RELATIVE = 1e-11, 1e-9
"""The recordings are of float64, and Lightning rounds as it sums."""
_FLAG = {True: True, False: False}
Batch = tuple[Tensor, Tensor]


class _Regression(Module):
    """The model and the logging that the recordings were made with."""

    def __init__(self, config: Fields, device: str) -> None:
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.tensor(config.numbers(x), device=device)) for x in ("a0", "b0"))
        self.trace: list[dict[str, Any]] = []
        self.evaluate_in_epoch_every: int | None = None
        self._count, self._toggle = config.choice("optimizers", {1: 1, 2: 2}), config.choice("toggle", _FLAG)
        self._rates = [_number(config, f"lr_{x}") for x in "ab"]
        self._every = [_positive(config, f"step_{x}_every") for x in "ab"]
        match config["clip"]:
            case None | ["norm" | "value", int() | float()]:
                self._clip = config["clip"]
            case _:
                raise Malformed("'clip' is neither null nor an algorithm and a limit")

    def configure_optimizers(self) -> Any:
        first = torch.optim.SGD([self.a], self._rates[0])
        return [first, torch.optim.Adagrad([self.b], self._rates[1], eps=1e-10)][: self._count]

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        tracker, losses = self.loop.tracker, []
        before = tracker.optimizer_steps
        for optimizer, every in zip(self.loop.optimizers, self._every, strict=False):
            if self._toggle:
                self.toggle_optimizer(optimizer)
            losses.append(self._loss(batch))
            self.manual_backward(losses[-1])
            if (batch_idx + 1) % every == 0:
                if self._clip:
                    self.clip_gradients(optimizer, self._clip[1], self._clip[0])
                optimizer.step()
                optimizer.zero_grad()
            if self._toggle:
                self.untoggle_optimizer(optimizer)
        self._log_all(losses, batch_idx)
        counts = {"global_step_before": before, "global_step_after": tracker.optimizer_steps}
        values = {"losses": [x.item() for x in losses], "a": self.a.tolist(), "b": self.b.tolist()}
        self.trace.append({"epoch": tracker.epoch, "batch": batch_idx, **counts, **values})
        if self.evaluate_in_epoch_every and (batch_idx + 1) % self.evaluate_in_epoch_every == 0:
            self.loop.request_evaluation()

    def on_train_epoch_end(self) -> None:
        self.log("b_at_epoch_end", self.b)

    def on_eval_start(self) -> None:
        self.zero_grad()  # Lightning does this unasked, and the loop does not.

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        self.log("val", loss := self._loss(batch))
        self.log("val_both", loss, on_step=True, on_epoch=True)

    def _loss(self, batch: Batch) -> Tensor:
        return (batch[0] @ self.a + self.b - batch[1]).square().mean()

    def _log_all(self, losses: list[Tensor], batch_idx: int) -> None:
        self.log("plain", first := losses[0])
        self.log("both", first, on_step=True, on_epoch=True)
        self.log("unweighted", first, on_step=False, on_epoch=True, batch_size=1)
        for reduction in ("sum", "max", "min"):
            self.log(reduction, first, on_step=False, on_epoch=True, reduce_fx=reduction)
        for loss in losses:
            self.log("repeated", loss, on_step=True, on_epoch=True)
        if batch_idx % 2:
            self.log("odd_batches", first, on_step=True, on_epoch=True)


def cases(file: Fields, device: str) -> Cases:
    for case in file["cases"]:
        yield str(case["name"]), functools.partial(_replay, case, device)


def _replay(case: Fields, device: str) -> None:
    config, recorded = case.object("config"), case.object("upstream")
    module = _Regression(config, device)
    with tempfile.TemporaryDirectory() as folder:
        path, every = Path(folder, "metrics.csv"), _positive(config, "log_every_n_steps")
        loop = Loop(module, metrics_path=path, log_every_n_steps=every, progress_bar=False)
        _run(loop, module, config, device)
        table = csv.DictReader(path.read_text().splitlines() if path.exists() else [])
        rows = [{name: float(text) for name, text in row.items() if text} for row in table]
    _same_rows("batch", module.trace, recorded.objects("trace"))
    if list(table.fieldnames or ()) != recorded["csv_header"]:
        raise Violation(f"the header is {table.fieldnames}, where {recorded['csv_header']} is recorded")
    _same_rows("row", rows, recorded.objects("csv_rows"))
    _same("callback_metrics", loop.metrics.latest, recorded.object("callback_metrics"))
    require_close("global_step", loop.tracker.optimizer_steps, recorded["global_step"], 0)
    require_close("current_epoch", loop.tracker["train"].epochs, recorded["current_epoch"], 0)


def _run(loop: Loop, module: _Regression, config: Fields, device: str) -> None:
    """Lightning's settings in the loop's terms. Its steps are the optimizers', and -1 is no limit."""
    train, val = (_batches(config, key, len(module.a), device) for key in ("train", "val"))
    given = {"max_epochs": "max_epochs", "max_optimizer_steps": "max_steps"}
    limits = {key: None if config.whole(x, may_be_null=True) == -1 else config[x] for key, x in given.items()}
    if all(limit is None for limit in limits.values()):
        raise Malformed("neither 'max_epochs' nor 'max_steps' is a limit")
    if not config.choice("validate", _FLAG):
        loop.train(train, **limits)
        return
    if sanity := config.whole("sanity_steps"):
        Loop(module, progress_bar=False).evaluate(val, max_steps_per_epoch=None if sanity < 0 else sanity)
    if config["val_check_interval"] is None or isinstance(config["val_check_interval"], float):
        interval = max(int(len(train) * (config["val_check_interval"] or 1)), 1)
    else:
        interval = _positive(config, "val_check_interval")
    when: dict[str, Any] = {"evaluate_every_n_epochs": None}
    if interval == len(train) and limits["max_optimizer_steps"] is None:
        when = {}
    elif len(train) % interval == 0:
        when["evaluate_every_n_steps"] = interval
    else:  # Lightning counts anew in each epoch.
        module.evaluate_in_epoch_every = interval
    loop.fit(train, val, **limits, **when)


def _batches(config: Fields, key: str, width: int, device: str) -> list[Batch]:
    pairs = [(batch.numbers("x"), batch.numbers("y")) for batch in config.objects(key)]
    if any(y.ndim != 1 or x.shape != (len(y), width) for x, y in pairs):
        raise Malformed(f"a batch of {key!r} does not have a row of {width} in 'x' for each 'y'")
    return [(torch.tensor(x, device=device), torch.tensor(y, device=device)) for x, y in pairs]


def _same_rows(what: str, ours: Sequence[Mapping[str, Any]], theirs: Sequence[Fields]) -> None:
    for number, (own, other) in enumerate(zip(ours, theirs, strict=False)):
        _same(f"{what} {number}", own, other)
    if len(ours) != len(theirs):
        raise Violation(f"the {what} count is {len(ours)}, where {len(theirs)} is recorded")


def _same(where: str, ours: Mapping[str, Any], theirs: Fields) -> None:
    if ours.keys() != theirs.keys():
        raise Violation(f"{where} has {sorted(ours)}, where {sorted(theirs)} is recorded")
    for key, value in ours.items():
        require_close(f"{key!r} of {where}", value, theirs[key], _ABSOLUTE, _RELATIVE)


def _number(config: Fields, key: str) -> float:
    if (found := config.numbers(key)).ndim:
        raise Malformed(f"{key!r} is not one number")
    return float(found)


def _positive(config: Fields, key: str) -> int:
    if config.whole(key) < 1:
        raise Malformed(f"{key!r} is {config[key]}, and not 1 or more")
    return int(config[key])
