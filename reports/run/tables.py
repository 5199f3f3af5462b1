"""A result file as pandas tables, and the wording that the terminal and the page share."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import pandas as pd

from truestep.verify.core.results import Verdict, overall

Results: TypeAlias = Mapping[str, Any]
"""The contents of a result file: see docs/commands.md."""

CASE = ["workload", "dtype", "threads"]
HEADLINES: Mapping[Verdict, str] = {
    "pass": "No fault was found",
    "fault": "A fault was found",
    "untested": "Not everything could be checked",
}
_FIGURES = ["seconds", "seconds_low", "seconds_high", "samples", "speedup", "bytes_per_second"]
_FIGURES += ["limit_bytes_per_second", "peak_extra_bytes", "foreach_calls"]
NO_TIME = {"fault": "wrong result", "untested": "unchecked"}


def verdict(results: Results) -> Verdict:
    """The verdict on the subjects. The faults of what they are shown or timed beside do not count."""
    own = [row for row in results.get("timings", []) if row.get("counts", row["library"] == "truestep")]
    own += [row for row in results.get("part_timings", []) if row["counts"]]
    own += results.get("convergence", [])
    unfinished = ["untested"] * results.get("interrupted", False)
    return overall([*(row["verdict"] for row in [*results.get("subjects", []), *own]), *unfinished])


def headline(results: Results) -> str:
    accepted = sum(
        bool(x["accepted"]) for subject in results.get("subjects", []) for x in subject["findings"]
    )
    if accepted and verdict(results) == "pass":
        return f"No new fault was found; the baseline accepts {accepted}"
    return HEADLINES[verdict(results)]


def checks(results: Results) -> pd.DataFrame:
    """A row for each check. `path` is the back end, with "interpreted" if it was."""
    table = pd.DataFrame(results["checks"]).astype({"worst_share": float})
    suffix = table["interpreted"].map({True: " (interpreted)", False: ""})
    return table.assign(path=table["backend"] + suffix)


def cells(table: pd.DataFrame, by: list[str]) -> pd.DataFrame:
    """Checks merged into one row for each value of `by`, with the `text` that stands for them."""
    merged = table.groupby(by, sort=False).agg(
        verdict=("verdict", overall),
        worst_share=("worst_share", "max"),
        examples=("examples", "sum"),
        discarded=("discarded", "sum"),
        moved=("moved", "sum"),
        judged=("judged", "sum"),
    )
    text = merged["worst_share"].map(lambda share: "pass" if pd.isna(share) else f"{share:.2f}")
    text = text.mask(merged["verdict"] == "fault", "FAULT").mask(merged["verdict"] == "untested", "untested")
    return merged.assign(text=text)


def timings(results: Results) -> pd.DataFrame:
    """A row for each contender, with its share of the streaming limit and the name of torch's fastest."""
    table = pd.DataFrame(results["timings"])
    table = table.astype(dict.fromkeys(_FIGURES, float))
    if "target" in table:  # Two targets may have one name.
        shared = table.groupby("optimizer")["target"].transform("nunique") > 1
        table["optimizer"] = table["optimizer"].mask(shared, table["target"])
    comparison = [*CASE, "optimizer"]
    theirs = table[(table["library"] == "torch") & table["seconds"].notna()].sort_values("seconds")
    fastest = theirs.drop_duplicates(comparison)[[*comparison, "backend"]]
    table = table.merge(fastest.rename(columns={"backend": "torch_fastest"}), on=comparison, how="left")
    return table.assign(
        contender=table["library"] + " " + table["backend"],
        share_of_limit=table["bytes_per_second"] / table["limit_bytes_per_second"],
        spread=(table["seconds_high"] - table["seconds_low"]) / 2 / table["seconds"],
    )


def shown(table: pd.DataFrame) -> pd.DataFrame:
    """Rows of `timings` as text, under headings for people."""

    def column(name: str, form: Any) -> "pd.Series[str]":
        return table[name].map(lambda value: "" if pd.isna(value) else form(value))

    time = column("seconds", duration) + column("spread", " ±{:.0%}".format)
    return pd.DataFrame(
        {
            "optimizer": table["optimizer"],
            "path": table["contender"],
            "time": time.where(table["verdict"] == "pass", table["verdict"].map(NO_TIME)),
            "speed-up": column("speedup", "{:.2f}×".format),
            "over torch's": column("torch_fastest", str).where(table["speedup"].notna(), ""),
            "GB/s": column("bytes_per_second", lambda rate: f"{rate / 1e9:.1f}"),
            "of limit": column("share_of_limit", "{:.0%}".format),
            "extra MB": column("peak_extra_bytes", lambda size: f"{size / 1e6:.1f}"),
            "calls": column("foreach_calls", "{:.0f}".format),
        }
    )


def is_fused(table: pd.DataFrame) -> "pd.Series[bool]":
    """Which rows of `timings` are truestep's fused kernels."""
    return (table["library"] == "truestep") & table["backend"].str.startswith("fused")


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.{0 if seconds >= 0.1 else 1 if seconds >= 0.01 else 2}f} ms"


def case_title(workload: object, dtype: object, threads: object) -> str:
    return f"{workload}, {dtype}, {threads} thread{'' if threads == 1 else 's'}"


def untimed(results: Results) -> list[str]:
    """A line for each contender that got no time, with the reason."""
    lines: dict[str, str] = {}
    for row in results.get("timings", []):
        if row["verdict"] != "pass":
            who = f"{row['library']}'s {row['backend']} {row['optimizer']} in {row['dtype']}"
            lines.setdefault(who, f"No time for {who}: {row['reason']}.")
    return list(lines.values())


def fastest(results: Results) -> list[str]:
    """A line for each comparison, which names its fastest correct path."""
    lines = []
    for (*case, optimizer), rows in timings(results).groupby([*CASE, "optimizer"], sort=False):
        opening = f"{optimizer} on {case_title(*case)}"
        if not (timed := rows.dropna(subset="seconds").sort_values("seconds").to_dict("records")):
            lines.append(f"{opening}: no path was shown to be correct.")
            continue
        best, lead = timed[0], ""
        for second in timed[1:2]:
            lead = f", {second['seconds'] / best['seconds']:.2f}× as fast as {second['contender']}"
            if second["seconds_low"] <= best["seconds_high"]:
                lead = f", but {second['contender']} is too close to tell apart"
        time = duration(best["seconds"])
        lines.append(f"{opening}: the fastest correct path is {best['contender']} at {time}{lead}.")
    return lines


def cold_start(results: Results) -> str:
    times = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in results["cold_start_seconds"].items())
    return f"First fused step with a cold cache: {times}." if times else ""


def machine(results: Results) -> str:
    found = results["environment"]
    hardware = found["gpu"] or f"{found['cpu']}, {found['cores']} cores, no GPU used"
    return f"{hardware}; torch {found['torch']}; Python {found['python']}; seed {found['seed']}"
