"""Writing text: the cache, the compiled step, sampling, tokenizers and `portanet generate`."""

import gc
import json
import re
import weakref

import numpy as np
import pytest

import portanet as pn
from portanet.cli import main
from portanet.models import load_tokenizer
from portanet.models.characters import CharacterTokenizer
from portanet.models.sampling import Sampler
from tests.helpers.memory import resting_memory
from tests.helpers.tiny_models import add_tokenizer, publish, tiny

TEMPLATE = "{% for message in messages %}[{{ message.role }}]{{ message.content }}{{ eos_token }}{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}[reply]{% endif %}"


def prompts(batch, length):
    return np.random.default_rng(length).integers(0, 256, (batch, length))


def assert_greedy(model, text, start):
    """Each token from `start` on is the likeliest, for the model that reads the whole text with no cache."""
    with pn.no_grad():
        likeliest = model(pn.asarray(text[:, :-1])).numpy().argmax(-1)
    np.testing.assert_array_equal(text[:, start:], likeliest[:, start - 1 :])


@pytest.mark.parametrize(("family", "lengths"), [("gpt2", [1, 16, 17, 40, 49]), ("llama", [5, 150, 190])])
def test_the_cache_changes_no_token(cpu, family, lengths):
    model = tiny(family)
    for length in lengths:
        count = min(10, model.context_length + 1 - length)
        text = model.generate(pn.asarray(prompts(2, length)), count).numpy()
        assert text.shape == (2, length + count)
        np.testing.assert_array_equal(text[:, :length], prompts(2, length))
        assert_greedy(model, text, length)


def test_a_text_that_outgrows_the_context_goes_on_from_its_latest_half(cpu):
    model = tiny("gpt2")
    text = model.generate(prompts(1, 45), 20).numpy()
    assert_greedy(model, text[:, :51], 45)
    assert_greedy(model, text[:, 26:], 25)


def test_other_positions_and_prompts_compile_nothing(cpu, compilations):
    model = tiny("llama")
    model.generate(prompts(1, 3), 2)
    compilations.clear()
    for length in (1, 7, 16, 30):
        model.generate(prompts(1, length), 9, temperature=1.0)
    assert compilations == []


def test_a_step_never_copies_the_cache(cpu):
    model = tiny("gpt2", n_positions=1024)
    steps = model.stream(prompts(1, 1), 3)
    next(steps)
    held = resting_memory()
    next(steps)
    assert pn.memory_stats().peak - held < 1024 * 32 * 4 / 2  # half of one layer's keys


@pytest.mark.long
def test_attention_leaves_the_far_end_of_a_cache_unread(opencl):
    """A value that is read and given no weight still spreads its NaN."""
    cache = np.ones((1, 2, 1024, 16), np.float32)
    cache[:, :, 256:] = np.nan
    query, keys = pn.ones((1, 2, 1, 16)), pn.asarray(cache)
    attend = pn.jit(pn.nn.functional.scaled_dot_product_attention)
    np.testing.assert_allclose(attend(query, keys, keys, is_causal=True, query_start=pn.asarray(3)).numpy(), 1, 1e-6)


