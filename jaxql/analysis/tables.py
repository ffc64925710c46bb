"""Rendering rows of dictionaries as text, Markdown, LaTeX or CSV."""

import csv
import io
import re
from collections.abc import Mapping, Sequence

from jaxql.formatting import format_assignments
from jaxql.storage.results import format_csv_cell

_LATEX_ESCAPES = str.maketrans(
    {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        **{character: f"{{{character}}}" for character in "[]*"},
        **{character: f"\\{character}" for character in "&%$#_{}"},
    }
)
_MARKDOWN_SYNTAX = re.compile(r"([\\`*_|<>&$~]|(?<=\])\()")


def format_number(value: float | None, digits: int = 4) -> str:
    """Format `value` with `digits` significant digits, or with one decimal from 100 on."""
    if value is None:
        return "-"
    return f"{value:,.1f}" if 100 <= abs(value) < 1e12 else f"{value:.{digits}g}"


def escape_markup(text: str, style: str) -> str:
    """Escape `text` so that `style` renders it literally. Control characters become `?`."""
    text = "".join(character if character.isprintable() else "?" for character in text)
    if style == "markdown":
        return _MARKDOWN_SYNTAX.sub(r"\\\1", text)
    if style == "latex":
        return text.translate(_LATEX_ESCAPES)
    return text


def _render_markdown(header: list[str], body: list[list[str]]) -> str:
    alignments = ["---"] + ["---:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, alignments, *body))


def _render_latex(header: list[str], body: list[list[str]]) -> str:
    header_line, *body_lines = (" & ".join(cells) + r" \\" for cells in (header, *body))
    begin = rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}"
    lines = [begin, r"\hline", header_line, r"\hline", *body_lines, r"\hline", r"\end{tabular}"]
    return "\n".join(lines)


def _render_text(header: list[str], body: list[list[str]]) -> str:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    grid = Table.grid(padding=(0, 2))
    for index in range(len(header)):
        grid.add_column(justify="left" if index == 0 else "right", no_wrap=True)
    for cells in (header, *body):
        grid.add_row(*map(Text, cells))
    output = io.StringIO()
    Console(file=output, width=10**6, color_system=None, force_jupyter=False).print(grid)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def render(rows: Sequence[Mapping[str, str]], style: str = "text") -> str:
    """Return a `text`, `markdown` or `latex` table, with the first row's keys as its header.

    The first column is aligned left, and all others right.
    """
    header = [escape_markup(name, style) for name in rows[0]]
    body = [[escape_markup(cell, style) for cell in row.values()] for row in rows]
    if style == "markdown":
        return _render_markdown(header, body)
    if style == "latex":
        return _render_latex(header, body)
    return _render_text(header, body)


def _flatten_row(row: Mapping[str, object]) -> dict[str, object]:
    cells: dict[str, object] = {}
    for name, value in row.items():
        if name.endswith("_ci"):
            bounds = value if isinstance(value, tuple) else (None, None)
            cells[f"{name}_low"], cells[f"{name}_high"] = bounds
        elif isinstance(value, list):
            cells[name] = format_csv_cell("; ".join(map(str, value)))
        elif isinstance(value, dict):
            cells[name] = format_csv_cell(format_assignments(value))
        else:
            cells[name] = format_csv_cell(value)
    return cells


def render_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """Return `rows` in full precision, with each `_ci` interval as two columns."""
    flat_rows = [_flatten_row(row) for row in rows]
    columns = list(dict.fromkeys(name for row in flat_rows for name in row))
    output = io.StringIO()
    writer = csv.DictWriter(output, columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows(flat_rows)
    return output.getvalue().rstrip("\n")
