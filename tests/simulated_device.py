"""A simulated device, which runs nothing and takes a set time for each trial, on a server or a Dask worker.

Usage: python simulated_device.py server PORT | worker SCHEDULER [options]
It prints a line once it is ready, and another when it stalls.
"""

import argparse
import asyncio
import itertools
import os
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

from autotune.measure.protocol import Measurement
from autotune.spec.device import DeviceInfo
from autotune.spec.errors import DeviceMemoryError


class SimulatedMeasurer:
    shares_host = False
    parallelism = 4

    def __init__(self, name, seconds, stall_after, short_after=None):
        self.device = DeviceInfo("cuda", name, 40, 1024, 48 << 10, 4 << 20, 1.5e9, 3e11, capability=75)
        self._seconds, self._stall_after, self._short_after = seconds, stall_after, short_after
        self._numbers = itertools.count()
        self._one_at_a_time = ThreadPoolExecutor(1)

    def _run(self, programs):
        if (number := next(self._numbers)) == self._short_after:
            raise DeviceMemoryError("the worker process ran short: No space left")
        if number == self._stall_after:
            print("stalled", flush=True)
            threading.Event().wait()
        time.sleep(self._seconds)
        return [Measurement("ok", (1e-6 * (1000 + zlib.crc32(repr(each).encode()) % 1000),)) for each in programs]

    def submit(self, problem, programs, timeout=None):
        return [self._one_at_a_time.submit(lambda one: self._run([one])[0], each) for each in programs]

    def compare(self, problem, programs, timeout=None):
        return self._one_at_a_time.submit(self._run, programs)

    def forget(self, problem):
        """It keeps none."""

    def close(self):
        self._one_at_a_time.shutdown(wait=False)


def serve(measurer, port):
    from autotune.measure.remote.wire import Limits
    from autotune.measure.rpc.access import Address
    from autotune.measure.rpc.server import Server

    address, limits = Address("127.0.0.1", int(port)), Limits(16 << 20, 1 << 30, 60)
    server = Server(measurer, "cuda:0", address, os.environ["AUTOTUNE_TOKEN"], limits)
    print("Serving on", server.address, flush=True)
    server.run()


async def work(measurer, scheduler):
    from distributed import Worker

    from autotune.measure.cluster.worker import assign

    worker = Worker(scheduler, nthreads=2, host="127.0.0.1", dashboard_address="127.0.0.1:0", death_timeout=60)
    assign(worker, measurer, "cuda:0")
    async with worker:
        print("Working on", worker.address, flush=True)
        await worker.finished()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("role", choices=["server", "worker"])
    parser.add_argument("where")
    parser.add_argument("--name", default="Simulated A")
    parser.add_argument("--seconds", type=float, default=0.002)
    parser.add_argument("--stall-after", type=int, help="hang in the trial that follows this many")
    parser.add_argument("--short-after", type=int, help="run out of room in the trial that follows this many")
    options = parser.parse_args()
    simulated = SimulatedMeasurer(options.name, options.seconds, options.stall_after, options.short_after)
    if options.role == "server":
        serve(simulated, options.where)
    else:
        asyncio.run(work(simulated, options.where))
