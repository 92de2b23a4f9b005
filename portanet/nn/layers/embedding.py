"""A table of vectors as a layer."""

from typing import Self

from portanet.core.autodiff import no_grad
from portanet.core.parameter import Parameter
from portanet.core.placement import DeviceLike
from portanet.core.scope import scope
from portanet.core.tensor import Tensor
from portanet.errors import ShapeError
from portanet.nn import functional as F
from portanet.nn import init
from portanet.nn.functional.embedding import padding_row, refuse_options
from portanet.nn.module import Module
from portanet.ops.indexing import set_item
from portanet.ops.operands import as_tensor

__all__ = ["Embedding"]


class Embedding(Module):
    """weight[x], from integers (...) to (..., embedding_dim). See `functional.embedding`.

    The weight is (num_embeddings, embedding_dim), and starts standard normal. Row `padding_idx` starts at zero, and
    gets no gradient.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        *,
        device: DeviceLike | None = None,
        _weight: Tensor | None = None,
    ) -> None:
        refuse_options("Embedding", max_norm, scale_grad_by_freq, sparse)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        shape, dtype = (num_embeddings, embedding_dim), self.precision.param  # a table can be most of a model
        self.weight = Parameter(init.blank(shape, dtype, device) if _weight is None else _weight)
        self.padding_idx = padding_row("Embedding", padding_idx, num_embeddings)
        if _weight is None:
            self.reset_parameters()

    @classmethod
    def from_pretrained(cls, embeddings: Tensor, freeze: bool = True, padding_idx: int | None = None) -> Self:
        """A layer with a copy of this (rows, width) table, which is trained only if `freeze` is false."""
        table = as_tensor("Embedding.from_pretrained", embeddings)
        if table.ndim != 2:
            raise ShapeError(f"Embedding.from_pretrained: the shape {table.shape} is no table; pass (rows, width)")
        return cls(table.shape[0], table.shape[1], padding_idx, _weight=table).requires_grad_(not freeze)

    def reset_parameters(self) -> None:
        init.normal_(self.weight)
        self._clear_padding_row()

    def _clear_padding_row(self) -> None:
        if self.padding_idx is not None and scope.draws_weights:  # a table that was not drawn is all zeros
            with no_grad():
                set_item(self.weight, self.padding_idx, 0, may_skip=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.embedding(x, self.weight, self.padding_idx)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}"
