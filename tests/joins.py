"""Awkward joined workloads, a model's joins, and logs that decide between those and their parts."""

from helpers import cpu_info, record_of, space_of

from autotune.logs.files import write_log
from autotune.networks.tasks import model_tasks

# The hidden image of padding, or of channels past the end, would be sigmoid(bias) and not zero.
FORMULAS = "inner=a/b/add/sigmoid,epilogue=a/b/add/c/add"
SEPARABLE = (
    f"net.conv_pair:n=2,h=9,w=11,ci=20,hidden=20,co=27,kernel=3,stride=1x2,pad=2x1,dilation=2x1,groups=20,{FORMULAS}"
)
BOTTLENECK = f"net.conv_pair:n=2,h=9,w=11,ci=24,hidden=72,co=136,kernel=3,pad=1,dtype=float16,{FORMULAS}"
SHORTCUT = (
    "net.conv_sum:n=2,h=9,w=11,ci=24,co=72,kernel=3,pad=1,side=17x22x136,side_stride=2,side_bias=true,dtype=float16,"
    "epilogue=a/b/add/sigmoid/c/add"
)
STEM = "n=4,h=33,w=37,ci=3,co=24,kernel=5x7,stride=2,pad=3,dtype=float16,weight=constant,bias=true"


def rivals(model, dtype=None):
    counts = model_tasks(model, dtype=dtype).counts
    return [task for each in counts.rivals for task in each() if task not in counts]


def logged(seconds, path):
    write_log(path, [record_of(str(t), space_of(str(t), cpu_info()).default, each) for t, each in seconds.items()])
    return path
