"""The input of an experiment as plain data: what sets it apart, and what would be simpler."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

Shape: TypeAlias = tuple[int, ...]

HALF = ("bfloat16", "float16")
NO_FLAGS = ("default-backend", "the back end that it chooses by default")
"""A region in which the simplest back end is not asked for."""


@dataclass(frozen=True)
class InputCase:
    shapes: tuple[Shape, ...]
    steps: int
    backend: str | None = None
    """None is the simplest one, usually the loop."""
    options: Mapping[str, Any] = field(default_factory=dict)
    dtypes: tuple[str, ...] = ("float32",)
    """Given to the tensors in turn."""
    size: float = 1.0
    """The parameters' magnitude."""
    grad_size: float = 1.0
    some_zeros: bool = False
    """Whether part of each gradient is exactly zero."""
    steady: bool = False
    """Whether every step has the same gradients."""
    layout: str | None = None
    grad_layout: str | None = None
    missing: tuple[tuple[int, int], ...] = ()
    """The (step, tensor) pairs that have no gradient."""
    under_test: tuple[str, Any] | None = None
    """The option, with its value, that a relation is about."""
    at: int = 0
    """The step at which a relation acts, for example by saving a checkpoint."""
    seed: int = 0
    region_options: Mapping[str, Any] = field(default_factory=dict)
    """Options that open further code. A relation that chooses `options` leaves these as they are."""
    region: tuple[tuple[str, str], ...] = ()
    """What its driver does to open further code, each as a feature's name and in words."""
    shape_matters: bool = False
    """Whether its shapes were chosen to open further code, and so are part of a trigger."""

    def but(self, **changes: Any) -> "InputCase":
        return replace(self, **changes)

    def without(self, option: str) -> "InputCase":
        options, region_options = (
            {name: value for name, value in each.items() if name != option}
            for each in (self.options, self.region_options)
        )
        return self.but(options=options, region_options=region_options)

    def dtype_of(self, index: int) -> str:
        return self.dtypes[index % len(self.dtypes)]

    @property
    def used_dtypes(self) -> set[str]:
        return set(self.dtypes[: len(self.shapes)])

    @property
    def features(self) -> frozenset[str]:
        """How the case differs from the simplest. Those of a shrunk case are its fault's trigger."""
        sizes = [math.prod(shape) for shape in self.shapes]
        present = {
            "half": bool(self.used_dtypes & set(HALF)),
            "complex": any(name.startswith("complex") for name in self.used_dtypes),
            "float64": self.used_dtypes == {"float64"},
            "mixed-dtypes": len(self.used_dtypes) > 1,
            "4-d": any(len(shape) == 4 for shape in self.shapes),
            "empty": 0 in sizes,
            "0-d": () in self.shapes,
            "one-element": 1 in sizes,
            "side-of-1": any(1 in shape and math.prod(shape) > 1 for shape in self.shapes),
            "long-list": len(sizes) > 8,
            "large": self.shape_matters and max(sizes) > 64,
            "many-dimensions": self.shape_matters and max(map(len, self.shapes)) > 2,
            "zero-param": self.size == 0,
            "zero-grad": self.grad_size == 0 or self.some_zeros,
            "tiny-grad": 0 < self.grad_size < 1,
            "huge-grad": self.grad_size > 1,
            "missing-grad": bool(self.missing),
            "steady-grad": self.steady,
            "non-contiguous": self.layout not in (None, "offset"),
            f"{self.layout}-param": self.layout in ("strided", "offset"),
            # However the two differ, it is one mistake to assume that they do not.
            "grad-strides": self.grad_layout != self.layout and self.layout != "strided",
        }
        return frozenset(self.named_features | {name for name, holds in present.items() if holds})

    @property
    def named_features(self) -> set[str]:
        """The features that the optimizer itself names: its options and its back end."""
        names = {*self.options, *self.region_options, *(name for name, _ in self.region)}
        if self.under_test:
            names.add(self.under_test[0])
        if self.backend:
            names.add(self.backend)
        return names

    def simpler(self, plain_shapes: tuple[Shape, ...]) -> Iterator["InputCase"]:
        """Cases that are one simplification away, the greatest first."""
        count = len(self.shapes)
        yield self.but(backend=None)
        yield self.but(options={})
        yield self.but(region=tuple(x for x in self.region if x != NO_FLAGS))
        yield from map(self.without, [*self.options, *self.region_options])
        for steps in sorted({1, 2, 3, self.steps // 2, self.steps * 7 // 8} - {0}):
            if steps < self.steps:
                kept = tuple(pair for pair in self.missing if pair[0] < steps)
                yield self.but(steps=steps, missing=kept, at=min(self.at, steps - 1))
        yield self.but(at=min(self.at, 1))
        if count > 4:
            yield from (self._only(range(count // 2)), self._only(range(count // 2, count)))
            yield from (self._only(range(count - drop)) for drop in (count // 4, count // 8 or 1, 1))
        elif count > 1:
            yield from (self._only([j for j in range(count) if j != i]) for i in reversed(range(count)))
        yield self.but(dtypes=("float32",))
        if len(self.dtypes) > 1:
            yield from (self.but(dtypes=(dtype,)) for dtype in self.dtypes[:2])
        yield self.but(missing=())
        yield from (
            self.but(missing=self.missing[:i] + self.missing[i + 1 :]) for i in range(len(self.missing))
        )
        yield from (self.but(layout=None, grad_layout=None), self.but(layout=None))
        yield self.but(grad_layout=self.layout)
        yield from (
            self.but(size=1.0),
            self.but(grad_size=1.0),
            self.but(some_zeros=False),
            self.but(steady=False),
        )
        if count > 4:
            yield self.but(shapes=(plain_shapes[0],) * count)
        for i, shape in enumerate(self.shapes if count <= 4 else ()):
            for other in _smaller(shape, plain_shapes):
                yield self.but(shapes=(*self.shapes[:i], other, *self.shapes[i + 1 :]))

    def _only(self, kept: range | list[int]) -> "InputCase":
        dtypes = tuple(map(self.dtype_of, kept))
        return self.but(
            shapes=tuple(self.shapes[i] for i in kept),
            dtypes=dtypes[:1] if len(set(dtypes)) == 1 else dtypes,
            missing=tuple((step, kept.index(i)) for step, i in self.missing if i in kept),
        )

    def describe(self) -> str:
        """The parameters and their gradients, in words."""
        tensors = [f"{self.dtype_of(i)} {list(shape)}" for i, shape in enumerate(self.shapes)]
        if len(tensors) == 1:
            parts = [f"one parameter, {tensors[0]}"]
        elif len(tensors) <= 3:
            parts = [f"{len(tensors)} parameters, {' and '.join(tensors)}"]
        else:
            parts = [f"{len(tensors)} parameters, {' or '.join(dict.fromkeys(tensors))}"]
        notes = {
            f"{self.layout} parameters": self.layout,
            f"{self.grad_layout or 'contiguous'} gradients": self.grad_layout != self.layout,
            "parameters that start at zero": self.size == 0,
            "all-zero gradients": self.grad_size == 0,
            f"gradients near {self.grad_size:g}": self.grad_size not in (0, 1),
            "the same gradients at every step": self.steady,
            "some zeros in the gradients": self.some_zeros,
        }
        parts += [note for note, holds in notes.items() if holds]
        for index in sorted({index for _, index in self.missing}):
            steps = ", ".join(str(step + 1) for step, i in self.missing if i == index)
            parts.append(f"no gradient for parameter {index} at step {steps}")
        return "; ".join(parts)


def _smaller(shape: Shape, plain_shapes: tuple[Shape, ...]) -> Iterator[Shape]:
    """Shapes of at least two elements: fewer are a feature of their own."""
    size = math.prod(shape)
    candidates = [(2,), (2, 2), (2,) * len(shape), *plain_shapes]
    if len(shape) == 1:
        candidates += [(size // 2,), (size // 2 + 1,), (size * 3 // 4,)]
        if size < 200:
            candidates.append((size - 1,))
    for other in dict.fromkeys(candidates):
        if math.prod(other) >= 2 and (size < 2 or math.prod(other) < size):
            yield other
