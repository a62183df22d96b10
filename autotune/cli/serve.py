import logging
import os
import signal
import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from autotune.cli.options import TargetName
from autotune.spec.durations import parse_seconds
from autotune.spec.errors import AutotuneError


def serve(
    target: TargetName = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")] = 7461,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Any other needs TLS or --insecure.")
    ] = "127.0.0.1",
    tls_cert: Annotated[Path | None, typer.Option(help="The server's certificate chain, as PEM.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its private key, as PEM.")] = None,
    insecure: Annotated[bool, typer.Option("--insecure", help="Listen beyond loopback with no TLS.")] = False,
    max_message_mb: Annotated[int, typer.Option(min=1, max=2047, help="For one message. Arrays come in chunks.")] = 16,
    max_memory_mb: Annotated[int, typer.Option(min=1, help="Device memory, for all tuners together.")] = 16384,
    max_timeout: Annotated[str, typer.Option(help="The longest --timeout that a tuner may ask for.")] = "60",
) -> None:
    """Lend this machine's device to remote tuners. Whoever has the token can run code here."""
    from autotune.jobs.served_peers import time_with_peers
    from autotune.measure.local import LocalMeasurer
    from autotune.measure.remote.wire import Limits
    from autotune.measure.rpc import access
    from autotune.measure.rpc.server import Server
    from autotune.runtime.targets import resolve

    if bool(tls_cert) != bool(tls_key):
        raise AutotuneError("--tls-cert and --tls-key go together")
    address = access.Address(host.strip("[]"), port)
    tls = (access.read_pem(tls_key), access.read_pem(tls_cert)) if tls_key and tls_cert else None
    if not tls:
        address.allow_plain_text(insecure, "--tls-cert and --tls-key")
    limits = Limits(max_message_mb << 20, max_memory_mb << 20, parse_seconds("longest timeout", max_timeout))
    chosen, token = resolve(target), access.find_or_make_token()
    origin = "AUTOTUNE_TOKEN" if os.environ.get("AUTOTUNE_TOKEN", "").strip() else access.token_path()
    with (
        closing(LocalMeasurer(chosen, limits.trial_seconds)) as measurer,
        closing(
            Server(measurer, str(chosen), address, token, limits, tls, partial(time_with_peers, measurer, chosen))
        ) as server,
    ):
        logging.basicConfig(format="%(asctime)s %(message)s", level=logging.INFO)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        print(f"Serving {chosen} ({measurer.device.name}) on {server.address}", flush=True)
        print(f"Whoever has the token in {origin} can run code on this machine.", file=sys.stderr)
        server.run()
