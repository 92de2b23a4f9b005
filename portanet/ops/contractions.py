"""Sums of products over chosen axes, all by way of `matmul`."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from portanet.core.dispatch import Op
from portanet.core.tensor import Tensor
from portanet.dtypes import DType, DTypeLike
from portanet.errors import ArgumentError, ShapeError
from portanet.ops.operands import as_axes, as_axis, as_integer, common_shape, require, unify
from portanet.ops.operation import operation
from portanet.ops.pointwise import NUMBERS
from portanet.ops.primitives import broadcast, cast, order_of, permute, reshape, total
from portanet.ops.reductions import sum as add_up
from portanet.ops.views import diagonal, matrices, moveaxis


@operation(compute="operands")
def tensordot(x1: Tensor, x2: Tensor, /, *, axes: int | tuple[Sequence[int], Sequence[int]] = 2) -> Tensor:
    """Sums products over the last `axes` axes of x1 and the first of x2, or over two lists of axes."""
    dtype, (a, b) = unify("tensordot", x1, x2)
    require("tensordot", dtype, NUMBERS)
    if not isinstance(axes, Sequence):
        count = as_integer("tensordot", "axes", axes)
        if count < 0:
            raise ShapeError(f"tensordot: cannot sum over {count} axes; use zero or more")
        axes = tuple(range(-count, 0)), tuple(range(count))
    if len(axes) != 2:
        raise ShapeError(f"tensordot: axes is {axes}, and must be a count or two lists of axes")
    ours, theirs = as_axes("tensordot", axes[0], a.ndim), as_axes("tensordot", axes[1], b.ndim)
    summed = [a.shape[axis] for axis in ours]
    if summed != [b.shape[axis] for axis in theirs]:
        raise ShapeError(f"tensordot: the axes {ours} of {a.shape} and {theirs} of {b.shape} must have equal lengths")
    pairs = sorted(zip(ours, theirs, strict=True), key=lambda pair: order_of(a).index(pair[0]))  # which may save a copy
    ours, theirs = tuple([axis for axis, _ in pairs]), tuple([axis for _, axis in pairs])
    a, b = moveaxis(a, ours, range(-len(ours), 0)), moveaxis(b, theirs, range(len(theirs)))
    rows, columns = a.shape[: a.ndim - len(ours)], b.shape[len(ours) :]
    return reshape(reshape(a, (prod(rows), prod(summed))) @ reshape(b, (prod(summed), prod(columns))), rows + columns)


@operation(compute="operands")
def vecdot(x1: Tensor, x2: Tensor, /, *, axis: int = -1) -> Tensor:
    """Σ x1 · x2 along `axis`. The other axes broadcast."""
    dtype, (a, b) = unify("vecdot", x1, x2)
    require("vecdot", dtype, NUMBERS)
    a, b = (moveaxis(each, as_axis("vecdot", axis, each.ndim), -1) for each in (a, b))
    if a.shape[-1] != b.shape[-1]:
        raise ShapeError(f"vecdot: vectors of {a.shape[-1]} and {b.shape[-1]} elements must be equally long")
    common_shape("vecdot", a.shape, b.shape)
    return _vecdot(a, b, dtype=dtype)


@Op
def _vecdot(a: Tensor, b: Tensor, *, dtype: DType) -> Tensor:
    products = cast(a, dtype.arithmetic) * cast(b, dtype.arithmetic)
    return cast(total(products, axes=(products.ndim - 1,)), dtype)


@operation()
def outer(x1: Tensor, x2: Tensor, /) -> Tensor:
    """out[i, j] = x1[i] · x2[j], for two vectors."""
    dtype, (a, b) = unify("outer", x1, x2)
    require("outer", dtype, NUMBERS)
    if (a.ndim, b.ndim) != (1, 1):
        raise ShapeError(f"outer: the shapes {a.shape} and {b.shape} must be those of vectors; flatten them")
    return reshape(a, (a.size, 1)) * b


@operation()
def trace(x: Tensor, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Tensor:
    """Σᵢ x[..., i, i + offset], in `dtype` as for `sum`."""
    return add_up(diagonal(matrices("trace", x), offset=offset), axis=-1, dtype=dtype)


class _Labelled(NamedTuple):
    tensor: Tensor
    labels: str

    def arranged(self, labels: Sequence[str]) -> Tensor:
        return permute(self.tensor, axes=tuple(map(self.labels.index, labels)))


@operation(compute="operands")
def einsum(subscripts: str, /, *operands: Tensor) -> Tensor:
    """A sum of products in NumPy's notation, such as "bij,bjk->bik". Operands are multiplied from left to right."""
    if not isinstance(subscripts, str) or not operands:
        raise ArgumentError("einsum: pass a string such as 'ij,jk->ik', and then the tensors")
    dtype, tensors = unify("einsum", *operands)
    require("einsum", dtype, NUMBERS)
    return _einsum(*tensors, subscripts=subscripts.replace(" ", ""), dtype=dtype)


