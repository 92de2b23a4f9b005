"""Membership, and the ops whose shape depends on values. Those read one count from the device, and raise under jit."""

from typing import NamedTuple

from portanet.core.dispatch import Op
from portanet.core.tensor import Tensor, TensorLike
from portanet.core.transfer import literal, needs_values
from portanet.dtypes import bool_, int64
from portanet.errors import ArgumentError, ShapeError
from portanet.layout import with_length
from portanet.ops.arithmetic import minimum
from portanet.ops.gathering import as_indices, gather, put_at, take_checked
from portanet.ops.joining import join
from portanet.ops.operands import as_axis, as_integer, as_tensor, unify
from portanet.ops.operation import operation
from portanet.ops.primitives import broadcast, cast, copy, part, positions, reshape, zero
from portanet.ops.scans import running_sum
from portanet.ops.sorting import count_before, first_in_order, sorting_order
from portanet.ops.views import expand_dims, fitted


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


_FIXED_SHAPE = "call it outside the function, or keep the shape fixed with pn.where"


def _expand(running_counts: Tensor, length: int) -> Tensor:
    """Each position as many times as its count, given the counts' running sum, which ends at `length`."""
    return count_before(running_counts, positions(length, running_counts.device), with_equals=True)


def _positions_of(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Stream compaction: where a vector is true. Also, how often it is true before each position and the end."""
    ranks = running_sum(mask, axis=0, dtype=int64, include_initial=True)
    count = int(ranks[-1])
    if count * mask.size.bit_length() < mask.size:  # a binary search for each is then less work than a scatter of all
        return _expand(part(ranks, 0, slice(1, None)), count), ranks
    return part(_last_of_each_rank(part(ranks, 0, slice(-1)), count=count + 1), 0, slice(count)), ranks


@Op
def _last_of_each_rank(ranks: Tensor, *, count: int) -> Tensor:
    return put_at(zero(ranks, (count,)), ranks, positions(ranks.size, ranks.device), axis=0)


@operation()
def nonzero(x: Tensor, /) -> tuple[Tensor, ...]:
    """For each axis, the `int64` positions along it of the elements that are not zero, in row-major order."""
    return nonzero_for("nonzero", as_tensor("nonzero", x))


def nonzero_for(name: str, x: Tensor) -> tuple[Tensor, ...]:
    needs_values(name, x, _FIXED_SHAPE)
    if not x.ndim:
        raise ShapeError(f"{name}: a 0-d tensor has no positions; reshape it to (1,)")
    flat, _ = _positions_of(reshape(cast(x, bool_), (x.size,)))
    coordinates = []
    for length in x.shape[:0:-1]:
        flat, coordinate = flat // max(length, 1), flat % max(length, 1)
        coordinates.append(coordinate)
    return flat, *reversed(coordinates)


@operation()
def repeat(x: Tensor, repeats: int | Tensor, /, *, axis: int | None = None) -> Tensor:
    """Each element along `axis` several times over: `repeats` times, or `repeats[i]`. With no axis, flattened."""
    x = as_tensor("repeat", x)
    x = reshape(x, (x.size,)) if axis is None else x
    axis = as_axis("repeat", axis or 0, x.ndim)
    if not hasattr(repeats, "__len__"):
        times = as_integer("repeat", "repeats", repeats)
        if times < 0:
            raise ArgumentError(f"repeat: cannot repeat {times} times; use zero or more")
        copies = broadcast(expand_dims(x, axis + 1), with_length(x.shape, axis, x.shape[axis], times))
        return reshape(copies, with_length(x.shape, axis, x.shape[axis] * times))
    counts = cast(as_indices("repeat", x, repeats), int64)  # type: ignore[arg-type]
    needs_values("repeat with a tensor of counts", counts, "call it outside the function, or pass one integer")
    counts = broadcast(counts, fitted("repeat", counts, (x.shape[axis],)))
    if counts.size and (fewest := int(counts.min())) < 0:
        raise ArgumentError(f"repeat: cannot repeat {fewest} times; use zero or more")
    running_counts = running_sum(counts, axis=0)
    return take_checked(x, _expand(running_counts, int(running_counts[-1]) if counts.size else 0), axis=axis)


class _EqualRuns:
    """The runs of equal elements in a sorted tensor. Each NaN is a run of its own, and −0 is 0."""

    def __init__(self, name: str, x: Tensor) -> None:
        x = as_tensor(name, x)
        needs_values(name, x, _FIXED_SHAPE)
        flat = reshape(x, (x.size,))
        ordered, self._order = first_in_order(flat.detach(), axis=0, count=x.size, descending=False)
        self._starts, ranks = _positions_of(_starts_a_run(ordered))
        self._shape, self._runs_so_far = x.shape, part(ranks, 0, slice(1, None))
        self.indices = gather(self._order, self._starts, axis=0)
        self.values = gather(flat, self.indices, axis=0)

    def inverse_indices(self) -> Tensor:
        return reshape(put_at(zero(self._order), self._order, self._runs_so_far - 1, axis=0), self._shape)

    def counts(self) -> Tensor:
        bounds = join([self._starts, literal(self._order.size, int64, self._order.device, (1,))], 0)
        return part(bounds, 0, slice(1, None)) - self._starts


@Op
def _starts_a_run(ordered: Tensor) -> Tensor:
    first = literal(True, bool_, ordered.device, (min(ordered.size, 1),))
    return join([first, part(ordered, 0, slice(1, None)) != part(ordered, 0, slice(-1))], 0)


@operation()
def unique_values(x: Tensor, /) -> Tensor:
    """The distinct elements in order. No NaN equals another."""
    return _EqualRuns("unique_values", x).values


@operation()
def unique_counts(x: Tensor, /) -> UniqueCounts:
    """The distinct `values` in order, and their `counts`."""
    runs = _EqualRuns("unique_counts", x)
    return UniqueCounts(runs.values, runs.counts())


@operation()
def unique_inverse(x: Tensor, /) -> UniqueInverse:
    """The distinct `values` in order, and the `inverse_indices` that pick `x` from them."""
    runs = _EqualRuns("unique_inverse", x)
    return UniqueInverse(runs.values, runs.inverse_indices())


@operation()
def unique_all(x: Tensor, /) -> UniqueAll:
    """The distinct `values` in order, their first `indices` in the flattened `x`, `inverse_indices` and `counts`."""
    runs = _EqualRuns("unique_all", x)
    return UniqueAll(runs.values, runs.indices, runs.inverse_indices(), runs.counts())


@operation()
def isin(x1: TensorLike, x2: TensorLike, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` equals some element of `x2`, or with `invert`, none."""
    dtype, (x, members) = unify("isin", x1, x2)
    return _isin(cast(x.detach(), dtype), cast(members.detach(), dtype), invert=bool(invert))


@Op
def _isin(x: Tensor, members: Tensor, *, invert: bool) -> Tensor:
    if not members.size:
        return copy(literal(invert, bool_, x.device, x.shape))
    flat, members = reshape(x, (x.size,)), reshape(members, (members.size,))
    ordered = gather(members, sorting_order(members, axis=0, descending=False), axis=0)
    nearest = gather(ordered, minimum(count_before(ordered, flat, with_equals=False), members.size - 1), axis=0)
    return reshape(nearest != flat if invert else nearest == flat, x.shape)
