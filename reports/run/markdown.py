"""The findings as Markdown, for a pull request or a job summary."""

from truestep.reports import text
from truestep.reports.run import coverage, findings, summary
from truestep.reports.run.tables import Results


def render(results: Results) -> str:
    subjects = results["subjects"]
    lines = [f"## truestep: {text.markdown(summary.headline(results))}", ""]
    for line in findings.likenesses(subjects):
        lines += [text.markdown(line), ""]
    if subjects:
        table = findings.overview("Verdicts", subjects)
        lines += [*text.markdown_table(table.columns, table.rows), ""]
    for cause in findings.causes(subjects):
        name, who, what = map(text.markdown, (cause.name, cause.who, cause.finding["summary"]))
        lines.append(f"- **{cause.label}** {name} in {who}: {what}")
        lines += [f"  - {label}: {text.markdown(value)}" for label, value in findings.details(cause.finding)]
    for problem in summary.problems(results):
        if problem.anchor in ("speed", "training"):  # The others are findings.
            who, what = text.markdown(summary.names(problem.targets)), text.markdown(problem.what)
            lines.append(f"- **{problem.verdict}** in {who}: {what}")
    for line in coverage.notes(subjects):
        lines += [f"- {text.markdown(line.strip())}"] if line[0] == " " else ["", text.markdown(line), ""]
    for note in [*results.get("stale", []), *findings.caveats(subjects), summary.machine(results)]:
        lines += ["", text.markdown(note)]
    return "\n".join(lines) + "\n"
