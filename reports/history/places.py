"""Decides which results were measured alike, whatever their host's name or their patch versions."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

_LEAST_RUNS = 3
"""Of a host or an environment, before its speed is compared with another's."""
_MOST_NAMED = 30
"""More hosts of one kind than this are a pool."""
_PATCH = re.compile(r"(\d+\.\d+)(\.\d+)+((a|b|rc|\.post|\.dev)\d+)*")


class Place(NamedTuple):
    """Where a result was measured, as its file says."""

    source: str
    machine: str
    hardware: str
    environment: str
    platform: str


@dataclass(frozen=True)
class Setting:
    """Places whose results make one series for each benchmark."""

    name: str
    former_names: Sequence[str]
    """Those that its places would have had alone. Links to an earlier report hold them."""
    places: Sequence[Place]
    positions: NDArray[np.intp]
    """Of its rows in the table."""


def settings(table: pd.DataFrame) -> list[Setting]:
    indices = table.groupby(list(Place._fields), observed=True).indices
    rows = {Place(*key): np.asarray(own) for key, own in indices.items()}  # type: ignore[misc]
    alike: dict[tuple[str, str, str], list[Place]] = defaultdict(list)
    for place in rows:  # With no word of the processor, the host's name is all that there is.
        machine = place.platform or f"{place.machine}\n{place.hardware}"
        alike[place.source, machine, _without_patches(place.environment)].append(place)

    def apart(places: Sequence[Place], field: str) -> list[list[Place]]:
        members: dict[str, list[Place]] = defaultdict(list)
        for place in places:
            members[getattr(place, field)].append(place)
        if len(members) == 1:
            return [list(places)]
        positions = {name: np.concatenate([rows[x] for x in own]) for name, own in members.items()}
        return [[x for name in names for x in members[name]] for names in _groups(table, positions)]

    groups = [
        group
        for places in alike.values()
        for same_environment in apart(places, "environment")
        for group in apart(same_environment, "machine")
    ]
    alone = dict(zip(rows, _names([[place] for place in rows]), strict=True))
    return [
        Setting(name, [alone[x] for x in group], group, np.concatenate([rows[x] for x in group]))
        for name, group in zip(_names(groups), groups, strict=True)
    ]


def _without_patches(environment: str) -> str:
    return _PATCH.sub(r"\1", environment)


def _groups(table: pd.DataFrame, members: dict[str, NDArray[np.intp]]) -> list[list[str]]:
    """Hosts, or environments, go together unless they were run side by side."""
    commits, files, dates = (table[x].array for x in ("commit", "file", "date"))
    measured = {name: {*commits[own].unique()} - {""} for name, own in members.items()}
    runs = {name: len(files[own].unique()) for name, own in members.items()}
    # A history that has only begun has too few commits to share three.
    enough = _LEAST_RUNS
    if sum(runs.values()) < 2 * _LEAST_RUNS:
        enough = min(enough, max(len(set().union(*measured.values())), 1))
    named = [x for x in members if max(runs[x], len(measured[x])) >= enough]
    named = sorted(named, key=lambda x: dates[members[x]].min()) if len(named) <= _MOST_NAMED else []
    values = {name: _values(table.iloc[members[name]]) for name in named}
    rivals: dict[str, set[str]] = defaultdict(set)
    for one, other in itertools.combinations(named, 2):
        shared, fewer = len(measured[one] & measured[other]), min(len(measured[one]), len(measured[other]))
        if shared >= max(enough, fewer / 2) or _differ_by_turns(values[one], values[other]):
            rivals[one].add(other)
            rivals[other].add(one)
    groups: list[list[str]] = []
    for name in (x for x in named if x in rivals):
        if group := next((x for x in groups if rivals[name].isdisjoint(x)), None):
            group.append(name)
        else:
            groups.append([name])
    # Nothing tells which of two rivals the others are like.
    return list(filter(None, [*groups, [x for x in members if x not in rivals]]))


def _values(rows: pd.DataFrame) -> pd.DataFrame:
    """In logarithms, with a row for each date and a column for each benchmark."""
    rows = rows[rows["value"] > 0].astype({"benchmark": str})
    return rows.assign(value=np.log(rows["value"])).pivot_table("value", "date", "benchmark", "median")


def _differ_by_turns(one: pd.DataFrame, other: pd.DataFrame) -> bool:
    """Whether the two take turns, and a quarter of their benchmarks change speed with the turns."""
    if min(len(one), len(other)) < _LEAST_RUNS:
        return False
    both = pd.concat([one, other], join="inner")
    order = both.index.argsort(kind="stable")
    turns = np.diff((order >= len(one)).astype(int))
    if (count := np.count_nonzero(turns)) < 2 or both.empty:
        return False
    gaps = both.iloc[order].diff().iloc[1:][turns != 0].mul(turns[turns != 0], axis=0).median().abs()
    # The median step between a place's own runs is about the deviation of its noise.
    noise = pd.concat([one.diff(), other.diff()], join="inner").abs().median()
    return bool(((gaps > 0.025) & (gaps > 6 * noise / count**0.5)).mean() >= 0.25)


def _names(groups: Sequence[Sequence[Place]]) -> list[str]:
    """The machine and the environment, and whatever else it takes to tell two apart."""

    def parts(places: Sequence[Place]) -> list[str]:
        first = places[0]
        hosts, environments = (sorted({getattr(x, y) for x in places}) for y in ("machine", "environment"))
        machine = first.platform if hosts[1:] else first.machine
        environment = _without_patches(first.environment) if environments[1:] else first.environment
        return [machine, environment, first.source, first.hardware, first.platform, hosts[0], environments[0]]

    described = list(map(parts, groups))
    namesakes: dict[tuple[str, ...], list[list[str]]] = defaultdict(list)
    for own in described:
        namesakes[tuple(own[:2])].append(own)

    def shown(own: list[str]) -> Iterator[str]:
        yield from own[:2]
        others = namesakes[tuple(own[:2])]
        for at in range(2, len(own)):
            rivals = others if at < 4 else [x for x in others if x[:at] == own[:at]]
            if any(x[at] != own[at] for x in rivals):
                yield own[at]

    return [" · ".join(filter(None, shown(own))) for own in described]


def changes(rows: pd.DataFrame) -> dict[int, str]:
    """What is new at each position where the environment changes. A pool's hosts change too often to mark."""
    found: dict[int, list[str]] = defaultdict(list)
    for column in ("environment", "system", "machine"):
        values = rows[column].array
        starts = np.flatnonzero(np.diff(rows[column].cat.codes.to_numpy())) + 1
        stays = np.diff([0, *starts, len(rows)])
        for at, stay in zip(starts.tolist(), np.maximum(stays[:-1], stays[1:]), strict=True):
            old, new = values[at - 1], values[at]
            if column != "machine":
                found[at] += _differences(old, new)
            elif stay >= _LEAST_RUNS:
                found[at].append(f"host {old} to {new}")
    return {at: ", ".join(found[at]) for at in sorted(found) if found[at]}


def _differences(old: str, new: str) -> list[str]:
    pairs = itertools.zip_longest(old.split("; "), new.split("; "))
    return [f"{one} to {other}" for one, other in pairs if one and other and one != other]
