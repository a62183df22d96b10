import statistics
import sys
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.options import (
    AsJson,
    DeviceName,
    Imports,
    InputShapes,
    Insecure,
    ModelDtype,
    Servers,
    Sources,
    TargetName,
    TlsAuthority,
)
from autotune.cli.output import cell, print_rows
from autotune.spec.durations import format_seconds
from autotune.spec.errors import AutotuneError, WorkloadError


def bench(
    sources: Sources,
    log: Annotated[
        list[Path] | None, typer.Option(help="Logs to take configs from. Default: autotune.log, if present.")
    ] = None,
    target: TargetName = None,
    torch_compile: Annotated[
        bool, typer.Option("--torch-compile", help="On CUDA, time torch.compile as well.")
    ] = False,
    whole: Annotated[bool, typer.Option("--whole", help="Time only whole models, not their workloads.")] = False,
    imports: Imports = None,
    shapes: InputShapes = None,
    dtype: ModelDtype = None,
    rpc: Servers = None,
    device: DeviceName = None,
    tls_ca: TlsAuthority = None,
    insecure: Insecure = False,
    as_json: AsJson = False,
) -> None:
    """Time the tuned config, the fallback and the vendor library side by side."""
    from tqdm import tqdm

    from autotune.cli.sources import is_model, parse_shapes, read_tasks
    from autotune.jobs.bench import bench as bench_task
    from autotune.jobs.bench import bench_remotely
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
    tasks, log = [] if whole else read_tasks(sources, imports, shapes, dtype), log or list(Path().glob(DEFAULT_LOG))
    placement = Placement(target, rpc=rpc, device=device, tls_ca=tls_ca, insecure=insecure)
    logs = LogIndex(read_logs(log))
    if rpc:
        with closing(placement.open_remote(DEFAULT_TIMEOUT)) as measurer:
            print(f"Timing on {placement} ({measurer.device.name})", file=sys.stderr)
            rows = [bench_remotely(task, measurer, logs) for task in tqdm(tasks, leave=False, disable=None)]
    else:
        chosen = resolve(target)
        print(f"Timing on {chosen} ({describe(chosen).name})", file=sys.stderr)
        rows = [bench_task(task, chosen, logs, torch_compile) for task in tqdm(tasks, leave=False, disable=None)]
    lacks_peer = any(has_peers(task) and not row.ratio for task, row in zip(tasks, rows, strict=True))
    ratios = [row.ratio for row in rows if row.ratio]
    for model in () if rpc else filter(is_model, sources):
        try:
            rows.append(bench_model(model, chosen, log, parse_shapes(shapes), dtype))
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
    print_rows([asdict(row) for row in rows], columns, as_json)
    if ratios:
        summary = f"vendor/ours: geometric mean {statistics.geometric_mean(ratios):.2f}, lowest {min(ratios):.2f}"
        serial = [
            row.peer_seconds / row.without_dependent_launch
            for row in rows
            if row.peer_seconds and row.without_dependent_launch
        ]
        summary += f"; {statistics.geometric_mean(serial):.2f} without dependent launch" if serial else ""
        print(summary, file=sys.stderr if as_json else sys.stdout)
    if lacks_peer:
        print(
            "Some rows have no vendor time. On a GPU that takes PyTorch with CUDA, and on a CPU float32 and "
            'ONNX Runtime: pip install ".[torch]" or ".[onnx]" in a clone of autotune.',
            file=sys.stderr,
        )


def _others(times: dict[str, float]) -> str:
    return ", ".join(f"{name} {format_seconds(seconds)}" for name, seconds in times.items())
