"""Tokenizers in GGUF files. The expected tokens are llama.cpp's, and are checked against it where it is installed."""

import json

import pytest

from portanet.errors import ArgumentError, FileAccessError, FileFormatError
from portanet.models import load_tokenizer
from tests.helpers.gguf_writing import write_gguf
from tests.helpers.tiny_models import add_tokenizer

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
HI = [{"role": "user", "content": "hi"}]
TEMPLATE = (
    "{{ bos_token }}{% for each in messages %}{{ each.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}>{% endif %}"
)

BYTES = set(map(chr, [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x144)]))  # as GPT-2 writes them
MERGES = ["h i", "Ġ hi", "1 2", "12 3", "3 4", "' S", "'S o", "a B", "Ġ Ġ", "Ġ 1", "! Ċ", "!Ċ /", "! !", "( hi"]
BYTE_LEVEL = (
    {"<bos>": CONTROL, "<stop>": CONTROL}
    | dict.fromkeys(sorted(BYTES - {"Ą"}), NORMAL)  # SmolLM2 too has no byte 4
    | dict.fromkeys([*(merge.replace(" ", "") for merge in MERGES), "whole", "<|im_end|>"], NORMAL)
    | {"<think>": USER_DEFINED, "<é>": USER_DEFINED, "[PAD9]": UNUSED}
)
SCORES = {"bc": -1, "ab": -2, "hi": -3, "▁hi": -4, "▁a": -5, "abc": -6, "▁▁": -99, "▁▁▁": -99, "▁▁▁▁": -99}
SENTENCEPIECE = (
    {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL}
    | {f"<0x{byte:02X}>": BYTE for byte in range(256)}
    | dict.fromkeys([*"▁abchi>", *reversed(SCORES)], NORMAL)
    | {"<|endoftext|>": CONTROL, "<end_of_turn>": NORMAL}
)
GEMMA = SENTENCEPIECE | dict.fromkeys(["  ", "   ", "\n", "\n\n"], USER_DEFINED)


def described(types, **settings):
    settings = {"tokens": list(types), "token_type": list(types.values())} | settings
    return {f"tokenizer.ggml.{name}": value for name, value in settings.items()}


def byte_level(pre="gpt-2", types=BYTE_LEVEL, **settings):
    usual = {"model": "gpt2", "pre": pre, "merges": MERGES, "bos_token_id": 0, "eos_token_id": 1}
    return described(types, **usual | settings)


def sentencepiece(types=SENTENCEPIECE, **settings):
    return described(types, **{"model": "llama", "scores": [float(SCORES.get(x, 0)) for x in types]} | settings)


