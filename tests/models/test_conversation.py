"""Chats that reuse the cache, batches of several lengths, and `portanet chat`."""

import io

import numpy as np
import pytest

import portanet as pn
from portanet import nn
from portanet.cli import main
from portanet.models import Conversation, load_tokenizer
from portanet.models.decoder import Decoder
from portanet.models.sampling import Sampler
from tests.helpers.tiny_models import CHAT_TEMPLATE, add_tokenizer, publish, tiny

pytestmark = pytest.mark.usefixtures("cpu")

PRINTABLE = {"suppress_tokens": list(range(94, 260))}  # so that a reply is its own tokens


@pytest.fixture
def folder(tmp_path):
    return add_tokenizer(publish(tiny("llama"), tmp_path, **PRINTABLE), chat_template=CHAT_TEMPLATE)


@pytest.fixture
def reads(monkeypatch):
    """Gains each chunk of tokens that a model is given."""
    chunks, run = [], Decoder._run
    monkeypatch.setattr(Decoder, "_run", lambda self, given, *rest: chunks.append(given[0]) or run(self, given, *rest))
    return chunks


def answer(folder, messages, count=4):
    tokenizer = load_tokenizer(folder)
    prompt = tokenizer.encode_chat([{"role": role, "content": text} for role, text in messages])
    return tokenizer.decode(pn.models.from_pretrained(folder).generate([prompt], count)[0, len(prompt) :].tolist())


@pytest.mark.parametrize(("family", "changes"), [("gpt2", {}), ("llama", {"sliding_window": 7})])
def test_prompts_of_several_lengths_give_what_each_would_alone(family, changes):
    model = tiny(family, **changes)
    prompts = [np.random.default_rng(length).integers(0, 256, length).tolist() for length in (1, 45, 17)]
    together = model.generate(prompts, 9, min_new_tokens=2, repetition_penalty=1.3)  # the longest outgrows GPT-2
    alone = [model.generate([each], 9, min_new_tokens=2, repetition_penalty=1.3)[0] for each in prompts]
    assert [each.tolist() for each in together] == [each.tolist() for each in alone]


def test_a_turn_reads_only_what_is_new(folder, reads, monkeypatch):
    monkeypatch.setattr("portanet.models.decoder._LEAST_CAPACITY", 16)  # so that the cache has to grow
    chat = Conversation(pn.models.from_pretrained(folder), load_tokenizer(folder), system="Be brief.")
    first = "".join(chat.reply("Hi", 4))
    reads.clear()
    second = "".join(chat.reply("And then?", 4))
    assert sum(map(len, reads)) == len(f"{first[-1]}$[user]And then?$[assistant]") + 3
    said = [("system", "Be brief."), ("user", "Hi"), ("assistant", first), ("user", "And then?")]
    assert (first, second) == (answer(folder, said[:2]), answer(folder, said))


def test_old_turns_make_room_and_the_system_message_stays(folder):
    chat = Conversation(pn.models.from_pretrained(folder), load_tokenizer(folder), system="S")
    replies = ["".join(chat.reply(letter * 35, 4)) for letter in "abcd"]
    assert (chat.forgotten, len(chat.messages)) == (6, 9)
    assert replies[-1] == answer(folder, [("system", "S"), ("user", "d" * 35)])
    with pytest.raises(ValueError, match="context length is 200"):
        chat.reply("e" * 200)
    assert (chat.forgotten, len(chat.messages)) == (6, 9)


def test_deleting_the_forgotten_turns_loses_no_other(folder):
    chat = Conversation(pn.models.from_pretrained(folder), load_tokenizer(folder), system="S")
    for text in "a" * 120, "b" * 30, "c":
        "".join(chat.reply(text, 4))
    assert chat.forgotten == 2
    del chat.messages[1:3]
    "".join(chat.reply("d", 1))
    assert (chat.forgotten, len(chat.messages)) == (0, 7)


def test_only_picks_several_tokens_of_every_text_or_one_of_each():
    model, tokens = tiny("llama"), pn.asarray([[1, 2, 3], [4, 5, 6]])
    whole = model(tokens).detach().numpy()
    for only, expected in ([2, 0], whole[:, [2, 0]]), ([[2], [0]], whole[[0, 1], [2, 0]]):
        np.testing.assert_allclose(model(tokens, only=pn.asarray(only)).detach().numpy(), expected, atol=1e-5)


