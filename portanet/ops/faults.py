"""Ops on the fault word. A kernel that meets a bad index sets it, and the next read of any value raises."""

from portanet.compiler.nodes import Node
from portanet.core.dispatch import Primitive
from portanet.core.scope import scope
from portanet.core.tensor import Tensor
from portanet.core.transfer import literal
from portanet.dtypes import bool_
from portanet.engines.device import Device
from portanet.engines.faults import Fault
from portanet.errors import IndexingError, PortanetError


@Primitive
def check(holds: Node, value: Node, *, message: str, error: type[PortanetError] = IndexingError) -> Node:
    """The `int64` `value` where `holds`. Elsewhere zero, and `error` with `message`, whose `{}` is the value."""
    assert scope.trace is not None
    return scope.trace.check(holds, value, Fault(error, message))


check.batched_as_it_is()


@Primitive
def _no_fault(anywhere: Node) -> Node:
    assert scope.trace is not None
    return scope.trace.no_fault()


def no_fault(device: Device) -> Tensor:
    """Whether no fault is pending. Parameter updates are conditional on it, so a bad index cannot spoil a model."""
    return _no_fault(literal(False, bool_, device))


def raise_if_faulted(result: Tensor) -> Tensor:
    """Wait for an eager op's checks, so that its error is raised at the call and can be caught there."""
    if scope.trace is None:
        result.device.fault_word.raise_if_set(is_prompt=True)
    return result
