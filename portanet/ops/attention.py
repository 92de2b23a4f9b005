"""Attention, on operands that have been checked and broadcast. No score is kept for the backward pass.

It uses the engine's FlashAttention kernels if it has them, and otherwise plain ops, recomputing the softmax.

`limits` holds an optional mask and an optional start, the first query's position among the keys. Only the start has an
integer dtype. Weights are dropped with probability `p`, by the mask that the random key `seed` stands for.
"""

from collections.abc import Callable, Sequence
from math import inf

from portanet.compiler import nodes
from portanet.compiler.nodes import Node
from portanet.core.dispatch import Op, Primitive, needs_gradient
from portanet.core.fused import Fused
from portanet.core.tensor import Tensor
from portanet.core.values import Batched
from portanet.dtypes import DType, bool_
from portanet.engines.optional_specs import Attention, AttentionDropoutSpec, AttentionGradientSpec, AttentionSpec
from portanet.engines.scalar import Operand
from portanet.engines.specs import KernelSpec
from portanet.layout import Layout, Shape, contiguous, dense
from portanet.ops.dropout import drop, threshold
from portanet.ops.logic import where
from portanet.ops.powers import exp
from portanet.ops.primitives import cast, positions_along, spread, total
from portanet.ops.reductions import largest


@Op
def weights(query: Tensor, key: Tensor, *limits: Tensor, scale: float, is_causal: bool, working: DType) -> Tensor:
    """softmax(scale · query·keyᵀ + mask) in `working`, with zeros for a query that sees no key."""
    scores = (cast(query, working) @ cast(key, working).mT) * scale
    start: Tensor | int = 0
    for each in limits:
        if each.dtype.is_integer:
            start = each
        elif each.dtype is bool_:
            scores = where(each, scores, -inf)
        else:
            bias = cast(each, working)
            scores = where(bias == -inf, -inf, scores + bias)
    if is_causal:
        scores = where(positions_along(scores, -1) - positions_along(scores, -2) <= start, scores, -inf)
    last = (scores.ndim - 1,)
    peaks = largest(scores.detach(), axes=last)
    exponentials = exp(scores - spread(where(peaks == -inf, 0, peaks), scores.shape, last))
    sums = total(exponentials, axes=last)
    return exponentials / spread(where(sums == 0, 1, sums), scores.shape, last)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    start: Tensor | None,
    seed: Tensor | None,
    *,
    scale: float,
    is_causal: bool,
    working: DType,
    p: float,
) -> Sequence[Tensor]:
    limits = _present(mask, start)
    operands = *_present(seed), query, key, value, *limits
    if _has_kernel(query, value, working, p) and _has_one_seed(operands, p) and not needs_gradient(operands):
        out, *statistics = _kernel.several(*operands, scale=scale, is_causal=is_causal, p=p)
        return [out, out, *statistics]
    probs = weights(query, key, *limits, scale=scale, is_causal=is_causal, working=working)
    return [cast(drop(probs, seed, p) @ cast(value, working), query.dtype)]


def _attend_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    start: Tensor | None,
    seed: Tensor | None,
    *residuals: Tensor,
    scale: float,
    is_causal: bool,
    working: DType,
    p: float,
) -> Sequence[Tensor | None]:
    limits, last = _present(mask, start), (grad.ndim - 1,)
    wide_grad = cast(grad, working)
    probs = weights(query, key, *limits, scale=scale, is_causal=is_causal, working=working)
    probs_grad = drop(wide_grad @ cast(value, working).mT, seed, p)
    score_grad = probs * (probs_grad - spread(total(probs * probs_grad, axes=last), probs_grad.shape, last))
    gradients: Sequence[Tensor]
    if residuals and _has_one_seed([grad], p):  # the ops above are then dead code, unless the mask needs a gradient
        out, peaks, shares = residuals
        dots = total(wide_grad * cast(out, working), axes=last)
        operands = *_present(seed), grad, peaks, shares, dots, query, key, value, *limits
        gradients = _gradient_kernel.several(*operands, scale=scale, is_causal=is_causal, p=p)
    else:
        query_grad, key_grad = score_grad @ cast(key, working) * scale, score_grad.mT @ cast(query, working) * scale
        value_grad = drop(probs, seed, p).mT @ wide_grad
        gradients = [cast(each, grad.dtype) for each in (query_grad, key_grad, value_grad)]
    return [*gradients, None if mask is None or mask.dtype is bool_ else cast(score_grad, mask.dtype), None, None]


