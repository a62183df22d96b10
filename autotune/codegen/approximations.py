"""Functions that a kernel computes from simpler ones, because a library's are slower."""

from collections.abc import Sequence

from autotune.language.expr import Expr, as_expr, call

# Both are fitted for the relative error of the tail, which is what lies beyond |x|.
_TAIL_OVER_DENSITY = (-0.0657865656, 0.184428098, -0.0535361442, 0.134709393, 0.0860498205, 0.107943099, 0.106191922)
_LOG2_OF_ROOT_OF_TAIL = (
    *(-9.24203436e-10, 6.88786699e-08, -2.24296809e-06, 4.22516823e-05, -0.000515957247),
    *(0.00436798437, -0.0270896014, -0.22922501, -0.575589538, -0.500005305),
)


def _polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    value = as_expr(coefficients[0])
    for coefficient in coefficients[1:]:
        value = value * x + coefficient
    return value


def normal_cdf(x: Expr, is_coarse: bool) -> Expr:
    """Within 8e-7 of its value. The coarse form takes two thirds of the time, and is within 4e-5, or 2e-4 below -6."""
    if is_coarse:
        root = call("exp2", _polynomial(_LOG2_OF_ROOT_OF_TAIL, abs(x)))  # a GPU's exp2 gives nothing subnormal
        tail = root * root
    else:
        t = call("reciprocal", 1 + 0.26640625 * abs(x))
        tail = _polynomial(_TAIL_OVER_DENSITY, t) * (t * call("exp", -0.5 * x * x))
    return call("where", x < 0, tail, 1 - tail)
