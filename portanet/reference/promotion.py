"""How dtypes combine, by their names."""

import numpy as np


def promoted(left: str, right: str) -> str:
    """NumPy's rule, except that a float beside an integer stays as it is. `uint64` with a signed integer has none."""
    floats = sorted({name for name in (left, right) if "float" in name})
    if floats == ["bfloat16", "float16"]:
        return "float32"
    if floats:
        return floats[-1]  # the widest also sorts last
    common = np.promote_types(left, right)
    if common.kind == "f":
        raise TypeError(f"no integer holds both {left} and {right}")
    return common.name


def with_number(dtype: str, number: bool | int | float) -> str:
    """A Python number takes the tensor's dtype, unless it is of a higher kind."""
    if isinstance(number, float):
        return dtype if "float" in dtype else "float32"
    return "int64" if dtype == "bool" and not isinstance(number, bool) else dtype
