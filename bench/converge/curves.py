"""Trains once for each back end of each target, and judges the loss curves."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from truestep.bench.converge import runs_to_compare
from truestep.bench.converge.formats import Formats
from truestep.bench.converge.noise_band import NoiseBand
from truestep.bench.converge.runs import Held, Trainer, train
from truestep.bench.converge.runs_to_compare import RunToCompare
from truestep.bench.optim.targets import BenchTarget
from truestep.verify.core.results import Verdict

BRIEF_STEPS, USUAL_STEPS = 30, 100


@dataclass(frozen=True)
class CurveComparison:
    steps: int
    device: str
    seed: int
    against: BenchTarget | None = None
    brief: bool = False
    """Whether a storage format is tried on the fused back end alone."""

    def run(self, target: BenchTarget) -> dict[str, Any]:
        """An entry of a result file's "convergence"."""
        formats = Formats.of(target)
        with torch.random.fork_rng(devices=[]):
            tried = []
            for options in runs_to_compare.settings(target):
                planned = runs_to_compare.plan(target, options, self.against, self.device)
                band = NoiseBand.measure(planned[0].build, self.steps, self.device, self.seed, formats)
                tried.append((options, band))
                if not band.defect():
                    break
            if formats and self.brief:
                planned = [x for x in planned if x.role != "own" or x.name.endswith("fused")]
            runs = [] if band.defect() else [self._trainer(x, formats) for x in planned]
            train(runs, self.steps, self.seed)
        rows = [_row(each, run, band) for each, run in zip(planned, runs, strict=False)]
        _compare_times(rows)
        verdict, reason = _verdict(planned, rows) if rows else _verdict_untrained(planned[0], tried)
        return {
            "target": str(target.builder.target),
            "verdict": verdict,
            "reason": reason,
            "reference": planned[0].name,
            "options": {key: repr(value) for key, value in (options if rows else target.asked).items()},
            "formats": formats and formats.title,
            "steps": self.steps,
            "threads": torch.get_num_threads(),
            "allowed": _finite_or_null(band.allowed) if rows else [],
            "runs": rows,
        }

    def _trainer(self, planned: RunToCompare, formats: Formats | None) -> Trainer:
        held: Held = "in the formats" if formats and planned.role != "reference" else "in float32"
        return Trainer(planned.build, self.device, self.seed, formats=formats, held=held)


def _row(planned: RunToCompare, run: Trainer, band: NoiseBand) -> dict[str, Any]:
    losses = run.losses
    gaps, at = np.abs(np.array(losses) - band.losses[: len(losses)]), band.diverges_at(losses)
    verdict, reason = ("untested", run.error) if run.error else ("pass", None)
    if at is not None:
        verdict = "fault"
        reason = (
            f"at step {at} its loss is {losses[at]:.7g} and the reference's {band.losses[at]:.7g}, "
            f"where rounding explains {band.allowed[at]:.2g}"
            if math.isfinite(losses[at])
            else f"at step {at} its loss is {losses[at]}"
        )
    return {
        "contender": planned.name,
        "counts": planned.role == "own",
        "control": planned.role == "control",
        "verdict": verdict,
        "reason": reason,
        "losses": _finite_or_null(losses),
        "held_out_losses": _finite_or_null(run.held_out_losses),
        "gaps": _finite_or_null(gaps),
        "parts_at": at,
        "seconds": run.seconds() if verdict == "pass" else None,
        "baseline": None,
        "speedup": None,
    }


def _compare_times(rows: list[dict[str, Any]]) -> None:
    """Against the reference's back end with the quickest optimizer, or else the target's simplest."""
    timed = [row for row in rows if row["seconds"]]
    others = [row for row in timed if not (row["counts"] or row["control"])] or timed[:1]
    for row in timed:
        baseline = min(others, key=lambda x: x["seconds"]["optimizer"])
        row["baseline"] = baseline["contender"]
        row["speedup"] = sum(baseline["seconds"].values()) / sum(row["seconds"].values())


def _verdict(planned: Sequence[RunToCompare], rows: Sequence[dict[str, Any]]) -> tuple[Verdict, str | None]:
    if rows[0]["verdict"] != "pass":
        return "untested", f"{planned[0].name} does not repeat its own run: {rows[0]['reason']}"
    for verdict in ("fault", "untested"):
        for row in rows:
            if row["counts"] and row["verdict"] == verdict:
                lead = f" diverges from {planned[0].name}" if verdict == "fault" else ""
                return verdict, f"{row['contender']}{lead}: {row['reason']}"
    if planned[-1].role == "base" and rows[-1]["verdict"] == "fault":
        return "untested", (
            f"It diverges from its base class, {planned[-1].name.split()[0]}, at step "
            f"{rows[-1]['parts_at']}, which may be meant. Name the reference with --against"
        )
    if planned[-1].role == "control" and rows[-1]["verdict"] != "fault":
        return "untested", (
            f"Its loss stays with that of {planned[0].name}, but the control, {planned[-1].name}, was not "
            "shown to stall. Try a lower rate with --set lr=VALUE, or more --steps"
        )
    if sum(row["verdict"] == "pass" for row in rows) < 2:
        return "untested", "It trains, but has one back end and no reference. Name one with --against"
    return "pass", None


def _verdict_untrained(
    reference: RunToCompare, tried: list[tuple[dict[str, Any], NoiseBand]]
) -> tuple[Verdict, str]:
    defects: dict[str | None, list[str]] = {}
    for options, band in tried:
        defects.setdefault(band.defect(), []).append(f"{options.get('lr', 'its own')}")
    told = "; ".join(f"with lr {', '.join(rates)} {defect}" for defect, rates in defects.items())
    harms = all(not (band.error or band.decrease >= 0) for _, band in tried)
    if harms and len(tried) > 1 and reference.role == "own" and not tried[0][0].get("maximize"):
        return "fault", f"{reference.name} makes the model worse at every learning rate: {told}"
    return "untested", f"{reference.name} gives no curve to judge by: {told}"


def _finite_or_null(values: Iterable[float]) -> list[float | None]:
    return [float(x) if math.isfinite(x) else None for x in values]
