"""A traced rule: the graph that every back end lowers, and the tensors that it is stored in."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from truestep.impl.compiler.graph import Node, in_order

Switches: TypeAlias = tuple[tuple[str, bool | str | None], ...]
"""For each option, whether it is nonzero. A string or None stands as it is."""

Encoding: TypeAlias = Literal["stochastic", "kahan", "8bit"]
"""How a tensor is stored, other than rounded to nearest. docs/storage-formats.md defines them."""

COMPENSATION = "param_compensation"

NOISE_STEP = Node("option", name="step") % 2**24
"""The scalar from which a step's noise is hashed. float32 holds it exactly."""
NOISE_STEP.name = "noise_step"


def codes_and_scales(key: str) -> tuple[str, str]:
    """The state's keys for a tensor that is stored in 8 bits."""
    return f"{key}_codes", f"{key}_scales"


@dataclass(frozen=True, eq=False)
class Program:
    """One traced variant of a rule."""

    name: str
    outputs: Mapping[str, Node]
    """New tensors, under "param" and the state keys; and under "grad", if it is unscaled."""
    numbers: Mapping[str, Node]
    """The new values of the state's scalars that depend on no tensor."""
    initial: Mapping[str, Node]
    """For each state key that is read, the scalar that fills it before the first step."""
    absent: frozenset[str] = frozenset()
    """The keys that the rule looked for in the state and did not find."""
    unreturned: frozenset[str] = frozenset()
    """The keys that the results depend on, and that get no new value."""
    variant: tuple[Switches, frozenset[str]] = ((), frozenset())
    """What `trace` was given besides the rule."""
    encodings: Mapping[str, Encoding] = field(default_factory=dict)
    """By "param" or a state key."""
    totals: Mapping[str, str] = field(default_factory=dict)
    """In a pass that only reads: the reduction that each output undergoes, in place of being stored."""

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """The tensor nodes, each after its arguments."""
        return [node for node in in_order(self.outputs.values()) if node.is_tensor]

    @functools.cached_property
    def scalars(self) -> list[Node]:
        """The scalar terms that tensor operations take, and last the one that rounding does."""
        taken = dict.fromkeys(arg for node in self.nodes for arg in node.args if not arg.is_tensor)
        return [*taken, NOISE_STEP] if self.is_noisy else [*taken]

    @functools.cached_property
    def limits(self) -> set[Node]:
        """The scalar terms that may be infinite: those that only bound a tensor, and infinity itself."""
        others = (node for node in self.nodes if node.op not in ("maximum", "minimum"))
        return set(self.scalars) - {x for node in others for x in node.args if not math.isinf(x.constant)}

    @functools.cached_property
    def dead_after(self) -> dict[Node, list[Node]]:
        """For each tensor node, the arguments that nothing needs once it is computed."""
        kept = set(self.outputs.values())
        last_user = {arg: node for node in self.nodes for arg in node.args if arg not in kept}
        return {node: [arg for arg, user in last_user.items() if user is node] for node in self.nodes}

    @functools.cached_property
    def reduces(self) -> bool:
        return any(node.per_tensor for node in self.nodes)

    @functools.cached_property
    def is_noisy(self) -> bool:
        """Whether a result depends on its place in the parameter and on the step count."""
        return any(self.encodings.get(key) in ("stochastic", "8bit") for key in self.outputs)

    @functools.cached_property
    def per_tensor_keys(self) -> list[str]:
        """Those of the state's scalars that depend on a tensor. Each is a 0-d tensor beside the parameter."""
        read = [str(node.name) for node in self.nodes if node.op == "input" and node.per_tensor]
        return list(dict.fromkeys([*read, *(key for key, node in self.outputs.items() if node.per_tensor)]))

    @functools.cached_property
    def state_keys(self) -> list[str]:
        """Those of the tensors that have a value for each element, as the rule names them."""
        others = ("param", "grad", "step", *self.numbers, *self.per_tensor_keys, *self.totals)
        return [key for key in {**self.initial, **self.outputs} if key not in others]

    @functools.cached_property
    def parts(self) -> dict[str, tuple[str, ...]]:
        """The columns that hold the parameter, the gradient and each of `state_keys`."""
        found: dict[str, tuple[str, ...]] = {key: (key,) for key in ("param", "grad", *self.state_keys)}
        for key, encoding in self.encodings.items():
            if encoding != "stochastic":
                found[key] = codes_and_scales(key) if encoding == "8bit" else (key, COMPENSATION)
        return found

    @functools.cached_property
    def columns(self) -> list[str]:
        """The names of the tensor lists that a back end is given. From the third on, they are state keys."""
        stored = (name for names in self.parts.values() for name in names)
        return list(dict.fromkeys(["param", "grad", *stored, *self.per_tensor_keys]))

    @functools.cached_property
    def written(self) -> set[str]:
        """The columns that a step changes."""
        return {name for key in self.outputs.keys() - self.totals for name in self.parts.get(key, [key])}


@functools.cache
def encoded(program: Program, encodings: tuple[tuple[str, Encoding], ...]) -> Program:
    return dataclasses.replace(program, encodings=dict(encodings)) if encodings else program
