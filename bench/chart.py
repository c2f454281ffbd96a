"""Plot the first table of docs/benchmarks.md: `python -m bench.chart`."""

import re

import matplotlib.pyplot as plt

from bench.harness import ROOT


def read_table() -> list[dict[str, str]]:
    """Return the rows of the first table, keyed by column name."""
    table = re.findall(r"(?:^\|.*\n)+", (ROOT / "docs/benchmarks.md").read_text(), re.M)[0]
    header, _, *rows = ([value.strip(" `") for value in line.split("|")[1:-1]] for line in table.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows]


def parse_ratio(text: str) -> float:
    match = re.search(r"([\d.]+)×", text)
    return float(match[1] if match else "nan")


def main() -> None:
    rows = read_table()
    labels = [row["Job"] + (f" ({peer.split(',')[0]})" if (peer := row["Reference peer"]) else "") for row in rows]
    bar_widths = [parse_ratio(row["Reference peer"] or row["Ratio"]) - 1 for row in rows]
    colours = ["#c8442c" if "missed" in row["Target"] else "#2b6a99" for row in rows]
    figure, ax = plt.subplots(figsize=(7, 1 + 0.24 * len(rows)), layout="constrained")
    ax.barh(labels, bar_widths, left=1, color=colours)
    ax.plot([parse_ratio(row["Target"]) for row in rows], labels, "k|", markersize=11, label="Target")
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(xscale="log", xlabel="Speedup over the named or fastest peer (red: below target)", ylim=(len(rows), -1))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.legend(frameon=False)
    figure.savefig(ROOT / "docs/images/benchmarks.png", dpi=90)


if __name__ == "__main__":
    main()
