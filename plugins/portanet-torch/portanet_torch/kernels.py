"""Registers a kernel for each op that the table or one of PyTorch's decompositions covers, and for its other forms."""

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table

from portanet_torch import calls, ops  # noqa: F401 (importing `ops` fills the table)
from portanet_torch.fallback import missing
from portanet_torch.library import implement, implement_the_rest
from portanet_torch.table import RULES, AtenOp, Rule, has_kernel, is_composite, outs, packet, packet_names
from portanet_torch.tensors import DEVICE

_TAKEN_FROM_OUT = ("dtype", "layout", "device", "pin_memory")


def register() -> None:
    rules = {op: Rule("decomposition", function) for op, function in decomposition_table.items() if _is_of_use(op)}
    rules |= RULES
    kernels = {op: _kernel(op, rule) for op, rule in rules.items()}
    names = {op._schema.name.partition("::")[2] for op in rules}
    for name in packet_names():
        functional = _functional_name(name)
        for op in packet(name) if functional in names else ():
            if op not in rules and not is_composite(op) and (plain := _functional(op, functional)) in rules:
                kernels[op] = _with_out(op, plain) if outs(op) else _in_place(plain, rules[plain])
    for op, kernel in kernels.items():
        implement(op, kernel)
    implement_the_rest(missing)


def _is_of_use(op: Any) -> bool:
    """A decomposition never makes a view, and those that write are derived here."""
    if getattr(op, "namespace", None) != "aten" or op.is_view or op._schema.is_mutable:
        return False
    name = op._schema.name.partition("::")[2]
    # If no form of it has a kernel for the CPU, then PyTorch builds it from other ops for any device.
    is_primitive = any(has_kernel(each, "CPU") for each in (*packet(name), *packet(f"{name}_")))
    return op in packet(name) and not is_composite(op) and is_primitive


def _kernel(op: AtenOp, rule: Rule) -> Callable[..., Any]:
    if rule.kind == "direct":
        return rule.function
    return calls.kernel(op, rule, in_place=op._schema.is_mutable)


def _functional_name(name: str) -> str:
    if name.startswith("__i") and name.endswith("__"):
        return f"__{name[3:]}"
    return name if name.endswith("__") else name.removesuffix("_")


def _functional(op: AtenOp, name: str) -> AtenOp | None:
    """The overload that takes the same arguments, and returns what this one writes."""
    if torch.Tag.inplace_view in op.tags or not op._schema.is_mutable:
        return None

    def arguments(each: AtenOp, left_out: tuple[str, ...]) -> list[tuple[str, str]]:
        return [(x.name, str(x.type)) for x in each._schema.arguments if not x.is_out and x.name not in left_out]

    for left_out in (), _TAKEN_FROM_OUT:
        for plain in packet(name):
            if not plain._schema.is_mutable and arguments(plain, left_out) == arguments(op, ()):
                return plain
    return None


def _in_place(plain: AtenOp, rule: Rule) -> Callable[..., Any]:
    if rule.kind == "direct":
        return lambda target, *args, **kwargs: target.copy_(plain(target, *args, **kwargs))
    return calls.kernel(plain, rule, in_place=True)


def _with_out(op: AtenOp, plain: AtenOp) -> Callable[..., Any]:
    names, taken = outs(op), {each.name for each in plain._schema.arguments}

    def kernel(*args: Any, **kwargs: Any) -> Any:
        targets = [kwargs.pop(name) for name in names]
        if "device" in taken:
            kwargs["device"] = DEVICE
        if "dtype" in taken and kwargs.get("dtype") is None and "dtype" not in _positional(plain, args):
            kwargs["dtype"] = targets[0].dtype
        made = plain(*args, **kwargs)
        for target, result in zip(targets, made if len(names) > 1 else [made], strict=True):
            _fill(op, target, result)
        return tuple(targets) if len(names) > 1 else targets[0] if op._schema.returns else None

    return kernel


def _positional(op: AtenOp, args: tuple[Any, ...]) -> list[str]:
    return [each.name for each in op._schema.arguments[: len(args)]]


def _fill(op: AtenOp, target: Any, result: Any) -> None:
    if isinstance(target, list):
        for pair in zip(target, result, strict=True):
            _fill(op, *pair)
        return
    if not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(
            f"{op.name()}: result type {result.dtype} can't be cast to the desired output type {target.dtype}"
        )
    (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)
