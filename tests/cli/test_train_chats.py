"""`portanet train text` on JSON Lines and on quantized weights, and `portanet export`."""

import copy
import dataclasses
import importlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import portanet as pn
from portanet import nn
from portanet.bench.gguf_files import write_model
from portanet.cli import main
from portanet.data.records import Record
from portanet.errors import FileFormatError
from portanet.models import from_pretrained, load_tokenizer, save_adapters
from portanet.models.export import export
from portanet.models.repository import Repository
from portanet.models.text import load_text_model
from portanet.nn import functional as F
from portanet.training.corpus import Chats, Example
from tests.helpers.memory import resting_memory
from tests.helpers.tiny_models import CHAT_TEMPLATE, add_tokenizer, publish, published_weights, tiny

TOKENS = np.array([[3, 70, 21, 9, 54, 2]])


def chat(*texts, **extra):
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return {"messages": messages, **extra}


def write_lines(name, *records):
    Path(name).write_text("".join(f"{each if isinstance(each, str) else json.dumps(each)}\n" for each in records))
    return name


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, cpu):
    monkeypatch.chdir(tmp_path)
    add_tokenizer(
        publish(tiny("llama", hidden_size=32, num_hidden_layers=1), Path("base")), chat_template=CHAT_TEMPLATE
    )
    write_lines("chats.jsonl", *[chat("q" * (number % 5), "yes" + "!" * (number % 3)) for number in range(20)])


@pytest.fixture
def run(capsys):
    def run_command(line, status=0):
        assert main(line.split()) == status
        out, err = capsys.readouterr()
        assert not status or err.count("\n") == 1
        return err if status else json.loads(out) if "--json" in line else out

    return run_command


@pytest.fixture(scope="session")
def peft(transformers):
    return importlib.import_module("peft") if os.environ.get("CI") else pytest.importorskip("peft")


def logits(model):
    with pn.no_grad():
        return model(pn.asarray(TOKENS)).numpy()


def their_logits(torch, model):
    with torch.no_grad():
        return model.eval()(torch.asarray(TOKENS)).logits.numpy()


def learnt(record, **settings):
    """The text of each example, with what is not learnt as dots."""
    tokenizer = load_tokenizer(add_tokenizer(Path("base"), **{"chat_template": CHAT_TEMPLATE} | settings))
    examples = Chats.of([Record(record["messages"], "")] * 2, tokenizer).train
    shown = {-100: ".", 256: "$"}
    return ["".join(shown.get(each) or tokenizer.decode([each]) for each in x.targets.tolist()) for x in examples]


def test_only_the_assistants_tokens_and_their_end_are_learnt():
    between = "." * len("[user]c$[assistant]")
    assert learnt(chat("a", " b", "c", "d", "unanswered")) == [f"{between[1:]} b${between}d$"]
    record = chat("a", "b", "c", "d")
    record["messages"][1]["weight"] = 0
    assert learnt(record) == [f"{between[1:]}..{between}d$"]


def test_a_reply_that_the_template_later_rewrites_is_learnt_as_it_is_first_written():
    template = CHAT_TEMPLATE.replace("{{ message.content }}", "{{ message.content if loop.last else '' }}")
    assert [each.lstrip(".") for each in learnt(chat("", "b", "", "d"), chat_template=template)] == ["b$", "d$"]


def test_a_system_message_that_the_template_puts_in_the_last_question_is_in_every_example():
    template = (
        "{% for message in messages[1:] %}{% if message.role == 'user' %}[{{ messages[0].content if loop.last }}"
        "{{ message.content }}]{% else %} {{ message.content + eos_token }}{% endif %}{% endfor %}"
    )
    record = {"messages": [{"role": "system", "content": "SS"}, *chat("a", "b", "c", "d")["messages"]]}
    assert learnt(record, chat_template=template) == [".... b$", "." * len("a] b$[SSc]") + " d$"]


