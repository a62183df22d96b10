"""The einsum operator: `einsum:a=ij,b=jk,out=ik,i=8,j=16,k=4`. Only the sketch rules schedule it."""

from collections.abc import Sequence

from autotune.language.definition import Definition, weight_scale
from autotune.language.expr import Axis, Expr, Tensor, compute, tensor, total
from autotune.operators import keys
from autotune.operators.keys import Key, Operator, Values

OPERANDS = "abcd"
LETTERS = "ijklmnopqrstuvwxyz"


def canonical_keys(terms: Sequence[str], out: str, sizes: dict[str, int | str]) -> dict[str, int | str]:
    """The keys of a workload, with letters renamed in order of appearance."""
    letters = list(dict.fromkeys("".join(terms)))
    if len(terms) > len(OPERANDS) or len(letters) > len(LETTERS):
        raise ValueError(f"einsum takes at most {len(OPERANDS)} operands and {len(LETTERS)} letters")
    if stray := (set(out) | set(sizes)) - set(letters):
        raise ValueError(f"no operand has the letter {min(stray)!r}")
    if missing := set(letters) - set(sizes):
        raise ValueError(f"the letter {min(missing)!r} needs a size")
    renamed = str.maketrans(dict(zip(letters, LETTERS, strict=False)))
    named = (*zip(OPERANDS, terms, strict=False), ("out", out))
    return {
        **{key: term.translate(renamed) for key, term in named},
        **{c.translate(renamed): sizes[c] for c in letters},
    }


def _respell(settings: str) -> str:
    """`b=jk` is an operand and `b=8` a size, so that any letter can name an axis."""
    terms: dict[str, str] = {}
    sizes: dict[str, int | str] = {}
    others = []
    for setting in settings.split(","):
        name, equals, text = setting.partition("=")
        is_term = name in (*OPERANDS, "out") and (text.isalpha() or not text)
        if not equals or not (is_term or len(name) == 1):
            others.append(setting)
        elif name in (terms if is_term else sizes):
            raise ValueError(f"{name} is given twice")
        elif is_term:
            terms[name] = text
        else:
            sizes[name] = text
    out = terms.pop("out", None)
    if out is None or not terms or sorted(terms) != list(OPERANDS[: len(terms)]):
        raise ValueError("einsum needs operands from a on, and out, as in a=ij,b=jk,out=ik,i=8,j=16,k=4")
    spelled = canonical_keys([terms[name] for name in sorted(terms)], out, sizes)
    return ",".join([*(f"{name}={value}" for name, value in spelled.items()), *others])


def _normalize(values: Values) -> None:
    if len(set(values["out"])) < len(values["out"]):
        raise ValueError("out repeats a letter")


def _define(values: Values) -> Definition:
    dtype, shapes, scales = values["dtype"], {}, {}
    terms = {name: values[name] for name in OPERANDS if values[name] is not None}

    def shape(name: str, letters: str) -> tuple[int, ...]:
        shapes[name] = tuple(values[letter] for letter in letters)
        return shapes[name] or (1,)

    def product(name: str, factors: list[tuple[Tensor, str]], letters: str, dtype: str) -> Tensor:
        summed = {c: Axis(values[c], "k") for _, term in factors for c in term if c not in letters}

        def element(*axes: Axis) -> Expr:
            at = dict(zip(letters, axes, strict=False)) | summed
            first, *second = (factor[tuple(at[letter] for letter in term)] for factor, term in factors)
            value = first * second[0] if second else first
            if not summed:
                return value
            scales[factors[-1][0].name] = weight_scale((value := total(value, *summed.values())).length)
            return value

        return compute(name, shape(name, letters), dtype, element)

    inputs = [(tensor(name, shape(name, term), dtype), term) for name, term in terms.items()]
    factors = inputs[:2]
    for position in range(2, len(inputs)):  # from left to right, keeping the letters that are still needed
        needed = values["out"] + "".join(term for _, term in inputs[position:])
        letters = "".join(dict.fromkeys(c for _, term in factors for c in term if c in needed))
        factors = [(product(f"step{position}", factors, letters, "float32"), letters), inputs[position]]
    output = product("out", factors, values["out"], dtype)
    return Definition(tuple(each for each, _ in inputs), (output,), shapes=shapes, scales=scales)


_KEYS = {name: Key(str, None) for name in (*OPERANDS, "out")} | {letter: keys.integer(None) for letter in LETTERS}
EINSUM = Operator("einsum", _KEYS | keys.DTYPE, _normalize, _define, _respell)
