"""Markdown tables for the benchmark results."""

from collections.abc import Iterable, Sequence


def format_seconds(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 1 else f"{seconds:.3g} s"


def format_row(values: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, values))} |"


def format_header(columns: Sequence[str]) -> str:
    return f"{format_row(columns)}\n{'|---' * len(columns)}|"
