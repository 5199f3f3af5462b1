"""The findings as Markdown, for a pull request or a job summary."""

import re

from truestep.reports import findings, tables


def render(results: tables.Results) -> str:
    subjects = results["subjects"]
    lines = [f"## truestep: {tables.headline(results)}", ""]
    if subjects:
        table = findings.overview(subjects)
        rows = [list(table.columns), *([_text(cell) for cell in row] for row in table.to_numpy())]
        rows.insert(1, ["---"] * len(table.columns))
        lines += [*(f"| {' | '.join(row)} |" for row in rows), ""]
    for cause in findings.causes(subjects):
        name, who, summary = map(_text, (cause.name, cause.who, cause.finding["summary"]))
        lines.append(f"- **{cause.label}** {name} in {who}: {summary}")
        lines += [f"  - {key}: {_text(value)}" for key, value in cause.details]
    for note in [*results.get("stale", []), *findings.caveats(subjects), tables.machine(results)]:
        lines += ["", _text(note)]
    return "\n".join(lines) + "\n"


def _text(text: str) -> str:
    """On one line, with nothing that Markdown or a forge would turn into markup, a link or a mention."""
    escaped = re.sub(
        r"[\\`*_\[\]<>|&~$#!]|:(?=//|\w+:)|(?<=www)\.", lambda found: "\\" + found[0], " ".join(text.split())
    )
    return escaped.replace("@", "@\N{WORD JOINER}")
