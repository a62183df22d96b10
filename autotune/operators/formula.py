"""A formula's spelling in postfix form, as in `a/b/sigmoid/mul`. That needs no comma, and no quotes in a shell."""

from typing import Any

from autotune.language.activations import ACTIVATIONS
from autotune.language.elementwise import OPERANDS, A, Operand
from autotune.language.expr import Call, Const, Expr, as_expr, call
from autotune.operators.keys import REQUIRED, Key, parse_real
from autotune.spec.errors import suggestion

LONGEST = 64  # words
_ARITY = {
    **dict.fromkeys((*ACTIVATIONS, "abs", "cos", "erf", "exp", "log", "sin", "softplus", "sqrt", "tanh"), 1),
    **dict.fromkeys(("add", "sub", "mul", "div", "pow", "maximum", "minimum", "leaky"), 2),
}


def parse(text: str) -> Expr:
    if text.count("/") >= LONGEST:
        raise ValueError(f"a formula has at most {LONGEST} words")
    stack: list[Expr] = []
    for word in text.split("/"):
        if word not in _ARITY:
            if word.isidentifier() and word not in (*OPERANDS, "inf", "infinity"):
                raise ValueError(f"unknown word {word[:40]!r}: {suggestion(word[:40], _ARITY)}")
            stack.append(OPERANDS.get(word) or as_expr(parse_real(word)))
        elif len(stack) < (count := _ARITY[word]):
            raise ValueError(f"{word} comes before its arguments")
        else:
            stack[-count:] = [call(word, *stack[-count:])]
    if len(stack) != 1:
        raise ValueError("a formula must leave one value")
    return stack[0]


def words(formula: Expr) -> list[str]:
    """What is shared is spelled each time it is used."""
    if isinstance(formula, Operand):
        return [formula.name]
    if isinstance(formula, Const):
        return [repr(float(formula.value))]
    assert isinstance(formula, Call)
    return [word for arg in formula.args for word in words(arg)] + [formula.op]


def reads_product(formula: Expr, *others: Expr) -> bool:
    """Whether it reads A, and besides that at most the `others`."""
    return {each for each in formula.walk() if isinstance(each, Operand)} - {*others} == {A}


def spell(formula: Expr) -> str:
    return "/".join(words(formula))


def key(default: Any = REQUIRED) -> Key:
    """Its value is the canonical spelling."""
    return Key(lambda text: spell(parse(text)), default)
