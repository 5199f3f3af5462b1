"""Follows a subject with every oracle, from the plainest case on, and takes on departures as they show."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from truestep.verify import oracle
from truestep.verify.blackbox import tolerance
from truestep.verify.blackbox.case import HALF, InputCase
from truestep.verify.blackbox.cases import CaseSource, Options
from truestep.verify.blackbox.contents import first_group
from truestep.verify.blackbox.execution import Completed
from truestep.verify.blackbox.likeness import departures, meanings
from truestep.verify.blackbox.likeness.departures import Departure, Variant
from truestep.verify.blackbox.wording import condition, sentence
from truestep.verify.bounds import Array
from truestep.verify.core.evidence import flat

ELEMENTS = 32
"""Of each tensor. The oracles are elementwise, so a few show as much as all."""
LATE = 40
"""The steps of the longest case."""
LARGE = (64, 128)
"""Past the sizes at which optimizers begin to factor, orthogonalize or quantize."""
MOST_NEW = 2
"""Departures that one case may add."""

_LEAST_COSINE = 0.5
_RATES = ("betas", "alpha", "rho")
_LAST = ("eps", "weight_decay")
"""These have the most conventions, and the search ends at the first that it does not know."""
_BESIDE_MOMENTUM = ("nesterov", "dampening", "centered", "weight_decay")
"""Without momentum, these do nothing or their conventions coincide."""
_DEFINING = {"asgd": "lambd"}
"""Without this option, the oracle is another in all but name."""
_PREFERRED = ("adam", "adamw", "sgd")
_TRACE = f"trace.append(torch.cat([p.detach().flatten()[:{ELEMENTS}].double() for p in params]))"


class Probe(NamedTuple):
    case: InputCase
    option: str | None = None
    """The oracle's name for the option that the case is about."""


class Gap(NamedTuple):
    """Where a subject leaves a variant."""

    probe: Probe
    step: int
    share: float
    """Of the distance that the parameters have moved."""


@dataclass(frozen=True)
class Likeness:
    variant: Variant
    plain: InputCase
    """The first probe: the simplest case, without weight decay."""
    followed: int
    """The number of probes in which the variant takes the subject's steps."""
    gap: Gap | None
    """None if that is all of them."""
    shown_by: tuple[Probe, ...] = ()
    """For each departure, the first probe that needed it."""
    cosine: float = 1.0
    """Between its steps and the subject's, if it follows no probe. That disregards their lengths."""

    @property
    def is_exact(self) -> bool:
        return not (self.gap or self.variant.departures)

    @property
    def distance(self) -> tuple[float, ...]:
        """Lower is nearer."""
        count = len(self.variant.departures)
        if not self.gap:
            return (0, count)
        if not self.followed:
            return (2, -round(self.cosine, 3), -self.gap.step)
        return (1, count, -self.followed, -self.gap.step, round(self.gap.share, 3))


@functools.lru_cache(maxsize=1)
def likenesses(source: CaseSource) -> Sequence[Likeness]:
    """To each oracle that could be tried, the nearest first."""
    if source.runner.driver.needs not in ("gradients", "sparse") or source.base.used_dtypes & set(HALF):
        return []
    subject = _Subject(source)
    names = sorted(oracle.NAMES, key=lambda name: name not in _PREFERRED)
    return sorted(filter(None, (_Search(subject, name).run() for name in names)), key=lambda x: x.distance)


def followed(source: CaseSource) -> Likeness | None:
    """To the nearest oracle that takes the subject's steps in the simplest case, if any does."""
    return next((x for x in likenesses(source.root) if x.followed), None)


def matches(found: Sequence[Likeness]) -> list[str]:
    return [x.variant.name for x in found if x.is_exact]


def in_words(found: Sequence[Likeness]) -> str:
    nearest = found[0]
    name, gap = nearest.variant.name, nearest.gap
    if nearest.is_exact:
        return f"It steps {', and '.join(f'as {name} does' for name in matches(found))}"
    but = " and ".join(x.words for x in nearest.variant.departures)
    alike = f"It steps as {name} does" + (f", but {but}" if but else "")
    if gap is None:
        return alike
    where = f"at step {gap.step}, by {float(f'{100 * gap.share:.2g}'):g}% of the distance moved"
    if nearest.followed:
        case = gap.probe.case
        when = f"with a parameter of shape {list(LARGE)}, " if case.shapes == (LARGE,) else condition(case)
        return f"{alike}. {sentence(f'{when}it departs from that {where}')}"
    if nearest.cosine < _LEAST_COSINE:
        return f"It steps as no oracle does, and is far even from the nearest, {name}"
    return f"It steps as no oracle does. The nearest is {name}, from which it departs {where}"


