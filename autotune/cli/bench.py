import sys
from collections import defaultdict
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean
from typing import TYPE_CHECKING, Annotated

import typer

from autotune.cli import options
from autotune.cli.output import cell, print_rows, sizes_cell
from autotune.spec.durations import format_seconds
from autotune.spec.errors import AutotuneError, WorkloadError
from autotune.spec.terminal import printable

if TYPE_CHECKING:
    from autotune.jobs.bench import Row


def bench(
    sources: options.Sources,
    log: options.AppliedLogs = None,
    target: options.TargetName = None,
    torch_compile: Annotated[
        bool, typer.Option("--torch-compile", help="On CUDA, time torch.compile as well.")
    ] = False,
    whole: Annotated[bool, typer.Option("--whole", help="Time only whole models, and their kernels in place.")] = False,
    imports: options.Imports = None,
    shapes: options.InputShapes = None,
    dtype: options.ModelDtype = None,
    rpc: options.Servers = None,
    device: options.DeviceName = None,
    tls_ca: options.TlsAuthority = None,
    insecure: options.Insecure = False,
    as_json: options.AsJson = False,
) -> None:
    """Time the tuned config, the fallback and the vendor library side by side."""
    from tqdm import tqdm

    from autotune.cli.sources import is_model, parse_shapes, read_tasks
    from autotune.jobs.bench import bench as bench_task
    from autotune.jobs.bench import timed_points
    from autotune.jobs.bench_model import bench_model
    from autotune.jobs.peer import has_peers
    from autotune.logs.best import LogIndex
    from autotune.logs.files import read_logs
    from autotune.measure.placement import Placement
    from autotune.runtime.targets import describe, resolve
    from autotune.search.tune import DEFAULT_LOG, DEFAULT_TIMEOUT

    if rpc and torch_compile:
        raise AutotuneError("--torch-compile does not go with --rpc: run bench on the device's machine")
    if whole and (rpc or not all(map(is_model, sources))):
        raise AutotuneError("--whole takes ONNX models alone, and times them on this machine")
    tasks = read_tasks([], imports) if whole else read_tasks(sources, imports, shapes, dtype)
    log = log or list(Path().glob(DEFAULT_LOG))
    placement = Placement(target, rpc=rpc, device=device, tls_ca=tls_ca, insecure=insecure)
    logs, points = LogIndex(read_logs(log)), [point for task in tasks for point in timed_points(task)]
    if rpc:
        with closing(placement.open_remote(DEFAULT_TIMEOUT)) as measurer:
            print(f"Timing on {placement} ({measurer.device.name})", file=sys.stderr)
            rows = [bench_task(task, measurer, logs) for task in tqdm(points, leave=False, disable=None)]
    else:
        chosen = resolve(target)
        print(f"Timing on {chosen} ({describe(chosen).name})", file=sys.stderr)
        rows = [bench_task(task, chosen, logs, torch_compile) for task in tqdm(points, leave=False, disable=None)]
    lacks_peer = any(has_peers(task) and not row.ratio for task, row in zip(points, rows, strict=True))
    means = _means(rows)
    for model in () if rpc else filter(is_model, sources):
        try:
            rows.append(bench_model(model, chosen, log, parse_shapes(shapes), dtype, by_kernel=whole))
        except WorkloadError as error:
            if whole:
                raise
            print(f"{model} is not timed as a whole: {error}", file=sys.stderr)
    columns = {
        **{name: cell(name, format_seconds) for name in ("tuned", "fallback")},
        "vendor": cell("peer_seconds", format_seconds),
        "vendor/ours": cell("ratio", "{:.2f}".format),
        "via": cell("peer"),
        **({"also": cell("others", _others)} if any(row.others for row in rows) else {}),
        **{name: cell(name) for name in ("schedule", "workload")},
    }
    if any(row.at for row in rows):
        columns["at"] = sizes_cell("at")
    fields = [{k: v for k, v in asdict(row).items() if v or k not in ("at", "kernels")} for row in rows]
    print_rows(fields, columns, as_json)
    for row in rows:
        if row.kernels and not as_json:
            _print_kernels(row)
    for line in means:
        print(line, file=sys.stderr if as_json else sys.stdout)
    if lacks_peer:
        print(
            "Some rows have no vendor time. On a GPU that takes PyTorch with CUDA, and on a CPU float32 and "
            'ONNX Runtime, or PyTorch for attention: pip install ".[torch]" or ".[onnx]" in a clone of autotune.',
            file=sys.stderr,
        )


def _print_kernels(row: "Row") -> None:
    spent = format_seconds(sum(each.seconds * each.launches for each in row.kernels))
    least = format_seconds(sum((each.roofline or 0) * each.launches for each in row.kernels))
    launches = sum(each.launches for each in row.kernels)
    print(f"\n{printable(row.workload)}: its {launches} launches take {spent}, and their rooflines {least}")
    columns = {
        "share": cell("share", "{:.1%}".format),
        "launches": cell("launches"),
        "each": cell("seconds", format_seconds),
        "roofline": cell("roofline", format_seconds),
        **{name: cell(name) for name in ("limit", "kernel", "schedule", "workload")},
    }
    print_rows(list(map(asdict, row.kernels)), columns, as_json=False)


def _means(rows: "list[Row]") -> list[str]:
    """That of each range, and then that of all workloads, in which a range counts once."""
    by_workload: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        by_workload[row.workload].append(row)
    lines, ratios, serial = [], [], []
    for workload, own in by_workload.items():
        gains = [row.fallback / row.tuned for row in own if row.tuned]
        to_vendor = [row.ratio for row in own if row.ratio]
        means = {"vendor/ours": to_vendor, "fallback/tuned": gains}
        if own[0].at and (said := [f"{name} {geometric_mean(each):.2f}" for name, each in means.items() if each]):
            lines.append(f"{workload}: {', '.join(said)} as a geometric mean of its sizes")
        alone = [
            r.peer_seconds / r.without_dependent_launch for r in own if r.peer_seconds and r.without_dependent_launch
        ]
        ratios += [geometric_mean(to_vendor)] if to_vendor else []
        serial += [geometric_mean(alone)] if alone else []
    if ratios:
        lowest = min(row.ratio for row in rows if row.ratio)
        lines.append(f"vendor/ours: geometric mean {geometric_mean(ratios):.2f}, lowest {lowest:.2f}")
        lines[-1] += f"; {geometric_mean(serial):.2f} without dependent launch" if serial else ""
    return lines


def _others(times: dict[str, float]) -> str:
    return ", ".join(f"{name} {format_seconds(seconds)}" for name, seconds in times.items())
