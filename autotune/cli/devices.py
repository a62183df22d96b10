from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from autotune.cli.options import AsJson, Insecure, Servers, TlsAuthority
from autotune.cli.output import Row, cell, print_rows
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import DeviceError


def devices(
    rpc: Servers = None, tls_ca: TlsAuthority = None, insecure: Insecure = False, as_json: AsJson = False
) -> None:
    """List the targets, here or on servers, and say why a missing one is missing."""
    rows = [_server_row(server, tls_ca, insecure) for server in rpc] if rpc else list(_local_rows())
    print_rows(
        rows, {name.replace("_", " "): cell(name) for name in ("target", "device", "compute_units", "note")}, as_json
    )


def _row(target: object, info: DeviceInfo | None, note: object) -> Row:
    return {
        "target": str(target),
        "device": info and info.name,
        "compute_units": info and info.compute_units,
        "available": info is not None,
        "note": str(note),
    }


def _local_rows() -> Iterator[Row]:
    from autotune.runtime import targets

    default = None
    with suppress(DeviceError):
        default = targets.resolve(None)
    for kind in targets.KINDS:
        try:
            found = targets.targets_of(kind)
        except DeviceError as error:
            yield _row(kind, None, error)
            continue
        for target in found:
            try:
                info = targets.describe(target)
            except DeviceError as error:
                yield _row(target, None, error)
                continue
            yield _row(target, info, info.driver + ("; the default" if target == default else ""))


def _server_row(server: str, tls_ca: Path | None, insecure: bool) -> Row:
    from autotune.measure.rpc.connection import Endpoint
    from autotune.measure.rpc.fleet import describe

    endpoint = Endpoint.of(server, tls_ca, insecure)
    try:
        offer = describe(endpoint)
    except DeviceError as error:
        return _row(endpoint.address, None, error)
    note = f"{offer.target} of {offer.host}; {offer.device.driver}; autotune {offer.version}"
    if limits := offer.limits:
        note += f"; up to {limits.memory_bytes >> 20} MB, and {limits.trial_seconds:g} s a trial"
    return _row(endpoint.address, offer.device, note)
