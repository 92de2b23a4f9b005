"""Takes a tensor apart when all the slices are headed for one backward pass."""

from portanet.core.dispatch import needs_gradient
from portanet.core.tape import Entry, Origin
from portanet.core.tensor import Tensor
from portanet.ops.gathering import with_length
from portanet.ops.joining import stack
from portanet.ops.primitives import zero
from portanet.ops.views import unstack


def unstack_jointly(x: Tensor, axis: int) -> tuple[Tensor, ...]:
    """As `unstack`, with one tape entry, which writes each slice's cotangent into its place.

    There, each cotangent is padded to the whole shape, so n slices cost n².
    """
    x = x._live()
    slices = unstack(x.detach(), axis=axis)
    if needs_gradient([x]):
        count, shape = len(slices), with_length(x.shape, axis)

        def pullback(cotangents: dict[int, Tensor], saved: list[Tensor], wanted: list[bool]) -> list[Tensor]:
            nothing = zero(next(iter(cotangents.values())), shape)
            return [stack([cotangents.get(at, nothing) for at in range(count)], axis=axis)]

        entry = Entry(pullback, [x._origin])
        for at, each in enumerate(slices):
            each._origin = Origin(entry, at)
    return slices
