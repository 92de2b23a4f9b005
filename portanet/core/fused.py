"""An op whose whole backward pass is one hand-written program."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from portanet.core.autodiff import pull_back
from portanet.core.dispatch import Op, needs_gradient
from portanet.core.interpreter import Derivative, join_tape, tracked
from portanet.core.scope import scope
from portanet.core.tensor import Tensor
from portanet.core.transfer import literal


class Fused:
    """`forward(*operands, **params)` returns `results` tensors, then any residuals for `backward` to use.

    `backward(*grads, *operands, *residuals, **params)` takes a cotangent for each result, and returns one for each
    operand, of which only the wanted ones are computed. An operand may be None. The operands and residuals are all
    that the tape keeps.

    A residual has no derivative, so `backward` serves first derivatives alone. For higher ones `forward` runs again
    on the tape, and is differentiated as any other code.
    """

    def __init__(
        self,
        forward: Callable[..., Sequence[Tensor]],
        backward: Callable[..., Sequence[Tensor | None]],
        results: int = 1,
    ) -> None:
        def forward_body(*given: Tensor, places: tuple[int | None, ...], **params: Any) -> Sequence[Tensor]:
            return forward(*_placed(given, places), **params)

        def backward_body(
            *given: Tensor, places: tuple[int | None, ...], wanted: tuple[bool, ...], **params: Any
        ) -> list[Tensor | None]:
            grads, kept = given[:results], given[results:]
            gradients = backward(*grads, *_placed(kept, places), *kept[len(wanted) :], **params)
            return [each for each, at in zip(gradients, places, strict=True) if at is not None and wanted[at]]

        name = forward.__name__.lstrip("_")
        self._on_tape, self._results = forward_body, results
        self._forward, self._backward = Op(forward_body, name), Op(backward_body, name)

    def __call__(self, *operands: Tensor | None, **params: Hashable) -> list[Tensor]:
        """The results, followed by the residuals."""
        given = [operand._live() for operand in operands if operand is not None]
        count = len(given)
        numbers = iter(range(count))
        params["places"] = tuple([None if operand is None else next(numbers) for operand in operands])
        made = self._forward.several(*given, **params)
        if not needs_gradient(given):
            return made
        results, residuals = made[: self._results], made[self._results :]
        zeros = [(result.dtype, result.device, result.shape) for result in results]

        def pullback(cotangents: dict[int, Tensor], saved: list[Tensor], wanted: list[bool]) -> list[Tensor | None]:
            if scope.recording:
                return self._differentiably(cotangents, saved[:count], wanted, params)
            grads = [cotangents[at] if at in cotangents else literal(0, *like) for at, like in enumerate(zeros)]
            found = iter(self._backward.several(*grads, *saved, wanted=tuple(wanted), **params))
            return [next(found) if is_wanted else None for is_wanted in wanted]

        join_tape(Derivative(results, given, pullback, [*given, *residuals]))
        return made

    def _differentiably(
        self, cotangents: dict[int, Tensor], operands: list[Tensor], wanted: list[bool], params: dict[str, Any]
    ) -> list[Tensor | None]:
        # An entry of its own for each operand stops the backward pass there, even if one operand came from another.
        given = [tracked(each) if is_wanted else each for each, is_wanted in zip(operands, wanted, strict=True)]
        ends = [each._origin if is_wanted else None for each, is_wanted in zip(given, wanted, strict=True)]
        again = self._on_tape(*given, **params)
        seeds = [(origin, cotangent) for at, cotangent in cotangents.items() if (origin := again[at]._origin)]
        found = pull_back(seeds, [end for end in ends if end])
        return [end and found.get(end) for end in ends]


def _placed(given: Sequence[Tensor], places: Sequence[int | None]) -> list[Tensor | None]:
    return [None if at is None else given[at] for at in places]
