import os
import tempfile

import pytest

from autotune.ops import dispatch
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
    os.environ.pop("AUTOTUNE_LOGS", None)
    os.environ["AUTOTUNE_SHIPPED_LOGS"] = ""  # no test depends on what is shipped for this machine


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            resolve("cuda")
        except DeviceError as error:
            pytest.skip(str(error))


@pytest.fixture(autouse=True)
def fresh_dispatch():
    dispatch.use_logs()
    dispatch.untuned.seen.clear()
