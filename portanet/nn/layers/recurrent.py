"""Recurrent layers."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, ClassVar

from portanet.core.dispatch import needs_gradient
from portanet.core.fused import Fused
from portanet.core.parameter import Parameter
from portanet.core.placement import DeviceLike
from portanet.core.tensor import Tensor
from portanet.dtypes import float64
from portanet.errors import ArgumentError, DTypeError, PortanetWarning, ShapeError
from portanet.layout import Shape
from portanet.nn import functional as F
from portanet.nn import init
from portanet.nn.functional.dropout import as_probability
from portanet.nn.functional.recurrent import gru_sequence, gru_step, lstm_sequence, lstm_step
from portanet.nn.module import Module
from portanet.ops.creation import zeros
from portanet.ops.joining import concat, stack
from portanet.ops.operands import as_integer, as_tensor, on_device_of, require
from portanet.ops.operation import operation
from portanet.ops.pointwise import FLOATS
from portanet.ops.primitives import cast
from portanet.ops.splitting import unstack
from portanet.ops.views import expand_dims, squeeze, swapaxes

__all__: list[str] = ["GRU", "LSTM", "GRUCell", "LSTMCell"]

_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


class _Recurrent(Module):
    """One or more cells, whose parameters' names differ by a suffix. A state is [h], or in an LSTM [h, c]."""

    _IS_LSTM: ClassVar[bool]

    def __init__(self, input_size: int, hidden_size: int, bias: bool, proj_size: int = 0) -> None:
        self.input_size = self._positive("input_size", input_size)
        self.hidden_size = self._positive("hidden_size", hidden_size)
        self.bias, self.proj_size = bias, proj_size

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters():
            init.uniform_(parameter, -bound, bound)

    def extra_repr(self) -> str:
        defaults = {
            "proj_size": 0, "num_layers": 1, "bias": True, "batch_first": False, "dropout": 0, "bidirectional": False
        }  # fmt: skip
        chosen = [
            f"{name}={vars(self)[name]}" for name, usual in defaults.items() if vars(self).get(name, usual) != usual
        ]
        return ", ".join([str(self.input_size), str(self.hidden_size), *chosen])

    def _positive(self, what: str, count: int) -> int:
        if as_integer(type(self).__name__, what, count) < 1:
            raise ArgumentError(f"{type(self).__name__}: {what} is {count}; use 1 or more")
        return count

    def _widths(self) -> Shape:
        return (self.proj_size or self.hidden_size, self.hidden_size)[: 1 + self._IS_LSTM]

    def _add_cell(self, suffix: str, input_size: int, device: DeviceLike | None) -> None:
        rows = (3 + self._IS_LSTM) * self.hidden_size
        shapes = [(rows, input_size), (rows, self._widths()[0]), (rows,), (rows,), (self.proj_size, self.hidden_size)]
        for name, shape, exists in zip(
            _WEIGHTS, shapes, (True, True, self.bias, self.bias, self.proj_size), strict=True
        ):
            setattr(self, name + suffix, Parameter(zeros(shape, device=device)) if exists else None)

    def _input(self, input: Tensor, *leading: str) -> Tensor:
        name = type(self).__name__
        x = as_tensor(name, input)
        require(name, x.dtype, FLOATS)
        if x.ndim - len(leading) not in (0, 1) or x.shape[-1] != self.input_size:
            raise ShapeError(
                f"{name}: the input has shape {x.shape}; pass ({', '.join(leading)}, {self.input_size}), "
                "or leave out the batch"
            )
        return x

    def _start(self, hx: Any, x: Tensor, leading: Shape) -> list[Tensor]:
        name, shapes = type(self).__name__, [(*leading, width) for width in self._widths()]
        if hx is None:
            return [zeros(shape, dtype=self.precision.compute, device=x.device) for shape in shapes]
        given = list(hx) if isinstance(hx, Sequence) else [hx]
        if len(given) != len(shapes) or isinstance(hx, Sequence) != self._IS_LSTM:
            expected = "a pair of tensors (h, c)" if self._IS_LSTM else "one tensor"
            raise DTypeError(f"{name}: the state must be {expected}, not this {type(hx).__name__}")
        state = [on_device_of(name, x, each, x.dtype) for each in given]
        for letter, each, shape in zip("hc", state, shapes, strict=False):
            if each.shape != shape:
                raise ShapeError(
                    f"{name}: the state {letter} has shape {each.shape}; with an input of {x.shape}, pass {shape}"
                )
        return state

    def _operands(self, suffix: str, x: Tensor, state: list[Tensor]) -> list[Any]:
        """The projected input, the hidden weight, a GRU's hidden bias or an LSTM's projection, and the state."""
        weight_ih, weight_hh, bias_ih, bias_hh, weight_hr = [getattr(self, name + suffix) for name in _WEIGHTS]
        projected = F.linear(x, weight_ih, bias_ih + bias_hh if self._IS_LSTM and self.bias else bias_ih)
        dtype = float64 if any(each.dtype is float64 for each in state) else projected.dtype
        operands = projected, weight_hh, weight_hr if self._IS_LSTM else bias_hh, *state
        return [None if each is None else cast(each, dtype) for each in operands]


@operation(compute="nothing")
def _lstm_cell(projected: Tensor, weight: Tensor, projection: None, h: Tensor, c: Tensor) -> list[Tensor]:
    return lstm_step(projected, weight, h, c)[:2]


@operation(compute="nothing")
def _gru_cell(*operands: Tensor | None) -> list[Tensor]:
    return gru_step(*operands)[:1]