def test_generating_keeps_no_model_alive_and_leaves_its_mode(cpu):
    model = tiny("gpt2")
    expected = model.generate(prompts(1, 4), 8).numpy()
    np.testing.assert_array_equal(model.train().generate(prompts(1, 4), 8).numpy(), expected)
    assert all(module.training for module in model.modules())
    references = [weakref.ref(model), weakref.ref(model.wte)]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_text_stops_at_an_end_token_and_waits_for_the_others(cpu):
    model = tiny("gpt2")
    first, second = (row[4:] for row in model.generate(prompts(2, 4), 12).tolist())
    model.end_tokens = (first[0], next(token for token in second[2:] if token not in second[:2]))
    length = next(at for at, token in enumerate(second) if token in model.end_tokens) + 1
    assert 1 < length < 12
    assert model.generate(prompts(2, 4), 12)[:, 4:].tolist() == [first[:1] * length, second[:length]]
    assert model.generate(prompts(2, 4), 12, end_tokens=())[:, 4:].tolist() == [first, second]


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1, None, 1, [0.1, 0.5, 0, 0.25, 0.15]),
        (0.5, 9, 1, [0.01, 0.25, 0, 0.0625, 0.0225]),
        (1, 2, 1, [0, 0.5, 0, 0.25, 0]),
        (1, None, 0.8, [0, 0.5, 0, 0.25, 0.15]),
        (1, 3, 0.8, [0, 0.5, 0, 0.25, 0]),
        (1, None, 1e-9, [0, 1, 0, 0, 0]),
        (1e-320, None, 1, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_proportion(temperature, top_k, top_p, weights):
    with np.errstate(divide="ignore"):
        logits = np.tile(np.log([0.1, 0.5, 0, 0.25, 0.15]) + 100, (2000, 1))
    shares = np.bincount(Sampler(temperature, top_k, top_p, seed=0)(logits), minlength=5) / 2000
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.03)
    np.testing.assert_array_equal(shares > 0, np.asarray(weights) > 0)


def test_a_seed_repeats_a_text(cpu):
    model = tiny("gpt2")

    def text(**options):
        return model.generate(prompts(1, 2), 10, 2.0, **options).tolist()

    assert text(seed=1) == text(seed=1) != text(seed=2)
    pn.manual_seed(3)
    first, second = text(), text()
    pn.manual_seed(3)
    assert text() == first != second


@pytest.mark.parametrize(
    ("tokens", "options", "message"),
    [
        (prompts(1, 51), {}, "51 tokens, and the model's context length is 50"),
        ([1, 2], {}, r"pass \(batch, length\)"),
        ([[]], {}, "neither 0"),
        ([[1], [1, [2, 3]]], {}, "lists of several lengths"),
        ([[1], []], {}, "with neither 0"),
        ([[0.5]], {}, "integer tokens"),
        ([[260]], {}, "260 is not one of the 260 rows"),
        ([[1]], {"max_new_tokens": -1}, "max_new_tokens is -1"),
        ([[1]], {"temperature": np.nan}, "temperature is nan"),
        ([[1]], {"top_k": 0}, "top_k is 0"),
        ([[1]], {"top_p": 0}, "top_p is 0"),
    ],
)
def test_mistakes_are_named(cpu, tokens, options, message):
    with pytest.raises(pn.PortanetError, match=message):
        tiny("gpt2", n_layer=1).generate(tokens, **{"max_new_tokens": 2} | options)


def test_logits_that_are_not_numbers_raise(cpu):
    model = tiny("gpt2", n_layer=1)
    pn.nn.init.constant_(model.ln_f.bias, np.nan)
    with pytest.raises(pn.PortanetError, match="NaN"):
        model.generate([[1]], 1)


def test_streamed_text_never_splits_a_character(tmp_path):
    tokenizer = load_tokenizer(add_tokenizer(tmp_path))
    tokens = tokenizer.encode("aé<end>世🙂")
    assert list(tokenizer.decode_stream(tokens, after=tokenizer.encode("世世世"))) == ["a", "é", "世", "🙂"]
    assert "".join(tokenizer.decode_stream(tokens[:-1])) == "aé世\N{REPLACEMENT CHARACTER}"


@pytest.mark.parametrize("token", [-1, -100, 1 << 40])
def test_decoding_what_is_no_token_names_it(tmp_path, token):
    for tokenizer in (load_tokenizer(add_tokenizer(tmp_path)), CharacterTokenizer("ab")):
        with pytest.raises(pn.errors.ArgumentError, match=f"{token} is not one of the model's tokens"):
            tokenizer.decode([0, token])


