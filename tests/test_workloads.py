import pickle
from pathlib import Path

import pytest

from autotune import Task, WorkloadError
from autotune.cli.sources import read_tasks

CONV = "conv2d:n=1,h=8,w=8,ci=4,co=4"


@pytest.mark.parametrize(
    ("canonical", "spellings"),
    [
        (
            "dense:m=1,n=2,k=3",
            ["dense:k=3.0,n=2,m=1", " DENSE : M=1, n=2,\tk=03,", "dense:m=1,n=2,k=3,dtype=fp32,bias=false,act=none"],
        ),
        ("dense:m=1,n=2,k=3,dtype=float16,act=relu", ["dense:m=1,n=2,k=3,dtype=FP16,post=relu"]),
        ("dense:m=1,n=2,k=3", ["dense:m=1,n=2,k=3,epilogue=a"]),
        ("dense:m=1,n=2,k=3,act=gelu", ["dense:m=1,n=2,k=3,epilogue=a/gelu"]),
        ("dense:m=1,n=2,k=3,bias=true,residual=mul,post=relu", ["dense:m=1,n=2,k=3,epilogue=a/b/add/c/mul/relu"]),
        ("dense:m=1,n=2,k=3,epilogue=a/2.0/mul", ["dense:m=1,n=2,k=3,epilogue=A/2/mul,bias=false"]),
        (
            f"{CONV},kernel=3,pad=1",
            [f"{CONV},kernel=3x3,pad={pad},stride=1x1,groups=1" for pad in ("1x1", "1x1x1x1", "same")],
        ),
        (f"{CONV},kernel=3,stride=2,pad=0x0x1x1", [f"{CONV},kernel=3,stride=2,pad=same"]),
        (f"{CONV},kernel=1x7,pad=0x3", [f"{CONV},kernel=1X7,pad=0x3x0x3,dilation=5x1"]),
        ("contiguous:shape=2x3x4,perm=2x0x1", ["contiguous:shape=4x2x3,strides=1x12x4"]),
        ("contiguous:shape=4x1,strides=-2x0", ["contiguous:shape=4x1,strides=-2x77"]),
    ],
)
def test_one_computation_has_one_string(canonical, spellings):
    assert {str(Task.parse(text)) for text in (canonical, *spellings)} == {canonical}


def test_different_computations_differ():
    endings = ["pad=0x0x1x1", "pad=1x1x0x0", "pad=0x1", "pad=1x0", "stride=2x1", "stride=1x2", "weight=constant"]
    endings += ["act=relu,residual=add", "post=relu,residual=add", "residual=mul", "precision=tf32", "dilation=2"]
    assert len({Task.parse(f"{CONV},kernel=3,{ending}") for ending in endings}) == len(endings)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{CONV},kernal=3", "no key 'kernal': did you mean 'kernel'"),
        ("dens:m=1", "did you mean 'dense'"),
        ("dense:m=1,n=1,k=1,act=rellu", "for act: did you mean 'relu'"),
        ("dense:m=1,n=1", "needs k"),
        ("dense:m=1,n=1,k=1,bias=true,epilogue=a/tanh", "give it alone"),
        ("dense:m=1,n=1,k=1,epilogue=b/tanh", "reads the product a"),
        ("dense:m=1,n=1,k=1,epilogue=a/d/add", "reads the product a"),
        ("dense:m=1,n=1,k=1,epilogue=a/add", "add comes before its arguments"),
        ("dense:m=1,n=1,k=1,epilogue=a/tahn", "did you mean 'tanh'"),
        ("dense:m=1,n=1,k=1,m=2", "m is given twice"),
        ("dense:m=0,n=1,k=1", "for m: must be at least 1"),
        ("dense:m=1.5,n=1,k=1", "whole numbers"),
        ("dense:m=1,n=1,k=1,dtype=float64", "cast to float32"),
        ("dense:m=1,n=1,k=1,precision=half", "needs dtype=float16"),
        (f"{CONV},kernel=3,3", "tuples are written with x"),
        (f"{CONV},kernel=3,groups=3", "not a multiple of groups"),
        (f"{CONV},kernel=9", "kernel spans 9x9"),
        (f"{CONV},kernel=3,pad=1x2x3", "top x left x bottom x right"),
        ("contiguous:shape=2x3,perm=0x0", "each axis from 0 to 1 once"),
        ("contiguous:shape=2x3", "either perm or strides"),
        (f"contiguous:shape={'2x' * 8}2,strides={'1x' * 8}1", "the most is 8"),
        ("dense:m=1.000,n=1,k=1", "whole numbers"),
        ("dense:m=2000000,n=2000000,k=1", "out has 4000000000000 elements, and the most is 2.40"),
        ("conv2d:n=9999,h=9999,w=9999,ci=9,co=1,kernel=1", "x has .* the most is 2.40"),
        ("contiguous:shape=9999999x9999999,perm=1x0", "the most is 2.40"),
        pytest.param(f"dense:m=1,n=1,k=1{' ' * 10_000}", "the most is 10000", id="long"),
    ],
)
def test_mistakes_name_their_cause(text, cause):
    with pytest.raises(WorkloadError, match=cause):
        Task.parse(text)


def test_keys_are_attributes_and_tasks_can_be_copied():
    task = Task.parse(f"{CONV},kernel=1x3")
    assert (task.op, task.ci, task.kernel, task.definition.flops) == ("conv2d", 4, (1, 3), 2 * 8 * 6 * 4 * 12)
    assert pickle.loads(pickle.dumps(task)) == task


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_workload_files_as_people_save_them(tmp_path, encoding, newline):
    lines = [
        "# caf\N{LATIN SMALL LETTER E WITH ACUTE}",
        "",
        " dense:m=1,n=2,k=3  # first",
        '"dense:m=4,n=2,k=3"',
        "Dense:k=3,n=2,m=1",
    ]
    (tmp_path / "layers.txt").write_bytes(newline.join(lines).encode(encoding))
    assert list(map(str, read_tasks([str(tmp_path / "layers.txt")]))) == ["dense:m=1,n=2,k=3", "dense:m=4,n=2,k=3"]


def test_a_utf16_comment_may_hold_the_byte_of_a_line_end(tmp_path):
    (tmp_path / "layers.txt").write_text("# \u4e0a\u4e0d layer\r\ndense:m=1,n=2,k=3\r\n", "utf-16")
    assert read_tasks([str(tmp_path / "layers.txt")]) == {Task.parse("dense:m=1,n=2,k=3"): 1}


def test_the_size_limit_is_on_tensors_and_not_on_work():
    assert Task.parse("dense:m=65536,n=65536,k=65536").m == 65536
    with pytest.raises(WorkloadError, match="the most is 2"):
        _ = Task.parse("einsum:a=iii,out=i,i=1000000").definition


def test_the_benchmark_suites_parse():
    suite = Path(__file__).parents[1] / "benchmarks/workloads/resnet50-fp16.txt"
    assert len(read_tasks([str(suite)])) == 24


def test_a_model_given_as_a_workload_names_the_remedy():
    with pytest.raises(WorkloadError, match=r"autotune\.load_model\(path\)\.tasks"):
        Task.parse("models/ResNet.onnx")
