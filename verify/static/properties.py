"""What must hold of programs. Each raises a Violation where it does not."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truestep.impl import optim, static
from truestep.verify import bounds
from truestep.verify.core.errors import Violation, blaming
from truestep.verify.core.evidence import Evidence, flat
from truestep.verify.static.eager import Eager
from truestep.verify.static.script import Script, build


def matches_autograd(script: Script, evidence: Evidence) -> None:
    """Every value and gradient is eager autograd's. A gradient that is None counts as zeros."""
    eager = Eager(script)
    with blaming("the program"):
        built = build(script)
        found = built.run([name for name in eager.values if name in built.values])
    for name, right in eager.values.items():
        seen = found.get(name)
        error = bounds.REORDERING_ERROR * eager.largest
        compare(
            evidence, name, torch.zeros_like(right) if seen is None else seen, right, error, "eager autograd"
        )
    evidence.moved += any(eager.values[name].any() for name in eager.results)


def matches_differences(script: Script, evidence: Evidence) -> None:
    """Each gradient is the slope of the program's own targets, along a random direction."""
    with blaming("the program"):
        built = build(script)
        here = built.run(list(built.values))
    largest = max(1.0, *(float(x.abs().max()) for x in here.values() if x is not None))
    random, sloped = torch.Generator().manual_seed(0), False
    for each in (statement for statement in script if statement["op"] == "gradients"):
        seeds = dict(reversed(list(zip(each["targets"], each["target_gradients"], strict=True))))
        weights: dict[str, Any] = {name: 1.0 if seed is None else here[seed] for name, seed in seeds.items()}
        for name, out in zip(each["inputs"], each["outs"], strict=True):
            direction = torch.rand(built.feed[name].shape, dtype=torch.float64, generator=random) * 2 - 1

            def total(
                by: float, name: str = name, direction: Tensor = direction, weights: Any = weights
            ) -> Any:
                there: Any = built.run(list(weights), built.feed | {name: built.feed[name] + by * direction})
                return sum((there[target] * weight).sum() for target, weight in weights.items())

            near, far = (
                (total(h) - total(-h)) / (2 * h) for h in (bounds.DIFFERENCE_STEP, 2 * bounds.DIFFERENCE_STEP)
            )
            grad = here[out]
            slope = torch.zeros_like(near) if grad is None else (grad * direction).sum()
            # Doubling the step shows the truncation error, where that is above what is allowed for.
            error = bounds.DIFFERENCE_ERROR * largest**2 + float((near - far).abs())
            compare(evidence, f"the slope that {out} gives", slope, near, error, "a finite difference")
            sloped |= bool(slope)
    evidence.moved += sloped


def trains_as_eagerly(case: tuple[str, bool, str, int], evidence: Evidence) -> None:
    """A CNN with batch norm and dropout has the same losses, weights and statistics, at any batch size."""
    optimizer, with_checkpoint, device, seed = case
    make: Callable[..., Any] = getattr(optim, optimizer)
    torch.manual_seed(seed)
    layers = [
        nn.Conv2d(1, 4, 3, bias=False),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Dropout(0.25),
        nn.MaxPool2d(2),
    ]
    model = nn.Sequential(nn.Sequential(*layers), nn.Sequential(nn.Flatten(), nn.Linear(36, 3))).to(
        device, torch.float64
    )
    twin, main, startup = copy.deepcopy(model), static.Program(), static.Program()
    with blaming("building the program"), static.program_guard(main, startup):
        features = model[0](static.data("x", [None, 1, 8, 8], torch.float64, device=device))
        loss = nn.functional.cross_entropy(
            model[1](features), static.data("y", [None], torch.int64, device=device)
        )
        static.minimize(loss, make(model.parameters(), lr=0.05), checkpoints=[features] * with_checkpoint)
    startup.run()
    stepper, first = make(twin.parameters(), lr=0.05), copy.deepcopy(model.state_dict())
    for step, size in enumerate((8, 5, 1, 8), 1):
        x, y = (
            torch.randn(size, 1, 8, 8, dtype=torch.float64, device=device),
            torch.randint(3, (size,), device=device),
        )
        torch.manual_seed(seed + step)
        with blaming("running the program"):
            (seen,) = main.run({"x": x, "y": y}, loss)
        torch.manual_seed(seed + step)
        stepper.zero_grad()
        (right := nn.functional.cross_entropy(twin(x), y)).backward()
        stepper.step()
        ours, theirs = {"the loss": seen, **model.state_dict()}, {"the loss": right, **twin.state_dict()}
        for name, value in ours.items():
            error = bounds.REORDERING_ERROR * step * max(1.0, float(value.abs().max()))
            compare(evidence, f"after step {step}, {name}", value, theirs[name], error, "eager training")
    evidence.moved += not any(torch.equal(x, first[name]) for name, x in model.state_dict().items())


def compare(evidence: Evidence, what: str, seen: Tensor, right: Tensor, error: float, reference: str) -> None:
    if seen.shape != right.shape:
        raise Violation(f"{what} has shape {list(seen.shape)}, where {reference} has {list(right.shape)}")
    expected = bounds.Bounded(flat(right), np.full(right.numel(), error))
    evidence.compare(
        flat(seen), expected, lambda at: f"element {at} of {what}" if seen.dim() else what, reference
    )
