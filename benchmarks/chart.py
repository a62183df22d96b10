"""Draws the README's chart from the tables in docs/performance.md. Needs Matplotlib.

Usage: python benchmarks/chart.py
"""

from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"


def rows(first_heading: str) -> list[list[str]]:
    blocks = (DOCS / "performance.md").read_text().split("\n\n")
    [table] = (block for block in blocks if block.startswith(f"| {first_heading} |"))
    return [[cell.strip().replace("`", "") for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def draw(axes, title: str, ratios: dict[str, float]) -> None:
    colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios.values()]
    axes.bar_label(axes.barh(list(ratios), list(ratios.values()), color=colours), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_title(title, loc="left", fontsize=10)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "chart"}
figure, (top, bottom) = pyplot.subplots(2, figsize=(8, 5), height_ratios=(2, 1), sharex=True, layout="constrained")
draw(
    top,
    "Layers, against cuDNN, cuBLAS and PyTorch",
    {row[0]: float(row[1]) for row in rows("suite") if row[0] != "cpu"},
)
draw(bottom, "Networks, against torch.compile", {row[0]: float(row[2]) / float(row[4]) for row in rows("network")})
bottom.set(xlabel="their time over ours, on an H100", xlim=(0, 4.2))
figure.savefig(DOCS / "speed.svg", metadata={"Date": None})
