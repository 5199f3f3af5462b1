"""The page's short answers, one for each question that the run asked."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from truestep.reports import text
from truestep.reports.run import checks, convergence, findings, timings
from truestep.reports.run.tables import Results, Row, grouped
from truestep.verify.bounds import LIMIT
from truestep.verify.core.results import overall

_MOST_FIGURES = 6


class Answer(NamedTuple):
    question: str
    anchor: str
    verdict: str
    short: str
    notes: Sequence[str]
    figures: Sequence[tuple[str, str]] = ()


def answers(results: Results) -> Iterator[Answer]:
    if results.get("subjects"):
        yield _correctness(results["subjects"], results.get("checks", []))
    if results.get("timings") or results.get("part_timings"):
        yield _speed(timings.of_optimizers(results), results.get("part_timings", []))
    if results.get("convergence"):
        yield _training(results["convergence"])


def _correctness(subjects: Sequence[Row], checked: Sequence[Row]) -> Answer:
    notes = []
    if checked:
        passed, whole = sum(row["verdict"] == "pass" for row in checked), checks.cell(checked)
        notes.append(f"{passed:,} of {len(checked):,} checks of the built-in optimizers passed.")
        if whole.verdict == "pass" and whole.error is not None:
            largest = f"The largest error is {whole.text} times what rounding can explain"
            notes.append(f"{largest}, and over {LIMIT:g} is a fault.")
        if how := checks.on_the_cpu(checked):
            notes.append(f"The Triton kernels were {how} on the CPU, and did not run on a GPU.")
    elif len(subjects) == 1:
        verdicts = [row["verdict"] for row in subjects[0]["properties"]]
        notes.append(
            f"{len(verdicts) - verdicts.count('untested')} of {len(verdicts)} properties were tested."
        )
    if alone := findings.without_reference(subjects):
        who = "It" if len(subjects) == 1 else text.counted(len(alone), "target")
        were = "were" if alone[1:] else "was"
        notes.append(f"{who} {were} checked for self-consistency only, with no reference.")
    return Answer("Is the step right?", "subjects", *_tally(subjects), notes)


def _speed(optimizers: Sequence[Row], components: Sequence[Row]) -> Answer:
    verdicts = [row["verdict"] for row in [*optimizers, *components] if row["counts"]]
    verdict = overall(verdicts)
    short, note = text.counted(len(verdicts), "timing"), "Each result was checked before it was timed."
    figures = []
    if speedups := timings.mean_speedups([row for row in optimizers if row["counts"]]):
        low, high = (f"{pick(speedups.values()):.2f}×" for pick in (min, max))
        short = f"{low} torch's speed" if low == high else f"{low} to {high} torch's speed"
        note = "Geometric means of the fused kernels' speed-up over torch's fastest back end."
        figures = [(f"{speedup:.2f}×", case) for case, speedup in speedups.items()]
    elif comparisons := grouped([row for row in optimizers if row["seconds"]], timings.comparison):
        best = {name: timings.fastest_first(rows)[0] for name, rows in comparisons.items()}
        figures = [(timings.duration(row), f"{row['contender']}: {name}") for name, row in best.items()]
        note = "The shortest time for one step, among the back ends whose result was right."
        winners = {row and row["contender"] for row in map(timings.clearly_fastest, comparisons.values())}
        short = f"{winners.pop()} is fastest" if len(winners) == 1 and all(winners) else "No clear winner"
        if all(len(rows) == 1 for rows in comparisons.values()):
            short = "Nothing to compare it with"
    if verdict != "pass":
        short = text.counted(
            verdicts.count(verdict), "wrong result" if verdict == "fault" else "unchecked result"
        )
    more = [f"{len(figures) - _MOST_FIGURES} more are below."] if figures[_MOST_FIGURES:] else []
    return Answer("Is it fast?", "speed", verdict, short, [note, *more], figures[:_MOST_FIGURES])


def _training(entries: Sequence[Row]) -> Answer:
    verdict, short = _tally(entries)
    notes = []
    if all(entry["runs"] for entry in entries):
        notes.append(f"Each back end trained a small transformer for {entries[0]['steps']} steps.")
    if len(entries) == 1 and verdict == "pass":
        notes.append(convergence.summary(entries[0]))
    if verdict == "pass" and len({entry["target"] for entry in entries}) == 1:
        runs = [run for entry in entries for run in entry["runs"] if not convergence.is_control(run)]
        if all(run["verdict"] == "pass" for run in runs):  # A peer's may still diverge.
            short = "The loss curves agree"
        if formats := [entry["formats"] for entry in entries if entry.get("formats")]:
            notes.append(f"It trains as in float32 with {'; with '.join(formats)}.")
    return Answer("Does it train the same?", "training", verdict, short, notes)


def _tally(rows: Sequence[Row]) -> tuple[str, str]:
    verdicts = [row["verdict"] for row in rows]
    verdict = overall(verdicts)
    if len(rows) == 1:
        return verdict, {"pass": "It passed", "fault": "It failed", "untested": "Not decided"}[verdict]
    outcome = {"pass": "passed", "fault": "failed", "untested": "undecided"}[verdict]
    return verdict, f"{verdicts.count(verdict)} of {len(rows)} targets {outcome}"
