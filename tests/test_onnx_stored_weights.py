"""Large weights stay in their files until they are needed."""

import os
import tracemalloc

import numpy as np
import onnx
import pytest
from helpers import normal
from onnx_models import Model

from autotune import WorkloadError
from autotune.networks.onnx import read_model
from autotune.networks.reference import outputs_of

W = normal(512, 512)


def saved(path, **options):
    m = Model(x=W.shape)
    onnx.save(m.finish(m.Mul(m.Add("x", W), np.arange(512.0))), path, **options)
    return path


@pytest.mark.parametrize("external", [False, True])
def test_reading_holds_no_weight_and_outlives_the_files(tmp_path, external):
    read_model(path := saved(tmp_path / "m.onnx", save_as_external_data=external))
    tracemalloc.start()
    reading, peak = read_model(path), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < W.nbytes / 2 and reading.model.ByteSize() < W.nbytes / 2
    for file in tmp_path.iterdir():
        file.unlink()
    np.testing.assert_allclose(outputs_of(reading.graph, [W])[0], 2 * W * np.arange(512), rtol=1e-6)


def test_a_file_that_was_written_to_is_not_read_again(tmp_path):
    reading = read_model(path := saved(tmp_path / "m.onnx"))
    os.truncate(path, 1000)
    with pytest.raises(WorkloadError, match="has been written to"):
        outputs_of(reading.graph, [W])
    with pytest.raises(WorkloadError, match="cut short"):
        read_model(path)
