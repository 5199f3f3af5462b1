"""Draws valid cases directly, so that none has to be thrown away."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from truestep.verify.embedding import options
from truestep.verify.embedding.case import Case
from truestep.verify.oracle.embedding import Settings

_DIMS = (8, 4, 1, 3, 7, 15, 16, 17, 20, 33, 64, 72, 128, 131, 260)
_ROWS = (40, 1, 2, 7, 300, 5000, 70000)
_MOST_WEIGHTS = 1 << 19


def simplest(optimizer: str, seed: int = 0) -> Case:
    return Case(Settings(((60, 8), (50, 8)), (0, 1), optimizer, lr=0.5, eps=0.2), seed=seed)


def each_option(
    optimizers: Sequence[str], lacks: Collection[frozenset[str]], seed: int, *, rotate: bool
) -> Iterator[Case]:
    """The simplest cases, and each option alone on them. With `rotate`, the optimizers take turns."""
    yield from (plain := [simplest(optimizer, seed) for optimizer in optimizers])
    for turn, option in enumerate(options.OPTIONS.values(), seed):
        offered = [x for x in map(option.add, plain) if not any(y <= options.of(x) for y in lacks)]
        yield from [offered[turn % len(offered)]] if rotate and offered else offered
    for optimizer in optimizers[-1:] if rotate else optimizers:  # Pairs whose two halves scale one term.
        for pair in (("mean", "weighted"), ("mean", "max_gradient"), ("duplicates", "max_gradient")):
            yield options.OPTIONS[pair[1]].add(options.OPTIONS[pair[0]].add(simplest(optimizer, seed)))


def crowded(optimizer: str, seed: int) -> Case:
    """Large enough to be shared among threads, with rows that occur hundreds of times."""
    settings = Settings(((3000, 64), (50, 64)), (0, 0, 1), optimizer, lr=0.5)
    return Case(settings, batch=300, lengths=(1, 12), hot_rows=8, seed=seed)


def one_frequent_row(optimizer: str, seed: int) -> Case:
    """Small, but with a row that occurs so often that several warps share it."""
    return Case(
        Settings(((4, 64),), (0,), optimizer, lr=0.5), batch=4, lengths=(9, 12), hot_rows=1, seed=seed
    )


@st.composite
def cases(
    draw: st.DrawFn, optimizers: Sequence[str], avoided: Collection[frozenset[str]], *, small: bool = False
) -> Case:
    def one(*values: Any) -> Any:
        return draw(st.sampled_from(values))

    pooling, scale = one("sum", "mean", "none", "sum", "mean"), 10.0 ** one(0, -1, 1, -3, -6, 2)
    dims = draw(st.lists(st.sampled_from(_DIMS[:-3] if small else _DIMS), min_size=1, max_size=4))
    if pooling == "none":
        dims = dims[:1] * len(dims)
    tables = tuple((min(one(*_ROWS), _MOST_WEIGHTS // dim), dim) for dim in dims)
    features = list(range(len(tables))) + draw(st.lists(st.integers(0, len(tables) - 1), max_size=2))
    features = draw(st.permutations(features))[one(0, 0, 0, 1) * (len(features) > 1) :]
    dtype = one("float32", "float32", "float32", "float16", "bfloat16", "float64")
    settings = Settings(
        tables,
        tuple(features),
        one(*optimizers),
        lr=one(0.5, 0.01, 3.0),
        eps=one(0.2, 1e-8, 1e-3),
        pooling=pooling,
        weight_decay=one(0.0, 0.25, 0.0, 0.01),
        weight_decay_mode=one("l2", "decoupled"),
        max_norm=one(None, None, None, 1.0, 0.1),
        max_gradient=one(None, None, 0.3 * scale),
        dtype=dtype,
        output_dtype=one("float32", dtype, dtype, "float16", "bfloat16"),
        stochastic_rounding=dtype.endswith("16") and draw(st.booleans()),
    )
    case = Case(
        settings,
        batch=one(4, 1, 2, 4, 7, 7, 7 if small else 33, 0),
        lengths=one((1, 3), (0, 3), (1, 1), (0, 9), (0, 9), (1, 9 if small else 70), (0, 0)),
        hot_rows=one(0, 1, 3, 20),
        index_dtype=one("int64", "int32"),
        scale=scale,
        steps=one(2, 1, 3, 2 if small else 5),
        lr_factor=one(1.0, 0.5, 1.0, 0.0),
        seed=draw(st.integers(0, 999)),
    )
    if pooling != "none" and one(False, False, True):
        ranks = draw(st.integers(1, 3))
        case = replace(
            case, batch=tuple(tuple(draw(st.integers(1, 4)) for _ in range(ranks)) for _ in features)
        )
    if pooling != "none" and draw(st.booleans()):
        wanted = draw(st.none() | st.tuples(*(st.booleans() for _ in features)))
        case = replace(case, weighted=True, feature_requires_grad=wanted)
    return options.avoiding(case, avoided)
