"""Whether anything is wrong, and in what: the headline and the problems behind it."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

from truestep.reports import text
from truestep.reports.run import convergence, findings, timings
from truestep.reports.run.tables import Results, Row, grouped

_MOST_NAMES = 4
_ACTIVITIES = {"bench": "timing", "converge": "training with"}
"""These commands check far less than `verify`, and their pass says so."""


class Problem(NamedTuple):
    verdict: str
    """"fault", or "untested" for something that could not be checked."""
    targets: Sequence[str]
    what: str
    anchor: str
    """The ID of the place on the page that says more."""


def headline(results: Results) -> str:
    """The verdict in a sentence. What was found in the peers has no part in it."""
    found = [problem for problem in problems(results) if problem.verdict == results["verdict"]]
    where = names(target for problem in found for target in problem.targets)
    if results["verdict"] == "fault":
        return f"{len(found)} faults were found in {where}" if found[1:] else f"A fault was found in {where}"
    if results["interrupted"]:
        return "The run was interrupted before everything was checked"
    if results["verdict"] == "untested":
        return f"Not everything could be checked in {where}" if where else "Nothing was checked"
    where = "truestep" if results["command"] == "run" else names(_targets(results))
    if activity := _ACTIVITIES.get(results["command"]):
        return f"No fault was found while {activity} {where}"
    accepted = sum(
        bool(x["accepted"]) for subject in results.get("subjects", []) for x in subject["findings"]
    )
    if accepted:
        return f"No new fault was found in {where}; the baseline accepts {accepted}"
    return f"No fault was found in {where}"


def problems(results: Results) -> list[Problem]:
    """All that stands in the way of a pass, faults first."""
    subjects = results.get("subjects", [])
    found = [*_faults(subjects, "subjects"), *_not_timed(results, counts=True)]
    for subject in subjects:
        if subject["verdict"] == "untested":
            found.append(Problem("untested", [subject["target"]], findings.why_untested(subject), "subjects"))
    for entry in results.get("convergence", []):
        if entry["verdict"] != "pass":
            what = entry["reason"] + (f" ({entry['formats']})" if entry.get("formats") else "")
            found.append(Problem(entry["verdict"], [entry["target"]], what, "training"))
    return sorted(found, key=lambda problem: problem.verdict != "fault")


def peers_faults(results: Results) -> list[Problem]:
    """In what the subjects were verified, timed or trained beside. These do not count toward the verdict."""
    found = [*_faults(results.get("peers", []), "peers"), *_not_timed(results, counts=False)]
    for entry in results.get("convergence", []):
        for run in entry["runs"]:
            if run["verdict"] == "fault" and not (run["counts"] or convergence.is_control(run)):
                what = f"Its loss diverges from that of {entry['reference']}: {run['reason']}"
                found.append(Problem("fault", [run["contender"]], what, "training"))
    return [problem for problem in found if problem.verdict == "fault"]


def peers_outcome(results: Results) -> str:
    if faults := peers_faults(results):
        return text.counted(len(faults), "fault")
    unchecked = any(peer["verdict"] == "untested" for peer in results.get("peers", []))
    return "not everything could be checked" if unchecked else "no fault was found"


def names(targets: Iterable[str]) -> str:
    """Short enough for a headline, as in "torch.optim:Adam, AdamW and SGD"."""
    shown, previous = [], None
    for owner, name in map(_owner_and_name, dict.fromkeys(targets)):
        shown.append(name if owner == previous else owner + name)
        previous = owner
    if len(shown) > _MOST_NAMES:
        shown[_MOST_NAMES - 1 :] = [f"{len(shown) - _MOST_NAMES + 1} others"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def machine(results: Results) -> str:
    found = results["environment"]
    hardware = found["gpu"] or f"{found['cpu']}, {found['cores']} cores, no GPU used"
    return f"{hardware}; torch {found['torch']}; Python {found['python']}; seed {found['seed']}"


def _owner_and_name(target: str) -> tuple[str, str]:
    source, colon, name = target.rpartition(":")
    if source.endswith(".py"):
        return f"{PurePath(source).name}:", name
    return "truestep's " if source.startswith("truestep.impl") else source + colon, name


def _timed_target(row: Row) -> str:
    if "subject" in row:
        return f"truestep.impl.optim:{row['subject'] if row['part'] == 'classes' else 'AdamW'}"
    return f"truestep.impl:{row['part']}" if "part" in row else row["target"]


def _targets(results: Results) -> Iterator[str]:
    yield from (row["target"] for row in [*results.get("subjects", []), *results.get("convergence", [])])
    yield from map(_timed_target, [*results.get("timings", []), *results.get("part_timings", [])])


def _faults(subjects: Sequence[Row], group: str) -> Iterator[Problem]:
    for number, cause in enumerate(findings.causes(subjects), 1):
        if cause.label == "fault":
            yield Problem("fault", cause.targets, cause.finding["summary"], f"{group}-{number}")


def _not_timed(results: Results, *, counts: bool) -> Iterator[Problem]:
    """One for each contender whose result was wrong or unchecked, in however many cases."""
    rows = [*timings.of_optimizers(results), *results.get("part_timings", [])]
    refused = [row for row in rows if row["verdict"] != "pass" and row["counts"] == counts]
    alike = grouped(refused, lambda row: (row["verdict"], _timed_target(row), row["contender"]))
    for (verdict, target, contender), (first, *others) in alike.items():
        where = first["case"] + (f" and {text.counted(len(others), 'other case')}" if others else "")
        why = "gave a wrong result" if verdict == "fault" else "could not be checked"
        who = target if counts else f"{contender} {first.get('optimizer', '')}".rstrip()
        yield Problem(verdict, [who], f"{contender} {why} on {where}: {first['reason']}", "speed")
