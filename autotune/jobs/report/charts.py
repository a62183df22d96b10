"""The page's pictures. No text from a log goes into one."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from autotune.jobs.report.predictions import Point

Curve = Sequence[tuple[int, float]]

_BLUE, _GREY = "#1f63b5", "#8b95a1"
_MOST_CURVES = 100


def _axes(x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(5.6, 3.3), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _as_address(axes: Axes) -> str:
    picture = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    with rc_context({"svg.hashsalt": "autotune"}):  # the same logs give the same page
        axes.figure.savefig(picture, format="svg", dpi=144, metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}"


def convergence(curves: Sequence[Curve]) -> str:
    axes = _axes("trials", "share of the final speed")
    for curve in curves[:: len(curves) // _MOST_CURVES + 1]:
        axes.step(*np.transpose(curve), where="post", color=_GREY, linewidth=0.7, alpha=0.6)
    trials = np.unique(np.linspace(1, max(curve[-1][0] for curve in curves), 300).astype(int))
    speeds = [np.r_[0, shares][np.searchsorted(at, trials, "right")] for at, shares in map(np.transpose, curves)]
    axes.step(trials, np.median(speeds, axis=0), where="post", color=_BLUE, linewidth=2.2, label="median")
    axes.legend(loc="lower right", frameon=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return _as_address(axes)


def predicted_against_measured(points: Sequence[Point]) -> str:
    axes = _axes("measured time, over the workload's best", "predicted")
    measured, predicted = np.transpose([(point.measured, point.predicted) for point in points])
    size, alpha = (7, 0.35) if len(points) > 200 else (18, 0.8)
    axes.scatter(measured, predicted, s=size, color=_BLUE, alpha=alpha, linewidths=0, rasterized=True)
    axes.set(xscale="log", yscale="log")
    ends = [min(1, measured.min()), max(2, measured.max())]
    axes.plot(ends, ends, color=_GREY, linewidth=1)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(LogLocator(2))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}\N{MULTIPLICATION SIGN}"))
        axis.set_minor_formatter(NullFormatter())
    return _as_address(axes)


def sparkline(curve: Curve) -> str:
    """An SVG path in a box of 100 by 20, from no speed at the bottom to the final one at the top."""
    (x, y), *later = ((100 * (trial - 1) / (curve[-1][0] - 1), 20 - 20 * share) for trial, share in curve)
    return f"M{x:.0f} {y:.1f}" + "".join(f"H{x:.0f}V{y:.1f}" for x, y in later)
