"""Weights in blocks, against the `gguf` package. An engine with no kernel for them decodes with its other families."""

import gguf
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import portanet as pn
from portanet import nn
from portanet.conformance.layouts import Array
from portanet.conformance.subject import Subject
from portanet.engines.block_formats import BLOCK_FORMATS, GGUF_TYPES
from portanet.nn import functional as F

FAMILY = "quantized"
ROWS, WIDTH = 19, 512


def any_blocks(name: str) -> tuple[nn.QuantizedWeight, Array]:
    """Random bits with every kind of finite scale, subnormal ones too, and the weights that they stand for."""
    rng, format = np.random.default_rng(0), BLOCK_FORMATS[name]
    blocks = rng.integers(0, 256, (ROWS, WIDTH // format.length, format.size * format.dtype.itemsize), np.uint8)
    if not format.fields:
        blocks = rng.standard_normal((ROWS, WIDTH)).astype(format.dtype.numpy).view(np.uint8)
    for start in {format.scale_at, format.offset_at}:
        if start is not None:
            blocks[..., start + 1] &= 0b1011_1111  # the exponent's top bit, without which it is never infinite
    blocks = blocks.reshape(ROWS, -1)
    weights = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name.upper()])
    return nn.QuantizedWeight(pn.asarray(blocks.view(format.dtype.numpy)), name), weights


@pytest.mark.parametrize("name", GGUF_TYPES)
def test_decoding(subject: Subject, name: str) -> None:
    """A product with rows of the identity picks weights, so it is exact. A few rows take another kernel than many."""
    weight, expected = any_blocks(name)
    assert_array_equal(F.embedding(pn.asarray([ROWS - 1, 0, 7]), weight).numpy(), expected[[-1, 0, 7]])
    identity = pn.asarray(np.eye(WIDTH, dtype=np.float32))
    picked = [F.linear(identity[start : start + 4], weight) for start in range(0, WIDTH, 4)]
    assert_array_equal(np.concatenate([each.numpy() for each in picked]).T, expected)
    if not subject.is_quick or name == "q4_k":
        x = pn.asarray(identity, requires_grad=True)
        (product := F.linear(x, weight)).backward(pn.asarray(np.eye(WIDTH, ROWS, dtype=np.float32)))
        assert_array_equal(product.detach().numpy().T, expected)
        assert_array_equal(np.asarray(x.grad)[:ROWS], expected)


@pytest.mark.parametrize("name", ["q8_0", "q4_0"])
def test_encoding(subject: Subject, name: str) -> None:
    """The scales are powers of two, since OpenCL lets a division be a few units in the last place off."""
    top = 127 if name == "q8_0" else 8
    weights = np.random.default_rng(0).integers(-4 * top + 1, 4 * top, (ROWS, 64)) / 4  # which has ties
    weights[:, 5], weights[:, 40], weights[3] = top, -top, 0
    weights = (weights * 2.0 ** np.arange(-9, ROWS - 9)[:, None]).astype(np.float32)
    layer = nn.quantize(nn.Embedding.from_pretrained(pn.asarray(weights)), name)
    expected = gguf.quantize(weights, gguf.GGMLQuantizationType[name.upper()])
    assert_array_equal(layer.state_dict()[f"weight.{name}"].numpy(), expected)
