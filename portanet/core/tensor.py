"""The tensor: a mutable handle on an immutable value."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from portanet import ops  # the one upward import: operators are ops
from portanet.core import dlpack
from portanet.core.scope import scope
from portanet.core.spellings import PyTorchSpellings
from portanet.core.tape import Leaf, Origin, collects_gradient
from portanet.core.values import Batched, Traced, Value, share
from portanet.dtypes import DType, DTypeLike, bfloat16
from portanet.engines.device import Device
from portanet.errors import ArgumentError, DTypeError, ExportError, GradientError, ShapeError
from portanet.layout import Shape

if TYPE_CHECKING:
    from portanet.core.placement import DeviceLike

Axes: TypeAlias = int | Sequence[int] | None
T = TypeVar("T", bound="Tensor")
_Method: TypeAlias = "Callable[[Tensor, TensorLike], Tensor]"


def _binary_operator(name: str, op_path: str) -> tuple[_Method, _Method, Callable[[T, TensorLike], T]]:
    """The methods behind `x + y`, `y + x` and `x += y`, say. The op is looked up late, as `ops` imports this module."""
    op_in: Callable[[object], Callable[[TensorLike, TensorLike], Tensor]] = attrgetter(op_path)

    def plain(self: Tensor, other: TensorLike) -> Tensor:
        return op_in(ops)(self, other)

    def reflected(self: Tensor, other: TensorLike) -> Tensor:
        return op_in(ops)(other, self)

    def in_place(self: T, other: TensorLike) -> T:
        return ops.writes.in_place(op_in(ops), self, other)

    for prefix, method in ("", plain), ("r", reflected), ("i", in_place):  # pickle finds a method by its name
        method.__name__, method.__qualname__ = f"__{prefix}{name}__", f"Tensor.__{prefix}{name}__"
    return plain, reflected, in_place


class Tensor(PyTorchSpellings):
    """An N-dimensional array on a device. Make one with `pn.asarray`, `pn.zeros` and the like.

    Every op returns a new tensor. `x[i] = v` and `x += v` change `x` and nothing else: no slice, and no saved value.
    """

    __slots__ = ("__weakref__", "_grad", "_origin", "_taken_from", "_value")
    __array_ufunc__ = None  # so that a NumPy array on the left of an operator leaves the work to the tensor

    _value: Value
    _origin: Origin | None
    _grad: Tensor | None
    _taken_from: str  # advice for `lost_writes`, set on the result of indexing and on a state_dict's tensors

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise DTypeError("a Tensor is not constructed directly; use pn.asarray(data)")

    @classmethod
    def _of(cls, value: Value, origin: Origin | None = None) -> Self:
        tensor = object.__new__(cls)
        tensor._value, tensor._origin, tensor._grad = value, origin, None
        return tensor

    def _clone_with(self, value: Value) -> Self:
        """A handle of this one's class on another value."""
        return self._of(value)

    def _alias(self) -> Self:
        """Another handle on this value and origin, which later writes to this tensor do not reach."""
        alias = self._clone_with(share(self._value))
        alias._origin = self._origin
        return alias

    def _detached(self) -> Tensor:
        value = self._value
        if type(value) is Batched:
            return Tensor._of(Batched(value.level, value.inner._detached(), value.is_mapped))
        return Tensor._of(share(value))

    def _is_taped(self) -> bool:
        """Whether it has an origin, inside a `vmap` or outside."""
        return self._origin is not None or (type(self._value) is Batched and self._value.inner._is_taped())

    def _assign(self, value: Value) -> None:
        if type(value) is Batched:
            value.level.note_write(self)
        self._value = value

    def _live(self) -> Tensor:
        """The tensor that holds this one's current state: itself, or under jit its shadow (see `core.trace`)."""
        return self if scope.trace is None else scope.trace.live(self)

    # Description

    @property
    def shape(self) -> Shape:
        return self._value.layout.shape

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    @property
    def device(self) -> Device:
        return self._live()._value.device

    @property
    def ndim(self) -> int:
        return len(self._value.layout.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return prod(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("len: a 0-d tensor has no length; read it with item()")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    __hash__ = object.__hash__  # by identity, though == compares elements

    def __repr__(self) -> str:
        name = type(self).__name__
        if scope.trace is not None or isinstance(self._value, Traced | Batched):
            state = "batched" if isinstance(self._value, Batched) else "traced"
            return f"{name}(<{state}>, shape={self.shape}, dtype={self.dtype})"
        values = np.array2string(self.numpy(), separator=", ", prefix=f"{name}(")
        shape = f", shape={self.shape}" if self.size == 0 or "..." in values else ""
        grad = ", requires_grad=True" if self.requires_grad else ""
        return f"{name}({values}{shape}, dtype={self.dtype}, device='{self.device}'{grad})"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    # Derivatives

    @property
    def requires_grad(self) -> bool:
        return self._live()._is_taped()

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        live = self._live()
        if wanted and not self.dtype.is_float:
            raise DTypeError(f"requires_grad: a tensor of {self.dtype} has no gradient; convert it to a float dtype")
        if not wanted and live._origin is not None and not collects_gradient(live._origin):
            raise GradientError("requires_grad: this tensor was computed from one that needs a gradient; use detach()")
        live._origin = (live._origin or Origin(Leaf(live))) if wanted else None

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad`, and return this tensor."""
        self.requires_grad = requires_grad
        return self

    @property
    def grad(self) -> Tensor | None:
        """What `backward` has added up, for a tensor that was made with `requires_grad`."""
        return self._grad if scope.trace is None else scope.trace.read(self, "_grad")

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            ops.gradients.check_matches("grad", gradient, self, may_be_unscaled=True)
        if scope.trace is None:
            self._grad = gradient
        else:
            scope.trace.write(self, "_grad", gradient)

    def backward(self, cotangent: Tensor | None = None, *, retain_graph: bool = False) -> None:
        """Add to each leaf's `grad` the derivative of `sum(self * cotangent)`. One element needs no cotangent."""
        ops.gradients.backward(self, cotangent, retain_graph=retain_graph)

    def detach(self) -> Tensor:
        """The same values, through which no gradient flows."""
        return ops.gradients.detach(self)

    # Reading, always as a host copy

    def numpy(self) -> NDArray[Any]:
        """A NumPy copy. `bfloat16` comes as `float32`."""
        array = ops.creation.to_host(self)
        return array.astype(np.float32) if self.dtype is bfloat16 else array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ArgumentError("a tensor reaches NumPy only as a copy; leave out copy=False")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy is False or stream is not None or dl_device not in (None, dlpack.HOST):
            raise ExportError(
                "a tensor is exported only as a copy in host memory; leave out copy, stream and dl_device"
            )
        return dlpack.export_copy(ops.creation.to_host(self), max_version)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.HOST

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        """The module `portanet`, for libraries that are written against the array API standard."""
        return ops.inspection.namespace(api_version)

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ShapeError(
                f"a tensor of shape {self.shape} is not one number; index it, reduce it (sum, any, all) or use tolist()"
            )
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        if not self.dtype.is_integer or self.shape:
            raise DTypeError(f"only a 0-d integer tensor is an index, not one of {self.dtype} and shape {self.shape}")
        return int(self.item())

    # Copies

    def copy(self) -> Tensor:
        return ops.creation.asarray(self, copy=True)

    def to_device(self, device: DeviceLike, /, *, stream: None = None) -> Tensor:
        """The same values on another device. Gradients flow back."""
        return ops.creation.to_device(self, device, stream=stream)

    def astype(self, dtype: DTypeLike, /, *, copy: bool = True) -> Tensor:
        return ops.casting.astype(self, dtype, copy=copy)

    def __copy__(self) -> Self:
        live = self._live()
        clone = self._clone_with(share(live._value))
        clone._origin = Origin(Leaf(clone)) if collects_gradient(live._origin) else live._origin
        return clone

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = self.__copy__()
        clone.grad = None if self.grad is None else self.grad.detach()
        return clone

    def __getstate__(self) -> dict[str, Any]:
        return {"array": ops.creation.to_host(self), "device": str(self.device), "requires_grad": self.requires_grad}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._value = share(ops.creation.restore(state["array"], state["device"])._value)
        self._origin = self._grad = None
        self.requires_grad = state["requires_grad"]

    # Shapes

    @property
    def T(self) -> Tensor:  # noqa: N802
        """The transpose of a matrix."""
        return ops.views.transpose(self)

    @property
    def mT(self) -> Tensor:  # noqa: N802
        """The last two axes swapped."""
        return ops.views.matrix_transpose(self)

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        return ops.views.reshape(self, _numbers(shape))

    def permute(self, *axes: int | Sequence[int]) -> Tensor:
        return ops.views.permute_dims(self, _numbers(axes))

    def swapaxes(self, axis1: int, axis2: int, /) -> Tensor:
        return ops.views.swapaxes(self, axis1, axis2)

    def flatten(self, start: int = 0, end: int = -1) -> Tensor:
        """Axes `start` to `end`, inclusive, merged into one."""
        return ops.views.flatten(self, start, end)

    def squeeze(self, axis: Axes = None, **misnamed: Any) -> Tensor:
        """Without the given axes of length one, or by default without all of them."""
        return ops.views.squeeze_ones(self, **misnamed) if axis is None else ops.views.squeeze(self, axis, **misnamed)

    def __getitem__(self, key: Any) -> Tensor:
        return ops.indexing.get_item(self, key)

    def __setitem__(self, key: Any, value: TensorLike | Sequence[Any]) -> None:
        ops.indexing.set_item(self, key, value)

    # Reductions

    def sum(self, axis: Axes = None, **options: Any) -> Tensor:
        return ops.reductions.sum(self, axis=axis, **_given(options))

    def mean(self, axis: Axes = None, **options: Any) -> Tensor:
        return ops.reductions.mean(self, axis=axis, **_given(options))

    def max(self, axis: Axes = None, **options: Any) -> Tensor:
        return ops.reductions.max(self, axis=axis, **_given(options))

    def min(self, axis: Axes = None, **options: Any) -> Tensor:
        return ops.reductions.min(self, axis=axis, **_given(options))

    def argmax(self, axis: int | None = None, **options: Any) -> Tensor:
        return ops.reductions.argmax(self, axis=axis, **_given(options))

    def argmin(self, axis: int | None = None, **options: Any) -> Tensor:
        return ops.reductions.argmin(self, axis=axis, **_given(options))

    def any(self, axis: Axes = None, **options: Any) -> Tensor:
        return ops.statistics.any(self, axis=axis, **_given(options))

    def all(self, axis: Axes = None, **options: Any) -> Tensor:
        return ops.statistics.all(self, axis=axis, **_given(options))

    # Operators

    def __neg__(self) -> Tensor:
        return ops.arithmetic.negative(self)

    def __pos__(self) -> Tensor:
        return ops.arithmetic.positive(self)

    def __abs__(self) -> Tensor:
        return ops.arithmetic.abs(self)

    def __invert__(self) -> Tensor:
        return ops.logic.bitwise_invert(self)

    def __eq__(self, other: object) -> Tensor:  # type: ignore[override]
        return ops.logic.equal(self, other) if ops.operands.is_operand(other) else NotImplemented

    def __ne__(self, other: object) -> Tensor:  # type: ignore[override]
        return ops.logic.not_equal(self, other) if ops.operands.is_operand(other) else NotImplemented

    def __lt__(self, other: TensorLike) -> Tensor:
        return ops.logic.less(self, other)

    def __le__(self, other: TensorLike) -> Tensor:
        return ops.logic.less_equal(self, other)

    def __gt__(self, other: TensorLike) -> Tensor:
        return ops.logic.greater(self, other)

    def __ge__(self, other: TensorLike) -> Tensor:
        return ops.logic.greater_equal(self, other)

    __add__, __radd__, __iadd__ = _binary_operator("add", "arithmetic.add")
    __sub__, __rsub__, __isub__ = _binary_operator("sub", "arithmetic.subtract")
    __mul__, __rmul__, __imul__ = _binary_operator("mul", "arithmetic.multiply")
    __truediv__, __rtruediv__, __itruediv__ = _binary_operator("truediv", "arithmetic.divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _binary_operator("floordiv", "rounding.floor_divide")
    __mod__, __rmod__, __imod__ = _binary_operator("mod", "rounding.remainder")
    __lshift__, __rlshift__, __ilshift__ = _binary_operator("lshift", "bits.bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _binary_operator("rshift", "bits.bitwise_right_shift")
    __pow__, __rpow__, __ipow__ = _binary_operator("pow", "powers.pow")
    __matmul__, __rmatmul__, __imatmul__ = _binary_operator("matmul", "products.matmul")
    __and__, __rand__, __iand__ = _binary_operator("and", "logic.bitwise_and")
    __or__, __ror__, __ior__ = _binary_operator("or", "logic.bitwise_or")
    __xor__, __rxor__, __ixor__ = _binary_operator("xor", "logic.bitwise_xor")


TensorLike: TypeAlias = Tensor | NDArray[Any] | np.generic | bool | int | float


def _numbers(given: tuple[int | Sequence[int], ...]) -> Any:
    """Methods take a tuple, a list or separate numbers."""
    return given[0] if len(given) == 1 and isinstance(given[0], Sequence | np.ndarray) else given


def _given(options: dict[str, Any]) -> dict[str, Any]:
    """`np.sum(x)` and the like call these methods with `out=None` and `dtype=None`."""
    return {name: value for name, value in options.items() if value is not None}
