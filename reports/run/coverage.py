"""How much of each subject's step ran, and which conditions stayed shut."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath

from truestep.reports.run.tables import Row

_MOST_CONDITIONS = 8


def share(subject: Row) -> str:
    """Rounded down, so that 100% means all."""
    found = subject.get("coverage")
    return f"{100 * found['reached'] // found['lines']}%" if found and found["lines"] else "–"


def shut_conditions(subject: Row) -> list[tuple[str, str]]:
    """Each condition with the places behind it, the one with the most lines first."""
    behind = defaultdict(list)
    for stretch in (subject.get("coverage") or {}).get("unreached", []):
        behind[stretch["condition"]].append(stretch)
    ranked = sorted(behind.items(), key=lambda item: -sum(x["last"] - x["first"] + 1 for x in item[1]))
    return [(condition, ", ".join(map(_place, stretches))) for condition, stretches in ranked]


def _place(stretch: Row) -> str:
    last = f"-{stretch['last']}" if stretch["last"] > stretch["first"] else ""
    return f"{PurePath(stretch['file']).name}:{stretch['first']}{last}"


def sentence(subject: Row) -> str:
    found = subject["coverage"]
    off = f" Switched off: {'; '.join(found['switched_off'])}." if found["switched_off"] else ""
    return f"{found['reached']} of the {found['lines']} lines in the step of {subject['target']} ran.{off}"


def measured(subjects: Sequence[Row]) -> list[Row]:
    return [subject for subject in subjects if subject.get("coverage") and subject["coverage"]["lines"]]


def notes(subjects: Sequence[Row]) -> list[str]:
    """For the terminal and Markdown. With many subjects, only the page and the JSON have the conditions."""
    lines = []
    for subject in measured(subjects) if len(subjects) <= 3 else ():
        shut = shut_conditions(subject)
        lines.append(sentence(subject) + (" These conditions never held:" if shut else ""))
        lines += [f"  {condition}  ({places})" for condition, places in shut[:_MOST_CONDITIONS]]
        if more := len(shut[_MOST_CONDITIONS:]):
            lines.append(f"  and {more} more, which are on the page and in the JSON")
    return lines
