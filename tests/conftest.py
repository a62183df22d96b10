import gc
import os
import tempfile
from unittest import mock

import pytest
from warm_workers import shared_workers

from autotune.codegen.targets.opencl import OpenCLPrinter
from autotune.dispatch.scope import use_logs
from autotune.dispatch.untuned import untuned
from autotune.runtime.targets import resolve
from autotune.spec.errors import DeviceError


def pytest_configure(config):
    # One compile cache for the run and its xdist workers, and none of the user's own settings.
    if "PYTEST_XDIST_WORKER" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="autotune-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["AUTOTUNE_CACHE_DIR"] = folder.name
        os.environ["POCL_CACHE_DIR"] = folder.name
    os.environ["POCL_WORK_GROUP_SPECIALIZATION"] = "0"
    # Idle threads that spin take the other test process's core.
    os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")
    os.environ.pop("AUTOTUNE_LOGS", None)
    os.environ["AUTOTUNE_SHIPPED_LOGS"] = ""  # no test depends on what is shipped for this machine


def pytest_collection_finish():
    # Else each full collection walks through all that PyTorch and the other libraries have imported.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            resolve("cuda")
            if "opencl:gpu" in item.name:
                resolve("opencl:gpu")
        except DeviceError as error:
            pytest.skip(str(error))


@pytest.fixture(scope="session", autouse=True)
def quick_measuring():
    # No test judges a time, so `bench` need not wait for a library's threads to rest.
    with shared_workers(), mock.patch("autotune.jobs.side_by_side._SPIN_SECONDS", 0):
        yield


@pytest.fixture(scope="session", autouse=True)
def unoptimised_gpu_kernels():
    """Where PoCL only stands in for a GPU, its optimiser is not under test, and takes two thirds of the time."""
    printed = OpenCLPrinter.source

    def source(printer, function):
        is_stand_in = printer.device.driver.startswith("Portable Computing Language") and not printer.device.is_cpu
        return "#pragma clang optimize off\n" * is_stand_in + printed(printer, function)

    with mock.patch.object(OpenCLPrinter, "source", source):
        yield


@pytest.fixture(autouse=True)
def fresh_dispatch():
    use_logs()
    untuned.seen.clear()
