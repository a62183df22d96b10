"""Random workloads of every built-in operator and of users' attention, with awkward sizes as well as aligned ones."""

import math
import random
import re
import runpy
from contextlib import suppress
from pathlib import Path

from autotune import Task, WorkloadError
from autotune.language.activations import ACTIVATIONS
from autotune.operators.conv2d import output_size
from autotune.operators.keys import joined
from autotune.operators.network.reduce import NORMALISATIONS, REDUCTIONS
from autotune.operators.quantization import EIGHT_BITS, FLOAT8
from autotune.operators.quantization import LIMITS as CODES
from autotune.operators.task import OPERATORS
from autotune.spec.dtypes import FLOAT8S, FLOATS, SIZES
from autotune.spec.integers import dense_strides

PRODUCT_TYPES = (*(f"dtype={dtype}" for dtype in (*FLOATS, "float16")), "precision=tf32", "dtype=fp16,precision=half")
EIGHT_BIT_PAIRS = (("int8", "int8"), ("int8", "uint8"), (FLOAT8, FLOAT8), ("uint4", "int8"))  # of w and x
COPIED = [dtype for dtype in SIZES if dtype not in FLOAT8S]
EQUATIONS = (
    *("ij,jk>ik", "ji,jk>ik", "ji,kj>ki", "bij,bjk>bik", "bhqd,bhkd>bhqk", "bqhd,bkhd>bhqk", "bij,jk>kbi", "ij,j>i"),
    *("i,ij>j", "i,j>ij", "ij,ij>i", "ij,ij>", "ijk,kjl>il", "ij,jk,kl>il", "ijk>kj", "ii>i", "ij>ji", "ij,ji>ij"),
)
FORMULAS = (
    *("a", "a/gelu", "a/b/add/relu", "a/b/sigmoid/mul", "a/b/div", "a/sqrt/b/log/sub", "a/b/pow", "a/0.1/leaky"),
    *("a/b/mul/c/add/hardswish", "a/b/maximum/c/minimum", "a/softplus/tanh/a/mul", "a/sin/b/cos/mul", "a/abs/exp"),
)
# The most flops and bytes, for a workload that is small and for one that is large. They keep the reference cheap.
LIMITS = {False: (6e7, 3e6), True: (5e9, 3e7)}
_SPELLED = runpy.run_path(str(Path(__file__).parents[1] / "tests/spelled_attention.py"))


