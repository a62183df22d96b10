"""The `autotune` command. Each subcommand imports what it needs when it runs, so `--help` is quick."""

import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from autotune.cli import bench, best, devices, export, nightly, report, serve, sketches, tasks, tune
from autotune.cli.streams import guarded_streams
from autotune.spec.errors import AutotuneError, NoDeviceError, NoKernelError
from autotune.spec.version import VERSION

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    tune.tune,
    tasks.tasks,
    sketches.sketches,
    best.best,
    bench.bench,
    export.export,
    report.report,
    nightly.nightly,
    serve.serve,
    devices.devices,
):
    app.command(short_help=str(command.__doc__).partition(". ")[0].rstrip(".") + ".")(command)  # else it is cut short


@app.callback(invoke_without_command=True)
def _top(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Finds fast kernels for CUDA and OpenCL devices."""
    if version or not context.invoked_subcommand:
        print(VERSION if version else context.get_help())
        raise typer.Exit


def _show_warning(message: object, *_: object, **__: object) -> None:
    from tqdm import tqdm

    tqdm.write(f"warning: {message}", file=sys.stderr)  # above any progress bar, not into its line


def main(arguments: Sequence[str] | None = None) -> int:
    """Exit status: 0 done, 1 no valid kernel, no device left or a regression, 2 bad usage or input, 130 interrupted."""
    with guarded_streams(), warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            try:
                return app(arguments, prog_name="autotune", standalone_mode=False) or 0
            finally:
                sys.stdout.flush()  # a full disk may show only now
        except (KeyboardInterrupt, typer.Abort):
            return 130
        except (NoKernelError, NoDeviceError) as error:
            print("\n".join(f"error: {line}" for line in str(error).splitlines()), file=sys.stderr)
            return 1
        except Exception as error:
            # Typer's usage errors are Click's in some versions and its own in others.
            describe = getattr(error, "format_message", None)
            if not describe and not isinstance(error, AutotuneError):
                raise
            print("error:", *(describe() if describe else str(error)).split(), file=sys.stderr)
            return 2
