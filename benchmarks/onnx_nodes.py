"""Runs ONNX's own node tests, and counts those that pass, are refused, are wrong, or crash.

Usage: python benchmarks/onnx_nodes.py [PATTERN] [--target opencl] [--every N] [--cases FILE] [--refusals]

Without --target, the NumPy reference runs each workload, which compiles nothing. Every input is given at run time,
unless the model is then refused: shapes, axes and other settings become constants, as they are in an exported model.
A case is disputed where we differ from what it expects, and a peer that runs the same model gives our result.
The onnx package takes a while to make its cases, so --cases keeps them in a file.
"""

import argparse
import pickle
import re
import sys
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import autotune
from autotune.networks.fusion import fuse
from autotune.networks.onnx import read_model
from autotune.networks.reference import outputs_of

FLOAT32_NOISE = 1e-5  # absolute: the cases' own 1e-7 holds only for sums in their order
OUTCOMES = ("pass", "refused", "disputed", "wrong", "crash")
PEERS = {
    "ONNX Runtime": lambda model: onnxruntime.InferenceSession(model.SerializeToString()),
    "the onnx package's evaluator": ReferenceEvaluator,
}


def all_cases() -> list:
    from onnx.backend.test.case import node

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return node._NodeTestCases or node.collect_testcases()


def is_setting(name: str, array: np.ndarray) -> bool:
    is_small = array.ndim == 0 or (array.ndim == 1 and array.dtype.kind == "i")
    return is_small or name in ("scales", "roi")


def results_of(case, inputs: list, target: str | None, settings_fixed: bool) -> list[np.ndarray]:
    model, given = onnx.ModelProto.FromString(case.model.SerializeToString()), inputs[:1]
    for info, array in zip(model.graph.input[1:], inputs[1:], strict=False):
        if settings_fixed and isinstance(array, np.ndarray) and is_setting(info.name, array):
            model.graph.initializer.append(numpy_helper.from_array(array, info.name))
        else:
            given.append(array)
    if target:
        return autotune.load_model(model, target)(*given)
    reading = read_model(model)
    reading.require_complete()
    fuse(reading.graph)
    return outputs_of(reading.graph, given)


def as_array(given):
    if isinstance(given, onnx.TensorProto):
        return numpy_helper.to_array(given)
    return np.asarray(given) if isinstance(given, np.generic | float | int) else given


def difference(case, results: list[np.ndarray], expected: list[np.ndarray]) -> str:
    for got, want in zip(results, expected, strict=True):
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return f"{got.dtype} {got.shape} for {want.dtype} {want.shape}"
        if want.dtype.kind in "iub":
            is_close = got == want
        else:  # as in ONNX's own runner, bfloat16 may be two steps off
            relative = max(case.rtol, 2**-6 * (want.dtype.name == "bfloat16"))
            is_close = np.isclose(got.astype(float), want.astype(float), relative, max(case.atol, FLOAT32_NOISE), True)
        if not is_close.all():
            return f"{got[~is_close][:3]} for {want[~is_close][:3]}, at {(~is_close).sum()} of {got.size}"
    return ""


def outcome(case, target: str | None = None) -> tuple[str, str]:
    """One of `OUTCOMES`, with its cause."""
    inputs, expected = (list(map(as_array, side)) for side in case.data_sets[0])
    try:
        try:
            results = results_of(case, inputs, target, False)
        except autotune.WorkloadError:
            results = results_of(case, inputs, target, True)
    except autotune.WorkloadError as error:
        return "refused", re.sub(r"the model holds .*?: | \(node .*?\)", "", str(error))
    except Exception as error:
        return "crash", repr(error)
    if not (cause := difference(case, results, expected)):
        return "pass", ""
    for name, peer in PEERS.items():
        with suppress(Exception):  # each lacks some operators
            feeds = {info.name: array for info, array in zip(case.model.graph.input, inputs, strict=True)}
            if not difference(case, results, peer(case.model).run(None, feeds)):
                return "disputed", f"{name} gives the same: {cause}"
    return "wrong", cause


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--target")
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--cases", type=Path)
    parser.add_argument("--refusals", action="store_true", help="count them by cause")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.cases and not options.cases.exists():
        options.cases.write_bytes(pickle.dumps(all_cases()))
    cases = pickle.loads(options.cases.read_bytes()) if options.cases else all_cases()
    counts, refusals = Counter(), Counter()
    for case in [each for each in cases if re.search(options.pattern, each.name)][:: options.every]:
        kind, cause = outcome(case, options.target)
        counts[kind] += 1
        refusals[cause] += kind == "refused"
        if kind not in ("pass", "refused"):
            print(f"{case.name}: {kind}: {cause[:300]}", flush=True)
    for cause, count in (+refusals).most_common() if options.refusals else ():
        print(f"{count:4} {cause[:200]}")
    print(", ".join(f"{counts[kind]} {kind}" for kind in OUTCOMES), f"of {counts.total()}")
    return bool(counts["wrong"] + counts["crash"])


if __name__ == "__main__":
    sys.exit(main())
