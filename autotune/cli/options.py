"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Sources = Annotated[
    list[str], typer.Argument(metavar="SOURCE", help="Workload strings, files of them, ONNX models or AutoTVM logs.")
]
Logs = Annotated[list[Path], typer.Argument(metavar="LOG", help="Log files, or folders of them.")]
AppliedLogs = Annotated[
    list[Path] | None, typer.Option("--log", help="Logs to take configs from. Default: autotune.log, if present.")
]
TargetName = Annotated[
    str | None,
    typer.Option(
        "--target", help="cuda, cuda:1, opencl, opencl:cpu, opencl:gpu or opencl:1. Default: the best present."
    ),
]
Servers = Annotated[
    list[str] | None, typer.Option("--rpc", metavar="HOST:PORT", help="A device lent by `autotune serve`. Repeatable.")
]
DeviceName = Annotated[
    str | None, typer.Option("--device", help="Part of a model's name, where the remote devices differ.")
]
TlsAuthority = Annotated[Path | None, typer.Option("--tls-ca", help="Reach servers by TLS, trusting this certificate.")]
Insecure = Annotated[bool, typer.Option("--insecure", help="Reach servers beyond loopback with no TLS.")]
Imports = Annotated[
    list[str] | None,
    typer.Option("--import", metavar="FILE.py", help="Run this file or module first, for its workloads. Repeatable."),
]
InputShapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="NAME=1x3x224x224", help="A dynamic input; 1..32 is a range. Repeatable."),
]
ModelDtype = Annotated[str | None, typer.Option("--dtype", help="Runs a model in float32, float16 or bfloat16.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")]
