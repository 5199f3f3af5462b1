"""What a case can exercise: how to tell that it does, and how to take that away and leave it valid."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from truestep.verify.embedding.case import Case

OPTIMIZERS = ("sgd", "adagrad", "rowwise_adagrad")


class Option(NamedTuple):
    used: Callable[[Case], object]
    drop: Callable[[Case], Case]
    add: Callable[[Case], Case]
    """Meant for the simplest case."""


def configured(case: Case, **changes: Any) -> Case:
    return replace(case, settings=replace(case.settings, **changes))


def _setting(name: str, plain: Any, value: Any, *, exactly: bool = True) -> Option:
    return Option(
        lambda case: (
            getattr(case.settings, name) == value if exactly else getattr(case.settings, name) != plain
        ),
        lambda case: configured(case, **{name: plain}),
        lambda case: configured(case, **{name: value}),
    )


def _field(name: str, plain: Any, value: Any) -> Option:
    return Option(
        lambda case: getattr(case, name) != plain,
        lambda case: replace(case, **{name: plain}),
        lambda case: replace(case, **{name: value}),
    )


def _decay(mode: str) -> Option:
    return Option(
        lambda case: case.settings.weight_decay and case.settings.weight_decay_mode == mode,
        lambda case: configured(case, weight_decay=0.0),
        lambda case: configured(case, weight_decay=0.25, weight_decay_mode=mode),
    )


def _weights(dtype: str) -> Option:
    plain = {"dtype": "float32", "stochastic_rounding": False}
    return _setting("dtype", "float32", dtype)._replace(drop=lambda case: configured(case, **plain))


def _map(case: Case) -> tuple[int, ...]:
    return case.settings.feature_table_map


def _used(case: Case) -> list[int]:
    """The tables that features use, in the order of their first ones."""
    return list(dict.fromkeys(_map(case)))


def _keeping(case: Case, tables: Iterable[int], features: Iterable[int] | None = None) -> Case:
    kept = list(tables)
    features = map(kept.index, _map(case)) if features is None else features
    return configured(
        case, tables=tuple(case.settings.tables[t] for t in kept), feature_table_map=tuple(features)
    )


def _dims(case: Case, change: Callable[[int, int], int]) -> Case:
    return configured(
        case, tables=tuple((rows, change(t, dim)) for t, (rows, dim) in enumerate(case.settings.tables))
    )


def _grouped(case: Case) -> tuple[int, ...]:
    return tuple(sorted(_map(case), key=_used(case).index))


def _shared(features: tuple[int, ...]) -> Callable[[Case], Case]:
    return lambda case: replace(configured(case, feature_table_map=features), hot_rows=3)


def _wanting(case: Case) -> Case:
    wanted = tuple(f % 2 == 1 for f in range(len(_map(case))))
    return replace(case, weighted=True, feature_requires_grad=wanted)


OPTIONS: Mapping[str, Option] = {
    "duplicates": _field("hot_rows", 0, 2)._replace(
        add=lambda case: replace(case, hot_rows=2, lengths=(1, 24))
    ),
    "empty-bags": Option(
        lambda case: case.lengths[0] == 0,
        lambda case: replace(case, lengths=(1, max(1, case.lengths[1]))),
        lambda case: replace(case, lengths=(0, 3)),
    ),
    "empty-batch": Option(
        lambda case: case.batch == 0, lambda case: replace(case, batch=4), lambda case: replace(case, batch=0)
    ),
    "mean": _setting("pooling", "sum", "mean"),
    "no-pooling": _setting("pooling", "sum", "none"),
    "weighted": _field("weighted", False, True)._replace(
        drop=lambda case: replace(case, weighted=False, feature_requires_grad=None)
    ),
    "feature_requires_grad": _field("feature_requires_grad", None, None)._replace(add=_wanting),
    "shared": Option(
        lambda case: len(_used(case)) < len(_map(case)),
        lambda case: _keeping(case, _map(case), range(len(_map(case)))),
        _shared((0, 0, 1)),
    ),
    "shared-apart": Option(
        lambda case: _grouped(case) != _map(case),
        lambda case: configured(case, feature_table_map=_grouped(case)),
        _shared((0, 1, 0)),
    ),
    "tables-reordered": Option(
        lambda case: _used(case) != sorted(_used(case)),
        lambda case: _keeping(case, dict.fromkeys([*_used(case), *range(len(case.settings.tables))])),
        lambda case: configured(case, feature_table_map=(1, 0)),
    ),
    "table-unused": Option(
        lambda case: len(_used(case)) < len(case.settings.tables),
        lambda case: _keeping(case, sorted(_used(case))),
        lambda case: configured(case, feature_table_map=(1,)),
    ),
    "mixed-dims": Option(
        lambda case: len({dim for _, dim in case.settings.tables}) > 1,
        lambda case: _dims(case, lambda table, dim: case.settings.tables[0][1]),
        lambda case: _dims(case, lambda table, dim: dim + 68 * table),
    ),
    "odd-dims": Option(
        lambda case: any(dim % 4 for _, dim in case.settings.tables),
        lambda case: _dims(case, lambda table, dim: dim + -dim % 4),
        lambda case: _dims(case, lambda table, dim: 19),
    ),
    "variable-batch": Option(
        lambda case: not isinstance(case.batch, int),
        lambda case: replace(case, batch=4),
        lambda case: replace(case, batch=tuple((1 + f, 3, 2) for f in range(len(_map(case))))),
    ),
    "int32": _field("index_dtype", "int64", "int32"),
    "lr-change": _field("lr_factor", 1.0, 0.5),
    "l2": _decay("l2"),
    "decoupled": _decay("decoupled"),
    "max_norm": _setting("max_norm", None, 1.0, exactly=False),
    "max_gradient": _setting("max_gradient", None, 0.5, exactly=False),
    **{dtype: _weights(dtype) for dtype in ("float16", "bfloat16", "float64")},
    **{
        f"{dtype}-output": _setting("output_dtype", "float32", dtype)
        for dtype in ("float16", "bfloat16", "float64")
    },
    "stochastic": _setting("stochastic_rounding", False, True)._replace(
        add=lambda case: configured(case, dtype="float16", stochastic_rounding=True)
    ),
}


def of(case: Case) -> frozenset[str]:
    """Its options, and its optimizer."""
    return frozenset(
        [case.settings.optimizer, *(name for name, option in OPTIONS.items() if option.used(case))]
    )


def avoiding(case: Case, combinations: Collection[frozenset[str]]) -> Case:
    """The case, with an option dropped from each combination that it has whole."""
    for _ in OPTIONS:  # Each turn drops one.
        found = of(case)
        clash = next((x for x in combinations if x <= found and x & OPTIONS.keys()), None)
        if clash is None:
            break
        names = sorted(clash & OPTIONS.keys())
        case = OPTIONS[names[case.seed % len(names)]].drop(case)
    return case