class _Draw:
    """Each public method gives a workload string, which need not be valid."""

    def __init__(self, rng: random.Random, is_large: bool) -> None:
        self._rng, self._is_large = rng, is_large
        self._is_aligned = rng.random() < 0.5

    def _one_of(self, *options):
        return self._rng.choice(options)

    def _size(self, small: int, large: int | None = None) -> int:
        most = (large or small) if self._is_large else small
        size = round(math.exp(self._rng.uniform(math.log(most / 8 if self._is_large else 1), math.log(most))))
        if self._is_aligned or self._rng.random() < 0.3:
            unit = self._rng.choice([unit for unit in (1, 4, 8, 8, 16, 32, 64, 128) if unit <= max(1, most // 3)])
            size = math.ceil(size / unit) * unit
        return max(1, size)

    def _shape(self, rank: int) -> list[int]:
        """Of about as many elements whatever the rank."""
        shape = [self._size(round(3e5 ** (1 / rank)), round(2e7 ** (1 / rank))) for _ in range(rank)]
        shape[self._rng.randrange(rank)] = self._size(300, 1000)
        return shape

    def _tail(self) -> str:
        keys = {
            "weight": self._one_of("constant", "variable"),
            "bias": self._one_of("true", "false"),
            "act": self._one_of(*["none"] * 6, *ACTIVATIONS),
            "residual": self._one_of("none", "none", "add", "mul"),
            "post": self._one_of(*["none"] * 14, *ACTIVATIONS),
        }
        return ",".join([self._one_of(*PRODUCT_TYPES), *(f"{key}={value}" for key, value in keys.items())])

    def _dtype(self) -> str:
        return f"dtype={self._one_of(*FLOATS)}"

    def _image(self) -> str:
        return f"n={self._one_of(1, 1, 2, 3, 8)},h={self._size(30, 90)},w={self._size(30, 90)}"

    def _window(self) -> str:
        if self._rng.random() < 0.3:  # what Winograd takes
            return f"kernel=3,pad={self._one_of(0, 1, 1, 2, '0x0x1x1', '2x0x1x1')}"
        kernel = self._one_of(1, 1, 2, 3, 3, 5, 7, "1x7", "7x1", "3x2", "1x3")
        pad = self._one_of(0, 1, "same", "same", joined(self._rng.choices(range(4), k=self._one_of(2, 4))))
        stride, dilation = self._one_of(1, 1, 1, 2, 2, 3, "2x1", "1x4"), self._one_of(1, 1, 1, 1, 2, "2x3")
        return f"kernel={kernel},stride={stride},pad={pad},dilation={dilation}"

    def dense(self) -> str:
        if self._rng.random() < 0.35:  # few tiles and a long sum, for split-K
            m, n, k = self._size(70, 130), self._size(200, 1500), self._size(4000, 9000)
        else:
            m, n, k = self._size(400, 4000), self._size(400, 3000), self._size(600, 700)
        return f"dense:m={m},n={n},k={k},{self._tail()}"

    def mlp(self) -> str:
        unit = self._one_of(1, 8, 8)  # wgmma takes only ends that are multiples of 8
        k, n = (unit * self._rng.randint(1, 256 // unit) for _ in range(2))
        sizes = f"m={self._size(300, 20000)},k={k},hidden={self._size(300, 1100)},n={n}"
        return f"net.mlp:{sizes},{self._formulas()},{self._dtype()}"

    def _formulas(self) -> str:
        inner = self._one_of("a", "a/relu", "a/b/add/gelu", "a/b/add/sigmoid")
        return f"inner={inner},epilogue={self._one_of('a', 'a/b/add/c/add', 'a/silu')}"

    def _conv_pair(self, ci: int, hidden: int, co: int, groups: int, dtype: str) -> str:
        channels = f"ci={ci * groups},hidden={hidden * groups},co={co},groups={groups}"
        return f"net.conv_pair:{self._image()},{channels},{self._window()},{self._formulas()},{dtype}"

    def separable(self) -> str:
        ci, hidden = self._one_of(*[(1, 1)] * 6, (1, 2), (1, 3), (4, 4), (3, 8))
        return self._conv_pair(ci, hidden, self._size(150, 400), max(2, self._size(200, 500) // hidden), self._dtype())

    def bottleneck(self) -> str:
        unit = self._one_of(1, *[8] * 7)  # wgmma takes only multiples of 8
        ci, hidden = (unit * self._size(most // unit) for most in (160, 256))
        dtype = self._one_of("float16", "float16", "bfloat16", "float32" if unit == 1 else "float16")
        return self._conv_pair(ci, hidden, self._size(600), 1, f"dtype={dtype}")

    def shortcut(self) -> str:
        unit, stride = self._one_of(1, *[8] * 7), self._one_of(1, 1, 2, 3)
        ci, side_ci = (unit * self._size(most // unit, 2 * most // unit) for most in (160, 300))
        main = f"{self._image()},ci={ci},co={self._size(300, 600)},{self._one_of('kernel=1', self._window())}"
        sides = [
            side * stride - self._rng.randrange(stride) for side in output_size(Task.parse(f"conv2d:{main}").values)
        ]
        side = f"side={joined((*sides, side_ci))},side_stride={stride},side_bias={self._one_of('true', 'false')}"
        dtype = self._one_of("float16", "float16", "bfloat16", "float32" if unit == 1 else "float16")
        return f"net.conv_sum:{main},{side},{self._formulas().partition(',')[2]},dtype={dtype}"

    def stem(self) -> str:
        channels = f"ci={self._one_of(1, 2, 3, 3, 3, 4, 7, 12)},co={self._size(100, 130)}"
        return f"net.stem:{self._image()},{channels},{self._window()},{self._tail()}"

    def batch_matmul(self) -> str:
        sizes = f"b={self._size(12, 40)},m={self._size(150, 500)},n={self._size(150, 500)},k={self._size(300, 500)}"
        return f"batch_matmul:{sizes},{self._tail()}"

    def _conv2d(self, ci: int, co: int, groups: int) -> str:
        channels = f"ci={ci * groups},co={co * groups},groups={groups}"
        return f"conv2d:{self._image()},{channels},{self._window()},{self._tail()}"

    def conv2d(self) -> str:
        return self._conv2d(self._one_of(3, *[self._size(150, 300)] * 7), self._size(150, 400), 1)

    def grouped(self) -> str:
        return self._conv2d(self._size(50, 100), self._size(50, 100), self._one_of(2, 3, 4, 8))

    def depthwise(self) -> str:
        return self._conv2d(1, self._one_of(1, 1, 1, 2, 3), self._size(130, 500))

    def batch_norm(self) -> str:
        return f"{self._one_of(self.conv2d, self.conv2d, self.grouped, self.depthwise)()},batch_norm=true"

    def transposed(self) -> str:
        groups = self._one_of(1, 1, 1, 1, 2, 3)
        ci, co = self._size(150, 300) * groups, self._one_of(3, *[self._size(70, 150)] * 7) * groups
        kernel, stride = self._one_of(1, 2, 2, 3, 3, 4, 4, 5, "1x16", "3x2"), self._one_of(1, 2, 2, 2, 3, "2x1", "1x8")
        pad = self._one_of(0, 1, joined(self._rng.choices(range(4), k=self._one_of(2, 4))))
        window = f"kernel={kernel},stride={stride},pad={pad},dilation={self._one_of(*[1] * 6, 2, '2x3')}"
        rest = f"ci={ci},co={co},groups={groups},output_pad={self._one_of(0, 0, 1, '0x2')}"
        return f"conv2d_transpose:{self._image()},{rest},{window},{self._tail()}"

    def projection(self) -> str:
        gate, norm = f"gate={self._one_of(*ACTIVATIONS)},bias={self._one_of('true', 'false')}", "norm=rms"
        half, any_norm = f"dtype={self._one_of('float16', 'bfloat16')}", self._one_of(norm, "norm=layer")
        rest = self._one_of(gate, "bias=true,act=gelu", "residual=add,residual_norm=true")
        folded = f"{half},weight=constant,gain=constant,{self._one_of(any_norm, 'norm=layer,moments=true')}"
        codes = f"{self._dtype()},weight_dtype={self._one_of(*CODES)},group={self._one_of(24, 32, 128, 4096)}"
        keys = self._one_of(
            f"{gate},{self._one_of(*PRODUCT_TYPES)}",
            f"{gate},{norm},{self._dtype()}",
            f"{norm},{self._tail()}",
            f"{half},bias=true,residual=add,residual_norm=true",
            *[f"{folded},{rest}"] * 3,
            f"{codes},{rest}",
            f"{codes},{rest},{any_norm}",
        )
        m = self._size(12, 12) if norm in keys and folded not in keys else self._size(400, 2000)
        return f"dense:m={m},n={self._size(300, 2000)},k={self._size(1000, 3000)},{keys}"

    def rotary(self) -> str:
        batch, tokens, d = self._one_of(1, 1, 2, 3), self._one_of(1, 1, 2, 5, 20), self._one_of(2, 12, 32, 64, 80)
        cache = joined((batch, self._one_of(1, 2, 3), tokens + self._one_of(0, 7, 100), d))
        angles = joined((self._one_of(tokens, batch * tokens), self._one_of(d, d // 2)))
        own = f"rotary={self._one_of('halves', 'neighbours')},cache={cache},angles={angles},{self._dtype()}"
        weight = self._one_of("", ",weight=constant,gain=constant", f",weight_dtype={self._one_of(*CODES)},group=32")
        rest = f"bias={self._one_of('true', 'false')},norm={self._one_of('none', 'rms', 'rms', 'layer')}{weight}"
        return f"dense:m={batch * tokens},n={d * self._one_of(1, 2, 6)},k={self._rng.randint(8, 700)},{own},{rest}"

    def quantized(self) -> str:
        plain = self._one_of(*[self.dense] * 6, *[self.conv2d] * 3, self.grouped, self.depthwise)()
        weight, x = self._one_of(*[(each, "") for each in (*CODES, "uint4")], *EIGHT_BIT_PAIRS * 2, ("none", ""))
        out = self._one_of(*FLOATS, "float16", "bfloat16", *EIGHT_BITS)
        x = x or (out if out in FLOATS and self._rng.random() < 0.8 else self._one_of(*FLOATS))
        is_plain = x in EIGHT_BITS and self._rng.random() < 0.75
        keys = {"dtype": out, "input_dtype": x, "weight_dtype": weight, "x_scale": self._one_of("each", "one", "none")}
        for key, types in (("zeros", "" if is_plain else weight), ("x_zero", x), ("out_zero", out)):
            keys |= {key: self._one_of("true", "false")} if "int" in types else {}
        if weight != "none" and "epilogue" not in plain and self._rng.random() < 0.25:
            keys["qdq"] = self._one_of(*EIGHT_BITS)
        if plain.startswith("dense") and not is_plain and weight != "none" and self._rng.random() < 0.7:
            keys["group"] = self._one_of(16, 32, 64, 128, 128, 256, 512, 48, self._size(200))
        return re.sub(",(dtype|precision)=[^,]*", "", plain) + "".join(f",{key}={value}" for key, value in keys.items())

    def _attention_sizes(self) -> dict[str, int]:
        """Of an encoder, of a decoder's step on a long cache, or of any two lengths."""
        queries, keys = self._one_of(
            (self._size(300, 1200),) * 2,
            (self._one_of(1, 1, 2, 5), self._size(1500, 5000)),
            (self._size(200, 1000), self._size(300, 1000)),
        )
        group, d = (
            self._one_of(1, 1, 1, 2, 3, 4, 7, 8),
            self._one_of(32, 64, 64, 128, 8 * self._size(32), self._size(256)),
        )
        heads = group * self._one_of(1, 2, 3, self._size(4, 12))
        return {"b": self._one_of(1, 1, 2, 3), "heads": heads, "group": group, "q": queries, "kv": keys, "d": d}

    def attention(self) -> str:
        keys = self._attention_sizes()
        keys |= {"kv_heads": keys["heads"] // keys.pop("group"), "dtype": self._one_of(*FLOATS, "float16")}
        keys |= {"causal": self._one_of("true", "false"), "kv_lengths": self._one_of("true", "false", "false")}
        if self._rng.random() < 0.3:
            keys["scale"] = self._one_of(0.05, 0.3, -0.1, 0)
        if self._rng.random() < 0.35:
            keys["mask"] = self._one_of("bool", "bool", "float32", keys["dtype"])
            keys["mask_axes"] = self._one_of("bhqk", "bqk", "qk", "bk", "hqk", "k", "bq", "none")
        return "attention:" + ",".join(f"{key}={value}" for key, value in keys.items())

    def spelled(self) -> str:
        """A user's own attention."""
        keys = self._attention_sizes() | _SPELLED["spelling"](self._rng)
        keys["width"] = self._one_of(keys["d"], keys["d"], self._size(130))
        return f"spelled:{','.join(f'{key}={value}' for key, value in keys.items())},{self._dtype()}"

    def _strides(self, shape: list[int]) -> list[int]:
        """Of a view that may be transposed, sliced, reversed or broadcast."""
        order = list(range(len(shape)))
        if self._rng.random() < 0.5:
            self._rng.shuffle(order)
        steps = [self._one_of(1, 1, 1, 1, 1, 2, -1, 0) for _ in shape]
        stored = dense_strides([shape[a] * abs(steps[a]) + self._one_of(0, 0, 1, 8) or 1 for a in order])
        return [step * stored[order.index(axis)] for axis, step in enumerate(steps)]

    def contiguous(self) -> str:
        shape = self._shape(rank := self._one_of(1, 2, 2, 3, 3, 4, 4, 5, 6))
        permuted = f"perm={joined(self._rng.sample(range(rank), rank))}"
        strided = f"strides={joined(self._strides(shape))},offset={self._one_of(0, 0, 1, 3)}"
        return f"contiguous:shape={joined(shape)},{self._one_of(permuted, strided)},dtype={self._one_of(*COPIED)}"

    def einsum(self) -> str:
        terms, out = self._one_of(*EQUATIONS).split(">")
        letters = sorted(set(terms) - {","})
        operands = [f"{name}={term}" for name, term in zip("abc", terms.split(","), strict=False)]
        most = (60, 200) if len(letters) > 3 else (300, 1500)
        sizes = [f"{letter}={self._size(*most)}" for letter in letters]
        return f"einsum:{','.join(operands + sizes)},out={out},{self._dtype()}"

    def elementwise(self) -> str:
        shape, formula = self._shape(self._one_of(1, 2, 3, 4)), self._one_of(*FORMULAS)
        views = {name: self._strides(shape) for name in "abc" if name in formula.split("/")}
        offsets = [
            self._one_of(0, 0, 5) - sum(min(0, step * (length - 1)) for step, length in zip(view, shape, strict=True))
            for view in views.values()
        ]
        keys = ",".join(
            f"{key}={joined(value)}" for key, value in {"shape": shape, "offsets": offsets, **views}.items()
        )
        return f"net.elementwise:formula={formula},{keys},source={self._one_of(*FLOATS)},{self._dtype()}"

    def pool(self) -> str:
        kind = f"kind={self._one_of('max', 'mean', 'mean_padded')},ceil={self._one_of('true', 'false')}"
        return f"net.pool:{self._image()},c={self._size(100, 300)},{self._window()},{kind},{self._dtype()}"

    def reduce(self) -> str:
        shape = self._shape(rank := self._one_of(1, 2, 2, 3, 3, 4))
        axes = self._rng.sample(range(rank), self._rng.randint(1, min(rank, 2)))
        kind = self._one_of(*REDUCTIONS, *NORMALISATIONS)
        return f"net.reduce:shape={joined(shape)},axes={joined(axes)},kind={kind},epsilon=1e-5,{self._dtype()}"

    def concat(self) -> str:
        parts = [self._size(100, 500) for _ in range(self._one_of(2, 2, 3, 7))]
        return f"net.concat:rows={self._size(300, 4000)},parts={joined(parts)},{self._dtype()}"

    def pad(self) -> str:
        shape = self._shape(rank := self._one_of(1, 2, 3, 4))
        before, after = (joined(self._rng.choices((0, 0, 1, 2, 4), k=rank)) for _ in range(2))
        mode = f"mode={self._one_of('constant', 'edge', 'reflect', 'wrap')},value={self._one_of(0, -2.5)}"
        return f"net.pad:shape={joined(shape)},before={before},after={after},{mode},{self._dtype()}"

    def resize(self) -> str:
        shape = [self._one_of(1, 2), self._size(20, 60), self._size(20, 60), self._size(40, 130)]
        size = [shape[0], *(self._one_of(2 * side, self._size(40, 120)) for side in shape[1:3]), shape[3]]
        # Pixel centres lie at halves.
        mapping = [(2 * old, old - new, 2 * new) for old, new in zip(shape, size, strict=True)]
        steps, starts, units = map(joined, zip(*mapping, strict=True))
        keys = f"shape={joined(shape)},size={joined(size)},steps={steps},starts={starts},units={units}"
        return f"net.resize:{keys},mode={self._one_of('nearest', 'linear')},{self._dtype()}"


# How often each kind is drawn.
KINDS = {"dense": 10, "batch_matmul": 4, "conv2d": 12, "grouped": 3, "depthwise": 3, "contiguous": 3, "einsum": 4}
KINDS |= {"elementwise": 2, "pool": 2, "reduce": 3, "concat": 1, "pad": 1, "resize": 1, "attention": 8, "spelled": 4}
KINDS |= {"transposed": 4, "quantized": 12, "projection": 3, "mlp": 3, "separable": 3, "bottleneck": 3, "stem": 2}
KINDS |= {"batch_norm": 3, "rotary": 2, "shortcut": 3}


def _is_sound(task: Task) -> bool:
    """A pool whose window can miss the image has no mean."""
    if task.op != "net.pool":
        return True
    reach = [(kernel - 1) * dilation + 1 for kernel, dilation in zip(task.kernel, task.dilation, strict=True)]
    return all(max(task.pad[a::2]) < reach[a] and task.dilation[a] <= side for a, side in enumerate((task.h, task.w)))


def random_workload(rng: random.Random, is_large: bool = False, kind: str | None = None) -> Task:
    """A large one has more tiles than a GPU has compute units, or a sum long enough to split."""
    kind = kind or rng.choices(list(KINDS), list(KINDS.values()))[0]
    most_flops, most_bytes = LIMITS[is_large]
    while True:
        with suppress(WorkloadError):
            task = Task.parse(getattr(_Draw(rng, is_large), kind)())
            if task.definition.flops <= most_flops and task.definition.nbytes <= most_bytes and _is_sound(task):
                return task


def within_ranges(task: Task, rng: random.Random) -> Task:
    """A range that holds the task, with the task as its point. That is often at one of the ends."""
    operator = OPERATORS["attention" if task.op == "spelled" else task.op]  # a head's width is fused only if fixed
    keys = [key for key in operator.varying if type(task.values[key]) is int and not task.values.get("rotary")]
    text, point = str(task), {}
    for key in rng.sample(keys, rng.randint(1, len(keys))) if keys else ():
        value = task.values[key]
        unit = rng.choice([each for each in (1, 1, 2, 8, 16) if value % each == 0])
        low, high = rng.choice([unit, unit, value]), value * rng.choice([1, 2, 5, 40]) + unit * rng.randrange(3)
        ranged = re.sub(f"(?<=[:,]){key}={value}(?=,|$)", f"{key}={low}..{high}/{unit}", text)
        with suppress(WorkloadError):
            if key in Task.parse(ranged).ranges and Task.parse(ranged).definition:
                text, point = ranged, point | {key: value}
    return Task.parse(text).pointed(point) if point else task
