"""From where the user wants to measure to a measurer."""

import os
from collections.abc import Sequence

from autotune.measure.local import LocalMeasurer
from autotune.measure.protocol import Measurer
from autotune.measure.remote.measurer import RemoteMeasurer
from autotune.measure.remote.models import Wanted
from autotune.runtime.targets import resolve
from autotune.spec.durations import parse_seconds
from autotune.spec.errors import AutotuneError

DEFAULT_DEVICE_WAIT = 60.0


class Placement:
    """Checks its arguments, which are those of `tune`, and opens nothing until `open`."""

    def __init__(
        self,
        target: str | None = None,
        *,
        rpc: str | Sequence[str] | None = None,
        cluster: str | None = None,
        device: str | None = None,
        device_wait: float | str = DEFAULT_DEVICE_WAIT,
        tls_ca: str | os.PathLike[str] | None = None,
        insecure: bool = False,
    ) -> None:
        servers = [rpc] if isinstance(rpc, str) else list(rpc or ())
        if cluster is not None and not (isinstance(cluster, str) and cluster.strip()):
            raise AutotuneError(f"--cluster takes a Dask scheduler's address or 'local', not {cluster!r}")
        if servers and cluster:
            raise AutotuneError("give --rpc or --cluster, not both")
        if (tls_ca or insecure) and not servers:
            raise AutotuneError("--tls-ca and --insecure go with --rpc")
        if device and not (servers or cluster):
            raise AutotuneError("--device goes with --rpc or --cluster; --target names a device of this machine")
        self._cluster, self._wait = cluster, parse_seconds("device wait", device_wait)
        self.local = None if servers or cluster else resolve(target)
        self._wanted = Wanted(target, device)
        self._endpoints = []
        if servers:
            from autotune.measure.rpc.connection import Endpoint

            self._endpoints = list(dict.fromkeys(Endpoint.of(each, tls_ca, insecure) for each in servers))

    def __str__(self) -> str:
        if self._cluster:
            return f"the Dask cluster {self._cluster}"
        return str(self.local or ", ".join(str(endpoint.address) for endpoint in self._endpoints))

    def open(self, timeout: float) -> Measurer:
        return LocalMeasurer(self.local, timeout) if self.local else self.open_remote(timeout)

    def open_remote(self, timeout: float) -> RemoteMeasurer:
        if self._cluster:
            from autotune.measure.cluster.fleet import Workers

            return RemoteMeasurer(Workers(self._cluster, self._wanted, self._wait), timeout, self._wait)
        from autotune.measure.rpc.fleet import Servers

        return RemoteMeasurer(Servers(self._endpoints, self._wanted, timeout, self._wait), timeout, self._wait)