def test_tool_calls_that_the_template_leaves_out_are_refused():
    record = chat("a", "")
    record["messages"][1]["tool_calls"] = [{"name": "f"}]
    with pytest.raises(FileFormatError, match="leaves out tool_calls"):
        learnt(record)
    template = CHAT_TEMPLATE.replace("{{ message.content }}", "{{ message.tool_calls[0].name if message.tool_calls }}")
    assert learnt(record, chat_template=template)[0].lstrip(".") == "f$"


def test_a_long_chat_is_cut_so_that_each_target_is_learnt_once_and_has_a_context():
    targets = np.where(np.arange(30) % 13 > 3, np.arange(30) + 1, -100).astype(np.int32)
    windows = list(Example(np.arange(30, dtype=np.int32), targets).windows(8))
    assert [x for each in windows for x in each.targets if x >= 0] == targets[targets >= 0].tolist()
    assert all(len(each.inputs) <= 8 and (each.targets[:4] == -100).all() for each in windows)
    assert all(np.isin(each.targets - each.inputs, [1, *(-100 - each.inputs)]).all() for each in windows)


def test_the_held_out_loss_is_that_of_the_replies_and_parts_of_a_batch_change_nothing(run):
    whole, parts = (
        run(f"train text chats.jsonl --from base --lora 2 --steps 3 --lr 0.02 --json {option}")
        for option in ("", "--accumulate 2")
    )
    model, tokenizer, losses = *load_text_model("base"), []
    for messages in chat("qqqq", "yes")["messages"], chat("qqqq", "yes!")["messages"]:
        tokens = pn.asarray(tokenizer.encode_chat(messages, add_generation_prompt=False))
        each = F.cross_entropy(model(tokens[None, :-1])[0], tokens[1:], reduction="none")
        losses += each[-len(messages[1]["content"]) - 1 :].tolist()
    assert whole["initial_validation_loss"] == pytest.approx(np.mean(losses), rel=1e-5)
    assert whole["validation_loss"] < whole["initial_validation_loss"] - 0.3
    assert parts["validation_loss"] == pytest.approx(whole["validation_loss"], rel=1e-4)


def test_logits_in_chunks_give_the_same_gradients_in_less_memory(monkeypatch):
    model, tokens = tiny("gpt2", vocab_size=3000, n_embd=4, n_layer=1), pn.randint(0, 3000, (8, 33))

    def step():
        model.zero_grad()
        resting = resting_memory()
        pn.jit(lambda: model.losses(tokens[:, :-1], tokens[:, 1:])[0].backward())()
        return pn.memory_stats().peak - resting, model.wte.weight.grad.numpy()

    peak, expected = step()
    monkeypatch.setattr("portanet.models.language._MOST_LOGITS", 1)
    smaller, found = step()
    assert_allclose(found, expected, atol=1e-4)
    assert smaller < peak / 3


def test_texts_are_learnt_as_texts(run):
    write_lines("texts.jsonl", *[{"text": "abc" * 5, "id": number} for number in range(9)], "")
    run("train text texts.jsonl --steps 1 --context 4 --blocks 1 --width 8 --out new.safetensors")
    assert pn.load("new.safetensors")["characters"] == "\nabc"
    assert "129 tokens to train on, 15 to validate" in run("train text texts.jsonl --from base --steps 1 --context 4")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('{"messages": [', "is not JSON (Expecting value, at column 15)"),
        ("[1]", "is not a JSON object"),
        ({"conversations": []}, "its keys are 'conversations'"),
        ({"messages": [{"role": "user"}]}, 'has in message 1 no string for its "content"'),
        ({"messages": [{"role": "Assistant", "content": "a"}]}, "the role 'Assistant'; use one of system, "),
        (chat("a"), "has nothing to learn"),
        ({"messages": chat("a", "b")["messages"][1:]}, "begins with the assistant"),
        (chat("a", "b", tools=[{}]), "has 'tools', which is not supported"),
        (chat("a", "\ud83d"), "lone surrogate"),
    ],
)
def test_a_bad_line_is_named(run, line, said):
    error = run(f"train text {write_lines('bad.jsonl', chat('a', 'b'), '', line)} --from base --steps 1", 2)
    assert ("bad.jsonl, line 3, " in error, said in error) == (True, True)


