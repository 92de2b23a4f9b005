"""Attention and its gradients."""

from functools import partial

import numpy as np

import portanet as pn
from portanet import Tensor
from portanet.nn import functional as F
from portanet.workout.comparing import EPSILON, compare, exercise, whole_numbers, with_gradients


@exercise
def attention() -> None:
    attend = F.scaled_dot_product_attention
    compare_closely = partial(compare, ulps=32, atol=32 * EPSILON)

    def every_way(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> list[Tensor]:
        return [
            *with_gradients(partial(attend, is_causal=True), query, key, value),
            *with_gradients(partial(attend, attn_mask=mask), query[:1, :5], key[:1], key[:1, :, :3]),
        ]

    def from_a_start(query: Tensor, key: Tensor, value: Tensor, start: Tensor) -> list[Tensor]:
        return with_gradients(partial(attend, is_causal=True, query_start=start), query, key, value)

    def of_one_projection(packed: Tensor) -> list[Tensor]:
        return with_gradients(lambda x: attend(x[0], x[1], x[2]), packed.permute(2, 0, 3, 1, 4))

    def one_query(cache: Tensor, start: Tensor) -> list[Tensor]:  # a CPU's vectors then run along the depth
        return [attend(cache[:1], cache, cache, is_causal=True, query_start=start)]

    def grouped(cache: Tensor, start: Tensor, mask: Tensor) -> list[Tensor]:  # and it cuts the keys into parts
        return [attend(cache[0, :2, None], cache, cache, mask, is_causal=True, enable_gqa=True, query_start=start)]

    def halves(query: Tensor, key: Tensor, bias: Tensor) -> list[Tensor]:
        query, key, bias = (each.astype(pn.float16) for each in (query, key, bias))
        return [attend(query, key, key, attn_mask=bias)]

    query, key, value, bias = (each / 4 for each in whole_numbers((2, 19, 4), (2, 17, 4), (2, 17, 6), (5, 17)))
    mask = (bias >= 0) & (np.arange(5) != 3)[:, None]  # one query sees no key
    compare_closely(every_way, query, key, value, mask)
    # Enough rows for two vectors, and as many columns as lanes, which a CPU transposes.
    (rows,) = whole_numbers((33, 16))
    compare_closely(lambda x: with_gradients(lambda x: attend(x, x[:3], x[:3]), x), rows / 4)
    compare_closely(from_a_start, query, key, value, np.array([-3, 9]))
    # Enough heads for a CPU's cores, which then make all the gradients in one pass. The keys are ragged.
    heads = [each / 4 for each in whole_numbers((4, 19, 32), (4, 35, 32), (4, 35, 3))]
    compare_closely(from_a_start, *heads, np.array([-3, 9, 0, 20]))
    # So are the depths, whose last vector overlaps the one before.
    heads = [each / 4 for each in whole_numbers((4, 19, 27), (4, 17, 27), (4, 17, 21))]
    compare_closely(from_a_start, *heads, np.array([-3, 9, 0, 20]))
    compare_closely(of_one_projection, whole_numbers((2, 5, 3, 2, 4))[0] / 4)
    compare_closely(one_query, rows / 4, np.array(20))
    compare_closely(grouped, whole_numbers((1, 135, 16))[0] / 4, np.array(131), np.arange(135) > 101)
    # A GPU splits the keys of so few queries among groups, and here has more columns than a team has members.
    few = [each / 4 for each in whole_numbers((2, 3, 5), (2, 70, 5), (2, 70, 67), (3, 70))]
    few[3] = (few[3] >= 0) & (np.arange(3) != 1)[:, None]
    compare_closely(lambda *given: with_gradients(partial(attend, attn_mask=given[3]), *given[:3]), *few)
    compare(halves, np.tile(query[0, :5], 4), np.tile(key[0], 4), bias, ulps=1, atol=32 * EPSILON)


@exercise
def half_attention() -> None:
    """What a matrix unit takes. Its sums become operands, and must lose nothing on the way."""

    def causal(query: Tensor, key: Tensor, value: Tensor, grad: Tensor) -> list[Tensor]:
        given = [pn.asarray(each, requires_grad=True) for each in (query, key, value)]
        out = F.scaled_dot_product_attention(given[0], given[1], given[2], is_causal=True, query_start=30)
        out.backward(grad)
        return [out.detach(), *[each.grad for each in given if each.grad is not None]]

    def forward(query: Tensor, key: Tensor) -> list[Tensor]:
        return [F.scaled_dot_product_attention(query, key, key)]

    query, key, value, grad = (each / 4 for each in whole_numbers((9, 16), (67, 16), (67, 8), (9, 8)))
    # The gradients are worked out from the rounded result, which the `cpu` engine has no need of.
    compare(causal, *[each.astype(np.float16) for each in (query, key, value, grad)], ulps=1, atol=2.0**-12)
    compare(
        forward,
        *[np.tile(each[:20], 2)[:, :24].astype(pn.bfloat16.numpy) for each in (query, key)],
        ulps=1,
        atol=32 * EPSILON,
    )
