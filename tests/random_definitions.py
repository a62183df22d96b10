"""Workloads whose definitions are drawn from a seed."""

import random

import autotune
from autotune import axis, cast, compute, where

LENGTHS = (1, 2, 5, 8, 12, 19, 32, 70)
UNARY = (
    autotune.tanh,
    abs,
    autotune.sin,
    lambda x: autotune.exp(x / 4),
    lambda x: where(x > 0.25, x, x * 0.5),
    lambda x: x**2 / 4,
)


class Maker:
    """Each method takes a matrix and computes another from it."""

    def __init__(self, rng, dtype):
        self.rng, self.dtype, self.inputs = rng, dtype, 0

    def new_input(self, *shape):
        self.inputs += 1
        return autotune.tensor(
            f"in{self.inputs}", shape, self.dtype, constant=self.inputs > 1 and self.rng.random() < 0.3
        )

    def element_wise(self, x):
        function, other = self.rng.choice(UNARY), self.new_input(x.shape[1])
        return compute(x.shape, lambda i, j: function(x[i, j]) + other[j] * (i % 3))

    def transposed(self, x):
        return compute(x.shape[::-1], lambda i, j: x[j, x.shape[1] - 1 - i])

    def reshaped(self, x):
        rows, columns = x.shape
        return compute((columns, rows), lambda i, j: x[(i * rows + j) // columns, (i * rows + j) % columns])

    def product(self, x):
        n, r = self.rng.choice(LENGTHS), axis(x.shape[1])
        if self.rng.random() < 0.5:
            w = self.new_input(n, x.shape[1])
            return compute((x.shape[0], n), lambda i, j: autotune.sum(x[i, r] * w[j, r], r))
        w = self.new_input(x.shape[1], n)
        return compute((n, x.shape[0]), lambda j, i: autotune.sum(0.25 * autotune.tanh(w[r, j]) * x[i, r], r))

    def gram(self, x):
        r = axis(x.shape[1])
        return compute((x.shape[0],) * 2, lambda i, j: autotune.sum(x[i, r] * x[j, r], r) / x.shape[1])

    def convolution(self, x):
        rows, n = x.shape[0], self.rng.choice(LENGTHS)
        w, tap, r = self.new_input(n, 3, x.shape[1]), axis(3), axis(x.shape[1])
        padded = compute((rows + 2, x.shape[1]), lambda i, j: where((i > 0) & (i <= rows), x[i - 1, j], 0))
        return compute((rows, n), lambda i, j: autotune.sum(padded[i + tap, r] * w[j, tap, r], tap, r))

    def pooled(self, x):
        tap, reduce = axis(3), self.rng.choice((autotune.max, autotune.min, autotune.sum))
        last = x.shape[1] - 1
        return compute(
            x.shape, lambda i, j: reduce(x[i, autotune.maximum(autotune.minimum(j + tap - 1, last), 0)], tap)
        )

    def normalised(self, x):
        if self.rng.random() < 0.5:
            r = axis(x.shape[1])
            top = compute((x.shape[0],), lambda i: autotune.max(x[i, r], r))
            return compute(
                x.shape, lambda i, j: (x[i, j] - top[i]) / autotune.sum(autotune.exp(x[i, r] - top[i]), r) + 1
            )
        r = axis(x.shape[0])
        return compute(
            x.shape, lambda i, j: x[i, j] * autotune.rsqrt(1 + autotune.sum(x[r, j] * x[r, j], r) / x.shape[0])
        )

    def reduced(self, x):
        r, reduce = axis(x.shape[1]), self.rng.choice((autotune.max, autotune.min))
        return compute((x.shape[0], 1), lambda i, j: reduce(x[i, r] + r / 64, r))

    def transformed(self, x):
        table, r = autotune.table([[1, 0, -1], [0.5, 2, 1]]), axis(3)
        return compute(
            (2 * x.shape[0], x.shape[1]),
            lambda i, j: autotune.sum(x[(i // 2 + r) % x.shape[0], j] * table[i % 2, r], r),
        )


STEPS = [name for name in vars(Maker) if not name.startswith(("_", "new"))]


@autotune.workload
def drawn(seed: int):
    rng = random.Random(seed)
    maker = Maker(rng, rng.choice(("float32", "float32", "float16")))
    made = [maker.new_input(rng.choice(LENGTHS[2:]), rng.choice(LENGTHS[2:]))]
    for name in (STEPS[seed % len(STEPS)], *rng.sample(STEPS, rng.randint(0, 2))):
        made.append(getattr(maker, name)(made[-1]))
    return (made[-1], made[1]) if len(made) > 2 and rng.random() < 0.3 else made[-1]


WHOLE = ("int8", "uint8", "int32", "int64")
REDUCTIONS = (autotune.sum, autotune.max, autotune.min, autotune.argmax, autotune.argmin)


class TypedMaker(Maker):
    """Each method takes a matrix of floats, and computes one of any type from it."""

    def typed_input(self, dtypes, *shape):
        self.inputs += 1
        return autotune.tensor(f"in{self.inputs}", shape, self.rng.choice(dtypes))

    def looked_up(self, x):
        ids = self.typed_input(WHOLE, self.rng.choice(LENGTHS))
        if self.rng.random() < 0.5:
            return compute((ids.shape[0], x.shape[1]), lambda i, j: x[ids[i], j])
        return compute((x.shape[0], ids.shape[0]), lambda i, j: x[i, ids[j]] + x[i, ids[j] * 2 - 3])

    def masked_position(self, x):
        mask, r, find = self.typed_input(["bool"], *x.shape), axis(x.shape[1]), self.rng.choice(REDUCTIONS[3:])
        return compute((x.shape[0], 1), lambda i, j: find(where(mask[i, r], x[i, r], self.rng.choice((0, -1e9))), r))

    def best_of_columns(self, x):
        r = axis(x.shape[0])
        best = compute(x.shape[1], lambda j: autotune.argmax(x[r, j], r))
        return compute(x.shape, lambda i, j: x[best[j], j] - x[i, j])

    def quantized(self, x):
        dtype = self.rng.choice((*WHOLE, "float8_e4m3fn", "float8_e5m2"))
        return compute(x.shape, lambda i, j: cast(x[i, j] * 9, dtype))

    def compared(self, x):
        lengths = self.typed_input(WHOLE, x.shape[0])
        return compute(x.shape, lambda i, j: (x[i, j] > 0.25) & (j < lengths[i]))

    def counted(self, x):
        r, flags = axis(x.shape[1]), self.typed_input(["bool"], x.shape[1])
        return compute((x.shape[0], 1), lambda i, j: autotune.sum((x[i, r] < 0) | flags[r], r))

    def whole_reduction(self, x):
        r, reduce = axis(self.rng.choice((40, 333, 20_001))), self.rng.choice(REDUCTIONS)
        is_row = self.rng.random() < 0.5
        y = self.typed_input((*WHOLE, "bool"), *(x.shape[1], r.extent)[:: 1 if is_row else -1])
        return compute((1, x.shape[1]), lambda i, j: reduce(y[j, r] if is_row else y[r, j], r))

    def whole_arithmetic(self, x):
        a, b = self.typed_input(WHOLE, *x.shape), self.typed_input(WHOLE, x.shape[1])
        return compute(x.shape, lambda i, j: a[i, j] * 123_456_789 // b[j] + a[i, j] % (j + 1) + (x[i, j] > 0))

    def narrow_product(self, x):
        n, r = self.rng.choice(LENGTHS), axis(x.shape[1])
        w = self.typed_input(("int8", "uint8", "float8_e4m3fn", "float8_e5m2", "bool"), n, x.shape[1])
        return compute((x.shape[0], n), lambda i, j: autotune.sum(x[i, r] * w[j, r], r) / 16)

    def decided_product(self, x):
        return self.rng.choice((self.quantized, self.compared))(self.product(x))


TYPED_STEPS = [name for name in vars(TypedMaker) if not name.startswith(("_", "typed"))]


@autotune.workload
def drawn_typed(seed: int):
    rng = random.Random(seed)
    maker = TypedMaker(rng, rng.choice(("float32", "float32", "float16")))
    x = maker.new_input(rng.choice(LENGTHS[2:]), rng.choice(LENGTHS[2:]))
    if rng.random() < 0.4:
        x = getattr(maker, rng.choice(STEPS))(x)
    typed = getattr(maker, TYPED_STEPS[seed % len(TYPED_STEPS)])(x)
    if rng.random() < 0.6:
        return typed
    floats = compute(typed.shape, lambda i, j: typed[i, j] % 5 / 4 if typed.dtype in WHOLE else typed[i, j] / 4)
    return getattr(maker, rng.choice(STEPS))(floats), typed


@autotune.workload
def fanned_out(m: int = 37, n: int = 40, k: int = 72, dtype: str = "float16"):
    x, w, r = autotune.tensor("x", (m, k), dtype), autotune.tensor("w", (n, k), dtype), axis(k)
    gate = autotune.tensor("gate", (m, n), dtype)
    y = compute((m, n), lambda i, j: autotune.sum(x[i, r] * w[j, r], r) / k**0.5, "y")
    gated = compute((m, n), lambda i, j: autotune.tanh(y[i, j]) * gate[i, j], "gated")
    transposed = compute((n, m), lambda j, i: gated[i, j] + y[i, j], "transposed")
    return y, gated, transposed, compute((m, n), lambda i, j: (y[i, j] > -100) & (gate[i, j] > 0), "positive")
