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
from portanet.dtypes import as_dtype, bool_, float32, int64
from portanet.errors import DTypeError, GradientError, ShapeError
from portanet.ops.gradients import materialized

_NUMBERS = {float: float32, int: int64, bool: bool_}


class fuse(Pure):  # noqa: N801 (it is used as a decorator)
    """`fn(*operands, **settings)` as one op: it is traced once for each set of shapes, and runs as fused kernels.

    Operands are tensors or numbers. A number reaches `fn` as a 0-d tensor, so a new value compiles nothing. Settings
    are hashable. `fn` returns a tensor, or always a sequence of them, and must depend on nothing else: unlike `jit`,
    this follows no global, parameter or attribute. While a gradient is wanted, `fn` runs op by op.
    """

    def __init__(self, fn: Callable[..., Tensor | Sequence[Tensor]]) -> None:
        if not callable(fn):
            raise DTypeError(f"fuse: expected a function, not {type(fn).__name__}")
        update_wrapper(self, fn, updated=())
        self._fn, self._returns_one = fn, True
        name = getattr(fn, "__name__", type(fn).__name__)
        self._op, self._updating_op = Op(self._body, name), Op(self._updating_body, name)

    def __call__(self, *operands: Tensor | float | np.generic, **settings: Hashable) -> Any:
        given = _as_tensors(operands, settings)
        if needs_gradient(given):
            made = list(map(materialized, self._body(*given, **settings)))
        else:
            made = self._op.several(*given, **settings)
        return made[0] if self._returns_one else tuple(made)

    def update(
        self, targets: Sequence[Tensor], *operands: Tensor | float | np.generic, **settings: Hashable
    ) -> tuple[Tensor, ...]:
        """Call `fn(*targets, *operands)`, write its first results into the targets in place, and return any others."""
        given = _as_tensors((*targets, *operands), settings)
        if needs_gradient(given):
            raise GradientError(f"{self._op.name}: an update cannot be differentiated; make it inside pn.no_grad()")
        return tuple(self._updating_op.update(targets, *given[len(targets) :], _targets=len(targets), **settings))

    def _body(self, *operands: Tensor, **settings: Hashable) -> list[Tensor]:
        made = self._fn(*[each._alias() for each in operands], **settings)
        self._returns_one = isinstance(made, Tensor)
        results = [made] if isinstance(made, Tensor) else made
        if not isinstance(results, Sequence) or not all(isinstance(each, Tensor) for each in results):
            raise DTypeError(f"{self._op.name}: a fused function returns a tensor or a sequence of them")
        return list(results)

    def _updating_body(self, *operands: Tensor, _targets: int, **settings: Hashable) -> list[Tensor]:
        results = self._body(*operands, **settings)
        new, old = ([(x.shape, x.dtype) for x in each[:_targets]] for each in (results, operands))
        if new != old:
            raise ShapeError(f"{self._op.name}: an update keeps its targets' shapes and dtypes, {old}, not {new}")
        return results


def _as_tensors(operands: Sequence[Any], settings: dict[str, Any]) -> list[Tensor]:
    for name, setting in settings.items():
        if not isinstance(setting, Hashable) or isinstance(setting, Tensor):
            raise DTypeError(f"fuse: the setting {name} must be hashable, and a tensor must be passed by position")
    given, device = list(operands), None
    for at, operand in enumerate(operands):
        if isinstance(operand, Tensor):
            given[at] = operand if scope.trace is None else operand._live()
            continue
        if not (type(operand) in _NUMBERS or isinstance(operand, np.generic)):
            raise DTypeError(f"fuse: an operand is a tensor or a number, not {type(operand).__name__}; pass it by name")
        device = device or as_device(next((each._value.device for each in operands if isinstance(each, Tensor)), None))
        given[at] = literal(operand, _NUMBERS.get(type(operand)) or as_dtype(operand.dtype), device)
    if not given:
        raise DTypeError("fuse: there must be at least one operand")
    return given
