"""A Dask cluster on loopback, with one worker for each device of this machine."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import distributed

from autotune.measure.cluster import worker
from autotune.measure.local import LocalMeasurer
from autotune.measure.remote.models import Wanted, model_of
from autotune.measure.remote.wire import Offer
from autotune.runtime.base import usable_cores
from autotune.runtime.targets import Target, describe, resolve, targets_of
from autotune.spec.errors import DeviceError
from autotune.spec.version import VERSION

_LOOPBACK = "127.0.0.1"


def local_targets(wanted: Wanted) -> list[Target]:
    """Those of the named model, or else of the target's."""
    first = resolve(wanted.target)
    offers = {}
    for target in targets_of(first.kind):
        try:
            offers[target] = Offer(describe(target), str(target), _LOOPBACK, 1, VERSION)
        except DeviceError:
            if target == first:
                raise
    model = model_of(wanted.choose(offers.values()) if wanted.name else offers[first].device)
    return [target for target, offer in offers.items() if wanted.accepts(offer) and model_of(offer.device) == model]


@contextmanager
def local_cluster(wanted: Wanted) -> Iterator[str]:
    """Gives the scheduler's address.

    Compilers and kernels have processes of their own already, so the workers can be threads of this one. They then
    end with it, and nothing imports the user's script a second time.
    """
    targets = local_targets(wanted)
    with ExitStack() as opened:
        measurers = [opened.enter_context(closing(LocalMeasurer(each, worker.COMPILE_SECONDS))) for each in targets]
        cluster = distributed.LocalCluster(
            n_workers=len(targets),
            threads_per_worker=max(2, usable_cores() // len(targets)),
            processes=False,
            protocol="tcp://",
            host=_LOOPBACK,
            scheduler_port=0,
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": f"{_LOOPBACK}:0"},  # it serves its health page in any case
            memory_limit=None,
            silence_logs=logging.CRITICAL,
        )
        opened.enter_context(cluster)
        for member, measurer, target in zip(cluster.workers.values(), measurers, targets, strict=True):
            worker.assign(member, measurer, str(target))
            opened.callback(measurer.close)  # before the cluster, which waits for the trials in progress
        yield cluster.scheduler_address
