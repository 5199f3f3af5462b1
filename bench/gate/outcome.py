"""What became of each case, and of the run."""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from truestep.bench.gate import decision
from truestep.bench.gate.builds import SIDES, Side
from truestep.bench.gate.cases import Case
from truestep.bench.gate.link import Clash, Skipped
from truestep.bench.gate.pairs import Reading
from truestep.bench.gate.rounds import logs
from truestep.verify.core.results import Verdict


def describe(case: Case, cases: int) -> dict[str, Any]:
    """A case as the result file has it."""
    found, reason = decision.Decision("undecided"), _obstacle(case)
    crashed = [side for side, failure in case.failures.items() if not isinstance(failure, Skipped)]
    if "head" in crashed or (crashed and case.presence == "both"):
        found = decision.Decision("failed")
    elif reason is None:
        found = decision.decide(logs(case) or [], case.threshold, cases)
        if found.low is None:
            reason = f"measuring ended after {len(case.pairs)} of at least {decision.LEAST_PAIRS} pairs"
    known = next(iter(case.entries.values())).benchmark if case.entries else {}
    return {
        "name": case.name,
        **dataclasses.asdict(found),
        "resolution": math.sqrt(found.high / found.low) - 1 if found.low and found.high else None,
        "threshold": case.threshold,
        "presence": case.presence,
        "reason": reason,
        "broken_by_head": crashed == ["head"] and not isinstance(case.failures["head"], Clash),
        "pairs": len(case.pairs),
        "unit": known.get("unit"),
        "version": known.get("version"),
        **{side: _summary(case, side) for side in SIDES},
    }


def overall(cases: Sequence[Mapping[str, Any]], check: Mapping[str, str] | None) -> Verdict:
    """Cases that both sides skip, and new ones that the base cannot run, leave nothing to decide."""
    checked = check["verdict"] if check else "pass"
    if checked == "fault" or any(x["verdict"] == "slower" or x["broken_by_head"] for x in cases):
        return "fault"
    verdicts = {
        x["verdict"]
        for x in cases
        if x["presence"] != "neither" and not (x["presence"] == "new" and x["reason"] == _NEW)
    }
    return "pass" if checked == "pass" and verdicts and verdicts <= {"pass", "faster"} else "untested"


_NEW = "it is new, and the base cannot run it"


def _obstacle(case: Case) -> str | None:
    said = {side: str(failure) for side, failure in sorted(case.failures.items())}
    if case.presence == "gone":
        return "it is gone from the head, or renamed"
    if case.presence == "new" and "head" in case.entries and "head" not in said and not case.measurable:
        return _NEW
    if len(said) == 2 and len(set(said.values())) == 1:
        return f"on both sides it {said['head']}"
    if said:
        return "; ".join(f"on the {side} it {what}" for side, what in said.items())
    if not case.measurable:
        return "the working tree's benchmark files do not have it for both sides"
    return (
        "its values differ, and are not both positive, so there is no ratio" if logs(case) is None else None
    )


def _summary(case: Case, side: Side) -> dict[str, Any] | None:
    readings = [pair[side] for pair in case.pairs if math.isfinite(pair[side].value)]
    if not readings:
        return None
    names = [field.name for field in dataclasses.fields(Reading)]
    medians = {name: statistics.median(getattr(x, name) for x in readings) for name in names}
    return {**medians, "samples": [x.value for x in readings]}
