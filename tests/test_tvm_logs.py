import json
import shlex

import pytest
from helpers import CPU, H100, record_of, space_of

import autotune
from autotune import AutotuneWarning, LogError
from autotune.cli import main
from autotune.logs.files import read_logs, write_log


def tensor(*shape, dtype="float32"):
    return ["TENSOR", shape, dtype]


def new(task, *arguments, error=0):
    record = {"input": ["cuda -model=a", task, arguments, {}], "config": {"index": 5, "entity": []}}
    return json.dumps(record | {"result": [[0.002], error, 1.5, 1e9], "version": 0.2})


def old(task, *arguments):
    return json.dumps({"i": ["opencl", task, arguments, {}, [], {"i": 5}], "r": [[0.002], 0, 1.5, 1e9], "v": 0.1})


F = "float32"
NCHW, OIHW = tensor(2, 6, 11, 13), tensor(10, 6, 3, 4)
NHWC, HWIO = tensor(2, 11, 13, 6), tensor(3, 4, 6, 10)
IMAGE = "conv2d:n=2,h=11,w=13,ci=6"
CONV = f"{IMAGE},co=10,kernel=3x4"
HALVES = tensor(3, 5, dtype="float16"), tensor(7, 5, dtype="float16")
DENSE = new("dense_small_batch.gpu", tensor(3, 5), tensor(7, 5), None, F)
MAPPED = [
    (DENSE, "dense:m=3,n=7,k=5"),
    (new("dense_tensorcore.cuda", *HALVES, None, "float16", error=4), "dense:m=3,n=7,k=5,dtype=float16"),
    (old("topi_nn_dense", tensor(3, 5), tensor(7, 5), tensor(7), None), "dense:m=3,n=7,k=5,bias=true"),
    (new("batch_matmul.x86", tensor(2, 3, 5), tensor(2, 7, 5)), "batch_matmul:b=2,m=3,n=7,k=5"),
    (new("batch_matmul.cuda", tensor(2, 5, 3), tensor(2, 5, 7), None, F, 1, 0), "batch_matmul:b=2,m=3,n=7,k=5"),
    (
        new("conv2d_nchw.cuda", NCHW, OIHW, [2, 1], [0, 1, 2, 3], [1, 2], F),
        f"{CONV},stride=2x1,pad=0x1x2x3,dilation=1x2",
    ),
    (new("conv2d_nchw_winograd.mali", NCHW, OIHW, 1, 2, 1, F), f"{CONV},pad=2"),
    (new("conv2d_NCHWc.x86", NCHW, OIHW, 1, "VALID", 1, "NCHW", "NCHW", F), CONV),
    (new("conv2d_nhwc.gpu", NHWC, HWIO, 2, "SAME", [2, 1], F), f"{CONV},stride=2,pad=2x2x2x1,dilation=2x1"),
    (new("group_conv2d_nchw.cuda", NCHW, tensor(10, 3, 3, 4), 1, 0, 1, 2, F), f"{CONV},groups=2"),
    (new("depthwise_conv2d_nchw.cuda", NCHW, tensor(6, 2, 3, 3), 1, 0, 1, F), f"{IMAGE},co=12,kernel=3,groups=6"),
    (new("depthwise_conv2d_nhwc.mali", NHWC, tensor(3, 3, 6, 2), 1, 0, 1, F), f"{IMAGE},co=12,kernel=3,groups=6"),
    (old("topi_nn_conv2d", NCHW, OIHW, [1, 1], [1, 2], [2, 2], "NCHW", F), f"{CONV},pad=1x2,dilation=2"),
    (old("topi_nn_conv2d", NHWC, HWIO, [1, 1], [1, 2], "NHWC", F), f"{CONV},pad=1x2"),
    (old("topi_nn_depthwise_conv2d_nchw", NCHW, tensor(6, 1, 3, 3), 1, [0, 0], F), f"{IMAGE},co=6,kernel=3,groups=6"),
]
PASSED_OVER = [
    (new("conv2d_transpose_nchw.cuda", NCHW, OIHW, 1, 0, F), "no operator for 'conv2d_transpose_nchw'"),
    (new("conv2d_nchw_winograd_without_weight_transform.cuda", NCHW, OIHW, 1, 0, 1, F), "already transformed"),
    (new("dense_int8.cuda", tensor(3, 5, dtype="int8"), tensor(7, 5, dtype="int8"), None, "int32"), "'int8' is not"),
    (new("dense_tensorcore.cuda", *HALVES, None, F), "differ in type"),
    (new("dense_pack.x86", tensor(3, 5), tensor(1, 5, 8), None, F), "packed layout"),
    (new("dense.gpu", tensor("any_dim", 5), tensor(7, 5), None, F), "not fixed"),
    (new("dense.gpu", tensor(3, 5), tensor(7, 6), None, F), "differ in depth"),
    (new("batch_matmul.cuda", tensor(2, 3, 5), tensor(1, 7, 5)), "differ in batch"),
    (new("conv2d_nchw.cuda", NCHW, tensor(10, 5, 3, 3), 1, 0, 1, F), "input's channels"),
    (new("conv2d_nchw.cuda", NCHW, tensor(10, 6, 20, 20), 1, 0, 1, F), "kernel spans"),
    (new("conv2d_nchw.cuda", NCHW, OIHW), "arguments are not"),
    (old("topi_nn_conv2d", NCHW, OIHW, 1, 0), "arguments are not"),
    (old("topi_nn_conv2d", NCHW, OIHW, 1, 0, 1, "HWCN", F), "layout 'HWCN'"),
    ('{"i": [["[1]", "llvm"], [[], []]], "r": [[0.1], 0, 1, 1], "v": "v0.6"}', "auto-scheduler"),
    (DENSE[:70], "not a whole JSON record"),
]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("line", "workload"), MAPPED, ids=[workload for _, workload in MAPPED])
def test_a_record_gives_its_workload(tmp_path, capsys, line, workload):
    (tmp_path / "tvm.log").write_text(f"# a comment\r\n{line}\r\n {line}\r\n", "utf-16")
    assert main(["tasks", "tvm.log"]) == 0
    assert capsys.readouterr() == (f"{workload}\n", "tvm.log: 1 workloads from 2 of 2 AutoTVM records\n")