class _Subject:
    """Its settings and its steps, each worked out once for all the oracles."""

    def __init__(self, source: CaseSource) -> None:
        self.source, self._runner = source, source.runner
        ran = self._runner.run(source.base)
        self._in_group = dict(first_group(ran.optimizer)) if isinstance(ran, Completed) else {}
        self._in_group.pop("decoupled_weight_decay", None)  # torch's AdamW is its Adam with this set.
        self._traces: dict[str, Array | None] = {}

    def settings(self, case: InputCase, oracle_name: str) -> dict[str, Any]:
        """A factory or a parent may set options that the signature does not show under any name."""
        given = self._runner.settings(case)
        shown = meanings.names(oracle_name, given)
        return {**{name: x for name, x in self._in_group.items() if name not in shown}, **given}

    def trace(self, case: InputCase) -> Array | None:
        """For each step, the parameters after it. None if it raises or they do not stay finite."""
        if (key := repr(case)) not in self._traces:
            finish = 'results(optimizer, params)\nreturn {"trace": torch.stack(trace)}'
            ran = self._runner.run(
                case, self._runner.plain(case, first="trace = []", after=_TRACE, finish=finish)
            )
            steps = ran.results["trace"].cpu().numpy() if isinstance(ran, Completed) else None
            self._traces[key] = steps if steps is not None and np.isfinite(steps).all() else None
        return self._traces[key]

    def inputs(self, case: InputCase) -> tuple[Array, Iterator[Array]]:
        starts, gradients = self._runner.inputs(case)
        return _sample(starts), map(_sample, gradients)


