"""The table from ATen's ops to portanet's, and the decorators by which the modules of `ops` fill it in.

A name without a dot stands for all of an op's functional overloads. Its in-place and `out=` forms are derived.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from functools import cache
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])
AtenOp: TypeAlias = Any  # an `OpOverload`


class Rule(NamedTuple):
    """| kind | `function` takes and gives |
    |---|---|
    | `lowering` | portanet's tensors. Its results are reshaped and converted to what PyTorch expects. |
    | `pointwise` | The same, with operands and numbers as tensors in the dtype of the result's arithmetic |
    | `predicate` | The same, in the dtype that the operands promote to |
    | `decomposition` | PyTorch's tensors, whose ops are fused |
    | `direct` | PyTorch's tensors, whose ops run one by one |

    The first three get every argument of the schema by position, and the `Result` that is due if they name `result`.
    """

    kind: Literal["lowering", "pointwise", "predicate", "decomposition", "direct"]
    function: Callable[..., Any]
    constants: Collection[str] = ()
    """The arguments of an element-wise op that stay Python numbers."""


RULES: dict[AtenOp, Rule] = {}


def _decorator(kind: Any) -> Callable[..., Callable[[F], F]]:
    def named(*names: str, constants: Collection[str] = ()) -> Callable[[F], F]:
        def add(function: F) -> F:
            RULES.update({op: Rule(kind, function, constants) for name in names for op in overloads(name)})
            return function

        return add

    return named


lowering, pointwise, predicate = _decorator("lowering"), _decorator("pointwise"), _decorator("predicate")
decomposition, direct = _decorator("decomposition"), _decorator("direct")


def overloads(name: str) -> list[AtenOp]:
    if "." in name or "::" in name:
        return [find(name)]
    found = [op for op in packet(name) if not outs(op) and not is_composite(op)]
    assert found, f"ATen has no op {name}"
    return found


def find(name: str) -> AtenOp:
    namespace, _, name = name.rpartition("::")
    base, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace or "aten"), base), overload or "default")


@cache
def packet(name: str) -> list[AtenOp]:
    return [find(each) for each in _names().get(name, [])]


def packet_names() -> Iterator[str]:
    return iter(_names())


@cache
def _names() -> dict[str, list[str]]:
    """Only those that the dispatcher has, and not TorchScript's own."""
    names = defaultdict(list)
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            names[name[6:].partition(".")[0]].append(name)
    return names


def has_kernel(op: AtenOp, key: str) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key))


def is_composite(op: AtenOp) -> bool:
    """Whether PyTorch breaks it up before autograd, so that no device sees it."""
    return has_kernel(op, "CompositeImplicitAutograd")


def outs(op: AtenOp) -> list[str]:
    return [each.name for each in op._schema.arguments if each.is_out]


def bound(op: AtenOp, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Every argument, in the order of the schema."""
    return [*args, *[kwargs.get(each.name, each.default_value) for each in op._schema.arguments[len(args) :]]]
