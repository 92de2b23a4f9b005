"""Tells apart the calls of an op that need programs of their own."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from portanet_torch.table import AtenOp, Rule

NUMBERS = (float, int, bool)


class _Operand(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_on_host: bool


class _Number(NamedTuple):
    kind: type


class _Constant(NamedTuple):
    kind: type  # since 1 equals 1.0 and True
    value: Any


def number_arguments(op: AtenOp, rule: Rule) -> set[int | str]:
    """The positions and names of the arguments whose numbers reach the kernel at run time, as a learning rate must."""
    if rule.kind not in ("pointwise", "predicate"):
        return set()
    chosen = [
        (at, each.name)
        for at, each in enumerate(op._schema.arguments)
        if str(each.type) in ("Tensor", "number", "Optional[number]") and each.name not in rule.constants
    ]
    return {key for pair in chosen for key in pair}


def describe(args: Iterable[tuple[Any, Any]], numbers: Collection[Any], given: list[Any]) -> tuple[Any, ...]:
    """The arguments' signature. The tensors and numbers that it leaves open are added to `given`."""
    signature: list[Any] = []
    for place, arg in args:
        kind = type(arg)
        if isinstance(arg, torch.Tensor):
            given.append(arg)
            signature.append(_Operand(arg.shape, arg.stride(), arg.dtype, arg.is_cpu))
        elif kind is list or kind is tuple:
            signature.append(describe(enumerate(arg), (), given))
        elif place in numbers and kind in NUMBERS:
            given.append(arg)
            signature.append(_Number(kind))
        else:
            signature.append(_Constant(kind, arg))
    return tuple(signature)


def filled(signature: Any, given: Iterator[Any], convert: Callable[[Any], Any]) -> Any:
    """The reverse of `describe`."""
    if type(signature) is tuple:
        return [filled(each, given, convert) for each in signature]
    return convert(signature.value) if type(signature) is _Constant else next(given)
