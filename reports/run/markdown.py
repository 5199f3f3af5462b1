"""The findings as Markdown, for a pull request or a job summary."""

from truestep.reports import text
from truestep.reports.run import findings, tables


def render(results: tables.Results) -> str:
    subjects = results["subjects"]
    lines = [f"## truestep: {tables.headline(results)}", ""]
    if subjects:
        table = findings.overview(subjects)
        lines += [*text.markdown_table(list(table.columns), table.to_numpy()), ""]
    for cause in findings.causes(subjects):
        name, who, summary = map(text.markdown, (cause.name, cause.who, cause.finding["summary"]))
        lines.append(f"- **{cause.label}** {name} in {who}: {summary}")
        lines += [f"  - {key}: {text.markdown(value)}" for key, value in cause.details]
    for note in [*results.get("stale", []), *findings.caveats(subjects), tables.machine(results)]:
        lines += ["", text.markdown(note)]
    return "\n".join(lines) + "\n"
