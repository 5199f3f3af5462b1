"""What an algorithm is given, and the terms that several algorithms share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from truestep.verify.bounds import (
    Array,
    Bounded,
    Operand,
    Precision,
    either,
    exact,
    filled,
    power,
    product,
    scalar,
    spread,
)
from truestep.verify.bounds.reductions import maybe_rounded
from truestep.verify.oracle import storage

SINGLE = Precision("float32")


@dataclass(frozen=True)
class Inputs:
    param: Bounded
    grad: Bounded  # already clipped, and negated under `maximize`
    state: Mapping[str, Array]
    options: Mapping[str, Any]
    count: int
    precision: Precision
    listed: NDArray[np.bool_] | None = None  # the elements that a sparse gradient has

    def held(self, key: str, initial: float = 0.0) -> Bounded:
        """A state tensor, or its initial value if the subject has none yet."""
        if key in self.state:
            return exact(self.state[key], self.precision)
        shape, own = self.param.value.shape, storage.Format(self.precision.dtype)
        if initial == 0 or storage.of_state(own.dtype, self.options) == own:
            return filled(shape, initial, self.precision)
        return self.starting_as(spread(scalar(initial), shape, self.precision))

    def starting_as(self, value: Bounded) -> Bounded:
        """The initial value of a state tensor. The first step may read it before or after it is encoded."""
        form = storage.of_state(self.precision.dtype, self.options)
        if form == storage.Format(self.precision.dtype):
            return value
        return Bounded(value.value, np.maximum(value.error, form.stored(value).error), self.precision)

    def held_scalar(self, key: str, initial: float) -> float:
        """A number in the state, or its initial value if the subject has none yet."""
        values = np.ravel(self.state.get(key, initial))
        return float(values[0]) if values.size else initial

    def kept_scalar(self, number: Bounded) -> Bounded:
        """A host scalar that goes into the state, where it is a float32 whatever the parameter is."""
        return spread(number, self.param.value.shape, SINGLE)

    def option(self, key: str) -> Bounded:
        return scalar(self.options[key])

    def penalized_grad(self) -> Bounded:
        """The gradient with weight decay as an L2 penalty."""
        if self.options["weight_decay"] == 0:
            return self.grad
        return self.grad + self.option("weight_decay") * self.param

    def decay_and_descend(self, update: Bounded) -> Bounded:
        """`param - lr * weight_decay * param - update`, however it is grouped."""
        if self.options["weight_decay"] == 0:
            return self.param - update
        lr, decay = self.option("lr"), self.option("weight_decay")
        shrinkage = product(lr, decay, self.param)
        return either(
            self.param * (1 - lr * decay) - update,
            self.param - shrinkage - update,
            self.param - (shrinkage + update),
        )

    def decay_at(self, rate: Bounded, update: Bounded, direction: Bounded) -> Bounded:
        """As `decay_and_descend` at another rate, where `update` is that rate times `direction`."""
        if self.options["weight_decay"] == 0:
            return self.param - update
        decay = self.option("weight_decay")
        shrinkage = product(rate, decay, self.param)
        return either(
            self.param * (1 - rate * maybe_rounded(decay, self.precision)) - update,
            self.param - shrinkage - update,
            self.param - (shrinkage + update),
            self.param - rate * (direction + decay * self.param),
        )

    def adaptive(
        self,
        numerator: Bounded,
        second: Bounded,
        beta2: float,
        *,
        times: Sequence[Operand] = (),
        over: Sequence[Operand] = (),
    ) -> Bounded:
        """Adam's quotient, `numerator / (sqrt(second / (1 - beta2 ** count)) + eps)`, with more factors."""
        bias2, eps = 1 - power(beta2, self.count), self.option("eps")
        root, root_bias2 = second.sqrt(), bias2.sqrt()
        return either(
            product(
                numerator, *times, over=[*over, either(root / root_bias2, (second / bias2).sqrt()) + eps]
            ),
            product(numerator, root_bias2, *times, over=[*over, root + eps * root_bias2]),
        )
