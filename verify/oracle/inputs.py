"""What an algorithm is given, and the terms that several algorithms share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from truestep.verify.bounds import Array, Bounded, Precision, either, exact, filled, product, scalar, spread

SINGLE = Precision("float32")


@dataclass(frozen=True)
class Inputs:
    param: Bounded
    grad: Bounded  # already negated under `maximize`
    state: Mapping[str, Array]
    options: Mapping[str, Any]
    count: int
    precision: Precision

    def held(self, key: str, initial: float = 0.0) -> Bounded:
        """A state tensor, or its initial value if the subject has none yet."""
        if key in self.state:
            return exact(self.state[key], self.precision)
        return filled(self.param.value.shape, initial, self.precision)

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