def test_a_tokenizer_neither_cuts_nor_pads_a_prompt_and_a_damaged_one_is_named(tmp_path):
    path = add_tokenizer(tmp_path) / "tokenizer.json"
    sound = json.loads(path.read_text())
    cut = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    padded = {"direction": "Right", "strategy": {"Fixed": 9}, "pad_id": 256, "pad_type_id": 0, "pad_token": "<end>"}
    path.write_text(json.dumps(sound | {"truncation": cut, "padding": padded}))
    assert load_tokenizer(tmp_path).encode("abcd") == [64, 65, 66, 67]
    for content in [json.dumps(sound | {"added_tokens": 1}), json.dumps(sound | {"decoder": {"type": "Unheard of"}})]:
        path.write_text(content)
        with pytest.raises(pn.PortanetError, match=r"tokenizer\.json of .* is damaged"):
            load_tokenizer(tmp_path)


def test_chat_templates(tmp_path):
    messages = [{"role": "user", "content": "Hi"}]
    with pytest.raises(pn.PortanetError, match="no chat template"):
        load_tokenizer(add_tokenizer(tmp_path)).encode_chat(messages)
    for template in (TEMPLATE, [{"name": "tools", "template": ""}, {"name": "default", "template": TEMPLATE}]):
        tokenizer = load_tokenizer(add_tokenizer(tmp_path, chat_template=template))
        assert tokenizer.encode_chat(messages) == tokenizer.encode("[user]Hi<end>[reply]")
    (tmp_path / "chat_template.jinja").write_text("{{ raise_exception('needs a system message') }}")
    with pytest.raises(pn.PortanetError, match="needs a system message"):
        load_tokenizer(tmp_path).encode_chat(messages)


@pytest.fixture
def command(cpu, capsys):
    def run_command(*arguments):
        return main(["generate", *map(str, arguments)]), *capsys.readouterr()

    return run_command


def test_the_command_answers_or_continues(command, tmp_path):
    model = tiny("llama")
    tokenizer = load_tokenizer(add_tokenizer(publish(model, tmp_path), chat_template=TEMPLATE))

    def following(text):
        return model.generate([tokenizer.encode(text)], 6).tolist()[0][-6:]

    greedy = tmp_path, "Hi", "--temperature", 0, "-n", 6
    status, out, err = command(*greedy)
    assert (status, out) == (0, tokenizer.decode(following("[user]Hi<end>[reply]")) + "\n")
    assert re.fullmatch(r"6 tokens in [\d.]+ s, [\d.]+ tokens a second on cpu:0\n", err)
    continued = following("Hi")
    assert command(*greedy, "--raw")[1] == f"Hi{tokenizer.decode(continued)}\n"

    (tmp_path / "generation_config.json").write_text(f'{{"eos_token_id": [256, {continued[2]}]}}')
    _, out, err = command(*greedy, "--raw")
    assert (out, err[:8]) == (f"Hi{tokenizer.decode(continued[:2])}\n", "3 tokens")
    sampled = tmp_path, "Hi", "-n", 6, "--top-k", 50, "--precision", "bf16", "--seed"
    assert command(*sampled, 1)[1] == command(*sampled, 1)[1] != command(*sampled, 2)[1]


def test_the_command_prints_each_token_before_it_chooses_the_next(command, tmp_path, monkeypatch, capsys):
    printed = []

    def choose(_sampler, _logits):
        printed.append(capsys.readouterr().out)
        return np.array([63 + len(printed)])  # a, b, c

    monkeypatch.setattr(Sampler, "__call__", choose)
    _, rest, _ = command(add_tokenizer(publish(tiny("gpt2", n_layer=1), tmp_path)), "Hi", "-n", 3)
    assert [*printed, rest] == ["Hi", "a", "b", "c\n"]


@pytest.mark.parametrize(
    ("prompt", "message"), [("x" * 51, "context length is 50"), ("", "prompt is empty"), ("\udcff", "not Unicode")]
)
def test_the_command_refuses_a_prompt_in_one_line(command, tmp_path, prompt, message):
    status, out, err = command(add_tokenizer(publish(tiny("gpt2"), tmp_path)), prompt)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
