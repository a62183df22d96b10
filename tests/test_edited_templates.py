"""A record vouches only for the hand-written text that was checked."""

import numpy as np
import pytest
from helpers import CPU, cpu_info, record_of
from simulated_search import Simulated, run

import autotune
from autotune.logs.compact import compact
from autotune.logs.files import write_log
from autotune.schedule.space import Space

pytestmark = pytest.mark.filterwarnings("ignore:.*is not tuned")


def scaled_by(factor, head=""):
    @autotune.workload
    def multiple(n: int):
        return autotune.external((n,), lambda x: 2 * x, autotune.tensor("x", (n,), "float32"))

    @autotune.template(multiple, target="opencl")
    def mine(task, knobs):
        body = f"y[get_global_id(0)] = {factor} * x[get_global_id(0)];"
        text = f"{head}\n__kernel void k(__global float* x, __global float* y) {{ {body} }}"
        return autotune.Source(text, name="k", grid=task.n, block=1)

    return multiple(n=4)


def tune(task, log, outcome=1e-3):
    return run(log, [task], Simulated(lambda _: outcome, device=cpu_info()), trials=1)[0]


def origin(task, log):
    with autotune.apply_best(log):
        return autotune.explain(task, CPU).origin


def test_an_edited_template_is_untuned_until_it_is_measured_again(tmp_path):
    log = tmp_path / "a.log"
    tune(task := scaled_by(2), log)
    assert origin(task, log) == "log"
    with pytest.warns(autotune.AutotuneWarning, match="multiple.mine has been edited"):
        assert origin(task := scaled_by(3), log) == "default"
    with pytest.warns(autotune.AutotuneWarning, match="wrong_result"):
        assert "1 wrong_result" in tune(task, log, "wrong_result").error
    assert origin(scaled_by(2), log) == "log"
    assert tune(task := scaled_by("2.0f"), log, 5e-3).seconds == 5e-3
    compact([log], log)
    assert origin(task, log) == "log"


def test_a_record_that_names_no_text_applies(tmp_path):
    task = scaled_by(2)
    write_log(tmp_path / "a.log", [record_of(task, Space(task, cpu_info()).default)])
    assert origin(scaled_by(3), tmp_path / "a.log") == "log"


@pytest.mark.filterwarnings("ignore:.*has been edited")
def test_an_edited_include_is_compiled_afresh_and_not_vouched_for(tmp_path):
    (tmp_path / "outer.h").write_text('#pragma once\n#include "inner.h"\n#include "outer.h"')
    (tmp_path / "inner.h").write_text("#define FACTOR 2")
    task = scaled_by("FACTOR", f'#define HEADER "{tmp_path}/outer.h"\n#include HEADER')
    tune(task, log := tmp_path / "a.log")
    assert (autotune.build(task, CPU)(np.ones(4, "f4"))[0], origin(task, log)) == (2, "log")
    (tmp_path / "inner.h").write_text("#define FACTOR 3")
    assert (autotune.build(task, CPU)(np.ones(4, "f4"))[0], origin(task, log)) == (3, "default")
