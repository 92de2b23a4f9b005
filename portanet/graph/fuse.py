"""`pn.fuse`: makes a function of tensors into one op, as portanet's own ops are made."""

from collections.abc import Callable, Hashable, Sequence
from functools import update_wrapper
from typing import Any

import numpy as np

from portanet.core.dispatch import Op, needs_gradient
from portanet.core.free_variables import Pure
from portanet.core.placement import as_device
from portanet.core.scope import scope
from portanet.core.tensor import Tensor
from portanet.core.transfer import literal
from portanet.dtypes import as_dtype, bool_, float32, float64, int64
from portanet.errors import DTypeError, GradientError, ShapeError
from portanet.ops.gradients import materialized

_NUMBERS = {float: float32, int: int64, bool: bool_}
_WIDE_NUMBERS = _NUMBERS | {float: float64}


class fuse(Pure):  # noqa: N801 (it is used as a decorator)
    """`fn(*operands, **settings)` as one op: it is traced once for each set of shapes, and runs as fused kernels.

    Operands are tensors or numbers. A number reaches `fn` as a 0-d tensor, so a new value compiles nothing. An int is
    `int64`, a float is `float32` unless an operand is `float64`, and a NumPy scalar keeps its dtype. Settings are
    hashable. `fn` returns a tensor, or always a sequence of them, and must depend on nothing else: unlike `jit`, this
    follows no global, parameter or attribute. While a gradient is wanted, `fn` runs op by op.
    """

    def __init__(self, fn: Callable[..., Tensor | Sequence[Tensor]]) -> None:
        if not callable(fn):
            raise DTypeError(f"fuse: expected a function, not {type(fn).__name__}")
        update_wrapper(self, fn, updated=())
        self._fn = fn
        self._returns_one: bool | None = None
        name = getattr(fn, "__name__", type(fn).__name__)
        self._op, self._updating_op = Op(self._body, name), Op(self._updating_body, name)

    def __call__(self, *operands: Tensor | float | np.generic, **settings: Hashable) -> Any:
        given, params = _as_tensors(operands), _as_params(settings) if settings else {}
        if needs_gradient(given):
            made = list(map(materialized, self._body(*given, **params)))
        else:
            made = self._op.several(*given, **params)
        return made[0] if self._returns_one else tuple(made)

    def update(
        self, targets: Sequence[Tensor], *operands: Tensor | float | np.generic, **settings: Hashable
    ) -> tuple[Tensor, ...]:
        """Call `fn(*targets, *operands)`, write its first results into the targets in place, and return any others."""
        if not all(isinstance(each, Tensor) for each in targets):
            raise DTypeError(f"{self._op.name}: the targets of an update are a sequence of tensors")
        given, params = _as_tensors((*targets, *operands)), _as_params(settings)
        if needs_gradient(given):
            raise GradientError(f"{self._op.name}: an update cannot be differentiated; make it inside pn.no_grad()")
        return tuple(self._updating_op.update(targets, *given[len(targets) :], count=len(targets), **params))

    def _body(self, *operands: Tensor, settings: Sequence[tuple[str, Any, str]] = ()) -> list[Tensor]:
        made = self._fn(*[each._alias() for each in operands], **{name: value for name, value, _ in settings})
        if self._returns_one is not None and self._returns_one != isinstance(made, Tensor):
            raise DTypeError(f"{self._op.name}: a fused function cannot return now a tensor, and now a sequence")
        self._returns_one = isinstance(made, Tensor)
        results = [made] if isinstance(made, Tensor) else made
        if not isinstance(results, Sequence) or not all(isinstance(each, Tensor) for each in results):
            raise DTypeError(f"{self._op.name}: a fused function returns a tensor or a sequence of them")
        return list(results)

    def _updating_body(self, *operands: Tensor, count: int, **params: Any) -> list[Tensor]:
        results = self._body(*operands, **params)
        new, old = ([(x.shape, x.dtype) for x in each[:count]] for each in (results, operands))
        if new != old:
            raise ShapeError(f"{self._op.name}: an update keeps its targets' shapes and dtypes, {old}, not {new}")
        return results


def _as_params(settings: dict[str, Any]) -> dict[str, Any]:
    """Each is given with its `repr`, which tells 1 from 1.0 and 0.0 from −0.0."""
    for name, setting in settings.items():
        if isinstance(setting, Tensor):
            raise DTypeError(f"fuse: the setting {name} is a tensor; pass it by position")
        try:
            hash(setting)
        except TypeError as error:
            raise DTypeError(f"fuse: the setting {name} must be hashable ({error}); use a tuple for a list") from None
    return {"settings": tuple([(name, setting, repr(setting)) for name, setting in settings.items()])}


def _as_tensors(operands: Sequence[Any]) -> list[Tensor]:
    given, device, dtypes = list(operands), None, _NUMBERS
    for at, operand in enumerate(operands):
        if isinstance(operand, Tensor):
            given[at] = operand if scope.trace is None else operand._live()
            continue
        if not (type(operand) in _NUMBERS or isinstance(operand, np.generic)):
            raise DTypeError(f"fuse: an operand is a tensor or a number, not {type(operand).__name__}; pass it by name")
        if device is None:
            values = [each._value for each in operands if isinstance(each, Tensor)]
            device = values[0].device if values else as_device()
            dtypes = _WIDE_NUMBERS if any(each.dtype is float64 for each in values) else _NUMBERS
        given[at] = literal(operand, dtypes.get(type(operand)) or as_dtype(operand.dtype), device)
    if not given:
        raise DTypeError("fuse: there must be at least one operand")
    return given
