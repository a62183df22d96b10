"""Puts the findings on a page. The template escapes all that it is given."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from autotune.jobs.logged_devices import describe_logged
from autotune.jobs.report import charts, predictions
from autotune.jobs.report.knob_effects import knob_effects
from autotune.jobs.report.searches import Search, searches_by_model
from autotune.logs.files import read_logs
from autotune.logs.record import Record, Target
from autotune.spec.durations import format_seconds
from autotune.spec.errors import DeviceError, LogError
from autotune.spec.version import VERSION


def render(logs: Sequence[Path]) -> str:
    models = searches_by_model(read_logs(logs))
    if not models:
        raise LogError(f"there is no record in {', '.join(map(str, logs))}")
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"time": format_seconds, "sparkline": charts.sparkline}
    template = environment.from_string(files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8"))
    sections = [_section(model, searches) for model, searches in models.items()]
    return template.render(sections=sections, logs=[log.name or str(log) for log in logs], version=VERSION)


def _section(model: Target, searches: list[Search]) -> dict[str, Any]:
    gains = [search.gain for search in searches if search.gain]
    curves = [search.curve for search in searches if search.curve]
    return {
        "model": model,
        "searches": searches,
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
