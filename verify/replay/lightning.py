"""Lightning's recorded runs under manual optimization, with `truestep.impl.training.Loop`."""

import csv
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import torch
from msgspec import UNSET, Meta, Struct, UnsetType
from torch import Tensor, nn

from truestep.impl.training import Loop, Module
from truestep.verify.core.errors import Violation
from truestep.verify.replay.recorded import Malformed, Numbers, require_close

_ABSOLUTE, _RELATIVE = 1e-11, 1e-9
"""The recordings are of float64, and Lightning rounds as it sums."""
_Positive: TypeAlias = Annotated[int, Meta(ge=1)]
Batch: TypeAlias = tuple[Tensor, Tensor]


class _Batch(Struct):
    x: Numbers
    y: Numbers


class _Config(Struct):
    a0: list[float]
    b0: Numbers
    train: list[_Batch]
    optimizers: Literal[1, 2]
    lr_a: float
    lr_b: float
    step_a_every: _Positive
    step_b_every: _Positive
    toggle: bool
    clip: tuple[Literal["norm", "value"], float] | None
    max_epochs: int | None
    max_steps: int | None
    log_every_n_steps: _Positive
    validate: bool
    val: list[_Batch]
    val_check_interval: _Positive | float | UnsetType | None = UNSET
    sanity_steps: int | UnsetType = UNSET


class _Upstream(Struct):
    trace: list[dict[str, Numbers]]
    csv_header: list[str]
    csv_rows: list[dict[str, float]]
    callback_metrics: dict[str, float]
    global_step: int
    current_epoch: int


class Recorded(Struct):
    config: _Config
    upstream: _Upstream


class _Regression(Module):
    """The model and the logging that the recordings were made with."""

    def __init__(self, config: _Config, device: str) -> None:
        super().__init__()
        starts = (torch.tensor(x, dtype=torch.float64, device=device) for x in (config.a0, config.b0))
        self.a, self.b = map(nn.Parameter, starts)
        self.trace: list[dict[str, Any]] = []
        self.evaluate_in_epoch_every: int | None = None
        self._config = config

    def configure_optimizers(self) -> Any:
        first = torch.optim.SGD([self.a], self._config.lr_a)
        return [first, torch.optim.Adagrad([self.b], self._config.lr_b, eps=1e-10)][: self._config.optimizers]

    def training_step(self, batch: Batch, batch_idx: int) -> None:
        tracker, config, losses = self.loop.tracker, self._config, []
        before, periods = tracker.optimizer_steps, (config.step_a_every, config.step_b_every)
        for optimizer, every in zip(self.loop.optimizers, periods, strict=False):
            if config.toggle:
                self.toggle_optimizer(optimizer)
            losses.append(self._loss(batch))
            self.manual_backward(losses[-1])
            if (batch_idx + 1) % every == 0:
                if config.clip:
                    self.clip_gradients(optimizer, config.clip[1], config.clip[0])
                optimizer.step()
                optimizer.zero_grad()
            if config.toggle:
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


def replay(case: Recorded, device: str) -> list[str]:
    config, recorded = case.config, case.upstream
    module = _Regression(config, device)
    with tempfile.TemporaryDirectory() as folder:
        path, every = Path(folder, "metrics.csv"), config.log_every_n_steps
        loop = Loop(module, metrics_path=path, log_every_n_steps=every, progress_bar=False)
        _run(loop, module, config, device)
        table = csv.DictReader(path.read_text().splitlines() if path.exists() else [])
        rows = [{name: float(text) for name, text in row.items() if text} for row in table]
    _same_rows("batch", module.trace, recorded.trace)
    if list(table.fieldnames or ()) != recorded.csv_header:
        raise Violation(f"the header is {table.fieldnames}, where {recorded.csv_header} is recorded")
    _same_rows("row", rows, recorded.csv_rows)
    _same("callback_metrics", loop.metrics.latest, recorded.callback_metrics)
    require_close("global_step", loop.tracker.optimizer_steps, recorded.global_step, 0)
    require_close("current_epoch", loop.tracker["train"].epochs, recorded.current_epoch, 0)
    return []


def _run(loop: Loop, module: _Regression, config: _Config, device: str) -> None:
    """Lightning's settings in the loop's terms. Its steps are the optimizers', and -1 is no limit."""
    train, val = (_batches(x, len(config.a0), device) for x in (config.train, config.val))
    given = {"max_epochs": config.max_epochs, "max_optimizer_steps": config.max_steps}
    limits: dict[str, Any] = {key: None if limit == -1 else limit for key, limit in given.items()}
    if all(limit is None for limit in limits.values()):
        raise Malformed("neither `max_epochs` nor `max_steps` is a limit")
    if not config.validate:
        loop.train(train, **limits)
        return
    sanity, interval = config.sanity_steps, config.val_check_interval
    if sanity is UNSET or interval is UNSET:
        raise Malformed("it validates, and `sanity_steps` or `val_check_interval` is missing")
    if sanity:
        Loop(module, progress_bar=False).evaluate(val, max_steps_per_epoch=None if sanity < 0 else sanity)
    if not isinstance(interval, int):  # A fraction of an epoch.
        interval = max(int(len(train) * (interval or 1)), 1)
    when: dict[str, Any] = {"evaluate_every_n_epochs": None}
    if interval == len(train) and limits["max_optimizer_steps"] is None:
        when = {}
    elif len(train) % interval == 0:
        when["evaluate_every_n_steps"] = interval
    else:  # Lightning counts anew in each epoch.
        module.evaluate_in_epoch_every = interval
    loop.fit(train, val, **limits, **when)


def _batches(batches: Sequence[_Batch], width: int, device: str) -> list[Batch]:
    if any(each.y.ndim != 1 or each.x.shape != (len(each.y), width) for each in batches):
        raise Malformed(f"a batch does not have a row of {width} in `x` for each `y`")
    return [(torch.tensor(each.x, device=device), torch.tensor(each.y, device=device)) for each in batches]


def _same_rows(what: str, ours: Sequence[Mapping[str, Any]], theirs: Sequence[Mapping[str, Any]]) -> None:
    for number, (own, other) in enumerate(zip(ours, theirs, strict=False)):
        _same(f"{what} {number}", own, other)
    if len(ours) != len(theirs):
        raise Violation(f"the {what} count is {len(ours)}, where {len(theirs)} is recorded")


def _same(where: str, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    if ours.keys() != theirs.keys():
        raise Violation(f"{where} has {sorted(ours)}, where {sorted(theirs)} is recorded")
    for key, value in ours.items():
        require_close(f"{key!r} of {where}", value, theirs[key], _ABSOLUTE, _RELATIVE)
