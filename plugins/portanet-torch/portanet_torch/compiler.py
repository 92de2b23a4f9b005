"""The backend for `torch.compile`.

AOTAutograd gives graphs of ATen ops for the forward and the backward pass. Each is run once on the device under
`pn.jit`, where the same table that serves eager code turns it into one portanet program.
"""

import operator
import threading
import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

import portanet as pn
from portanet_torch.device import chosen, on_engine
from portanet_torch.memory import Memory, tracing
from portanet_torch.ops.convolution import arrange_filters
from portanet_torch.strides import Layout, dense_strides, order_of, repeats
from portanet_torch.tensors import DEVICE, fills_its_storage, layout_of, memory_of, read, storage_for, view_of, wrap

aten = torch.ops.aten


def backend(graph: GraphModule, examples: Sequence[Any], **settings: Any) -> Any:
    if settings:
        raise ValueError(f"the portanet backend takes no {' or '.join(settings)}; leave that out of torch.compile")
    return aot_autograd(fw_compiler=_CompiledGraph, bw_compiler=_CompiledGraph, partition_fn=_partition)(
        graph, examples
    )


def _partition(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """A checkpoint keeps what it drew, since PyTorch can replay only the generators of its own devices."""
    for node in filter(_is_random, joint.graph.nodes):
        for each in node, *[user for user in node.users if user.target is operator.getitem]:
            if "recompute" in each.meta:
                each.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return default_partition(joint, *args, **kwargs)


def _is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _is_on_host(node: Any) -> bool:
    return any(torch.is_tensor(x) and x.device != DEVICE for x in tree_leaves(getattr(node, "meta", {}).get("val")))


def _obstacle(graph: Graph) -> str | None:
    """What a trace would do only once, or could not do."""
    for node in graph.nodes:
        if getattr(node.target, "namespace", "aten") not in ("aten", "prims", "portanet"):
            return f"it calls {node.target}"
        if _is_random(node) and _is_on_host(node):
            return "it draws random numbers on the CPU"
        if node.op == "output" and any(map(_is_on_host, node.args[0])):
            return "it returns a tensor that is on the CPU"
        if node.op == "placeholder" and _is_on_host(node) and not _can_upload(node.meta["val"]):
            return "it takes a tensor that is on the CPU"
    return None


def _can_upload(x: torch.Tensor) -> bool:
    """A 0-d tensor on the CPU means the same on the device. That is how PyTorch passes a float that changes."""
    return x.is_cpu and not x.ndim and (x.dtype is not torch.float64 or chosen().info.float64)


class _Tensor(NamedTuple):
    order: tuple[int, ...]
    """Of its axes in its storage."""


class _Count(NamedTuple):
    """A number, given as the length of a tensor that has no buffer. `jit` shares kernels only if just sizes change."""


class _View(NamedTuple):
    storage: int
    layout: Layout
    dtype: torch.dtype


class _Sealed:
    """What `jit` passes along without looking through it at each call."""

    def __init__(self, content: Any) -> None:
        self.content = content


_sealed = lru_cache(maxsize=256)(_Sealed)


class _CompiledGraph:
    def __init__(self, graph: GraphModule, examples: Sequence[Any]) -> None:
        for node in graph.graph.nodes:  # the trace's strides are not always those that PyTorch assumed
            if node.target in (aten.view.default, aten._unsafe_view.default):
                node.target = aten.reshape.default
        graph.recompile()
        self._graph, self._obstacle = graph, _obstacle(graph.graph)
        self._is_fusable = any(
            torch.is_tensor(x) and x.device == DEVICE
            for x in tree_leaves([node.meta.get("val") for node in graph.graph.nodes])
        )
        self._boxed_call = True  # its arguments come in a list, which it clears so that they can be freed
        self._reads_storage = any("as_strided" in str(node.target) for node in graph.graph.nodes)
        filters = {node.args[1] for node in graph.graph.find_nodes(op="call_function", target=aten.convolution.default)}
        self._filters = [at for at, node in enumerate(graph.graph.find_nodes(op="placeholder")) if node in filters]
        # A fused op returns only tensors, so each thread leaves the rest of its results here for `jit` to keep.
        described: dict[int, _Sealed] = {}
        fused = pn.fuse(lambda *values, forms: self._trace(values, forms.content, described))
        is_dynamic = any(isinstance(each, torch.SymInt) for each in examples)
        self._compiled = pn.jit(
            lambda values, forms: (fused(*values, forms=forms), described.pop(threading.get_ident())),
            specialize=False if is_dynamic else None,
        )

    def __call__(self, args: list[Any]) -> Any:
        given = args.copy()
        args.clear()
        if self._is_fusable:
            try:
                self._check(given)
                return self._run([each.to(DEVICE) if torch.is_tensor(each) else each for each in given])
            except pn.errors.TraceError as error:
                self._is_fusable, reason = False, str(error).partition(";")[0]
                warnings.warn(f"a compiled graph will run op by op: {reason}", pn.PortanetWarning, stacklevel=2)
        return self._graph(*given)

    def _check(self, given: list[Any]) -> None:
        if self._obstacle:
            raise pn.errors.TraceError(self._obstacle)
        for x in given if self._reads_storage else ():
            if torch.is_tensor(x) and not x.is_cpu and not fills_its_storage(x):
                raise pn.errors.TraceError("it calls as_strided, and takes only a part of a storage")

    def _run(self, given: list[Any]) -> list[Any]:
        values, forms = [], list[Any]()
        for at in self._filters:
            arrange_filters(given[at])
        with on_engine():
            for each in given:
                if isinstance(each, torch.Tensor):
                    values.append(read(each).copy())  # or `jit` would note which of them are one tensor
                    forms.append(
                        _Tensor(tuple(range(each.ndim)) if repeats(layout_of(each)) else order_of(each.stride()))
                    )
                elif type(each) is int and each >= 0:
                    values.append(pn.broadcast_to(_nothing(), (each,)))
                    forms.append(_Count())
                else:
                    forms.append(each)
            made, described = self._compiled(values, _sealed(tuple(forms)))
        kinds, outputs = described.content
        storages = [
            storage_for(Memory(nbytes, dtype, layout, value.copy()))
            for (nbytes, dtype, layout), value in zip(kinds, made, strict=True)
        ]
        return [view_of(storages[x.storage], x.layout, x.dtype) if type(x) is _View else x for x in outputs]

    def _trace(
        self, values: Sequence[pn.Tensor], forms: Sequence[Any], described: dict[int, _Sealed]
    ) -> list[pn.Tensor]:
        """The values of the results' storages. What `described` gains makes the results out of them."""
        remaining, memories = iter(values), dict[Memory, int]()

        def argument(form: Any) -> Any:
            if type(form) is _Tensor:
                value = next(remaining)
                return wrap(value, (value.shape, dense_strides(value.shape, form.order), 0))
            return len(next(remaining)) if type(form) is _Count else form

        def output(x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return x
            return _View(memories.setdefault(memory_of(x), len(memories)), layout_of(x), x.dtype)

        with tracing():
            outputs = list(map(output, self._graph(*map(argument, forms))))
            kinds = [(each.nbytes, each.dtype, each.layout) for each in memories]
            described[threading.get_ident()] = _Sealed((kinds, outputs))
            return [each.read(each.layout, each.dtype) for each in memories]


@lru_cache(maxsize=1)
def _nothing() -> pn.Tensor:
    return pn.asarray(False)
