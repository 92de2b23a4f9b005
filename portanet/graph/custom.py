"""An op with a hand-written backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import update_wrapper
from typing import Any

import numpy as np

from portanet.core.autodiff import pull_back
from portanet.core.dispatch import needs_gradient
from portanet.core.interpreter import Derivative, join_tape, tracked
from portanet.core.precision import Precision
from portanet.core.scope import scope
from portanet.core.tensor import Tensor
from portanet.core.transfer import literal
from portanet.errors import DTypeError, GradientError
from portanet.graph.trees import leaves, map_leaves, other_leaves
from portanet.ops.gradients import check_matches, materialized
from portanet.ops.operation import operation
from portanet.ops.primitives import cast


@dataclass(frozen=True)
class _Hole:
    """Where a tensor stood. The tape keeps tensors apart from the structure around them, so that jit can find them."""


def custom_vjp(
    forward: Callable[..., tuple[Tensor, Any]], backward: Callable[[Any, Tensor], Any]
) -> Callable[..., Tensor]:
    """An op that computes `output, saved = forward(*inputs)`, and whose derivative is `backward(saved, cotangent)`.

    `backward` returns a tuple with a gradient or None for each input. `saved` may nest tensors and plain values in
    sequences, mappings and dataclasses. Every tensor that needs a gradient must be an input of its own, and not be
    captured or nested.
    """
    name = getattr(forward, "__name__", "custom_vjp")

    def call(*inputs: Any, **named: Any) -> Tensor:
        if named:
            raise DTypeError(f"{name}: pass {', '.join(named)} by position, since backward answers by position")
        tensors = {at: each._live()._alias() for at, each in enumerate(inputs) if isinstance(each, Tensor)}
        detached = {at: each.detach() for at, each in tensors.items()}
        first_values = {id(each): (each._value, tensors[at]) for at, each in detached.items()}
        template = [_Hole() if at in tensors else each for at, each in enumerate(inputs)]
        output, saved = _checked(name, forward(*_filled(template, list(detached.values()))))
        kept = [each._live() for each in leaves(Tensor, saved)]
        if scope.recording and any(each.requires_grad for each in (output, *kept)):
            raise GradientError(
                f"{name}: forward uses a tensor that needs a gradient but is not one of its inputs, so backward could "
                "not give it one; pass it as an input of its own, or detach it"
            )
        result = output.detach()
        if not (needs_gradient(list(tensors.values())) and output.dtype.is_float):
            return result

        # A saved intermediate counts as one more output, so that a second derivative can flow back through it.
        entries: list[Tensor | int] = []
        for number, each in enumerate(kept, 1):
            value, source = first_values.get(id(each), (None, each))
            as_output = 0 if each is output else number if each.dtype.is_float else each
            entries.append(source if each._value is value else as_output)
        if any(isinstance(each, int) and each for each in entries):
            entries += tensors.values()
        likes = {at: literal(0, each.dtype, each.device, each.shape) for at, each in tensors.items()}
        saved_template = map_leaves(Tensor, lambda _: _Hole(), saved)
        rule = _Rule(name, forward, backward, template, saved_template, len(kept), likes, scope.slots)
        join_tape(Derivative([result, *map(Tensor.detach, kept)], list(tensors.values()), rule, entries))
        return result

    return operation()(update_wrapper(call, forward, updated=()))


@dataclass(eq=False)
class _Rule:
    """The pullback of one call."""

    name: str
    forward: Callable[..., Any]
    backward: Callable[[Any, Tensor], Any]
    inputs: list[Any]  # this and `saved` have a `_Hole` for each tensor
    saved: Any
    saved_count: int
    likes: dict[int, Tensor]  # by position, zeros like each tensor input
    slots: Precision | None

    def __call__(self, cotangents: dict[int, Tensor], saved: list[Tensor], wanted: list[bool]) -> list[Tensor | None]:
        parts = []
        if 0 in cotangents:
            parts.append(self._call_backward(materialized(cotangents[0]), saved[: self.saved_count]))
        if through_saved := {number: each for number, each in cotangents.items() if number}:
            parts.append(self._differentiate_forward(through_saved, saved[self.saved_count :]))
        return [_total([each for each in shares if each is not None]) for shares in zip(*parts, strict=True)]

    def _call_backward(self, cotangent: Tensor, saved: list[Tensor]) -> list[Tensor | None]:
        if scope.trace is not None:  # a separately compiled backward pass must guard what `backward` reads
            scope.trace.outside.add(self.backward, self.name)
        with scope.set(slots=self.slots):
            gradients = self.backward(_filled(self.saved, saved), cotangent)
        if not isinstance(gradients, tuple | list) or len(gradients) != len(self.inputs):
            found = (
                f"{len(gradients)} values" if isinstance(gradients, tuple | list) else f"a {type(gradients).__name__}"
            )
            raise GradientError(
                f"{self.name}: backward returned {found}; return a tuple with a gradient or None for each of the "
                f"{len(self.inputs)} inputs, such as (grad,) for one"
            )
        results: list[Tensor | None] = []
        for at, like in self.likes.items():
            gradient = gradients[at] if like.dtype.is_float else None
            if gradient is not None:
                gradient = cast(gradient, like.dtype) if isinstance(gradient, Tensor) else gradient
                check_matches(f"{self.name}: backward, for input {at}", gradient, like)
                if scope.is_transposing and cotangent.requires_grad and not gradient.requires_grad:
                    raise GradientError(
                        f"jvp: the backward of {self.name} cannot be transposed, since its gradient for input {at} is "
                        "not computed from the cotangent by differentiable ops; for a zero gradient, return None"
                    )
            results.append(gradient)
        return results

    def _differentiate_forward(self, cotangents: dict[int, Tensor], inputs: list[Tensor]) -> list[Tensor | None]:
        """Run `forward` again, this time on the tape, to differentiate what it saved."""
        inputs = [tracked(each) if each.dtype.is_float else each for each in inputs]
        origins = [each._origin for each in inputs]
        with scope.set(slots=self.slots, recording=True, repeating=self.name):
            kept = leaves(Tensor, self.forward(*_filled(self.inputs, inputs))[1])
        seeds = [(origin, each) for number, each in cotangents.items() if (origin := kept[number - 1]._live()._origin)]
        found = pull_back(seeds, [origin for origin in origins if origin is not None])
        return [origin and found.get(origin) for origin in origins]


def _checked(name: str, result: Any) -> tuple[Tensor, Any]:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Tensor)):
        raise GradientError(f"{name}: forward must return a pair, one tensor and whatever backward needs (or None)")
    for other in other_leaves(Tensor, result[1]):
        if leaves(Tensor, getattr(other, "__dict__", None)):
            raise GradientError(f"{name}: forward saved tensors inside a {type(other).__name__}; use a tuple or a dict")
    return result[0]._live(), map_leaves(np.ndarray, np.copy, result[1])


def _filled(template: Any, tensors: Sequence[Tensor]) -> Any:
    remaining = iter(tensors)
    return map_leaves(_Hole, lambda _: next(remaining), template)


def _total(gradients: list[Tensor]) -> Tensor | None:
    return sum(gradients[1:], gradients[0]) if gradients else None
