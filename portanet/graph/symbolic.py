"""Graphs that are built first and fed later. They run through the same ops, rules and compiler as any other code."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, overload

from numpy.typing import NDArray

from portanet.core.placement import DeviceLike, as_device
from portanet.core.scope import scope
from portanet.core.symbol import Symbol
from portanet.core.tensor import Tensor
from portanet.errors import ArgumentError, DTypeError
from portanet.graph.jit import jit
from portanet.graph.linearization import derivatives, variable
from portanet.graph.trees import leaves, map_leaves
from portanet.lru import LruCache
from portanet.ops.creation import asarray
from portanet.ops.primitives import copy


def var(name: str) -> Tensor:
    """A variable. Every op accepts it and returns another node; none has a shape or a dtype until it is fed."""
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"var: a variable needs a name, and {name!r} is not one")
    return Symbol(None, name=name)


@overload
def gradient(y: Tensor, xs: Tensor) -> Tensor: ...
@overload
def gradient(y: Tensor, xs: Sequence[Tensor]) -> list[Tensor]: ...
def gradient(y: Tensor, xs: Tensor | Sequence[Tensor]) -> Tensor | list[Tensor]:
    """Nodes for the gradient of sum(y) with respect to each of `xs`, which may be any nodes, or parameters.

    Where `y` does not depend on one, its gradient is zeros.
    """
    if isinstance(xs, Tensor) or not isinstance(xs, Iterable):
        return gradient(y, [xs])[0]
    for each in (y, *xs):
        if not isinstance(each, Symbol) and (each is y or not (isinstance(each, Tensor) and each.requires_grad)):
            raise DTypeError(f"gradient: expected a graph node, not {type(each).__name__}; make one with pn.graph.var")
    every = Symbol(_gradient, (y, list(xs)), name="gradient")
    return [every[position] for position in range(len(xs))]


def _gradient(y: Tensor, xs: list[Tensor]) -> list[Tensor]:
    with scope.set(recording=True):
        return derivatives(y, xs, [x._live()._origin for x in xs])


class Executor:
    """Computes the nodes `fetches` on `device`. It compiles as `jit` does, so feeds of new sizes share kernels."""

    def __init__(self, fetches: Tensor | Iterable[Tensor], device: DeviceLike | None = None) -> None:
        self._fetches = _nodes(
            "Executor", fetches if isinstance(fetches, Iterable) and not isinstance(fetches, Tensor) else [fetches]
        )
        self._device = as_device(device)
        self._compiled: LruCache[Hashable, Callable[..., list[Tensor]]] = LruCache(64)

    def run(self, feeds: Mapping[Tensor, Any] | None = None) -> list[NDArray[Any]]:
        """A NumPy array for each fetch. `feeds` gives numbers, arrays or tensors for variables, or for any nodes."""
        feeds = feeds or {}
        fed = sorted(_nodes("run", feeds), key=id)
        values = [asarray(feeds[node], device=self._device).detach() for node in fed]
        values = [value if value._value.layout.is_contiguous else copy(value) for value in values]
        key = tuple([(id(node), value.ndim, value.dtype) for node, value in zip(fed, values, strict=True)])
        compiled = self._compiled.get(key) or self._compiled.put(key, jit(_Evaluation(self._fetches, fed)))
        with scope.set(device=self._device, recording=True, slots=None):
            results = compiled(*values)
        return [result.numpy() for result in results]


class _Evaluation:
    """The function from some nodes' values to others'."""

    def __init__(self, fetches: list[Symbol], fed: list[Symbol]) -> None:
        self._fetches, self._fed = fetches, fed
        self._order = _topological_order(fetches, {id(node) for node in fed})
        self._differentiated = {id(x) for node in self._order if node.function is _gradient for x in node.args[1]}

    def __call__(self, *feeds: Tensor) -> list[Tensor]:
        values: dict[int, Any] = {}

        def keep(node: Symbol, value: Any) -> None:
            if id(node) in self._differentiated and not isinstance(value, Tensor):
                raise DTypeError(f"gradient: {node} gives several tensors; take one of them, as node[0]")
            values[id(node)] = variable(f"gradient, for {node}", value) if id(node) in self._differentiated else value

        for node, value in zip(self._fed, feeds, strict=True):
            keep(node, value)
        for node in self._order:
            assert node.function is not None
            args, kwargs = map_leaves(Symbol, lambda source: values[id(source)], (node.args, node.kwargs))
            with scope.set(**node.modes):
                result = node.function(*args, **kwargs)
            keep(node, result)
        for node in self._fetches:
            if not isinstance(values[id(node)], Tensor):
                raise DTypeError(f"Executor: {node} gives several tensors; fetch them one by one, as node[0]")
        return [values[id(node)].detach() for node in self._fetches]


def _nodes(name: str, given: Iterable[Any]) -> list[Symbol]:
    nodes = list(given)
    for each in nodes:
        if not isinstance(each, Symbol):
            raise DTypeError(f"{name}: expected a graph node, such as pn.graph.var returns, not {type(each).__name__}")
    return nodes


def _topological_order(fetches: list[Symbol], fed: set[int]) -> list[Symbol]:
    """The nodes to compute, in the order that they were made. No recursion, as graphs can be deep."""
    needed: dict[int, Symbol] = {}
    pending = list(fetches)
    while pending:
        node = pending.pop()
        if id(node) in fed or id(node) in needed:
            continue
        if node.function is None:
            raise ArgumentError(f"run: the variable {node.name!r} was not fed; add it to the dict of feeds")
        needed[id(node)] = node
        pending += leaves(Symbol, (node.args, node.kwargs))
    return sorted(needed.values(), key=lambda node: node.serial)