def test_mistakes_get_one_line(run):
    assert "line 1, is a chat" in run("train text chats.jsonl", 2)
    assert "--quantize needs" in run("train text chats.jsonl --from base --quantize q4_0", 2)
    assert "name it .jsonl" in run(f"train text {write_lines('chats.json', [chat('a', 'b')])} --from base", 2)
    assert "the only chat" in run(f"train text {write_lines('one.jsonl', chat('a', 'b'))} --from base", 2)
    run("train text chats.jsonl --from base --lora 1 --quantize q8_0 --steps 1 --out a.safetensors")
    assert "export --merge" in run("train text chats.jsonl --from a.safetensors --lora 1", 2)
    assert "not an empty folder" in run("export a.safetensors base", 2)
    assert "did not save" in run("export base/model.safetensors out", 2)
    assert "needs --merge" in run("export a.safetensors out --precision f16", 2)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_peft_and_transformers_load_what_is_exported(run, torch, transformers, peft, family, monkeypatch):
    monkeypatch.setattr("portanet.models.export._SHARD_BYTES", 40_000)
    add_tokenizer(publish(tiny(family), Path("base")), chat_template=CHAT_TEMPLATE)
    run("train text chats.jsonl --from base --lora 2 --steps 2 --lr 0.05 --out tuned.safetensors")
    run("export tuned.safetensors adapters")
    run("export tuned.safetensors merged --merge")
    expected, load = logits(load_text_model("tuned.safetensors")[0]), transformers.AutoModelForCausalLM.from_pretrained
    assert np.abs(expected - logits(from_pretrained("base"))).max() > 0.1
    assert_allclose(their_logits(torch, peft.PeftModel.from_pretrained(load("base"), "adapters")), expected, atol=1e-4)
    assert_allclose(their_logits(torch, load("merged")), expected, atol=1e-4)
    for folder in "adapters", "merged":
        model, tokenizer = load_text_model(folder)
        assert_allclose(logits(model), expected, atol=1e-4)
        assert tokenizer.encode_chat(chat("a")["messages"]) == load_tokenizer("base").encode_chat(chat("a")["messages"])


@pytest.mark.parametrize("source", ["base --quantize q4_0", "base.gguf"])
def test_adapters_train_on_quantized_weights_and_merge_into_floats(run, torch, transformers, source):
    base = from_pretrained("base")
    write_model(Path("base.gguf"), "llama", base.config, published_weights(base), lambda key: "f16")
    result = run(f"train text chats.jsonl --from {source} --lora 2 --steps 4 --lr 0.02 --out q.safetensors --json")
    assert result["validation_loss"] < result["initial_validation_loss"] - 0.3
    tuned, _ = load_text_model("q.safetensors")
    assert isinstance(tuned.lm_head.weight, nn.QuantizedWeight)
    assert ("GGUF" if "gguf" in source else "quantized") in export("q.safetensors", Path("own"), merge=False).caveat
    run("export q.safetensors merged --merge")
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged")
    assert_allclose(their_logits(torch, merged), logits(tuned), atol=1e-4)


@pytest.mark.parametrize("source", ["adapters", "both", "me/lora"])
def test_adapters_on_pefts_adapters_are_exported_only_merged(run, source, monkeypatch):
    run("train text chats.jsonl --from base --lora 2 --steps 2 --lr 0.05 --out a.safetensors")
    run("export a.safetensors adapters")
    shutil.copytree("adapters", shutil.copytree("base", "both"), dirs_exist_ok=True)
    monkeypatch.setattr(Repository, "_download", lambda self, file: Path("adapters", file))
    run(f"train text chats.jsonl --from {source} --lora 2 --steps 2 --lr 0.05 --out b.safetensors")
    assert "add --merge" in run("export b.safetensors refused", 2)
    for tuned, folder in ("b.safetensors", "second"), (source, "first"):
        run(f"export {tuned} {folder} --merge")
        assert_allclose(logits(from_pretrained(folder)), logits(load_text_model(tuned)[0]), atol=1e-4)


