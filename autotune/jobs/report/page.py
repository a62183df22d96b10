"""Puts the findings on a page. The template escapes all that it is given."""

import gc
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, FunctionLoader, StrictUndefined

from autotune.jobs.logged_devices import describe_logged
from autotune.jobs.report import charts, night_views, predictions
from autotune.jobs.report.knob_effects import knob_effects
from autotune.jobs.report.searches import Search, by_workload, searches_by_model
from autotune.jobs.report.sources import read_sources
from autotune.jobs.report.trends import job_trends
from autotune.logs.record import Record, Target
from autotune.operators.task import spell_point
from autotune.spec.durations import format_seconds
from autotune.spec.errors import DeviceError, LogError
from autotune.spec.version import VERSION


@contextmanager
def _without_collections() -> Iterator[None]:
    """Nearly all that is read stays in use, so looking for garbage in it only adds a third to the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
def render(logs: Sequence[Path], most_nights: int, reads_all_trials: bool) -> str:
    sources = read_sources(logs, reads_all_trials)
    models, jobs = searches_by_model(sources.entries, sources.cut), job_trends(sources.nights, most_nights)
    if not models and not jobs:
        raise LogError(f"there is no record in {', '.join(map(str, logs))}")
    loader = FunctionLoader(lambda name: files(__package__).joinpath(name).read_text(encoding="utf-8"))
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"time": format_seconds, "sparkline": charts.sparkline, "point": spell_point}
    environment.filters |= night_views.FILTERS
    return environment.get_template("page.html.jinja").render(
        sections=[_section(model, searches) for model, searches in models.items()],
        jobs=jobs,
        logs=[log.name or str(log) for log in logs],
        version=VERSION,
    )


def _section(model: Target, searches: list[Search]) -> dict[str, Any]:
    workloads = by_workload(searches)
    gains = [search.gain for search in workloads if search.gain]
    curves = [search.curve for search in workloads if search.curve]
    return {
        "model": model,
        "searches": workloads,
        "is_cut": not all(search.is_whole for search in searches),
        "trials": sum(len(search.trials) for search in searches),
        "gain": statistics.geometric_mean(gains) if gains else None,
        "convergence": charts.convergence(curves) if curves else None,
        "predictions": _predictions(model, searches),
        "knobs": knob_effects(searches),
        "failed": sum(len(search.failures) for search in searches),
        "failures": _failures(searches),
    }


def _predictions(model: Target, searches: list[Search]) -> dict[str, Any]:
    try:
        points = predictions.held_out(searches, describe_logged(model))
    except DeviceError as error:
        return {"excuse": f"The cost model needs a description of the device, but {error}."}
    ordered = {guess: predictions.share_in_order(points, guess) for guess in ("predicted", "roofline")}
    if ordered["predicted"] is None:
        least = predictions.LEAST_CONFIGS
        return {"excuse": f"This needs {least} configs of a workload that still build, and --import for your own."}
    chart = charts.predicted_against_measured(points)
    return {"chart": chart, "configs": len(points), "folds": predictions.FOLDS, **ordered}


def _failures(searches: list[Search]) -> dict[str, list[list[Record]]]:
    """By kind, and then those with the same message together, the commonest first."""
    kinds: dict[str, dict[str, list[Record]]] = defaultdict(lambda: defaultdict(list))
    for record in (record for search in searches for record in search.failures):
        kinds[record.result.status][record.result.message or ""].append(record)
    return {kind: sorted(alike.values(), key=len, reverse=True) for kind, alike in kinds.items()}