attend = Fused(_attend, _attend_backward)


def _present(*operands: Tensor | None) -> list[Tensor]:
    return [each for each in operands if each is not None]


def _has_one_seed(operands: Sequence[Tensor], p: float) -> bool:
    """A kernel drops weights by one seed and their place in the whole batch, which `vmap` would change."""
    return not (p and any(isinstance(each._value, Batched) for each in operands))


def _has_kernel(query: Tensor, value: Tensor, working: DType, p: float) -> bool:
    needed = {AttentionSpec, AttentionGradientSpec, *([AttentionDropoutSpec] if p else [])}
    is_offered = needed <= query.device.info.optional_families
    fits = query.size > 0 and value.size > 0 and max(query.shape[-1], value.shape[-1]) <= Attention.DEEPEST
    return is_offered and fits and working is query.dtype.arithmetic and threshold(p) < 2**32


@Primitive
def _kernel(*inputs: Node, scale: float, is_causal: bool, p: float) -> list[Node]:
    """The inputs are the seed if there is dropout, the query, key and value, and the limits."""
    query, _, value, *_ = inputs[bool(p) :]
    describe = _describer(query, value, scale, is_causal)
    statistic = query.dtype.arithmetic, contiguous(query.shape[:-1])
    out = query.dtype, _ordered_as(query, (*query.shape[:-1], value.shape[-1]))

    def build(*operands: Operand) -> AttentionSpec:
        return AttentionSpec(describe(*operands[:-3]), *operands[-3:])

    return nodes.kernel(_with_dropout(build, p), inputs, [out, statistic, statistic])


@Primitive
def _gradient_kernel(*inputs: Node, scale: float, is_causal: bool, p: float) -> list[Node]:
    """The inputs are those of `_kernel`, with the cotangent and the three statistics before the query."""
    query, key, value = inputs[bool(p) :][4:7]
    describe = _describer(query, value, scale, is_causal)

    def build(*operands: Operand) -> AttentionGradientSpec:
        return AttentionGradientSpec(describe(*operands[4:-3]), *operands[:4], *operands[-3:])

    trio = query, key, value
    stack = nodes.adjoining([nodes.view(each, each.layout.broadcast((1, *each.shape))) for each in trio], 0)
    if stack is None:
        return nodes.kernel(
            _with_dropout(build, p), inputs, [(each.dtype, _ordered_as(query, each.shape)) for each in trio]
        )
    # Query, key and value are slices of one packed projection. Gradients packed likewise concatenate without a copy.
    whole = _ordered_as(stack, stack.shape)
    parts = [Layout(query.shape, whole.strides[1:], at * whole.strides[0]) for at in range(3)]
    (gradients,) = nodes.kernel(_with_dropout(build, p), inputs, [(query.dtype, whole)], parts)
    return [nodes.view(gradients, part) for part in parts]


_kernel.batched_as_it_is()
_gradient_kernel.batched_as_it_is()


def _with_dropout(build: Callable[..., AttentionSpec | AttentionGradientSpec], p: float) -> Callable[..., KernelSpec]:
    def with_dropout(seed: Operand, *operands: Operand) -> KernelSpec:
        return AttentionDropoutSpec(build(*operands), seed, threshold(p), 1 / (1 - p))

    return with_dropout if p else build


def _describer(query: Node, value: Node, scale: float, is_causal: bool) -> Callable[..., Attention]:
    (*batch, queries, depth), (keys, value_depth) = query.shape, value.shape[-2:]

    def describe(query: Operand, key: Operand, value: Operand, *limits: Operand) -> Attention:
        mask = next((each for each in limits if not each.dtype.is_integer), None)
        start = next((each for each in limits if each.dtype.is_integer), None)
        sizes = tuple(batch), queries, keys, depth, value_depth
        return Attention(*sizes, scale, is_causal, query, key, value, mask, start)

    return describe


def _ordered_as(query: Node, shape: Shape) -> Layout:
    """A dense layout with the query's order of axes. Merging the heads again is then a view, not a copy."""
    last = len(shape) - 1
    return dense(shape, (*[axis for axis in query.layout.order if axis != last], last))
