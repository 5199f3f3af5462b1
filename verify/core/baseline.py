"""A file of accepted faults, so that only new ones fail. Each line is `TARGET ID  # reason`."""

import dataclasses
import io
import itertools
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from truestep.impl.spelling import did_you_mean
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.results import FURTHER_PROPERTIES, PROPERTIES, Result

HEADER = "format 1"


@dataclass(frozen=True)
class Accepted:
    line: int
    target: str
    id: str
    reason: str


@dataclass(frozen=True)
class Baseline:
    path: Path
    text: str = ""
    entries: Sequence[Accepted] = ()
    homes: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """Where the classes are defined, by target. Targets with one home are spellings of one class."""

    @classmethod
    def read(cls, path: Path) -> "Baseline":
        try:
            text = path.read_text(encoding="utf-8-sig")
        except OSError as error:
            raise CannotRun(
                f"Cannot read the baseline {path}: {error.strerror}. --accept makes one."
            ) from None
        except UnicodeDecodeError as error:
            number = error.object[: error.start].count(b"\n") + 1
            raise CannotRun(f"{path}, line {number}: this is not UTF-8. Save the file as UTF-8.") from None
        return cls.parse(path, text)

    @classmethod
    def parse(cls, path: Path, text: str) -> "Baseline":
        entries = []
        for number, line in enumerate(text.split("\n"), 1):
            try:
                entries += _parse(number, line.strip())
            except ValueError as error:
                raise CannotRun(f"{path}, line {number}: {error}") from None
        return cls(path, text, entries)

    def applied_to(self, subject: Result) -> Result:
        reasons = {entry.id: entry.reason for entry in self._entries_for(subject.target)}
        findings = [
            dataclasses.replace(x, accepted=reasons.get(x.id)) if x.kind == "fault" else x
            for x in subject.findings
        ]
        return dataclasses.replace(subject, findings=findings)

    def stale(self, subjects: Sequence[Result], targets: Sequence[str]) -> list[str]:
        """A line for each entry that accepts nothing. `targets` has those of other shards too."""
        faults = {
            self._home(x.target): [f.id for f in x.findings if f.kind == "fault"]
            for x in subjects
            if x.finished
        }
        notes = []
        for entry in self.entries:
            where, home = f"{self.path}, line {entry.line}", self._home(entry.target)
            if home not in map(self._home, targets):
                notes.append(
                    f"{where}: {entry.target} is not among the targets.{_hint(entry.target, targets)}"
                )
            elif entry.id not in faults.get(home, [entry.id]):
                new = set(faults[home]) - {x.id for x in self._entries_for(entry.target)}
                notes.append(
                    f"{where}: {entry.target} no longer has {entry.id}.{_hint(entry.id, sorted(new))}"
                )
        return notes

    def accepting(self, subjects: Sequence[Result], reason: str) -> "Baseline":
        """This baseline with a line for each fault that it does not accept yet."""
        lines = [self.text.rstrip("\n") or HEADER]
        for subject in map(self.applied_to, subjects):
            for name in dict.fromkeys(finding.id for finding in subject.findings if finding.counts):
                lines.append(f"{shlex.join([subject.target, name])}  # {' '.join(reason.split())}")
        return dataclasses.replace(self.parse(self.path, "\n".join(lines) + "\n"), homes=self.homes)

    def _home(self, target: str) -> str:
        return self.homes.get(target, target)

    def _entries_for(self, target: str) -> list[Accepted]:
        return [entry for entry in self.entries if self._home(entry.target) == self._home(target)]


def _parse(number: int, line: str) -> list[Accepted]:
    if not line or line.startswith("#") or line.split() == HEADER.split():
        return []
    if line.split()[0] == "format":
        raise ValueError(f"this release reads {HEADER!r}, and not {line!r}. Upgrade truestep.")
    rest = io.StringIO(line.replace("\N{NO-BREAK SPACE}", " "))
    lexer = shlex.shlex(rest, posix=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    words = [word for word in itertools.islice(lexer, 2) if not word.startswith("#")]
    extra, _, reason = rest.read().partition("#")
    if len(words) != 2 or ":" not in words[0] or extra.strip():
        raise ValueError(f"expected `module:Class ID  # reason`, but found {line!r}.")
    name, _, trigger = words[1].partition("/")
    if name not in (known := [*PROPERTIES, *FURTHER_PROPERTIES]):
        raise ValueError(f"there is no property {name!r}.{_hint(name, known)}")
    if not reason.strip():
        raise ValueError("an accepted fault needs a reason. Add `  # why` at the end.")
    return [
        Accepted(
            number, words[0], f"{name}/{'+'.join(sorted(trigger.split('+')))}".rstrip("/"), reason.strip()
        )
    ]


def _hint(wanted: str, names: Sequence[str]) -> str:
    return did_you_mean(wanted, names, cutoff=0.8)