def test_the_adapters_own_template_is_used_with_the_bases_tokenizer():
    save_adapters(nn.add_lora(from_pretrained("base"), 1), "adapters", base=Path("base"))
    Path("adapters/chat_template.jinja").write_text("<{{ messages[0].content }}>")
    assert load_tokenizer("adapters").render_chat(chat("a")["messages"]) == "<a>"


def test_a_chain_of_adapters_is_merged_before_it_is_quantized(run):
    for source, out in ("base", "a.safetensors"), ("a.safetensors", "b.safetensors"):
        run(f"train text chats.jsonl --from {source} --lora 2 --steps 1 --lr 0.05 --out {out}")
    first = nn.quantize(load_text_model("a.safetensors")[0], "q8_0")
    expected = logits(nn.load_lora(first, pn.load("b.safetensors")["adapters"]))
    assert_allclose(logits(load_text_model("b.safetensors", quantize="q8_0")[0]), expected, atol=1e-5)
    assert "add --merge" in run("export b.safetensors out", 2)


def test_a_model_from_scratch_is_exported_with_its_characters(run, torch, transformers):
    Path("poem.txt").write_text("añ b\n" * 30, encoding="utf-8")
    run("train text poem.txt --steps 1 --context 8 --blocks 1 --width 8 --out new.safetensors")
    run("export new.safetensors out")
    model, tokenizer = load_text_model("new.safetensors")
    tokens = transformers.AutoTokenizer.from_pretrained("out").encode("ñ a\n")
    assert tokens == tokenizer.encode("ñ a\n")
    theirs = transformers.AutoModelForCausalLM.from_pretrained("out")(torch.asarray([tokens])).logits
    assert_allclose(theirs.detach().numpy(), model(pn.asarray([tokens])).detach().numpy(), atol=1e-4)
    run("train text poem.txt --steps 1 --context 8 --blocks 1 --width 8 --precision ternary --out three.safetensors")
    run("export three.safetensors three")
    run("train text poem.txt --steps 1 --from new.safetensors --out again.safetensors")
    run("export again.safetensors again --precision bf16")
    assert json.loads(Path("again/config.json").read_text())["dtype"] == "bfloat16"
    ternary, x = load_text_model("three.safetensors")[0].h[0].attn.c_attn, pn.randn((2, 8))
    assert_allclose(
        from_pretrained("three").h[0].attn.c_attn(x).detach().numpy(),
        F.bit_linear(x, ternary.weight, ternary.bias).detach().numpy(),
        atol=1e-5,
    )


def test_pefts_own_adapters_load_and_go_back(torch, transformers, peft):
    load = transformers.AutoModelForCausalLM.from_pretrained
    patterns = {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {r"mlp\..*": 5}}
    config = peft.LoraConfig(r=2, target_modules=["v_proj", "q_proj", "up_proj"], use_rslora=True, **patterns)
    theirs = peft.get_peft_model(load("base"), dataclasses.replace(config, init_lora_weights=False))
    theirs.save_pretrained("theirs")
    expected, ours = their_logits(torch, theirs), from_pretrained("theirs")
    assert_allclose(logits(ours), expected, atol=1e-4)
    save_adapters(ours, "back", base="base")
    assert_allclose(their_logits(torch, peft.PeftModel.from_pretrained(load("base"), "back")), expected, atol=1e-4)

    stated = json.loads(Path("theirs/adapter_config.json").read_text())
    refused = {"use_dora": True, "modules_to_save": ["norm"], "init_lora_weights": "pissa", "peft_type": "IA3", "r": 9}
    for name, value in refused.items():
        Path("theirs/adapter_config.json").write_text(json.dumps(stated | {name: value}))
        with pytest.raises(FileFormatError, match="says 9" if name == "r" else f"option {name}="):
            pn.models.load_adapters(copy.deepcopy(ours), "theirs")