def test_a_pretty_printed_array_gives_its_workloads(tmp_path, capsys):
    (tmp_path / "tvm.json").write_text(json.dumps([json.loads(line) for line, _ in MAPPED[:2]], indent=2))
    assert main(["tasks", "tvm.json"]) == 0
    assert capsys.readouterr().out.split() == [workload for _, workload in MAPPED[:2]]


@pytest.mark.parametrize(("line", "reason"), PASSED_OVER, ids=[reason for _, reason in PASSED_OVER])
def test_what_is_passed_over_is_counted_with_its_reason(tmp_path, capsys, line, reason):
    (tmp_path / "tvm.log").write_text(f"{DENSE}\n{line}\n{line}\n")
    assert main(["tasks", "tvm.log"]) == 0
    out, err = capsys.readouterr()
    assert out == "dense:m=3,n=7,k=5\n"
    assert "from 1 of 3" in err
    assert reason in err.partition("tvm.log:2: passed over 2: ")[2]


def test_a_log_with_nothing_to_tune_is_an_error(tmp_path, capsys):
    (tmp_path / "tvm.log").write_text(PASSED_OVER[0][0])
    assert main(["tasks", "tvm.log"]) == 2
    assert "holds no workload" in capsys.readouterr().err


def test_apply_best_gives_the_command_that_retunes(tmp_path):
    (tmp_path / "my tvm.log").write_text(DENSE)
    with pytest.raises(LogError, match="do not carry over") as refusal, autotune.apply_best("my tvm.log"):
        pass
    command = shlex.split(str(refusal.value).rpartition(": autotune ")[2])
    assert main([*command, "--target", CPU, "--trials", "1", "--tuner", "random"]) == 0
    with autotune.apply_best("autotune.log"):
        assert autotune.explain("dense:m=3,n=7,k=5", CPU).origin == "log"


def test_beside_our_own_records_it_is_one_warning(tmp_path):
    (tmp_path / "tvm.log").write_text(f"{DENSE}\n" * 20)
    write_log("own.log", [record_of("dense:m=3,n=7,k=5", space_of("dense:m=3,n=7,k=5", H100).default)])
    with pytest.warns(AutotuneWarning, match="do not carry over") as caught:
        assert len(list(read_logs([tmp_path]))) == len(caught) == 1


def test_it_is_never_written_to(tmp_path, capsys):
    (tmp_path / "tvm.log").write_text(DENSE)
    (tmp_path / "empty.log").touch()
    assert main(["tune", "tvm.log", "--log", "tvm.log", "--target", CPU]) == 2
    assert main(["best", "empty.log", "-o", "tvm.log"]) == 2
    assert capsys.readouterr().err.count("only read") == 2
    assert (tmp_path / "tvm.log").read_text() == DENSE
