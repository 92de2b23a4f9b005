"""Looking up rows of a table."""

from portanet.core.dispatch import Op
from portanet.core.parameter import Parameter
from portanet.core.scope import scope
from portanet.core.tensor import Tensor
from portanet.errors import ArgumentError, ShapeError
from portanet.nn.quantized_weight import QuantizedWeight
from portanet.ops.gathering import as_indices, one_of, take_checked
from portanet.ops.logic import where
from portanet.ops.operands import as_integer, as_tensor
from portanet.ops.operation import operation
from portanet.ops.primitives import reshape

__all__ = ["embedding"]


def padding_row(name: str, padding_idx: int | None, rows: int) -> int | None:
    """`padding_idx` counted from the front."""
    if padding_idx is None:
        return None
    row = as_integer(name, "padding_idx", padding_idx)
    if not -rows <= row < rows:
        raise ArgumentError(f"{name}: padding_idx={row} is not one of the {rows} rows; use {-rows} to {rows - 1}")
    return row % rows


def refuse_options(name: str, max_norm: float | None, scale_grad_by_freq: bool, sparse: bool) -> None:
    asked = {"max_norm": max_norm is not None, "scale_grad_by_freq": scale_grad_by_freq, "sparse": sparse}
    for option, is_asked in asked.items():
        if is_asked:
            raise ArgumentError(f"{name}: {option} is not supported; leave it out")


@operation(compute="nothing")
def embedding(
    input: Tensor,
    weight: Tensor | QuantizedWeight,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """weight[input]: integers (...) and a table (rows, width) give (..., width). Row `padding_idx` gets no gradient.

    An index outside 0 to rows − 1 is an `IndexError`. `max_norm` with its `norm_type`, `scale_grad_by_freq` and
    `sparse` are not supported.
    """
    refuse_options("embedding", max_norm, scale_grad_by_freq, sparse)
    if isinstance(weight, QuantizedWeight):
        indices = _row_numbers(as_indices("embedding", weight.blocks, input), rows=weight.shape[0])
        return weight._rows(indices, (scope.slots or weight.precision).compute)
    table = as_tensor("embedding", weight)
    if table.ndim != 2:
        raise ShapeError(f"embedding: a weight of shape {table.shape} is no table; pass one of (rows, width)")
    padding = padding_row("embedding", padding_idx, table.shape[0])
    rows = _embedding(table, as_indices("embedding", table, input), padding=padding)
    return _in_compute_dtype(rows) if isinstance(table, Parameter) else rows


@operation(compute="operands")
def _in_compute_dtype(rows: Tensor) -> Tensor:
    """The same as reading the table in that dtype, without converting the rows that are not used."""
    return rows


def _row_numbers(indices: Tensor, *, rows: int) -> Tensor:
    return one_of(indices, count=rows, things="rows", subject="embedding: the index")


@Op
def _embedding(table: Tensor, indices: Tensor, *, padding: int | None) -> Tensor:
    safe = _row_numbers(indices, rows=table.shape[0])
    rows = take_checked(table, safe, axis=0)
    return rows if padding is None else where(reshape(safe == padding, (*safe.shape, 1)), rows.detach(), rows)
