"""Trains once for each path of each target, and judges the loss curves."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from truestep.bench.converge import runs_to_compare
from truestep.bench.converge.noise_band import Yardstick
from truestep.bench.converge.runs import Run, train
from truestep.bench.converge.runs_to_compare import Entrant
from truestep.bench.optim.contenders import Field
from truestep.verify.core.results import Verdict

SHORT, USUAL = 40, 100
"""Training steps."""


@dataclass(frozen=True)
class Trial:
    steps: int
    device: str
    seed: int
    against: Field | None = None

    def run(self, field: Field) -> dict[str, Any]:
        """An entry of a result file's "convergence"."""
        with torch.random.fork_rng(devices=[]):
            tried = []
            for options in runs_to_compare.settings(field):
                entered = runs_to_compare.entrants(field, options, self.against, self.device)
                yardstick = Yardstick.measure(entered[0].build, self.steps, self.device, self.seed)
                tried.append((options, yardstick))
                if not yardstick.flaw():
                    break
            runs = [] if yardstick.flaw() else [Run(x.build, self.device, self.seed) for x in entered]
            train(runs, self.steps, self.seed)
        rows = [_row(entrant, run, yardstick) for entrant, run in zip(entered, runs, strict=False)]
        _compare_times(rows)
        verdict, reason = _verdict(entered, rows) if rows else _verdict_untrained(entered[0], tried)
        return {
            "target": field.target,
            "verdict": verdict,
            "reason": reason,
            "reference": entered[0].name,
            "options": {key: repr(value) for key, value in (options if rows else field.fixed).items()},
            "steps": self.steps,
            "threads": torch.get_num_threads(),
            "allowed": _plain(yardstick.allowed) if rows else [],
            "runs": rows,
        }


def _row(entrant: Entrant, run: Run, yardstick: Yardstick) -> dict[str, Any]:
    losses = run.losses
    gaps, at = np.abs(np.array(losses) - yardstick.losses[: len(losses)]), yardstick.parting(losses)
    verdict, reason = ("untested", run.error) if run.error else ("pass", None)
    if at is not None:
        verdict = "fault"
        reason = (
            f"at step {at} its loss is {losses[at]:.7g} and the reference's {yardstick.losses[at]:.7g}, "
            f"where rounding explains {yardstick.allowed[at]:.2g}"
            if math.isfinite(losses[at])
            else f"at step {at} its loss is {losses[at]}"
        )
    return {
        "contender": entrant.name,
        "counts": entrant.role == "own",
        "verdict": verdict,
        "reason": reason,
        "losses": _plain(losses),
        "held_out_losses": _plain(run.held_out_losses),
        "gaps": _plain(gaps),
        "parts_at": at,
        "seconds": run.seconds() if verdict == "pass" else None,
        "baseline": None,
        "speedup": None,
    }


def _compare_times(rows: list[dict[str, Any]]) -> None:
    """Against the reference's path with the quickest optimizer, or else the target's plainest."""
    timed = [row for row in rows if row["seconds"]]
    others = [row for row in timed if not row["counts"]] or timed[:1]
    for row in timed:
        baseline = min(others, key=lambda x: x["seconds"]["optimizer"])
        row["baseline"] = baseline["contender"]
        row["speedup"] = sum(baseline["seconds"].values()) / sum(row["seconds"].values())


def _verdict(entered: Sequence[Entrant], rows: Sequence[dict[str, Any]]) -> tuple[Verdict, str | None]:
    if rows[0]["verdict"] != "pass":
        return "untested", f"{entered[0].name} does not repeat its own run: {rows[0]['reason']}"
    for verdict in ("fault", "untested"):
        for row in rows:
            if row["counts"] and row["verdict"] == verdict:
                lead = f" parts from {entered[0].name}" if verdict == "fault" else ""
                return verdict, f"{row['contender']}{lead}: {row['reason']}"
    if entered[-1].role == "base" and rows[-1]["verdict"] == "fault":
        return "untested", (
            f"It parts from its base class, {entered[-1].name.split()[0]}, at step "
            f"{rows[-1]['parts_at']}, which may be meant. Name the reference with --against"
        )
    if sum(row["verdict"] == "pass" for row in rows) < 2:
        return "untested", "It trains, but has one path and no reference. Name one with --against"
    return "pass", None


def _verdict_untrained(
    reference: Entrant, tried: list[tuple[dict[str, Any], Yardstick]]
) -> tuple[Verdict, str]:
    flaws: dict[str | None, list[str]] = {}
    for options, yardstick in tried:
        flaws.setdefault(yardstick.flaw(), []).append(f"{options.get('lr', 'its own')}")
    told = "; ".join(f"with lr {', '.join(rates)} {flaw}" for flaw, rates in flaws.items())
    harms = all(not (yardstick.error or yardstick.fall >= 0) for _, yardstick in tried)
    if harms and len(tried) > 1 and reference.role == "own" and not tried[0][0].get("maximize"):
        return "fault", f"{reference.name} makes the model worse at every learning rate: {told}"
    return "untested", f"{reference.name} gives no curve to judge by: {told}"


def _plain(values: Iterable[float]) -> list[float | None]:
    return [float(x) if math.isfinite(x) else None for x in values]