@pytest.mark.parametrize("change", ["hook", "write"])
def test_a_change_to_the_model_between_two_tokens_is_followed(change):
    model = tiny("llama")
    steps = model.stream([[1, 2, 3]], 9)
    assert [next(steps) for _ in range(4)][-1] != [0]
    if change == "hook":
        model.norm.register_forward_hook(lambda layer, given, out: out * 0)
    else:
        model.lm_head.load_state_dict({"weight": np.zeros((24, 260), np.float32).T})
    assert next(steps) == [0]


@pytest.mark.parametrize(
    "settings", [(0, None, 1, 0), (0.7, None, 1, 0), (1.5, 5, 1, 0), (1, 40, 0.6, 0), (2, None, 0.9, 0.3)]
)
def test_the_device_draws_the_hosts_tokens(settings):
    temperature, top_k, top_p, min_p = settings
    logits = np.random.default_rng(0).normal(0, 2, (50, 64)).astype(np.float32)
    logits[:, :3] = -np.inf
    host, device = (Sampler(temperature, top_k, top_p, 7, min_p) for _ in range(2))
    assert device.on_device(pn.asarray(logits)).tolist() == host(logits).tolist()
    logits[4, 9] = np.nan
    with pytest.raises(ValueError, match="infinite or NaN"):
        device.on_device(pn.asarray(logits))


def test_a_device_that_sorts_well_is_asked_only_for_its_tokens(monkeypatch):
    model, read = tiny("gpt2"), []
    expected = model.generate([[1, 2]], 5, 0.8, top_p=0.9, seed=1).tolist()
    monkeypatch.setattr("portanet.models.decoding.draws_well", lambda device: True)
    monkeypatch.setattr(Sampler, "__call__", lambda self, logits: read.append(logits) or logits.argmax(-1))
    assert (model.generate([[1, 2]], 5, 0.8, top_p=0.9, seed=1).tolist(), read) == (expected, [])
    model.generate([[1, 2]], 5, repetition_penalty=1.2)
    assert len(read) == 5


@pytest.fixture
def command(folder, monkeypatch, capsys):
    def run(name, typed, *options, status=0):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(typed), "ascii"))
        assert main([name, str(folder), *options, "-n", "4", "--temperature", "0"]) == status
        return capsys.readouterr()[status > 0]

    return run


def test_chat_answers_each_line(folder, command):
    first, second = command("chat", "\ufeffHé\r\n\r\nSo?".encode(), "--system", "S").splitlines()
    said = [("system", "S"), ("user", "Hé"), ("assistant", first), ("user", "So?")]
    assert (first, second) == (answer(folder, said[:2]), answer(folder, said))


def test_ctrl_c_stops_only_the_reply(folder, command, monkeypatch):
    run, calls = Decoder._run, []

    def interrupted(self, *arguments):
        logits = run(self, *arguments)
        calls.append(len(arguments[0][0]))
        if calls.count(1) == 2 and calls[-1] == 1:
            raise KeyboardInterrupt
        return logits

    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "_run", interrupted)
        first, second = command("chat", b"Hi\nSo?\n").splitlines()
    assert first == answer(folder, [("user", "Hi")], 2)
    assert second == answer(folder, [("user", "Hi"), ("assistant", first), ("user", "So?")])


def test_generate_reads_standard_input_and_takes_a_system_message(folder, command):
    expected = answer(folder, [("system", "S"), ("user", "one\ntwo")])
    assert command("generate", b"one\r\ntwo\r\n", "-", "--system", "S") == f"{expected}\n"
    quantized = nn.quantize(pn.models.from_pretrained(folder), "q4_0").generate(
        [load_tokenizer(folder).encode("ab")], 4
    )
    assert command("generate", b"ab", "-", "--raw", "--quantize", "q4_0")[:-1] == load_tokenizer(folder).decode(
        quantized[0].tolist()
    )


def test_mistakes_get_one_line(folder, command):
    assert "not UTF-8" in command("generate", b"caf\xe9", "-", status=2)
    assert "not both" in command("generate", b"", "Hi", "--system", "S", "--raw", status=2)
    assert "context length is 200" in command("chat", b"x" * 300, status=2)
    add_tokenizer(folder)
    assert "no place for --system" in command("generate", b"", "Hi", "--system", "S", status=2)
    assert "no chat template" in command("chat", b"Hi", status=2)
