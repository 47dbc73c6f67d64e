"""The summaries over runs as a file: CSV for programs, and Markdown or LaTeX for a paper.

Names come from the command line and from records, so each format keeps them from being read as its own markup.
"""

import csv
import io
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from rl_eval_callback.cli.runs import grouped
from rl_eval_callback.cli.summaries import BEST, FINAL, HELD_OUT, Summary
from rl_eval_callback.cli.tables import decimals_for, number, task_titles
from rl_eval_callback.errors import EvalError

_HEADINGS = {FINAL: "final", BEST: "best (optimistic)", HELD_OUT: "held-out"}
_READING = "Each score is the mean over runs, with its 95% interval."
_IN_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}"}
)


def check_format(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS:
        raise EvalError(f"`--table` cannot tell a format from the name {path.name!r}. End it in .csv, .md or .tex.")


def save(summaries: Sequence[Summary], path: Path) -> None:
    path.write_text(_WRITERS[path.suffix.lower()](summaries), encoding="utf-8", newline="")


def _csv(summaries: Sequence[Summary]) -> str:
    """A row for each path and kind of score, with every digit."""

    def text(name: str) -> str:
        return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name  # A spreadsheet would run it.

    writer = csv.writer(file := io.StringIO())
    writer.writerow(["path", "task", "metric", "score", "runs", "mean", "ci_low", "ci_high", "iqm"])
    for each in summaries:
        figures = (value if math.isfinite(value) else "" for value in (each.mean, *each.interval, each.iqm))
        writer.writerow([*map(text, (each.group, each.task, each.metric.name)), each.kind, len(each.scores), *figures])
    return file.getvalue()


def _markdown(summaries: Sequence[Summary]) -> str:
    (headings, *rows), names = _cells(summaries, lambda name: re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", name), str)
    rule = [":--"] * names + ["--:"] * (len(headings) - names)
    return "".join(f"| {' | '.join(row)} |\n" for row in (headings, rule, *rows)) + f"\n{_READING}\n"


def _latex(summaries: Sequence[Summary]) -> str:
    """A plain `tabular`, which needs no package."""

    def text(name: str) -> str:
        # TeX joins some pairs into one sign, and takes a `[` or a `*` that starts a row as part of the `\\` before it.
        return re.sub(r"^(?=[\[*])|(?<=-)(?=-)|(?<=[!?`'])(?=[`'])", "{}", name.translate(_IN_LATEX))

    cells, names = _cells(summaries, text, lambda figures: figures.replace("%", r"\%").replace("-", "$-$"))
    headings, *rows = (" & ".join(row) + r" \\" for row in cells)
    begin = rf"\begin{{tabular}}{{{'l' * names}{'r' * (len(cells[0]) - names)}}}"
    return "\n".join([f"% {_READING}", begin, r"\hline", headings, r"\hline", *rows, r"\hline", r"\end{tabular}", ""])


def _cells(
    summaries: Sequence[Summary], text: Callable[[str], str], figures: Callable[[str], str]
) -> tuple[list[list[str]], int]:
    """The headings and a row for each task and path; and how many of the columns hold names."""
    kinds = [kind for kind in _HEADINGS if any(each.kind == kind for each in summaries)]
    tasks = grouped(summaries, lambda each: each.task)
    titles = task_titles(tasks)
    headings = ["task"] * (len(tasks) > 1) + ["path", "metric"]
    rows = [[*headings, "runs", *(_HEADINGS[kind] for kind in kinds)]]
    for task, of_task in tasks.items():
        decimals = decimals_for(score for each in of_task for score in each.scores)
        for group, members in grouped(of_task, lambda each: each.group).items():
            runs = max(len(each.scores) for each in members)
            scores = {each.kind: figures(_score(each, decimals, runs)) for each in members}
            names = [titles[task], group, members[0].metric.label][-len(headings) :]
            rows.append([*(text(" ".join(name.split())) for name in names), str(runs)])
            rows[-1] += [scores.get(kind, "") for kind in kinds]
    return rows, len(headings)


def _score(summary: Summary, decimals: int, runs: int) -> str:
    mean, low, high = (number(value, summary.metric, decimals) for value in (summary.mean, *summary.interval))
    fewer = f" ({len(summary.scores)} of {runs} runs)" if len(summary.scores) < runs else ""
    return (f"{mean} [{low}, {high}]" if low else mean) + fewer


_WRITERS = {".csv": _csv, ".md": _markdown, ".tex": _latex}
