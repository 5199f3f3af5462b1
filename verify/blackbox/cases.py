"""The cases that relations choose from: systematic ones that no seed can miss, and drawn ones."""

import functools
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import hypothesis
from hypothesis import strategies as st

from truestep.verify.blackbox.case import InputCase, Shape
from truestep.verify.blackbox.execution import Completed, Raised
from truestep.verify.blackbox.experiments import ExperimentRunner
from truestep.verify.core.signature import CONVENTIONAL, is_path_flag

Options: TypeAlias = Mapping[str, Any]

CONVOLUTION: Shape = (4, 3, 2, 2)
MOST_PAIRS = 40
DRAWN = 8
"""The number of random cases."""
NARROW = 2
"""With the number of regions added: each gets one in so many of the long cases and the mixtures."""
MOST_SPARSE = 2**14
"""Elements. Making a larger sparse gradient takes far longer than any step."""
LONG_RUN = 4
"""In a region whose runs take this many times as long, only torch's own options are varied."""
HEAVY = 120
"""Operations in a step of two small tensors. Adam takes about 30."""


class MissingGradients(NamedTuple):
    """Gradients that come late, skip a step or never come."""

    late: InputCase
    first_late: InputCase
    skipping: InputCase
    frozen: InputCase
    all_late: InputCase


class OddShapes(NamedTuple):
    empty: InputCase
    scalar: InputCase
    one_element: InputCase
    many_dimensions: InputCase
    thin_matrices: InputCase
    thin_kernels: InputCase


class OddValues(NamedTuple):
    zero_gradients: InputCase
    zero_parameters: InputCase
    some_zeros: InputCase
    tiny: InputCase
    huge: InputCase


@dataclass(frozen=True)
class Region:
    """How a source's input differs from the simplest, so that further code of the subject runs."""

    kinds: frozenset[str] = frozenset()
    """Such as "size", "dtype" or an option's name. The simplest input has none."""
    guessed: frozenset[str] = frozenset()
    """The features that may not be valid input."""
    length: float = 1.0
    """How many times as long a run takes, for its sizes and its number of steps."""