@Op
def _einsum(*operands: Tensor, subscripts: str, dtype: DType) -> Tensor:
    inputs, output = _parse(subscripts, operands)
    working = dtype if len(operands) == 2 else dtype.arithmetic  # so that half precision is rounded once
    terms = [_on_diagonals(cast(each, working), labels) for each, labels in zip(operands, inputs, strict=True)]
    lengths: dict[str, int] = {}
    for tensor, labels in terms:
        for label, length in zip(labels, tensor.shape, strict=True):
            if length != 1 and lengths.setdefault(label, length) != length:
                raise ShapeError(
                    f"einsum: in {subscripts!r} one label stands for lengths {lengths[label]} and {length}"
                )
    result, *others = (
        _Labelled(broadcast(tensor, tuple([lengths.get(label, 1) for label in labels])), labels)
        for tensor, labels in terms
    )
    while others:
        factor = others.pop(0)
        result = _multiply(result, factor, output + "".join(labels for _, labels in others))
    return cast(_summed_to(result, output).arranged(output), dtype)


def _parse(subscripts: str, operands: Sequence[Tensor]) -> tuple[list[str], str]:
    """Each operand's labels and the result's, with `...` spelled out in labels that no user can write."""
    given, arrow, wanted = subscripts.partition("->")
    terms = given.split(",")
    if len(terms) != len(operands) or not all(
        re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", t) for t in (*terms, wanted)
    ):
        raise ArgumentError(
            f"einsum: {subscripts!r} does not describe {len(operands)} tensors; write, say, 'ij,jk->ik'"
        )
    spare = [each.ndim - len(term.replace("...", "")) for term, each in zip(terms, operands, strict=True)]
    for term, operand, count in zip(terms, operands, spare, strict=True):
        if count < 0 or (count and "..." not in term):
            raise ShapeError(f"einsum: {term!r} does not label the axes of the shape {operand.shape}")
    unnamed = "".join(chr(0x100 + axis) for axis in range(max(spare)))
    inputs = [term.replace("...", unnamed[len(unnamed) - count :]) for term, count in zip(terms, spare, strict=True)]
    uses = Counter("".join(inputs))
    if not arrow:
        wanted = "..." + "".join(sorted(label for label in uses if uses[label] == 1 and label in string.ascii_letters))
    output = wanted.replace("...", unnamed)
    if len(set(output)) < len(output) or not set(unnamed) <= set(output) <= set(uses):
        raise ArgumentError(
            f"einsum: in {subscripts!r} the result must take `...` and distinct labels from the operands"
        )
    return inputs, output


def _on_diagonals(x: Tensor, labels: str) -> _Labelled:
    while repeated := next((label for label in labels if labels.count(label) > 1), None):
        pair = labels.index(repeated), labels.rindex(repeated)
        if x.shape[pair[0]] != x.shape[pair[1]]:
            raise ShapeError(f"einsum: the axes labelled {repeated!r} in the shape {x.shape} must be equally long")
        x = diagonal(moveaxis(x, pair, (-2, -1)))
        labels = "".join(label for at, label in enumerate(labels) if at not in pair) + repeated
    return _Labelled(x, labels)


def _summed_to(term: _Labelled, needed: str) -> _Labelled:
    axes = tuple([at for at, label in enumerate(term.labels) if label not in needed])
    kept = "".join(label for label in term.labels if label in needed)
    return _Labelled(total(cast(term.tensor, term.tensor.dtype.arithmetic), axes=axes), kept) if axes else term


def _multiply(left: _Labelled, right: _Labelled, needed: str) -> _Labelled:
    left, right = _summed_to(left, needed + right.labels), _summed_to(right, needed + left.labels)
    lengths = dict(zip(left.labels + right.labels, left.tensor.shape + right.tensor.shape, strict=True))
    batch = [label for label in left.labels if label in right.labels and label in needed]
    summed = [label for label in left.labels if label in right.labels and label not in needed]
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]

    def as_matrices(term: _Labelled, *groups: list[str]) -> Tensor:
        arranged = term.arranged([label for group in groups for label in group])
        return reshape(arranged, tuple([prod(lengths[label] for label in group) for group in groups]))

    product = as_matrices(left, batch, rows, summed) @ as_matrices(right, batch, summed, columns)
    labels = "".join(batch + rows + columns)
    return _Labelled(reshape(product, tuple([lengths[label] for label in labels])), labels)
