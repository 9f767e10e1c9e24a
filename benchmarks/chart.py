"""Renders results.json as the chart and the summary table of docs/performance.md."""

import re
from pathlib import Path

from benchmarks.support.results import read_results

PAGE_PATH = Path(__file__).parents[1] / "docs" / "performance.md"
CHART_PATH = PAGE_PATH.parent / "images" / "performance.svg"
_TABLE_HEADER = "| Job | Peer | Times as fast |\n|---|---|---|\n"


def format_table() -> str:
    rows = (f"| {job} | {peer} | {ratio:g}x |\n" for job, peer, ratio in read_results())
    return _TABLE_HEADER + "".join(rows)


def format_bars() -> list[tuple[str, str]]:
    """Return the label and the annotation of each bar."""
    return [
        (f"{job}, against {peer}".replace("`", ""), f"{speedup:g}x")
        for job, peer, speedup in read_results()
    ]


def write_table() -> None:
    pattern = re.escape(_TABLE_HEADER) + r"(\|.*\n)*"
    page = re.sub(pattern, lambda _: format_table(), PAGE_PATH.read_text("utf-8"))
    PAGE_PATH.write_text(page, "utf-8")


def draw_chart() -> None:
    # Imported here, because the tests import this module without matplotlib.
    from matplotlib import pyplot

    labels, annotations = zip(*format_bars(), strict=True)
    speedups = [result.speedup for result in read_results()]
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "gradsmith"}
    figure, axes = pyplot.subplots(figsize=(9, 0.3 * len(labels) + 1), layout="tight")
    colors = ["#3b76af" if speedup >= 1 else "#d9822b" for speedup in speedups]
    axes.barh(labels, [speedup - 1 for speedup in speedups], left=1, color=colors)
    for label, annotation in zip(labels, annotations, strict=True):
        placement = {"xycoords": ("axes fraction", "data"), "va": "center"}
        axes.annotate(annotation, (1.01, label), **placement)
    axes.set(xscale="log", xlabel="Times as fast as the peer", xlim=(0.5, None))
    axes.set_xticks(ticks := [1, 2, 5, 10, 25, 50], map(str, ticks))
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.savefig(CHART_PATH, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    write_table()
    draw_chart()
