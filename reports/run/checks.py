"""The checks of the built-in optimizers, as a table of their largest errors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from truestep.reports.run.tables import Row, Table, grouped, table
from truestep.verify.bounds import LIMIT
from truestep.verify.core.results import Verdict, overall

TITLE = f"Largest error, as a fraction of what rounding can explain (over {LIMIT:g} is a fault)"
COUNTS = ("examples", "discarded", "moved", "judged", "unjudged")
_HEADINGS = {"loop": "against the loop", "torch.optim": "against torch.optim"}


class Cell(NamedTuple):
    """One check, or several taken together."""

    verdict: Verdict
    error: float | None
    """As a fraction of its bound. Not every check measures one."""
    counts: dict[str, int]

    @property
    def text(self) -> str:
        if self.verdict != "pass":
            return "FAULT" if self.verdict == "fault" else "untested"
        return "pass" if self.error is None else f"{self.error:.2f}"


def cell(checks: Sequence[Row]) -> Cell:
    return Cell(
        overall(check["verdict"] for check in checks),
        max((check["worst_share"] for check in checks if check["worst_share"] is not None), default=None),
        {name: sum(check[name] for check in checks) for name in COUNTS},
    )


def cells(checks: Sequence[Row], column: Callable[[Row], str]) -> dict[str, Cell]:
    return {name: cell(own) for name, own in grouped(checks, column).items()}


def on_the_cpu(checks: Sequence[Row]) -> str | None:
    """How Triton kernels were run without a GPU, if any were. Files of release 0.1 have interpreted ones."""
    return next((how for row in checks for how in ("emulated", "interpreted") if row.get(how)), None)


def backend(check: Row) -> str:
    return f"{check['backend']} ({how})" if (how := on_the_cpu([check])) else check["backend"]


def heading(check: Row) -> str:
    """A comparison with the oracle goes by its dtype."""
    name: str = check["property"]
    return check["dtype"] if name == "oracle" else _HEADINGS.get(name, name)


def by_backend(checks: Sequence[Row]) -> Table:
    rows = []
    for name, own in grouped(checks, backend).items():
        by_optimizer = cells(own, lambda check: check["optimizer"])
        rows.append({"back end": name} | {optimizer: x.text for optimizer, x in by_optimizer.items()})
    return table(TITLE, rows)
