"""Ops that take a tensor apart. They copy nothing."""

from collections.abc import Sequence
from itertools import pairwise

from portanet.core.dispatch import needs_gradient
from portanet.core.interpreter import Derivative, join_tape
from portanet.core.tape import RetainedEntry
from portanet.core.tensor import Tensor
from portanet.errors import ShapeError
from portanet.ops.joining import join
from portanet.ops.operands import as_axis, as_integers, as_tensor, is_several
from portanet.ops.operation import operation
from portanet.ops.primitives import order_of, part, zero
from portanet.ops.views import squeeze


@operation()
def unstack(x: Tensor, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices of `x` along `axis`, each without that axis."""
    x = as_tensor("unstack", x)
    axis = as_axis("unstack", axis, x.ndim)
    return tuple(
        [squeeze(piece, axis) for piece in _pieces(x, axis, [slice(at, at + 1) for at in range(x.shape[axis])])]
    )


@operation()
def split(x: Tensor, sections_or_indices: int | Sequence[int], /, axis: int = 0) -> tuple[Tensor, ...]:
    """`x` cut along `axis` into that many equal pieces, or before each of those indices, as NumPy's `split`."""
    x = as_tensor("split", x)
    axis = as_axis("split", axis, x.ndim)
    cuts, length = as_integers("split", "a count or an index", sections_or_indices), x.shape[axis]
    if not is_several(sections_or_indices):
        (count,) = cuts
        if count <= 0 or length % count:
            raise ShapeError(f"split: {length} elements do not make {count} equal pieces; list the indices to cut at")
        cuts = tuple([piece * length // count for piece in range(1, count)])
    return _pieces(x, axis, [slice(*ends) for ends in pairwise((0, *cuts, length))])


def _pieces(x: Tensor, axis: int, cuts: Sequence[slice]) -> tuple[Tensor, ...]:
    """Pieces that tile `x` share a tape entry, which concatenates their cotangents. n entries would cost n²."""
    x = x._live()
    lengths = [len(range(x.shape[axis])[cut]) for cut in cuts]
    if not needs_gradient([x]) or sum(lengths) != x.shape[axis]:  # NumPy lets indices that go back make pieces overlap
        return tuple([part(x, axis, cut) for cut in cuts])
    values, order = x.detach(), order_of(x)
    pieces = tuple([part(values, axis, cut) for cut in cuts])
    shapes = [piece.shape for piece in pieces]

    def pullback(cotangents: dict[int, Tensor], saved: list[Tensor], wanted: list[bool]) -> list[Tensor]:
        like = next(iter(cotangents.values()))
        grads = [cotangents[at] if at in cotangents else zero(like, shape) for at, shape in enumerate(shapes)]
        return [join(grads, axis, order)]

    join_tape(Derivative(pieces, [x], pullback, kind=RetainedEntry))
    return pieces
