"""One call of a function on the tape, from which its derivatives of every kind are read."""

from collections.abc import Callable, Sequence
from typing import Any

from portanet.core.autodiff import pull_back
from portanet.core.foreign import refuse_pytorch
from portanet.core.interpreter import tracked
from portanet.core.scope import scope
from portanet.core.tape import Leaf, Origin, ancestry, identity_entry
from portanet.core.tensor import Tensor
from portanet.core.transfer import literal
from portanet.core.values import Batched
from portanet.errors import ArgumentError, DTypeError, GradientError
from portanet.graph.trees import NUMERIC, leaves, map_leaves, other_leaves
from portanet.ops.creation import asarray, zeros_like
from portanet.ops.gradients import materialized


def variable(name: str, x: Tensor) -> Tensor:
    """A handle on `x` to differentiate with respect to."""
    if not x.dtype.is_float:
        raise DTypeError(f"{name}: there is no derivative with respect to {x.dtype}; pass floats, such as 2.0 for 2")
    return tracked(x._live())


def derivatives(y: Tensor, xs: Sequence[Tensor], origins: Sequence[Origin | None]) -> list[Tensor]:
    """The gradient of sum(y) at each origin, or zeros like that x. If recording is on, they are differentiable."""
    return _pulled_back([y._live()._origin], [literal(1, y.dtype, y.device, y.shape)], xs, origins)


def _pulled_back(
    roots: Sequence[Origin | None],
    cotangents: Sequence[Tensor | None],
    xs: Sequence[Tensor],
    origins: Sequence[Origin | None],
) -> list[Tensor]:
    seeds = [(root, each) for root, each in zip(roots, cotangents, strict=True) if root and each is not None]
    found = pull_back(seeds, [each for each in origins if each is not None])
    with scope.set(slots=None):
        return [materialized(found[at]) if at in found else zeros_like(x) for x, at in zip(xs, origins, strict=True)]


class Linearization:
    """`f(*args, **kwargs)`, as a function of the arguments at `positions`.

    `inputs` and `outputs` list the tensors in `arguments` and in `value`. With `has_aux`, `f` returns `value, aux`.
    """

    def __init__(
        self,
        name: str,
        f: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        positions: Sequence[int],
        has_aux: bool,
    ) -> None:
        if not callable(f):
            raise DTypeError(f"{name}: expected a function or a module, not {type(f).__name__}")
        if not all(-len(args) <= position < len(args) for position in positions):
            argnums = positions[0] if len(positions) == 1 else tuple(positions)
            raise ArgumentError(f"{name}: argnums is {argnums}, but the call has {len(args)} positional arguments")
        start, given = identity_entry(None).serial, list(args)
        for position in {position % len(args) for position in positions}:
            given[position] = _variables(name, args[position])
        chosen = [given[position] for position in positions]
        self._sources = [x._origin for x in leaves(Tensor, chosen)]
        self.arguments = map_leaves(Tensor, Tensor.detach, chosen)
        self.inputs = leaves(Tensor, self.arguments)
        with scope.set(recording=True):
            result = f(*given, **kwargs)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise GradientError(f"{name}: with has_aux the function returns a pair, not a {type(result).__name__}")
        value, aux = result if has_aux else (result, None)
        self._roots = [each._live()._origin for each in leaves(Tensor, value)]
        self.value, self._is_nested = _released(value, start)
        self.aux, _ = _released(aux, start)
        self.outputs = leaves(Tensor, self.value)

    def pull_back(self, cotangents: Sequence[Tensor | None]) -> list[Tensor]:
        """Jᵀ·v: a cotangent for each input, from one or None for each output."""
        with scope.set(recording=self._stays_on_tape(cotangents)):
            return _pulled_back(self._roots, cotangents, self.inputs, self._sources)

    def push_forward(self, tangents: Sequence[Tensor]) -> list[Tensor]:
        """J·v: a tangent for each output. The backward pass is linear in its cotangents, and this is its transpose."""
        is_taped = self._stays_on_tape(tangents)
        with scope.set(recording=True, slots=None, is_transposing=True):
            cotangents = [tracked(zeros_like(y)) if y.dtype.is_float else None for y in self.outputs]
            ends = [None if each is None else each._origin for each in cotangents]
            gradients = _pulled_back(self._roots, cotangents, self.inputs, self._sources)
        with scope.set(recording=is_taped):
            return _pulled_back([each._origin for each in gradients], tangents, self.outputs, ends)

    def _stays_on_tape(self, vectors: Sequence[Tensor | None]) -> bool:
        return scope.recording and (self._is_nested or any(v is not None and v.requires_grad for v in vectors))


def _variables(name: str, argument: Any) -> Any:
    if others := [each for each in other_leaves(NUMERIC, argument) if each is not None]:
        refuse_pytorch(name, others[0])
        raise DTypeError(
            f"{name}: there is no derivative with respect to a {type(others[0]).__name__}; pass tensors in "
            "containers, or for a module's parameters use nn.functional_call, or call backward() on the result"
        )
    return map_leaves(NUMERIC, lambda x: variable(name, asarray(x)), argument)


def _released(tree: Any, start: int) -> tuple[Any, bool]:
    """`tree`, and whether it stays on the tape: it does if it depends on a parameter or on an enclosing derivative."""
    tensors = [each._live() for each in leaves(Tensor, tree)]
    is_nested = scope.recording and (
        any(isinstance(each._value, Batched) and each._value.inner._is_taped() for each in tensors)
        or any(
            entry.serial < start or isinstance(entry, Leaf)
            for entry in ancestry(each._origin.entry for each in tensors if each._origin)
        )
    )
    return tree if is_nested else map_leaves(Tensor, Tensor.detach, tree), is_nested
