"""Draws the README's chart from the figures of whole networks in docs/performance.md. Needs Matplotlib.

Usage: python benchmarks/chart.py
"""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
Ratios = dict[str, float]  # by network: a peer's time over ours

# Each finds our time, and then ONNX Runtime's.
_ON_THE_CPU = {
    "ResNet-18, Ice Lake": r"ResNet-18 .*? takes ([\d.]+) ms at batch 1, and ([\d.]+) ms in ONNX Runtime",
    "ViT-B/16, Zen 5": r"ViT-B/16 at batch 1 ([\d.]+) ms against ([\d.]+\d)",
    "MiniLM, Zen 5": r"MiniLM at 1 . 128 takes ([\d.]+) ms against ([\d.]+\d)",
}


def on_the_gpu(page: str) -> Ratios:
    [table] = (block for block in page.split("\n\n") if block.startswith("| network |"))
    headings, _, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    return {cells[0]: float(cells[headings.index("`torch.compile` over ours")]) for cells in lines}


def on_the_cpu(page: str) -> Ratios:
    ratios = {}
    for name, pattern in _ON_THE_CPU.items():
        [(ours, theirs)] = re.findall(pattern, " ".join(page.split()))
        ratios[name] = float(theirs) / float(ours)
    return ratios


def panels() -> dict[str, Ratios]:
    page = (DOCS / "performance.md").read_text()
    return {
        "H200, 16-bit: against torch.compile, frozen or with max-autotune": on_the_gpu(page),
        "Two CPU cores, float32, batch 1: against ONNX Runtime": on_the_cpu(page),
    }


def draw() -> None:
    from matplotlib import pyplot

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "chart", "font.size": 9}
    shown = panels()
    heights = [len(ratios) for ratios in shown.values()]
    figure, parts = pyplot.subplots(2, figsize=(7, 3.3), height_ratios=heights, sharex=True, layout="constrained")
    for axes, (title, ratios) in zip(parts, shown.items(), strict=True):
        colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios.values()]
        axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color=colours), fmt="%.2f", padding=3)
        axes.axvline(1, color="black", linewidth=1)
        axes.set_title(title, loc="left", fontsize=9, fontweight="bold")
        axes.invert_yaxis()
        axes.margins(x=0.08)
        axes.spines[["top", "right"]].set_visible(False)
    parts[-1].set_xlabel("their time over ours, for the whole model")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    draw()
