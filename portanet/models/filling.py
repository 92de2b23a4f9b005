"""Fills a model from a file's tensors, a few megabytes at a time, so that there is never a second copy of it."""

from collections.abc import Callable, Iterator, Mapping
from math import prod
from typing import Any, NamedTuple

import portanet as pn
from portanet import nn
from portanet.errors import FileFormatError
from portanet.nn import quantization

_ELEMENTS_AT_A_TIME = 1 << 22


class StoredWeight(NamedTuple):
    """A tensor that is still in its file, in the shape and the order that the model wants."""

    key: str
    """Its name in the file."""
    shape: tuple[int, ...]
    read: Callable[[Any], Any]
    """Gives the values of a slice of its rows, or with `...` of all, as an array or a tensor."""
    format: str | None = None
    read_blocks: Callable[[], pn.Tensor] | None = None
    """For a matrix that is to stay in the `format` that it is stored in."""


def fill(model: nn.Module, weights: Mapping[str, StoredWeight], quantize: str | None) -> None:
    """Write into the tensors that the model has, which keeps each one's dtype and its order in memory.

    A matrix that is stored in blocks, or is to be quantized, is replaced instead. Under `skip_init` it has no memory.
    """
    targets = model._state()
    _require_fit(targets, weights)
    users = {id(weight): layers for weight, layers in quantization.quantizable(model)}
    model.requires_grad_(False)  # a write to a parameter that is being trained is guarded, and so makes a copy
    for name, stored in weights.items():
        target, layers = targets[name], users.get(id(targets[name]))
        if layers and stored.read_blocks and stored.format and quantize in (None, stored.format):
            quantization.install(layers, stored.read_blocks(), stored.format)
        elif layers and quantize:
            pieces = (pn.asarray(stored.read(rows), device=target.device) for rows in row_spans(stored.shape))
            blocks = [quantization.encoded_rows(stored.key, piece, quantize) for piece in pieces]
            quantization.install(layers, pn.concat(blocks) if len(blocks) > 1 else blocks[0], quantize)
        else:
            for rows in row_spans(stored.shape):
                target[rows] = pn.asarray(stored.read(rows), dtype=target.dtype, device=target.device)
    model.requires_grad_(True)


def row_spans(shape: tuple[int, ...]) -> Iterator[Any]:
    """Slices of a few million elements that cover a tensor's rows, or `...` if one would."""
    step, length = max(1, _ELEMENTS_AT_A_TIME // max(1, prod(shape[1:]))), shape[0] if shape else 1
    for start in range(0, length, step):
        yield slice(start, min(start + step, length)) if length > step else ...


def _require_fit(targets: Mapping[str, pn.Tensor], weights: Mapping[str, StoredWeight]) -> None:
    problems = [f"{name} is missing" for name in targets if name not in weights and "num_batches_tracked" not in name]
    for name, stored in weights.items():
        if name not in targets:
            problems.append(f"{stored.key} is not in the model")
        elif stored.shape != targets[name].shape:
            problems.append(f"{stored.key} has shape {stored.shape}, not {targets[name].shape}")
    if problems:
        more = f" and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise FileFormatError(f"its weights do not fit its config: {'; '.join(problems[:3])}{more}")