class CaseSource:
    def __init__(self, runner: ExperimentRunner, base: InputCase, *, thorough: bool, sample: int = 1) -> None:
        self._sample = sample
        self.runner, self.base, self.thorough = runner, base, thorough
        self.known = runner.signature.options
        self.region, self.root = Region(), self
        self.regions: list[CaseSource] = []
        """In the root, the sources of those that have been found."""
        self.backends: list[str | None] = [None]
        """Those that can take a step here."""
        self.refused_backends: dict[str, Raised] = {}
        for name in list(runner.signature.paths)[1:]:
            ran = runner.first_run(base.but(backend=name, steps=1))
            if isinstance(ran, Raised) and ran.refusal:
                self.refused_backends[name] = ran
            else:
                self.backends.append(name)

    def within(self, runner: ExperimentRunner, base: InputCase, region: Region) -> "CaseSource":
        """The source of a region's cases. It mixes fewer options."""
        source = CaseSource(runner, base, thorough=self.thorough, sample=self._sample)
        source.region, source.root = region, self.root
        source.known = {
            name: option
            for name, option in self.known.items()
            if name not in base.region_options and (region.length < LONG_RUN or name in CONVENTIONAL)
        }
        return source

    @property
    def is_narrow(self) -> bool:
        return self.root is not self and not self.thorough

    @functools.cached_property
    def weight(self) -> int:
        """How many times the usual work a step is. Operations are counted and not timed, so that the same
        seed gives the same result."""
        if self.region.length > 2:
            return round(self.root.weight * self.region.length)
        most = max(self.runner.operation_log(self.base, backend).operations for backend in self.backends)
        return 1 if self.thorough else min(1 + most // (2 * HEAVY), 20)

    @property
    def heavy(self) -> bool:
        """Whether the largest and longest cases are left out. So they are if gradients follow the
        parameters, since a long run may then diverge through no fault of the optimizer's."""
        return self.weight > 2 or self.runner.driver.needs not in ("gradients", "sparse")

    def thinned(self, cases: Iterable[InputCase]) -> Iterator[InputCase]:
        """The first on each back end, the first with several options, the short and simple ones, and one in
        `weight` of the rest."""
        chance = random.Random(0)
        has_had_options = self.is_narrow or self._sample > 1
        for i, case in enumerate(cases):
            rarity = self._sample * self.weight
            if self.is_narrow and (case.options or case.backend or case.steps > 50):
                rarity *= NARROW + len(self.root.regions)
            drawn = i < len(self.backends) or chance.random() * rarity < 1
            if len(case.options) > 1 and not (case.backend or has_had_options or case.steps > 50):
                drawn = has_had_options = True
            brief = case.steps <= 3 and len(case.shapes) <= 4 and not (case.options or case.backend)
            if drawn or (brief and self._sample == 1 and self.region.length < 20):
                yield case

    def spared(self, cases: Iterable[InputCase]) -> Iterable[InputCase]:
        """One in a quick run, and in a region those with no further option."""
        if self.thorough:
            return cases
        if self.is_narrow:
            return (x for x in cases if not (x.backend or x.options))
        return itertools.islice(cases, 1 if self._sample > 1 else None)

    def accepts(self, options: Options) -> bool:
        """Whether the subject accepts the options. It may still crash on them."""
        ran = self.runner.run(case := self.base.but(options=options, steps=1))
        return isinstance(ran, Completed) or not (ran.refusal or ran.in_constructor or self.lacking(case))

    def lacking(self, case: InputCase) -> str | None:
        """An argument that is left at None, where the case's options raise for want of a value for it."""
        ran = self.runner.run(case)
        if not (case.options and isinstance(ran, Raised) and "NoneType" in ran.message):
            return None
        for name in (name for name, value in self.runner.settings(case).items() if value is None):
            values = self.known[name].values if name in self.known else (0.5, 3)
            for value in values if not is_path_flag(name) else ():
                given = case.but(options={**case.options, name: value})
                if not isinstance(value, bool) and isinstance(self.runner.run(given), Completed):
                    return name
        return None

    def runs(self, options: Options) -> bool:
        return isinstance(self.runner.run(self.base.but(options=options)), Completed)

    def certain(self, case: InputCase) -> bool:
        """Whether all its option values are known to be valid, and not only guessed."""
        known = self.runner.signature.options
        return self.region.guessed.isdisjoint(case.features) and all(
            known[name].certain for name in case.features - case.region_options.keys() if name in known
        )

    @functools.cached_property
    def settings(self) -> dict[str, list[Options]]:
        """For each option, its accepted values: each alone, or with the one other option that it needs."""
        found: dict[str, list[Options]] = {}
        for name, option in self.known.items():
            others = [{other: x.values[0]} for other, x in self.known.items() if other != name]
            tried = ([{**other, name: value} for other in ({}, *others)] for value in option.values)
            found[name] = [x for choices in tried for x in itertools.islice(filter(self.accepts, choices), 1)]
        return found

    @functools.cached_property
    def single_options(self) -> list[Options]:
        """No option, and then each on its own. A zero is always tried, since it takes another branch."""
        firsts = [
            x
            for settings in self.settings.values()
            for x in settings
            if self.thorough or x is settings[0] or 0 in x.values()
        ]
        return _distinct([{}, *firsts])

    @functools.cached_property
    def option_combinations(self) -> list[Options]:
        """Many options at once: all that go together, from either end, and two halves."""
        single_options = [x for x in self.single_options if self.runs(x)]
        rows = []
        for order in (single_options, single_options[::-1], single_options[::2], single_options[1::2]):
            row: Options = functools.reduce(lambda row, x: {**x, **row}, order, {})
            if not self.runs(row):
                row = functools.reduce(
                    lambda row, x: {**x, **row} if self.runs({**x, **row}) else row, order, {}
                )
            rows.append(row)
        return _distinct(rows)

    @property
    def option_pairs(self) -> list[Options]:
        if self.is_narrow:
            return []
        pairs: list[Options] = [
            {**one, **other} for one, other in itertools.combinations(self.single_options[1:], 2)
        ]
        if len(pairs) > MOST_PAIRS and not self.thorough:
            pairs = random.Random(self.base.seed).sample(pairs, MOST_PAIRS)
        return pairs

    @property
    def few_options(self) -> list[Options]:
        """Options enough to reach most branches, for cases that are about something else."""
        return _distinct([{}, *self.option_combinations[: None if self.thorough else 2]])

    @property
    def all_options(self) -> list[Options]:
        if self.is_narrow:
            return self.few_options
        return _distinct([*self.single_options, *self.option_combinations])

    def cross(
        self, options: Iterable[Options], cases: Iterable[InputCase] | None = None
    ) -> Iterator[InputCase]:
        """The cases, or the base case, on every back end and with each of the options."""
        for case, chosen, backend in itertools.product(
            [self.base] if cases is None else cases, options, self.backends
        ):
            yield case.but(backend=backend, options=chosen)

    def sized(self, elements: int) -> Shape:
        """A shape that the subject takes, and that lies in the region."""
        if self.base.shape_matters:
            first, *others = shape = self.base.shapes[-1]
            if "size" not in self.region.kinds or elements > math.prod(shape):
                return (max(first, -(-elements // math.prod(others))), *others) if elements > 40 else shape
            return shape
        return (elements,) if any(len(shape) == 1 for shape in self.base.shapes) else (elements // 4 + 1, 4)

    @property
    def missing_gradients(self) -> MissingGradients:
        base = self.base
        return MissingGradients(
            late=base.but(missing=((0, 1),)),
            first_late=base.but(missing=((0, 0), (1, 0))),
            skipping=base.but(missing=((1, 0), (3, 1))),
            frozen=base.but(missing=tuple((step, 0) for step in range(base.steps))),
            all_late=base.but(missing=((0, 0), (0, 1))),
        )

    @property
    def missing_among_equals(self) -> list[InputCase]:
        """Tensors of one shape, which can be mixed up without an error when one of them is left out."""
        equal = self.base.but(shapes=self.base.shapes[:1] * 3, steps=3)
        return [equal.but(missing=((0, 0), (2, 1))), equal.but(missing=((1, 0),))]

    @property
    def odd_shapes(self) -> OddShapes:
        first, short = self.base.shapes[0], self.base.but(steps=3)
        return OddShapes(
            empty=short.but(shapes=(first, (0, *self.sized(4)[1:]), first)),
            scalar=short.but(shapes=((), first)),
            one_element=short.but(shapes=((1,) * len(self.sized(4)), first)),
            many_dimensions=short.but(shapes=(CONVOLUTION, (2, 3, 2))),
            thin_matrices=short.but(shapes=((1, 5), (5, 1))),
            thin_kernels=short.but(shapes=((3, 1, 2, 2), (1, 3, 1, 1))),
        )

    @property
    def odd_values(self) -> OddValues:
        base = self.base
        return OddValues(
            zero_gradients=base.but(grad_size=0),
            zero_parameters=base.but(size=0),
            some_zeros=base.but(some_zeros=True),
            tiny=base.but(grad_size=1e-8),
            huge=base.but(grad_size=1e4),
        )

    @property
    def float64(self) -> InputCase:
        return self.base.but(dtypes=("float64",))

    @property
    def mixed_dtypes(self) -> InputCase:
        dtypes = ("bfloat16", "float32", "float64")
        return self.half("bfloat16").but(dtypes=dtypes, shapes=(self.sized(17),) * 4)

    def half(self, dtype: str) -> InputCase:
        """Small parameters and few steps, so that the update is much larger than the rounding."""
        return self.base.but(
            dtypes=(dtype,), shapes=(self.sized(67), self.base.shapes[0]), steps=2, size=2**-4
        )

    @property
    def long_list(self) -> InputCase:
        """More tensors than fit one kernel launch."""
        count = 330 if self.thorough else 10 if self.heavy or self.is_narrow else 130
        count = max(3, int(count / self.region.length))
        return self.base.but(steps=2, shapes=(self.sized(4),) * count)

    @property
    def large(self) -> list[InputCase]:
        """Tensors wider than a vector or a block, and the long list."""
        short = self.base.but(steps=2)
        cases = [short.but(shapes=(self.sized(4099), (33, 35))), self.long_list]
        if self.thorough:
            cases.append(short.but(shapes=(self.sized(65_539),)))
        return cases

    @functools.cached_property
    def drawn(self) -> list[InputCase]:
        """Mixtures of options, shapes, dtypes, sizes and missing gradients, which depend on the seed."""
        if self.is_narrow:
            return []
        least_dims = min(map(len, self.base.shapes))
        shape = st.lists(
            st.integers(2, 6), min_size=least_dims, max_size=max(map(len, self.base.shapes))
        ).map(tuple)
        settings = [x for each in self.settings.values() for x in each if self.runs(x)]
        found: list[InputCase] = []

        @hypothesis.seed(self.base.seed)
        @hypothesis.settings(
            hypothesis.settings.get_profile("default"),
            max_examples=1 + DRAWN * (20 if self.thorough else 1),
            derandomize=False,
            database=None,
            deadline=None,
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(st.data())
        def draw(data: st.DataObject) -> None:
            shapes = data.draw(
                st.lists(shape | st.sampled_from([16, 33, 64]).map(self.sized), min_size=2, max_size=3)
            )
            steps = data.draw(st.integers(3, 12))
            absent = st.tuples(st.integers(0, steps - 1), st.integers(0, len(shapes) - 1))
            chosen = data.draw(st.lists(st.sampled_from([{}, *settings]), min_size=2, max_size=5))
            case = self.base.but(
                shapes=tuple(shapes),
                steps=steps,
                backend=data.draw(st.sampled_from(self.backends[::-1])),
                options={name: value for options in chosen for name, value in options.items()},
                dtypes=(data.draw(st.sampled_from(["float32", "float64"])),),
                grad_size=10.0 ** data.draw(st.just(0) | st.integers(-8, 4)),
                some_zeros=data.draw(st.booleans()),
                missing=tuple(sorted(data.draw(st.sets(absent, max_size=2)))),
                seed=data.draw(st.integers(0, 9999)),
            )
            hypothesis.assume(self.accepts(case.options))
            found.append(case)

        draw()
        return found[1:]  # The first is always the simplest.


def _distinct(rows: Sequence[Options]) -> list[Options]:
    return [row for i, row in enumerate(rows) if row not in rows[:i]]
