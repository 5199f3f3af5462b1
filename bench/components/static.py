"""A program's forward and backward pass beside eager autograd's."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from truestep.bench.measure.race import Call, Race
from truestep.bench.suites import models
from truestep.verify import bounds
from truestep.verify.core.errors import blaming
from truestep.verify.core.evidence import Evidence, flat
from truestep.verify.static.properties import hold


def races(device: str, seed: int, quick: bool) -> Iterator[Race]:
    for name in ("MLP", "transformer block") if quick else models.MODELS:
        model, x = models.example(name, device, seed)
        contenders: dict[str, Callable[[], Call]] = {
            "truestep": functools.cache(functools.partial(_checked, model, x, 0))
        }
        if len(model) > 8:
            contenders["truestep, checkpoints"] = functools.cache(functools.partial(_checked, model, x, 4))
        contenders["eager"] = functools.partial(functools.partial, models.eagerly, model, x)
        yield Race("static", name, contenders)


def _checked(model: nn.Sequential, x: Tensor, checkpoint_every: int) -> Call:
    """It may be as far from eager's result as that is from its own in float64, and a rounding more."""
    with blaming("the program"):
        step: Any = models.as_program(model, x, checkpoint_every)
        found = step()
    narrow, wide = models.eagerly(model, x), models.eagerly(copy.deepcopy(model).double(), x.double())
    for name, seen, right, exact in zip(
        ["the loss", *dict(model.named_parameters())], found, narrow, wide, strict=True
    ):
        error = (right - exact).abs().max().item() + bounds.spacing(flat(right), "float32").max()
        hold(Evidence(), name, seen, right, float(error), "eager autograd")
    return step  # type: ignore[no-any-return]
