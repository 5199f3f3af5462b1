"""The verdict of a whole run."""

from collections.abc import Mapping
from typing import Any

from truestep.verify.core.results import Verdict, overall


def of_results(results: Mapping[str, Any]) -> Verdict:
    """The verdict on the subjects of a result file. Faults of their peers do not count."""
    timed = [row for key in ("timings", "part_timings") for row in results.get(key, []) if row["counts"]]
    rows = [*results.get("subjects", []), *timed, *results.get("convergence", [])]
    unfinished = ["untested"] if results["interrupted"] else []
    return overall([*(row["verdict"] for row in rows), *unfinished])
