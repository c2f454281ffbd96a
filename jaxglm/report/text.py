"""Formatting of numbers and tables as text and as HTML."""

import textwrap
from collections.abc import Sequence
from html import escape
from math import floor, isfinite, isnan, log10

import pandas as pd

type Table = list[list[str]]  # rows of cells; the first row and the first column are headers

_LINE_WIDTH = 88


class Report(str):
    """A string with an unquoted `repr`, whose tables render as HTML in Jupyter."""

    blocks: Sequence[str | Table]

    @classmethod
    def from_blocks(cls, *blocks: str | Table) -> Report:
        """Join `blocks`, each a paragraph or a table, with newlines."""
        report = cls("\n".join(block if isinstance(block, str) else _format_text_table(block) for block in blocks))
        report.blocks = blocks
        return report

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return "".join(
            f"<pre>{escape(block)}</pre>" if isinstance(block, str) else _format_html_table(block)
            for block in self.blocks
        )


class Reportable:
    """A base class that implements `repr` and the HTML display from the report that a subclass builds."""

    def _build_report(self) -> Report:
        raise NotImplementedError

    def __repr__(self) -> str:
        return str(self._build_report())

    def _repr_html_(self) -> str:
        return self._build_report()._repr_html_()


def _format_text_table(table: Table) -> str:
    """Format `table` with its first column aligned left and the others aligned right."""
    label_width, *value_widths = (max(map(len, column)) for column in zip(*table, strict=True))
    template = f"{{:<{label_width}}}" + "".join(f" {{:>{width}}}" for width in value_widths)
    return "\n".join(template.format(*row).rstrip() for row in table)


def _format_html_table(table: Table) -> str:
    """Format `table` as an HTML table, escaping every entry."""
    head = "".join(f"<th>{escape(cell)}</th>" for cell in table[0])
    body = "".join(
        f"<tr><th>{escape(name)}</th>{''.join(f'<td>{escape(cell)}</td>' for cell in cells)}</tr>"
        for name, *cells in table[1:]
    )
    # The classes stop Jupyter from rendering text between two dollar signs as TeX.
    return f"<table class='tex2jax_ignore mathjax_ignore'><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def format_number(value: float, format_spec: str = ".5g") -> str:
    """Format `value` with `format_spec`, or as R's NA, Inf or -Inf if it is not finite."""
    if isfinite(value):
        return format(value, f"z{format_spec}")  # never -0
    return "NA" if isnan(value) else "Inf" if value > 0 else "-Inf"


def select_number_format(values: Sequence[float], digits: int = 4) -> str:
    """Return a format that shows all `values` to at least `digits` significant digits, in fixed point if short."""
    magnitudes = [abs(value) for value in values if value and isfinite(value)] or [1]
    decimals = max(digits - 1 - floor(log10(min(magnitudes))), 0)
    return f".{decimals}f" if decimals <= 7 and max(magnitudes) < 1e8 else f".{digits - 1}e"


def format_p_value(p_value: float) -> str:
    """Format `p_value` as R prints it."""
    return "< 2e-16" if p_value < 2e-16 else format_number(p_value, ".2e" if p_value < 1e-4 else "#.3g")


def format_stars(p_value: float) -> str:
    """Return R's significance code for `p_value`."""
    for bound, code in ((0.001, "***"), (0.01, "**"), (0.05, "*"), (0.1, ".")):
        if p_value < bound:
            return code
    return ""


def wrap_paragraph(text: str) -> str:
    """Wrap `text` to `_LINE_WIDTH` columns, and prepend a blank line."""
    return "\n" + textwrap.fill(text, _LINE_WIDTH, break_long_words=False, break_on_hyphens=False)


def build_frame_table(frame: pd.DataFrame, max_rows: int = 40) -> Table:
    """Format the first rows of `frame` as a table, followed by the count of any omitted rows."""
    shown = frame.head(max_rows)
    table = [["", *map(str, frame.columns)]]
    for label, values in zip(shown.index, shown.to_numpy(object), strict=True):
        table.append([str(label), *(value if isinstance(value, str) else format_number(value) for value in values)])
    if omitted_count := len(frame) - len(shown):
        table.append([f"({omitted_count:,} more)", *[""] * frame.shape[1]])
    return table
