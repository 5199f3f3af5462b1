"""A program's forward and backward pass beside eager autograd's."""

import copy
import functools
from collections.abc import Iterator

from torch import Tensor, nn

from truestep.bench.components.timings import comparison
from truestep.bench.measure import footprint
from truestep.bench.measure.harness import Checked, Comparison
from truestep.bench.measure.timing import Call
from truestep.bench.suites import models
from truestep.verify import bounds
from truestep.verify.core.errors import blaming
from truestep.verify.core.evidence import Evidence, flat
from truestep.verify.static.properties import compare


def comparisons(device: str, seed: int, brief: bool) -> Iterator[Comparison]:
    for name in ("MLP", "transformer block") if brief else models.MODELS:
        model, x = models.example(name, device, seed)
        # Cached, so that a program is built once for all thread counts.
        checks = {"truestep": functools.cache(functools.partial(_checked, model, x, 0))}
        if len(model) > 8:
            checks["truestep, checkpoints"] = functools.cache(functools.partial(_checked, model, x, 4))
        eager = functools.partial(_profiled, functools.partial(models.eagerly, model, x), x)
        yield comparison("static", name, {**checks, "eager": eager})


def _profiled(step: Call, x: Tensor) -> Checked:
    return Checked(step, footprint.measure(step, str(x.device), count_calls=False))


def _checked(model: nn.Sequential, x: Tensor, checkpoint_every: int) -> Checked:
    """It may be as far from eager's result as that is from its own in float64, and a rounding more."""
    with blaming("the program"):
        step = models.as_program(model, x, checkpoint_every)
        found = step()
    narrow, wide = models.eagerly(model, x), models.eagerly(copy.deepcopy(model).double(), x.double())
    for name, seen, right, exact in zip(
        ["the loss", *dict(model.named_parameters())], found, narrow, wide, strict=True
    ):
        error = (right - exact).abs().max().item() + bounds.spacing(flat(right), "float32").max()
        compare(Evidence(), name, seen, right, float(error), "eager autograd")
    return _profiled(step, x)