@operation(compute="nothing")
def _recurrence(sequence: Fused, projected: Tensor, *operands: Tensor | None, is_reversed: bool) -> list[Tensor]:
    is_taped = needs_gradient([each._live() for each in (projected, *operands) if each is not None])
    return sequence(projected, *operands, steps=range(len(projected))[:: -1 if is_reversed else 1], is_taped=is_taped)


class _Cell(_Recurrent):
    def __init__(self, input_size: int, hidden_size: int, bias: bool = True, device: DeviceLike | None = None) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_cell("", input_size, device)
        self.reset_parameters()

    def _step(self, input: Tensor, hx: Any) -> list[Tensor]:
        x = self._input(input, "batch")
        state = self._start(hx, x, x.shape[:-1])
        cell = _lstm_cell if self._IS_LSTM else _gru_cell
        if x.ndim == 2:
            return cell(*self._operands("", x, state))
        state = cell(*self._operands("", expand_dims(x), [expand_dims(each) for each in state]))
        return [squeeze(each, 0) for each in state]


class LSTMCell(_Cell):
    """One step of an `LSTM`: from x (batch, input_size) and (h, c), each (batch, hidden_size), to the next (h, c)."""

    _IS_LSTM = True

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        h, c = self._step(input, hx)
        return h, c


class GRUCell(_Cell):
    """One step of a `GRU`: from x (batch, input_size) and h (batch, hidden_size) to the next h."""

    _IS_LSTM = False

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        return self._step(input, hx)[0]


class _Stack(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: DeviceLike | None = None,
    ) -> None:
        name = type(self).__name__
        super().__init__(input_size, hidden_size, bias, proj_size)
        self.num_layers, self.dropout = self._positive("num_layers", num_layers), as_probability(name, dropout)
        self.batch_first, self.bidirectional = batch_first, bidirectional
        if as_integer(name, "proj_size", proj_size) and not (self._IS_LSTM and 0 < proj_size < hidden_size):
            raise ArgumentError(f"{name}: proj_size is {proj_size}; use 0, or in an LSTM less than hidden_size")
        if dropout and num_layers == 1:
            warnings.warn(
                f"{name}: dropout acts between layers, so with num_layers=1 it does nothing", PortanetWarning, 2
            )
        for layer in range(num_layers):
            for suffix in self._suffixes(layer):
                self._add_cell(suffix, (1 + bidirectional) * self._widths()[0] if layer else input_size, device)
        self.reset_parameters()

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def _run_sequence(self, input: Tensor, hx: Any) -> list[Tensor]:
        """The last layer's outputs, then the last state."""
        x = self._input(input, *(("batch", "length") if self.batch_first else ("length", "batch")))
        is_batched = x.ndim == 3
        time_axis = int(self.batch_first and is_batched)
        if not x.shape[time_axis]:
            raise ShapeError(f"{type(self).__name__}: the input of shape {x.shape} has no time step; pass one or more")
        cells = self.num_layers * (1 + self.bidirectional)
        state = self._start(hx, x, (cells, x.shape[1 - time_axis]) if is_batched else (cells,))
        if is_batched:
            return self._layers(x, state, time_axis)
        x, *state = [expand_dims(each, 1) for each in (x, *state)]
        return [squeeze(each, 1) for each in self._layers(x, state, time_axis)]

    def _layers(self, x: Tensor, state: list[Tensor], time_axis: int) -> list[Tensor]:
        sequence = lstm_sequence if self._IS_LSTM else gru_sequence
        starts = zip(*[unstack(each, axis=0) for each in state], strict=True)
        ends = []
        for layer in range(self.num_layers):
            x = F.dropout(x, self.dropout, self.training) if layer else x
            directions = []
            for direction, suffix in enumerate(self._suffixes(layer)):
                projected, *operands = self._operands(suffix, x, list(next(starts)))
                projected = swapaxes(projected, 0, time_axis)
                outputs, *end = _recurrence(sequence, projected, *operands, is_reversed=direction == 1)
                directions.append(swapaxes(outputs, 0, time_axis))
                ends.append(end[: len(state)])
            x = concat(directions, axis=2) if self.bidirectional else directions[0]
        return [x, *[stack(each) for each in zip(*ends, strict=True)]]


class LSTM(_Stack):
    """Long short-term memory. With i, f, g, o the quarters of x·W_ihᵀ + b_ih + h·W_hhᵀ + b_hh, each step makes

        c = σ(f) · c + σ(i) · tanh(g),  h = σ(o) · tanh(c),  and with `proj_size`, h = h·W_hrᵀ.

    The input is (length, batch, input_size), or with `batch_first` (batch, length, input_size); the batch may be left
    out. The result is `(output, (h, c))`: the last layer's h at every step, with the directions side by side, and the
    last states, each (num_layers · directions, batch, size). `hx` is such a pair to start from, in place of zeros.
    `dropout` acts between layers. Parameters start uniform in ±1/√hidden_size.
    """

    _IS_LSTM = True

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        output, h, c = self._run_sequence(input, hx)
        return output, (h, c)


class GRU(_Stack):
    """Gated recurrent units. With a the thirds of x·W_ihᵀ + b_ih, and b those of h·W_hhᵀ + b_hh, each step makes

        r = σ(a₁ + b₁),  z = σ(a₂ + b₂),  h = (1 − z) · tanh(a₃ + r · b₃) + z · h.

    Shapes and options are `LSTM`'s, but the state is h alone, and there is no `proj_size`.
    """

    _IS_LSTM = False

    def forward(self, input: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        output, h = self._run_sequence(input, hx)
        return output, h
