"""The element types, and how two of them combine."""

from functools import lru_cache
from importlib import import_module
from operator import attrgetter
from typing import Any, Literal, TypeAlias

import numpy as np

from portanet.errors import DTypeError

Kind: TypeAlias = Literal["bool", "int", "uint", "float"]


class DType:
    """An element type. There is one instance of each, so compare them with `is` or `==`."""

    __slots__ = ("itemsize", "kind", "name", "numpy")

    def __init__(self, scalar_type: type, kind: Kind) -> None:
        self.numpy: np.dtype[Any] = np.dtype(scalar_type)
        self.name: str = self.numpy.name
        self.itemsize: int = self.numpy.itemsize
        self.kind: Kind = kind

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @property
    def arithmetic(self) -> "DType":
        """The dtype that values are computed in: `float32` for the half-precision types, else this one."""
        return float32 if self.is_float and self.itemsize == 2 else self

    @property
    def limits(self) -> Any:
        """NumPy's `finfo` or `iinfo`."""
        describe: Any = np.finfo if self.is_float else np.iinfo
        return describe(self.numpy)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"portanet.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self.name,)


class _BFloat16(DType):
    """NumPy has it from ml_dtypes, which takes most of a second to import, and so waits until it is needed."""

    __slots__ = ()

    def __init__(self) -> None:
        self.name, self.itemsize, self.kind = "bfloat16", 2, "float"

    def __getattr__(self, name: str) -> Any:
        if name != "numpy":
            raise AttributeError(f"'DType' object has no attribute {name!r}")
        self.numpy = np.dtype(import_module("ml_dtypes").bfloat16)
        return self.numpy

    @property
    def limits(self) -> Any:
        return import_module("ml_dtypes").finfo(self.numpy)


bool_ = DType(np.bool_, "bool")
int8 = DType(np.int8, "int")
int16 = DType(np.int16, "int")
int32 = DType(np.int32, "int")
int64 = DType(np.int64, "int")
uint8 = DType(np.uint8, "uint")
uint16 = DType(np.uint16, "uint")
uint32 = DType(np.uint32, "uint")
uint64 = DType(np.uint64, "uint")
float16 = DType(np.float16, "float")
bfloat16: DType = _BFloat16()
float32 = DType(np.float32, "float")
float64 = DType(np.float64, "float")

ALL = (bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64, float16, bfloat16, float32, float64)
_BY_NAME = {dtype.name: dtype for dtype in ALL}
_PYTHON_TYPES: dict[type, DType] = {bool: bool_, int: int64, float: float32}

DTypeLike: TypeAlias = DType | str | np.dtype[Any] | type


class UnknownDTypeError(DTypeError):
    """Something that should name a dtype does not."""


_name_of = lru_cache(maxsize=64)(attrgetter("name"))  # NumPy takes microseconds to work it out


def as_dtype(like: DTypeLike) -> DType:
    """The dtype that a name, a NumPy dtype or a Python number type stands for."""
    if isinstance(like, DType):
        return like
    if isinstance(like, type):
        if like in _PYTHON_TYPES:
            return _PYTHON_TYPES[like]
        like = np.dtype(like)
    name = _name_of(like) if isinstance(like, np.dtype) else like
    if not isinstance(name, str) or name not in _BY_NAME:
        raise UnknownDTypeError(f"{name!r} is not a portanet dtype; use one of: {', '.join(_BY_NAME)}")
    return _BY_NAME[name]


def integer_type(itemsize: int, *, signed: bool) -> DType:
    return _BY_NAME[f"{'int' if signed else 'uint'}{8 * itemsize}"]


def promote(left: DType, right: DType) -> DType:
    """The array API standard's promotion, extended so that nothing becomes `float64` unasked."""
    if left is right:
        return left
    if left.kind == right.kind:
        if left.itemsize == right.itemsize:  # float16 with bfloat16
            return float32
        return left if left.itemsize > right.itemsize else right
    if left.is_float or right.kind == "bool":
        return left
    if right.is_float or left.kind == "bool":
        return right
    signed, unsigned = (left, right) if left.kind == "int" else (right, left)
    if unsigned is uint64:
        raise DTypeError(f"no dtype holds both {left} and {right}; convert one of them with astype")
    return integer_type(max(signed.itemsize, 2 * unsigned.itemsize), signed=True)