class _Search:
    def __init__(self, subject: _Subject, name: str) -> None:
        self._subject, self._source, self._name = subject, subject.source, name
        self._names = meanings.names(name, subject.settings(subject.source.base, name))
        decays = [x for x in self._names.get("weight_decay", ()) if x in self._source.known]
        without_decay = {x: 0.0 for x in decays if self._source.known[x].default}
        self._plain = self._source.base.but(
            options=without_decay if self._source.accepts(without_decay) else {}
        )

    def run(self) -> Likeness | None:
        if (defining := _DEFINING.get(self._name)) and defining not in self._names:
            return None
        if self._subject.trace(self._plain) is None:
            return None
        variant = bare = Variant(self._name, self._options(self._plain))
        followed: list[Probe] = []
        for probe in self._probes():
            if gap := self._gap(variant, probe):
                # The departures so far may have fitted by a coincidence of the default options.
                starts = [variant, bare] if variant.departures else [bare]
                fitting = (
                    x
                    for start in starts
                    for x in self._extended(start, probe)
                    if not any(self._gap(x, each) for each in (probe, *followed))
                )
                if (longer := next(fitting, None)) is None:
                    return self._likeness(variant, followed, gap)
                variant = longer
            followed.append(probe)
        return self._likeness(variant, followed, None)

    def _likeness(self, variant: Variant, followed: list[Probe], gap: Gap | None) -> Likeness:
        shown_by = tuple(
            next((probe for probe in followed if self._gap(variant.without(x), probe)), followed[-1])
            for x in variant.departures
        )
        # A rule may scale each tensor on its own, so one is compared.
        first = min(math.prod(self._plain.shapes[0]), ELEMENTS)
        cosine = 1.0 if followed else _mean_cosine(*(x[:, :first] for x in self._plain_updates(variant)))
        return Likeness(variant, self._plain, len(followed), gap, shown_by, cosine)

    def _options(self, case: InputCase) -> dict[str, Any]:
        """An option that the subject lacks is taken to be written into its code, with torch's default."""
        return {
            **meanings.defaults(self._name),
            **meanings.translated(self._name, self._subject.settings(case, self._name)),
        }

    def _probes(self) -> Iterator[Probe]:
        source, plain = self._source, self._plain
        yield Probe(plain)
        # Other options are tried beside faster averages, without which AMSGrad's maximum barely shows.
        beside: Options = plain.options
        for name in sorted(self._names, key=lambda x: (x not in _RATES, x in _LAST, x != "momentum")):
            for setting in (x for part in self._names[name] for x in source.settings.get(part, [])[:1]):
                options = {**beside, **setting}
                if name in _BESIDE_MOMENTUM and "momentum" in source.known:
                    options = {**next(iter(source.settings["momentum"]), {}), **options}
                yield Probe(plain.but(options=options), name)
                beside = options if name in _RATES else beside
        yield Probe(plain.but(grad_size=1e-7))
        shared = {part for parts in self._names.values() for part in parts}
        many = {name: value for name, value in source.few_options[-1].items() if name in shared}
        yield Probe(source.base)
        yield from map(Probe, source.cross([many]))
        yield Probe(source.base.but(shapes=(LARGE,), steps=3))
        if not source.heavy:
            yield Probe(source.base.but(steps=LATE))

    def _gap(self, variant: Variant, probe: Probe) -> Gap | None:
        if (trace := self._subject.trace(probe.case)) is None:
            return None
        options = self._options(probe.case)
        start, gradients = self._subject.inputs(probe.case)
        share = tolerance.share_of_update(tolerance.FLOAT32, options)
        moved = 0.0
        for step, (seen, right) in enumerate(
            zip(trace, variant.steps(start, gradients, options), strict=True), 1
        ):
            moved = max(moved, _largest(right - start), _largest(seen - start))
            gap = _largest(seen - right)
            if not gap <= share * moved + step * tolerance.FLOAT32 * _largest(seen):
                return Gap(probe, step, gap / moved if math.isfinite(gap) else math.inf)
        return None

    def _extended(self, variant: Variant, probe: Probe) -> Iterator[Variant]:
        """The variant with further departures, the fewest first."""
        options = self._options(probe.case)
        choices = [
            x
            for x in departures.KNOWN
            if self._name in x.oracles
            and x not in variant
            and (not x.shows_with or options.get(x.shows_with))
            and (x.part != "betas" or "betas" in self._names)
        ]
        if probe.option == "lr":  # At one learning rate, it looks like any other factor.
            choices.append(departures.RATE_TWICE)
        if probe.option:
            own = " and ".join(self._names[probe.option])
            choices.insert(0, Departure(f"ignores {own}", ignored=probe.option))
        for count in range(1, MOST_NEW + 1):
            for new in itertools.combinations(choices, count):
                parts = [x.part for x in (*variant.departures, *new) if x.part]
                if len(parts) == len(set(parts)):
                    yield replace(variant, departures=(*variant.departures, *new))
        if probe.case is self._plain:
            seen, right = (x.ravel() for x in self._plain_updates(variant))
            if right.any() and (scale := float(seen @ right / (right @ right))) > 0:
                longer = Departure(
                    f"with steps that are {float(f'{scale:.3g}'):g} times as long", scale=scale
                )
                yield replace(variant, departures=(longer,))

    def _plain_updates(self, variant: Variant) -> tuple[Array, Array]:
        """The subject's and the variant's, with a row for each step."""
        start, gradients = self._subject.inputs(self._plain)
        seen = self._subject.trace(self._plain)
        assert seen is not None
        right = np.array(list(variant.steps(start, gradients, self._options(self._plain))))
        return np.diff(seen, axis=0, prepend=[start]), np.diff(right, axis=0, prepend=[start])


def _sample(tensors: Sequence[Tensor | None]) -> Array:
    return np.concatenate([flat(x)[:ELEMENTS] for x in tensors if x is not None])


def _mean_cosine(one: Array, other: Array) -> float:
    """Over the rows in which neither is zero."""
    norms = np.linalg.norm(one, axis=1) * np.linalg.norm(other, axis=1)
    moved = np.isfinite(norms) & (norms > 0)
    return float(((one * other).sum(1)[moved] / norms[moved]).mean()) if moved.any() else 0.0


def _largest(values: Array) -> float:
    return float(np.abs(values).max(initial=0.0))
