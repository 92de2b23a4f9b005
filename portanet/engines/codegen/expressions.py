"""Each primitive as an expression, with the results that portanet defines and C leaves open."""

from portanet.dtypes import DType, bool_, integer_type
from portanet.engines.codegen.dialect import Dialect

_ARITHMETIC = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "shift_left": "<<"}
_BITWISE = {"and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"equal": "==", "not_equal": "!=", "less": "<", "less_equal": "<="}


def expression(dialect: Dialect, primitive: str, dtype: DType, *args: str) -> str:
    """`primitive(*args)`, where `dtype` is the last argument's. The arguments are names or literals."""
    zero = dialect.literal(0, dtype)
    match primitive, *args:
        case ["where", condition, chosen, otherwise]:
            return dialect.select(condition, chosen, otherwise, dtype)
        case [name, x, y] if name in _ARITHMETIC:
            return _arithmetic(dialect, x, _ARITHMETIC[name], y, dtype)
        case [name, x, y] if name in _BITWISE:
            return dialect.operate(x, _BITWISE[name], y, dtype)
        case [name, x, y] if name in _COMPARISONS:
            return _compare(dialect, x, _COMPARISONS[name], y, dtype)
        case ["quotient" | "shift_right", x, y]:
            wide = integer_type(max(dtype.itemsize, 4), signed=dtype.kind == "int")
            return _computed_in(wide, dialect, x, "/" if primitive == "quotient" else ">>", y, dtype)
        case ["not", x]:
            return dialect.negate("!" if dtype is bool_ else "~", x, dtype)
        case ["negative", x]:
            return dialect.negate("-", x, dtype) if dtype.is_float else _arithmetic(dialect, zero, "-", x, dtype)
        case ["abs", x] if dtype.is_integer:
            negated = expression(dialect, "negative", dtype, x)
            return dialect.select(dialect.compare(x, "<", zero, dtype), negated, x, dtype)
        case ["abs", x]:
            return dialect.call("fabs", dtype, x)
        case ["maximum" | "minimum", x, y]:
            if dtype.is_float:  # C's fmax and fmin drop a NaN. With a constant y, this is one comparison.
                loses = dialect.compare(x, "<=" if primitive == "maximum" else ">=", y, dtype)
                holds, is_number = dialect.negate("!", f"({loses})", bool_), dialect.compare(y, "==", y, dtype)
                wins = dialect.operate(f"({holds})", "&", f"({is_number})", bool_)
            else:
                wins = _compare(dialect, x, ">" if primitive == "maximum" else "<", y, dtype)
            return dialect.select(wins, x, y, dtype)
    return dialect.call(primitive, dtype, *args)


def _arithmetic(dialect: Dialect, x: str, operator: str, y: str, dtype: DType) -> str:
    if dtype.is_float:
        return dialect.operate(x, operator, y, dtype)
    # Signed overflow is undefined, and narrow integers are promoted to signed ones; wide unsigned ones wrap.
    return _computed_in(integer_type(max(dtype.itemsize, 4), signed=False), dialect, x, operator, y, dtype)


def _computed_in(wide: DType, dialect: Dialect, x: str, operator: str, y: str, dtype: DType) -> str:
    x, y = (dialect.convert(value, dtype, wide) for value in (x, y))
    return dialect.convert(dialect.operate(x, operator, y, wide), wide, dtype)


def _compare(dialect: Dialect, x: str, operator: str, y: str, dtype: DType) -> str:
    if dtype is bool_:  # true may be 1 or −1, by dialect
        dtype = integer_type(4, signed=True)
        x, y = (dialect.convert(value, bool_, dtype) for value in (x, y))
    return dialect.compare(x, operator, y, dtype)