MIXED = "whole 1234 'So a'So aB  1!\n/(hi"
# The metadata, a text, its tokens with a · between them, and what they decode to if that is not the text.
CASES = {
    "gpt-2": (byte_level(), MIXED, "w·h·o·l·e·Ġ·123·4·Ġ·'·S·o·Ġ·a·'·S·o·Ġ·aB·Ġ·Ġ1·!·Ċ·/·(·hi", None),
    "smollm": (byte_level("smollm"), MIXED, "w·h·o·l·e·Ġ·1·2·3·4·Ġ·'·S·o·Ġ·a·'·S·o·Ġ·aB·ĠĠ·1·!·Ċ·/·(·hi", None),
    "llama-bpe": (byte_level("llama-bpe"), MIXED, "<bos>·whole·Ġ·123·4·Ġ·'·S·o·Ġ·a·'S·o·Ġ·aB·Ġ·Ġ·1·!Ċ·/·(·hi", None),
    "qwen2": (byte_level("qwen2"), MIXED, "w·h·o·l·e·Ġ·1·2·3·4·Ġ·'·S·o·Ġ·a·'S·o·Ġ·aB·Ġ·Ġ·1·!Ċ·/·(·hi", None),
    "tekken": (byte_level("tekken"), MIXED, "<bos>·whole·Ġ·1·2·3·4·Ġ·'·S·o·Ġ·a·'So·Ġ·a·B·Ġ·Ġ·1·!Ċ/·(hi", None),
    "digits in threes": (byte_level("llama3", add_bos_token=False), "1134 1", "1·1·3·4·Ġ·1", None),
    "both ends": (byte_level(add_bos_token=True, add_eos_token=True), "hi", "<bos>·hi·<stop>", None),
    "types": (
        byte_level(),
        "<think><é>é<|im_end|> hi<stop>",
        "<think>·<é>·Ã·©·<|im_end|>·Ġhi·<stop>",
        "<think><é>é hi",
    ),
    "unused": (byte_level(), "[PAD9]", "[·P·A·D·9·]", None),
    "a byte with no token": (byte_level(), "!\4!", "!·!", "!!"),
    "scores": (sentencepiece(), "hi abc ab", "<s>·▁hi·▁a·bc·▁·ab", None),
    "equal scores": (sentencepiece(), "      c", "<s>·▁▁▁▁·▁▁▁·c", None),
    "bytes": (sentencepiece(), "é\n", "<s>·▁·<0xC3>·<0xA9>·<0x0A>", None),
    "nothing": (sentencepiece(), "", "<s>", None),
    "after a control token": (sentencepiece(add_bos_token=False), "hi</s> c", "▁hi·</s>·▁▁·c", "hi  c"),
    "phi-3": (sentencepiece() | {"general.name": "Phi3"}, "</s>\n hi", "<s>·</s>·▁hi", "hi"),
    "gemma": (sentencepiece(GEMMA, add_space_prefix=False), " hi     hi\n\n\n", "<s>·▁hi·   ·  ·hi·\n\n·\n", None),
}
HARMONY = dict.fromkeys(["<|end|>", "<|return|>", "<|call|>"], CONTROL)
ENDS = {
    "by text": (byte_level(), {"<stop>", "<|im_end|>"}),
    "by role": (byte_level(eot_token_id=0, eom_token_id=2), {"<stop>", "<|im_end|>", "<bos>", "!"}),
    "by default": (sentencepiece(eos_token_id=9999), {"</s>", "<|endoftext|>", "<end_of_turn>"}),
    "of a file": (byte_level(types=BYTE_LEVEL | {"<|file_sep|>": NORMAL}), {"<stop>", "<|im_end|>", "<|file_sep|>"}),
    "not of a part": (byte_level(types=BYTE_LEVEL | HARMONY), {"<stop>", "<|im_end|>", "<|return|>", "<|call|>"}),
}


@pytest.fixture
def load(tmp_path):
    return lambda metadata: load_tokenizer(write_gguf(tmp_path / "model.gguf", metadata))


def spelled(metadata, tokens):
    return "·".join(metadata["tokenizer.ggml.tokens"][token] for token in tokens)


@pytest.mark.parametrize(("metadata", "text", "expected", "decoded"), CASES.values(), ids=CASES)
def test_tokens(load, tmp_path, metadata, text, expected, decoded):
    tokenizer = load(metadata)
    tokenizer.save(tmp_path / "saved")
    for each in (tokenizer, load_tokenizer(tmp_path / "saved")):
        tokens = each.encode(text)
        assert spelled(metadata, tokens) == expected
        assert each.decode(tokens) == "".join(each.decode_stream(tokens)) == (decoded or text)


@pytest.mark.parametrize(("metadata", "expected"), ENDS.values(), ids=ENDS)
def test_end_tokens(load, metadata, expected):
    assert {spelled(metadata, [token]) for token in load(metadata).end_tokens} == expected


def test_llama_cpp_gives_what_these_tests_expect(tmp_path):
    llama_cpp = pytest.importorskip("llama_cpp")

    def opened(metadata):
        parameters = llama_cpp.llama_model_default_params()
        parameters.vocab_only = True
        path = str(write_gguf(tmp_path / "model.gguf", metadata))
        return llama_cpp._internals.LlamaModel(path_model=path, params=parameters, verbose=False)

    for metadata, text, expected, _ in CASES.values():
        assert spelled(metadata, opened(metadata).tokenize(text.encode(), add_bos=True, special=True)) == expected
    for metadata, expected in ENDS.values():
        model, texts = opened(metadata), metadata["tokenizer.ggml.tokens"]
        assert {text for at, text in enumerate(texts) if llama_cpp.llama_vocab_is_eog(model.vocab, at)} == expected


def test_an_unused_token_has_no_text(load):
    assert load(byte_level()).decode([list(BYTE_LEVEL).index(text) for text in ("hi", "[PAD9]")]) == "hi"


