"""Runs an ATen op by its rule.

At the first call with some shapes, strides, dtypes and settings, PyTorch's meta kernel checks them and says what the
results look like. The rule then becomes one fused portanet op, which later calls of that signature just launch.
"""

import inspect
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from math import prod
from typing import Any

import numpy as np
import torch

import portanet as pn
from portanet_torch import deferral
from portanet_torch.deferral import Place
from portanet_torch.device import on_engine
from portanet_torch.dtypes import portanet_dtype
from portanet_torch.fallback import missing
from portanet_torch.memory import mode, tracing
from portanet_torch.results import Expected
from portanet_torch.signatures import NUMBERS, describe, filled, number_arguments
from portanet_torch.table import AtenOp, Rule, bound
from portanet_torch.tensors import (
    DEVICE,
    layout_of,
    memory_of,
    mixed_devices,
    read,
    require_distinct_elements,
    wrap,
)

_MOST_CALLS = 4096
_META = torch.device("meta")


_calls: dict[Hashable, "_Call"] = {}
_decomposing: set[tuple["_Call", int]] = set()  # each with its thread


def kernel(op: AtenOp, rule: Rule, *, in_place: bool = False) -> Callable[..., Any]:
    """With `in_place`, the result is written into the first argument."""
    numbers = number_arguments(op, rule)

    def run(*args: Any, **kwargs: Any) -> Any:
        given: list[Any] = []
        signature = describe(enumerate(args), numbers, given)
        if kwargs:
            signature += describe(kwargs.items(), numbers, given)
        key = run, torch.get_default_dtype(), signature, *kwargs
        if (call := _calls.get(key)) is None:
            call = _Call(op, rule, signature, tuple(kwargs), given, in_place)
            if len(_calls) >= _MOST_CALLS:
                _calls.clear()
            _calls[key] = call
        if call.fused is not None:
            try:
                return call.update(given) if in_place else call.run(given)
            except pn.errors.TraceError:
                if rule.kind != "decomposition" or mode.is_tracing:
                    raise
                call.fused = None  # it reads a value, or uploads one
        made = call.decompose(args, kwargs)
        return args[0].copy_(made) if in_place else call.restrided(made)

    return run


