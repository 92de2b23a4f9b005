"""MultiheadAttention, the encoder and the decoder."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import portanet as pn
from portanet import nn
from tests.helpers.parity import assert_parity, normal

FUTURE = np.triu(np.ones((4, 4), bool), 1)
PADDING = np.array([[False, False, False, False, True], [False, True, False, True, False]])


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize(
    ("settings", "shapes", "options"),
    [
        ({}, [(4, 2, 6), (5, 2, 6), (5, 2, 6)], {"key_padding_mask": PADDING, "attn_mask": normal(4, 5) > 1}),
        (
            {"kdim": 3, "vdim": 5, "batch_first": True, "add_bias_kv": True, "add_zero_attn": True},
            [(2, 4, 6), (2, 5, 3), (2, 5, 5)],
            {"key_padding_mask": PADDING, "attn_mask": normal(6, 4, 5), "average_attn_weights": False},
        ),
        (
            {"bias": False, "batch_first": True},
            [(4, 6), (5, 6), (5, 6)],
            {"key_padding_mask": normal(5), "attn_mask": normal(3, 4, 5), "need_weights": False},
        ),
    ],
    ids=["plain", "everything", "unbatched"],
)
def test_attention_matches_pytorch(cpu, torch, settings, shapes, options):
    inputs = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert_parity(lambda nn: nn.MultiheadAttention(6, 3, **settings), *inputs, **options)


def test_a_layer_matches_pytorch(cpu, run, torch):
    assert_parity(lambda nn: nn.TransformerEncoderLayer(6, 2, 7, 0.0), normal(4, 2, 6), run=run)


def test_an_encoder_matches_pytorch(cpu, torch):
    def build(nn):
        layer = nn.TransformerEncoderLayer(6, 2, 7, 0.0, "gelu", 1e-3, batch_first=True, norm_first=True, bias=False)
        return nn.TransformerEncoder(layer, 2, nn.LayerNorm(6), enable_nested_tensor=False)

    assert_parity(build, normal(2, 4, 6), mask=FUTURE, src_key_padding_mask=PADDING[:, :4], is_causal=True)


@pytest.mark.parametrize("settings", [{}, {"add_bias_kv": True}], ids=str)
@pytest.mark.parametrize("need_weights", [True, False])
def test_is_causal_needs_no_mask(cpu, settings, need_weights):
    layer, x = nn.MultiheadAttention(6, 2, **settings), pn.asarray(normal(4, 2, 6))
    with pn.no_grad():
        expected = layer(x, x, x, attn_mask=FUTURE)[0]
        assert_allclose(layer(x, x, x, need_weights=need_weights, is_causal=True)[0], expected, atol=1e-6)


def test_a_sequence_of_padding_alone_gives_the_bias_and_finite_gradients(cpu):
    layer, x = nn.MultiheadAttention(6, 2), pn.asarray(normal(4, 1, 6), requires_grad=True)
    out, weights = layer(x, x, x, key_padding_mask=np.ones((1, 4), bool))
    out.sum().backward()
    for each in out, weights, x.grad, layer.in_proj_weight.grad:
        assert_array_equal(each.numpy(), 0)


@pytest.mark.parametrize("need_weights", [True, False])
def test_dropout_acts_on_the_weights_and_only_in_training(cpu, need_weights):
    layer, x = nn.MultiheadAttention(6, 2, dropout=1.0), pn.asarray(normal(4, 2, 6))
    assert_array_equal(layer(x, x, x, need_weights=need_weights)[0].numpy(), 0)
    assert layer.eval()(x, x, x, need_weights=need_weights)[0].numpy().all()


def test_a_layer_is_copied_and_pickled(cpu):
    layer, x = nn.TransformerEncoderLayer(6, 2, 7, activation="gelu").eval(), pn.asarray(normal(4, 2, 6))
    for twin in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert_array_equal(twin(x).numpy(), layer(x).numpy())


def test_the_repr_shows_the_settings(cpu):
    text = repr(nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 7), 3))
    assert "(0-2): 3 x TransformerEncoderLayer(" in text
    assert "embed_dim=6, num_heads=2, dropout=0.1, batch_first=False" in text


def attend(shape=(4, 2, 6), **options):
    return nn.MultiheadAttention(6, 2)(pn.ones((4, 2, 6)), pn.ones(shape), pn.ones(shape), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.MultiheadAttention(6, 4), "6 does not make 4 equal heads"),
        (lambda: nn.MultiheadAttention(6, 0), "0 equal heads"),
        (lambda: attend((4, 3, 6)), r"pass \(queries, batch, 6\), \(keys, batch, 6\)"),
        (lambda: attend((4, 6)), "do not fit"),
        (lambda: attend(attn_mask=pn.ones((2, 4, 4))), r"attn_mask has shape \(2, 4, 4\).*\(4, 4\) or \(4, 4, 4\)"),
        (lambda: attend(key_padding_mask=pn.ones((4, 2))), r"key_padding_mask has shape \(4, 2\); pass \(2, 4\)"),
        (lambda: attend(key_padding_mask=np.ones((2, 4), int)), "true to hide"),
        (lambda: nn.TransformerEncoderLayer(6, 2, activation="swish"), "'swish' is not an activation"),
        (lambda: nn.TransformerEncoderLayer(6, 2, activation=nn.SiLU), r"such as nn.SiLU\(\)"),
        (lambda: nn.TransformerEncoder(nn.Identity(), 0), "num_layers is 0"),
    ],
)
def test_mistakes_are_named(cpu, call, message):
    with pytest.raises(pn.PortanetError, match=message):
        call()


def test_a_decoder_matches_pytorch(cpu, torch):
    def build(nn):
        layer = nn.TransformerDecoderLayer(6, 2, 7, 0.0, "gelu", 1e-3, batch_first=True, norm_first=True, bias=False)
        return nn.TransformerDecoder(layer, 2, nn.LayerNorm(6))

    masks = {"tgt_mask": FUTURE, "tgt_key_padding_mask": PADDING[:, :4], "memory_key_padding_mask": PADDING}
    assert_parity(build, normal(2, 4, 6), normal(2, 5, 6, seed=1), tgt_is_causal=True, **masks)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_a_transformer_matches_pytorch(cpu, torch):
    future = nn.Transformer.generate_square_subsequent_mask(4).numpy()
    assert_array_equal(future, torch.nn.Transformer.generate_square_subsequent_mask(4).numpy(), strict=True)
    masks = {"src_key_padding_mask": PADDING, "tgt_mask": future, "memory_mask": normal(4, 5)}
    inputs = normal(5, 2, 6), normal(4, 2, 6, seed=1)
    assert_parity(lambda nn: nn.Transformer(6, 2, 1, 1, 7, 0.0), *inputs, run=pn.jit, **masks)


def test_a_causal_decoder_needs_no_mask(cpu):
    model, source, target = nn.Transformer(6, 2, 1, 1, 7, 0.0), pn.randn((4, 6)), pn.randn((4, 6))
    masked = model(source, target, *[model.generate_square_subsequent_mask(4)] * 3)
    assert_allclose(
        model(source, target, src_is_causal=True, tgt_is_causal=True, memory_is_causal=True), masked, atol=1e-5
    )