def test_a_chat_with_and_without_the_reply_opened(load):
    metadata = sentencepiece() | {"tokenizer.chat_template": TEMPLATE}
    tokenizer = load(metadata)
    assert spelled(metadata, tokenizer.encode_chat(HI)) == "<s>·▁hi·</s>·▁·>"
    text = tokenizer.render_chat(HI, add_generation_prompt=False)
    tokens, spans = tokenizer.encode_with_spans(text, [range(3), range(3, 5), range(5, 9)])
    assert (text, spans) == ("<s>hi</s>", [range(1), range(1, 2), range(2, 3)])
    assert tokens == tokenizer.encode_chat(HI, add_generation_prompt=False)


def test_spans_count_characters_and_take_a_token_that_they_cut(load):
    spans = [range(1), range(1, 4), range(2, 4), range(3)]  # of two tokens for é, and one for the rest
    found = load(byte_level("llama-bpe")).encode_with_spans("é hi", spans)[1]
    assert found == [range(2), range(2, 3), range(2, 3), range(3)]


def test_templates_are_saved_over_those_of_another_tokenizer(load, tmp_path):
    def saved(templates):
        load(byte_level() | templates).save(tmp_path / "saved")
        return load_tokenizer(tmp_path / "saved")

    named = {"tokenizer.chat_template.tool_use": "tools", "tokenizer.chat_templates": ["tool_use"]}
    assert saved({"tokenizer.chat_template": "lone"}).render_chat(HI) == "lone"
    assert saved({"tokenizer.chat_template": TEMPLATE} | named).render_chat(HI) == "<bos>hi<stop>>"
    with pytest.raises(ArgumentError, match="are tool_use, and none is the default"):
        saved(named).render_chat(HI)
    with pytest.raises(ArgumentError, match="has no chat template"):
        saved({}).render_chat(HI)
    with pytest.raises(FileAccessError, match="cannot save the tokenizer"):
        saved({}).save(tmp_path / "model.gguf")


def test_transformers_reads_what_is_saved(load, tmp_path, transformers):
    chats = {"tokenizer.chat_template": TEMPLATE}
    published = add_tokenizer(
        tmp_path, chat_template=TEMPLATE, tokenizer_class="GPT2Tokenizer", add_prefix_space=True, pad_token="<new>"
    )
    tokenizers = [
        load_tokenizer(published),
        load(byte_level("llama-bpe", bos_token_id=2) | {"tokenizer.chat_template": "hi"}),
    ]
    tokenizers += [load(CASES[name][0] | chats) for name in ("tekken", "both ends", "scores", "gemma")]
    text = f"{MIXED}<new></s> abc<|im_end|>é   hi\n\n"
    for tokenizer in tokenizers:
        tokenizer.save(tmp_path / "saved")
        (tmp_path / "saved/config.json").write_text(json.dumps({"model_type": "llama"}))
        theirs, ours = (
            transformers.AutoTokenizer.from_pretrained(tmp_path / "saved"),
            load_tokenizer(tmp_path / "saved"),
        )
        assert theirs.encode(text) == ours.encode(text) == tokenizer.encode(text)
        chat = theirs.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
        assert chat == ours.encode_chat(HI) == tokenizer.encode_chat(HI)


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({}, "has no tokenizer.ggml.model"),
        (byte_level(model="bert"), "the tokenizer model 'bert' is not supported"),
        (byte_level("deepseek-llm"), "the pre-tokenizer 'deepseek-llm' is not supported"),
        (byte_level(None), "has no tokenizer.ggml.pre"),
        (byte_level(merges=None), "has no tokenizer.ggml.merges"),
        (byte_level(merges=["no such"]), "is damaged"),
        (byte_level(tokens=[1, 2]), "tokenizer.ggml.tokens cannot be .* a list of strings"),
        (byte_level(tokens=["a", "b", "a"]), "has the token 'a' twice"),
        (byte_level(add_bos_token="yes"), "tokenizer.ggml.add_bos_token cannot be"),
        (byte_level(**{"metaspace.prepend_scheme": "first"}), "prepend_scheme.* is not supported"),
        (sentencepiece(scores=[0.0]), "tokenizer.ggml.scores has 1 items"),
        (sentencepiece({"a": NORMAL}), "adds a bos token, but"),
        (sentencepiece() | {"tokenizer.chat_template": 3}, "tokenizer.chat_template cannot be 3"),
    ],
)
def test_refusals(load, metadata, cause):
    with pytest.raises(FileFormatError, match=rf"the tokenizer of .*model\.gguf.*{cause}"):
        load(metadata)