class _Call:
    """An op, for one signature."""

    def __init__(
        self,
        op: AtenOp,
        rule: Rule,
        signature: tuple[Any, ...],
        names: tuple[str, ...],
        given: list[Any],
        in_place: bool,
    ) -> None:
        self._op, self._rule, self._signature, self._names = op, rule, signature, names
        self._metas = [_as_meta(each) for each in given]
        args, kwargs = self._arguments(self._metas, _constant_for_meta)
        self.fused: pn.fuse | None = None
        try:
            made = op(*args, **kwargs)
        except NotImplementedError:  # only running it tells the results' shapes
            if rule.kind != "decomposition":
                raise
            self._form: Any = None
            return
        self._working = _working_dtype(rule, bound(op, args, kwargs), made)
        if in_place:
            _check_target(op, given[0], made)
            made = self._metas[0]
        self._form = type(made) if isinstance(made, list | tuple) else torch.Tensor
        self._results = [None if each is None else Expected(each) for each in self._listed(made)]
        self._due = [each for each in self._results if each is not None]
        self._converters = [self._converter(each) for each in given]
        self._dtypes: list[Any] = [portanet_dtype(each.dtype) if torch.is_tensor(each) else None for each in given]
        self._has_tensors = None in self._converters

        def body(*operands: pn.Tensor) -> list[pn.Tensor]:
            with tracing(), on_engine():
                return self._trace(operands)

        body.__name__ = op._schema.name.partition("::")[2]
        self.fused = pn.fuse(body)

    # Running

    def run(self, given: list[Any]) -> Any:
        if mode.is_deferring and self._rule.kind != "decomposition":
            tensors = [each.tensor(None) for each in self._due]
            self._defer(given, tensors)
        else:
            assert self.fused is not None
            if self._has_tensors:
                values = self.fused(*self._operands(given))
            else:
                with on_engine():
                    values = self.fused(*self._operands(given) or [False])  # an op needs an operand
            tensors = [each.tensor(value) for each, value in zip(self._due, values, strict=True)]
        return self._formed(tensors)

    def update(self, given: list[Any]) -> torch.Tensor:
        assert self.fused is not None
        target: torch.Tensor = given[0]
        if mode.is_deferring and self._rule.kind != "decomposition":
            self._defer(given, [target])
            return target
        memory, operands = memory_of(target), self._operands(given)
        if operands[0] is memory.value and not mode.is_tracing:  # a trace plans its buffers anyway
            self.fused.update(operands[:1], *operands[1:])
        else:
            (value,) = self.fused(*operands)
            del operands  # or the write would copy what they view
            memory.write(layout_of(target), value)
        return target

    def _operands(self, given: list[Any]) -> list[Any]:
        if deferral.pending:
            deferral.flush()
        return [
            convert(x) if convert else memory_of(x).read((x.shape, x.stride(), x.storage_offset()), dtype)
            for x, convert, dtype in zip(given, self._converters, self._dtypes, strict=True)
        ]

    def _defer(self, given: list[Any], results: list[torch.Tensor]) -> None:
        assert self.fused is not None
        operands = [convert(x) if convert else _place(x) for x, convert in zip(given, self._converters, strict=True)]
        deferral.defer(self.fused, operands, list(map(_place, results)))

    def _listed(self, made: Any) -> Any:
        return [made] if self._form is torch.Tensor else made

    def _formed(self, tensors: list[torch.Tensor]) -> Any:
        if self._form is torch.Tensor:
            return tensors[0]
        remaining = iter(tensors)
        return self._form([None if each is None else next(remaining) for each in self._results])

    def _converter(self, given: Any) -> Callable[[Any], Any] | None:
        """How a number, or a 0-d tensor on the host, becomes an argument of the kernel."""
        if isinstance(given, torch.Tensor) and not given.is_cpu:
            return None
        if isinstance(given, torch.Tensor) and given.ndim:
            raise mixed_devices(given)
        dtype = self._working or portanet_dtype(given.dtype)
        if dtype is pn.float64:
            return lambda number: np.float64(float(number))
        if self._working is None and dtype is not pn.bfloat16:
            return lambda number: dtype.numpy.type(number.item())
        return float if dtype.is_float else bool if dtype is pn.bool else int

    # Tracing

    def _arguments(self, given: Iterable[Any], convert: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        arguments = filled(self._signature, iter(given), convert)
        count = len(arguments) - len(self._names)
        return arguments[:count], dict(zip(self._names, arguments[count:], strict=True))

    def _trace(self, operands: Sequence[pn.Tensor]) -> list[pn.Tensor]:
        if not any(prod(each.result.shape) for each in self._due):
            made: Any = [None] * len(self._results)
        elif self._rule.kind == "decomposition":
            pairs = zip(operands, self._metas, strict=False)
            wrapped = [_wrap_like(pn.astype(value, portanet_dtype(meta.dtype)), meta) for value, meta in pairs]
            made = self.decompose(*self._arguments(wrapped, lambda constant: constant))
            made = [each if each is None else read(each) for each in self._listed(made)]
        else:
            made = self._listed(self._lower(operands))
        is_pointwise = self._rule.kind in ("pointwise", "predicate")
        return [each.conformed(value, is_pointwise) for each, value in zip(self._results, made, strict=False) if each]

    def _lower(self, operands: Sequence[pn.Tensor]) -> Any:
        function, working = self._rule.function, self._working
        args = bound(self._op, *self._arguments(operands, _constant_for_portanet))
        if working is not None:
            for at, argument in enumerate(self._op._schema.arguments):
                if isinstance(args[at], pn.Tensor) and argument.name not in ("condition", "mask"):
                    # Work on a number alone would take a kernel of its own.
                    args[at] = pn.broadcast_to(pn.astype(args[at], working), self._due[0].result.shape)
                    if working is pn.bool and self._rule.kind == "pointwise":  # portanet has no arithmetic on bools
                        args[at] = pn.astype(args[at], pn.uint8)
        if "result" in inspect.signature(function).parameters:
            return function(*args, result=self._due[0].result)
        return function(*args)

    def decompose(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Some of PyTorch's decompositions lead back to their own op."""
        if (running := (self, threading.get_ident())) in _decomposing:
            return missing(self._op, *args, **kwargs)
        try:
            _decomposing.add(running)
            made = self._rule.function(*args, **kwargs)
        finally:
            _decomposing.discard(running)
        return missing(self._op, *args, **kwargs) if made is NotImplemented else made

    def restrided(self, made: Any) -> Any:
        """A decomposition's results, as tensors of their own with the strides that PyTorch expects."""
        if self._form is None:
            return made
        pairs = zip(self._results, self._listed(made), strict=True)
        return self._formed(
            [each.tensor(each.conformed(x if x is None else read(x).copy(), False)) for each, x in pairs if each]
        )


def _place(x: torch.Tensor) -> Place:
    memory_of(x)
    return Place.of(x.untyped_storage(), layout_of(x), portanet_dtype(x.dtype))


def _wrap_like(value: pn.Tensor, meta: torch.Tensor) -> torch.Tensor:
    """With the strides of `meta`, but without its gaps or repeats."""
    return wrap(value, (value.shape, torch.empty_like(meta).stride(), 0))


def _as_meta(given: Any) -> Any:
    if not isinstance(given, torch.Tensor):
        return given
    return torch.empty_strided(given.shape, given.stride(), dtype=given.dtype, device=_META)


def _constant_for_meta(constant: Any) -> Any:
    if isinstance(constant, torch.Generator):
        raise RuntimeError(
            f"a torch.Generator on {constant.device} cannot draw for {DEVICE}; seed with torch.manual_seed, or draw on "
            "the CPU and move the result"
        )
    if isinstance(constant, torch.device) and constant.index not in (None, 0):
        raise RuntimeError(f"there is no device {constant}; PORTANET_ENGINE chooses what {DEVICE} is")
    return _META if isinstance(constant, torch.device) else constant


def _constant_for_portanet(constant: Any) -> Any:
    if isinstance(constant, complex):
        raise TypeError(f"the portanet device has no complex numbers, and was given {constant}")
    return portanet_dtype(constant) if isinstance(constant, torch.dtype) else constant


def _working_dtype(rule: Rule, args: Sequence[Any], made: Any) -> pn.DType | None:
    """Halves are computed in `float32`."""
    if rule.kind == "predicate":
        operands = [each for each in args if isinstance(each, (torch.Tensor, *NUMBERS))]
        return portanet_dtype(torch.result_type(operands[0], operands[:2][-1]))
    if rule.kind == "pointwise":
        return portanet_dtype(made.dtype).arithmetic
    return None


def _check_target(op: AtenOp, target: torch.Tensor, made: torch.Tensor) -> None:
    name = op._schema.name
    if target.is_cpu:
        raise mixed_devices(target)
    if made.shape != target.shape:
        raise RuntimeError(
            f"{name}: a result of shape {tuple(made.shape)} does not fit a tensor of {tuple(target.shape)}"
        )
    if not torch.can_cast(made.dtype, target.dtype):
        raise RuntimeError(f"{name}: result type {made.dtype} can't be cast to the desired output type {target.dtype}")
    if name not in ("aten::fill", "aten::zero"):
        require_distinct_elements(target)
