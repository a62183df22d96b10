"""Attention in the many ways that people write it. Each key of `spelled` picks a spelling from one table."""

import math

import autotune
from autotune import axis, cast, compute, exp, maximum, tensor, where

INF = math.inf


class Names:
    """The workload's keys, and inputs that are declared when they are first read."""

    def __init__(self, keys):
        self.__dict__.update(keys)
        self._made = {}

    def once(self, name, make):
        if name not in self._made:
            self._made[name] = make()
        return self._made[name]

    def input(self, name, shape, dtype=None):
        return self.once(name, lambda: tensor(name, shape, dtype or self.dtype))

    def kept(self, shape, element, dtype=None):
        """A function of the indices: a read of a tensor, or the element written out."""
        if not self.stored:
            return (lambda *at: cast(element(*at), dtype)) if dtype else element
        made = compute(shape, element, dtype=dtype)
        return lambda *at: made[at]


# Which keys a query sees. `i` counts from where the last query meets the last key.
SEES = {
    "all": None,
    "causal": lambda n, b, i, j: j <= i,
    "negated": lambda n, b, i, j: ~(j > i),
    "window": lambda n, b, i, j: (j <= i) & (i - j < 20),
    "band": lambda n, b, i, j: abs(i - j) <= 9,
    "outside": lambda n, b, i, j: ~((j < i - 9) | (j > i + 3)),
    "blocks": lambda n, b, i, j: j // 12 <= i // 12,
    "chunks": lambda n, b, i, j: autotune.equal(j // 12, i // 12),
    "prefix": lambda n, b, i, j: (j <= i) | (j < 7),
    "halved": lambda n, b, i, j: 2 * j <= i,
    "lengths": lambda n, b, i, j: j <= n.input("last", n.b, "int32")[b],
    "both": lambda n, b, i, j: (j <= i) & (n.input("last", n.b, "int64")[b] >= j),
    "sinks": lambda n, b, i, j: (j <= i) & ((i - j < 20) | (j < 2)),
    "falling": lambda n, b, i, j: j < n.kv - i,
    "read": lambda n, b, i, j: n.input("allowed", (n.b, n.kv), "bool")[b, j] | (j < 1),
}


def _mask(n, sees, dtype=None):
    made = n.once("mask", lambda: compute((n.b, n.q, n.kv), sees, dtype=dtype))
    return lambda *at: made[at]


# How a score is hidden.
HIDES = {
    "where": lambda n, sees, at, s: where(sees(*at), s, -INF),
    "swapped": lambda n, sees, at, s: where(~sees(*at), -INF, s),
    "added": lambda n, sees, at, s: s + where(sees(*at), 0, -INF),
    "tensor": lambda n, sees, at, s: s + _mask(n, lambda *own: where(sees(*own), 0, -INF))(*at),
    "bools": lambda n, sees, at, s: where(_mask(n, sees)(*at), s, -INF),
    "low": lambda n, sees, at, s: where(sees(*at), s, -1e9),
    "ones": lambda n, sees, at, s: s + (1 - _mask(n, lambda *own: where(sees(*own), 1.0, 0.0))(*at)) * -1e9,
    "weights": lambda n, sees, at, s: s,  # its weight is multiplied by zero
}
SCORES = {
    "plain": lambda n, b, h, i, j, s: s,
    "cap": lambda n, b, h, i, j, s: 2 * autotune.tanh(s / 2),
    "alibi": lambda n, b, h, i, j, s: s - 2 ** (-8 * (h + 1) / n.heads) * abs(i - j),
    "bias": lambda n, b, h, i, j, s: s + n.input("bias", (n.heads, n.q, n.kv))[h, i, j],
    "relative": lambda n, b, h, i, j, s: s + n.input("bias", n.q + n.kv)[j - i + n.q],
    "warm": lambda n, b, h, i, j, s: s * n.input("warmth", n.heads)[h],
}
# For a batch's entry, a head, a token and a channel: the shape, and the indices.
LAYOUTS = {
    "bhqd": lambda sizes, at: (sizes, at),
    "bqhd": lambda sizes, at: tuple((b, t, h, c) for b, h, t, c in (sizes, at)),
    "qbhd": lambda sizes, at: tuple((t, b, h, c) for b, h, t, c in (sizes, at)),
    "bhdq": lambda sizes, at: tuple((b, h, c, t) for b, h, t, c in (sizes, at)),
    "packed": lambda sizes, at: ((sizes[0], sizes[2], sizes[1] * sizes[3]), (at[0], at[2], at[1] * sizes[3] + at[3])),
}
CHOICES = {
    "sees": SEES,
    "hide": HIDES,
    "score": SCORES,
    "layout": LAYOUTS,
    "source": ("input", "projected", "rotary", "repeated"),
    "scale": ("product", "inside", "q", "k", "exponent"),
    "peak": ("max", "none", "number", "other"),
    "divide": ("outside", "inside", "reciprocal", "rounded", "later", "clamped", "epsilon", "log"),
    "then": ("nothing", "gate", "merge", "project", "weights"),
    "stored": (True, False),
}


def _operand(n, name, heads, tokens, width):
    sizes, r = (n.b, heads, tokens, width), axis(24)
    if n.source == "projected":
        x, w = n.input(f"{name}_from", (n.b, tokens, 24)), n.input(f"{name}_weights", (heads * width, 24))
        made = compute(x.shape[:2] + w.shape[:1], lambda b, t, o: autotune.sum(x[b, t, r] * w[o, r], r), dtype=n.dtype)
        return lambda b, h, t, c: made[b, t, h * width + c]
    given = n.input(name, LAYOUTS[n.layout](sizes, sizes)[0])

    def read(*at):
        return given[LAYOUTS[n.layout](sizes, at)[1]]

    def turned(b, h, t, c):
        return read(b, h, t, c) * autotune.cos(t / 9) + read(b, h, t, width - 1 - c) * autotune.sin(t / 9)

    return n.kept(sizes, turned, n.dtype) if n.source == "rotary" and name != "v" else read


def _shared(n, name, width):
    read = _operand(n, name, n.heads // n.group, n.kv, width)

    def element(b, h, j, c):
        return read(b, h // n.group if n.group > 1 else h, j, c)

    return n.kept((n.b, n.heads, n.kv, width), element) if n.source == "repeated" else element


def _scores(n, sees):
    q, k, c, scale = _operand(n, "q", n.heads, n.q, n.d), _shared(n, "k", n.d), axis(n.d), 1 / autotune.sqrt(n.d)

    def scaled(read, tokens):
        return n.kept((n.b, n.heads, tokens, n.d), lambda *at: read(*at) * scale)

    left, right = scaled(q, n.q) if n.scale == "q" else q, scaled(k, n.kv) if n.scale == "k" else k

    def product(b, h, i, j):
        term = left(b, h, i, c) * right(b, h, j, c)
        return autotune.sum(term * scale if n.scale == "inside" else term, c)

    dots = n.kept((n.b, n.heads, n.q, n.kv), product)

    def score(b, h, i, j):
        s = dots(b, h, i, j) / autotune.sqrt(n.d) if n.scale == "product" else dots(b, h, i, j)
        s = SCORES[n.score](n, b, h, i, j, s)
        return HIDES[n.hide](n, sees, (b, i, j), s) if sees else s

    return n.kept((n.b, n.heads, n.q, n.kv), score)


def _mean(n):
    """Its element, and a function for its weights."""
    rows, j = (n.b, n.heads, n.q), axis(n.kv)
    sees = SEES[n.sees] and (lambda b, i, j: SEES[n.sees](n, b, maximum(i + n.kv - n.q, 0), j))
    scores, v = _scores(n, sees), _shared(n, "v", n.width)
    peaks = {
        "max": lambda: n.kept(rows, lambda *at: autotune.max(scores(*at, j), j)),
        "none": lambda: lambda *_: 0,
        "number": lambda: lambda *_: 3,
        "other": lambda: lambda b, h, i: n.input("shift", n.q)[i],
    }[n.peak]()
    factor = n.d**-0.5 if n.scale == "exponent" else 1

    def less(shift, b, h, i, key):
        grown = exp((scores(b, h, i, key) - shift(b, h, i)) * factor)
        return grown * where(sees(b, i, key), 1, 0) if sees and n.hide == "weights" else grown

    grown = n.kept((*rows, n.kv), lambda *at: less(peaks, *at))
    totals = n.kept(rows, lambda *at: autotune.sum(grown(*at, j), j))

    def weighted(weights):
        return lambda b, h, i, e: autotune.sum(weights(b, h, i, j) * v(b, h, j, e), j)

    def share(*at):
        if n.divide == "log":
            return less(lambda *row: peaks(*row) + autotune.log(totals(*row)) / factor, *at)
        return grown(*at) / totals(*at[:3])

    if n.divide in ("inside", "rounded", "log"):
        return weighted(n.kept((*rows, n.kv), share, n.dtype if n.divide == "rounded" else None)), share
    sums = n.kept((*rows, n.width), weighted(grown)) if n.divide == "later" else weighted(grown)
    if n.divide == "reciprocal":
        inverse = n.kept(rows, lambda *at: 1 / totals(*at))
        return lambda *at: inverse(*at[:3]) * sums(*at), share
    guard = {"clamped": lambda x: maximum(x, 1e-30), "epsilon": lambda x: 1e-30 + x}.get(n.divide, lambda x: x)
    return lambda *at: sums(*at) / guard(totals(*at[:3])), share


@autotune.workload
def spelled(
    b: int = 2,
    q: int = 37,
    kv: int = 45,
    heads: int = 4,
    group: int = 1,
    d: int = 16,
    width: int = 16,
    dtype: str = "float32",
    sees: str = "all",
    hide: str = "where",
    score: str = "plain",
    layout: str = "bhqd",
    source: str = "input",
    scale: str = "product",
    peak: str = "max",
    divide: str = "outside",
    then: str = "nothing",
    stored: bool = True,
):
    n = Names(locals())
    mean, share = _mean(n)
    sizes, wide = (b, heads, q, width), heads * width
    if then in ("merge", "project") or layout == "packed":
        apart = n.kept(sizes, mean)
        out = compute((b, q, wide), lambda e, i, x: apart(e, x // width, i, x % width), dtype=dtype)
    else:
        shape, order = LAYOUTS[layout](sizes, range(4))
        out = compute(shape, lambda *at: mean(*(at[list(order).index(own)] for own in range(4))), dtype=dtype)
    if then == "gate":
        gate = n.input("gate", out.shape)
        return compute(out.shape, lambda *at: out[at] / (1 + exp(-gate[at])))
    if then == "project":
        w, r = n.input("w", (24, wide)), axis(wide)
        return compute((b, q, 24), lambda e, i, o: autotune.sum(out[e, i, r] * w[o, r], r))
    return (out, compute((b, heads, q, kv), share)) if then == "weights" else out


def spelling(rng):
    """A value for each key of `spelled` that is no size. The first of a table is the likeliest."""
    return {key: rng.choice([*options, next(iter(options))]) for key, options in CHOICES.items()}
