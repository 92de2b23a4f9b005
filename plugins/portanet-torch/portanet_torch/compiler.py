"""The backend for `torch.compile`.

AOTAutograd gives graphs of ATen ops for the forward and the backward pass. Each is run once on the device under
`pn.jit`, where the same table that serves eager code turns it into one portanet program.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule, Node

import portanet as pn
from portanet_torch import deferral
from portanet_torch.device import on_engine
from portanet_torch.dtypes import TORCH_DTYPES
from portanet_torch.memory import Memory, tracing
from portanet_torch.strides import Layout, covers, dense_strides, order_of
from portanet_torch.tensors import DEVICE, layout_of, memory_of, read, storage_for, view_of, wrap

aten = torch.ops.aten


def backend(graph: GraphModule, examples: Sequence[Any], **settings: Any) -> Any:
    if settings:
        raise ValueError(f"the portanet backend takes no {', '.join(settings)}; leave that out of torch.compile")
    return aot_autograd(fw_compiler=_CompiledGraph, bw_compiler=_CompiledGraph)(graph, examples)


class _Input(NamedTuple):
    """How a tensor's value becomes a PyTorch tensor again. It has no size in it, so that `jit` sees only sizes change."""

    order: tuple[int, ...]


class _Size(NamedTuple):
    """A number that is the length of an input's axis."""

    input: int
    axis: int


class _Output(NamedTuple):
    storage: int
    layout: Layout
    dtype: torch.dtype


class _CompiledGraph:
    _boxed_call = True  # its arguments come in a list, which it clears so that they can be freed

    def __init__(self, graph: GraphModule, examples: Sequence[Any]) -> None:
        for node in graph.graph.nodes:  # PyTorch guessed this device's strides, so a view may have to be a copy
            if node.target in (aten.view.default, aten._unsafe_view.default):
                node.target = aten.reshape.default
        graph.recompile()
        placeholders = graph.graph.find_nodes(op="placeholder")
        self._graph, self._sizes = graph, _sizes_among([each.meta.get("val") for each in placeholders])
        self._reads_storage = any("as_strided" in str(node.target) for node in graph.graph.nodes)
        self._is_fusable = True
        # A method of an object that jit cannot look into: nothing but the arguments decides what the graph does.
        self._compiled = pn.jit(_Opaque(self._trace))

    def __call__(self, args: list[Any]) -> Any:
        given = args.copy()
        args.clear()
        tensors = [each for each in given if isinstance(each, torch.Tensor)]
        if self._is_fusable and all(each.device == DEVICE for each in tensors) and self._fits(tensors):
            try:
                return self._run(given, tensors)
            except pn.errors.TraceError as error:
                self._is_fusable, reason = False, str(error).partition(";")[0]
        elif self._is_fusable and any(each.device == DEVICE for each in tensors):
            reason = "it takes a tensor that is on the CPU, or reads beyond a view"
        else:
            return self._graph(*given)
        warnings.warn(f"a compiled graph runs op by op: {reason}", pn.PortanetWarning, stacklevel=2)
        return self._graph(*given)

    def _fits(self, tensors: Sequence[torch.Tensor]) -> bool:
        """A trace sees each input's elements, but not the rest of its storage."""
        return not self._reads_storage or all(covers(layout_of(x), memory_of(x).nbytes // x.itemsize) for x in tensors)

    def _run(self, given: list[Any], tensors: Sequence[torch.Tensor]) -> list[Any]:
        forms = [
            _Input(_order(each.shape, each.stride())) if isinstance(each, torch.Tensor) else self._sizes.get(at, each)
            for at, each in enumerate(given)
        ]
        deferral.flush()
        with on_engine():
            values, (kinds, outputs) = self._compiled(list(map(read, tensors)), _Constant(tuple(forms)))
        storages = [storage_for(Memory(*kind, value and value.copy())) if False else storage_for(Memory(*kind, None if value is None else value.copy())) for kind, value in zip(kinds, values, strict=True)]
        return [view_of(storages[x.storage], x.layout, x.dtype) if type(x) is _Output else x for x in outputs]

    def _trace(self, values: list[pn.Tensor], forms: "_Constant") -> Any:
        remaining = iter(values)
        with tracing():
            args = [_wrapped(next(remaining), each.order) if type(each) is _Input else each for each in forms.value]
            args = [args[each.input].shape[each.axis] if type(each) is _Size else each for each in args]
            made = self._graph(*args)
        memories: dict[Memory, int] = {}
        if any(isinstance(x, torch.Tensor) and x.is_cpu for x in made):
            raise pn.errors.TraceError("it returns a tensor that is on the CPU")
        outputs = [
            _Output(memories.setdefault(memory_of(x), len(memories)), layout_of(x), x.dtype)
            if isinstance(x, torch.Tensor)
            else x
            for x in made
        ]
        kinds = [(each.nbytes, each.dtype, each.layout) for each in memories]
        return [each.value for each in memories], _Constant((kinds, outputs))
