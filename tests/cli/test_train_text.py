import json
import math
import re
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest

import portanet as pn
from portanet.cli import main
from portanet.models.characters import CharacterTokenizer
from portanet.models.text import checksum_of, load_text_model
from portanet.nn import functional as F
from portanet.training import text as text_training
from tests.helpers.memory import resting_memory
from tests.helpers.paths import FIXTURES
from tests.helpers.tiny_models import add_tokenizer, publish, published_weights, tiny, write

LINE = "añb 日本 🙂!\n"
NEW = "--blocks 1 --width 16 --heads 2 --context 8 --batch-size 4 --lr 0.02"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, cpu):
    monkeypatch.chdir(tmp_path)
    Path("poem.txt").write_text(LINE * 40, encoding="utf-8")
    return tmp_path


@pytest.fixture
def train(capsys):
    def run(options, file="poem.txt"):
        assert main(["train", "text", file, "--json", *options.split()]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def generate(capsys):
    def run(model, prompt, *options):
        assert main(["generate", str(model), prompt, "-n", "18", "--temperature", "0", *options]) == 0
        return capsys.readouterr().out[:-1]

    return run


@pytest.fixture
def refusal(capsys):
    def run(*arguments):
        assert main(arguments) == 2
        out, err = capsys.readouterr()
        assert (out, err.count("\n")) == ("", 1)
        return err

    return run


def validation_loss(source, context, windows):
    """Of the model that `generate` would load, worked out without the trainer."""
    model, tokenizer = load_text_model(source)
    tokens = pn.asarray(tokenizer.encode(LINE * 4)[: windows * context + 1])
    return F.cross_entropy(model(tokens[:-1].reshape(windows, context)).flatten(0, 1), tokens[1:]).item()


def test_a_new_model_learns_a_text_and_writes_it(each_engine, train, generate):
    result = train(f"{NEW} --steps 60 --plot curves.svg")
    assert (result["out"], result["steps"], result["train_examples"]) == ("text.safetensors", 60, 352)
    assert result["initial_validation_loss"] > math.log(9) > result["loss"] > result["validation_loss"]
    assert result["validation_loss"] == pytest.approx(validation_loss("text.safetensors", 8, 4), rel=1e-3)
    assert generate("text.safetensors", "añ") == LINE * 2
    assert re.search("training loss.*validation loss", Path("curves.svg").read_text(), re.DOTALL)


def test_the_report(capsys):
    assert main(["train", "text", "poem.txt", *NEW.split(), "--steps", "12", "--eval-every", "8"]) == 0
    assert re.fullmatch(
        r"Device: .*\nData:   poem.txt \(360 tokens to train on, 40 to validate on\)\nModel: .* parameters, f32\n"
        r"Step  0/12  validation loss .*\nStep  8/12  loss .*\nStep 12/12  loss .*\nSaved the model as text.*\n",
        capsys.readouterr().out,
    )


@pytest.mark.long
def test_the_last_tenth_is_never_trained_on(train):
    weights = []
    for ending in ("abab", "bbba"):
        Path("two.txt").write_text("aab" * 12 + ending)
        weights.append(pn.load(train(f"{NEW} --steps 8", "two.txt")["out"])["weights"])
    np.testing.assert_equal(*weights)


def test_a_long_text_is_read_in_pieces_and_has_fewer_windows(monkeypatch):
    monkeypatch.setattr("portanet.training.corpus._CHARACTERS_AT_ONCE", 7)
    monkeypatch.setattr(text_training, "_ENOUGH_WINDOWS", 25)
    corpus = text_training.Corpus.of("".join(map(chr, range(100))), CharacterTokenizer("".join(map(chr, range(100)))))
    plan = {"steps": 1, "batch_size": 2, "lr": 0, "seed": 0, "eval_every": 1, "eval_batches": 1}
    trainer = text_training.TextTrainer(tiny("gpt2"), {}, corpus, context=5, **plan)
    inputs, targets = trainer._examples(pn.arange(trainer.loader.examples))
    assert inputs.tolist() == [list(range(start, start + 5)) for start in range(0, 85, 3)]
    assert targets.tolist() == (inputs + 1).tolist()


@pytest.mark.long
def test_the_encoding_changes_nothing(train):
    Path("windows.txt").write_text(LINE * 40, encoding="utf-16", newline="\r\n")
    assert train(f"{NEW} --steps 2", "windows.txt")["loss"] == train(f"{NEW} --steps 2")["loss"]


@pytest.mark.parametrize("options", ["--accumulate 3 --batch-size 5", "--checkpoint-activations --dropout 0.2"])
@pytest.mark.long
def test_saving_memory_does_not_change_the_result(train, options):
    plain = " ".join(options.split()[-2:])
    saving, usual = (train(f"{NEW} --steps 4 {each}") for each in (options, plain))
    assert saving["loss"] == pytest.approx(usual["loss"], rel=1e-5)
    assert saving["validation_loss"] == pytest.approx(usual["validation_loss"], rel=1e-5)


@pytest.mark.long
def test_saving_memory_saves_memory(train):
    def peak(options):
        before = resting_memory()
        train(f"{NEW} --steps 1 --blocks 4 --batch-size 32 --context 32 {options}")
        return pn.memory_stats().peak - before

    usual = peak("")
    assert peak("--accumulate 4") < usual / 2
    assert peak("--checkpoint-activations") < usual * 0.7


@pytest.mark.long
@pytest.mark.parametrize("precision", ["f16 --accumulate 2", "ternary"])
def test_narrow_weights_train_and_generate(train, generate, precision):
    result = train(f"{NEW} --steps 60 --precision {precision}")
    assert result["validation_loss"] == pytest.approx(validation_loss(result["out"], 8, 4), abs=0.02)
    assert generate(result["out"], "añ") == LINE * 2


@pytest.mark.parametrize(
    ("family", "options"), [("gpt2", "--lora 2"), pytest.param("llama", "", marks=pytest.mark.long)]
)
def test_fine_tuning(here, train, generate, monkeypatch, family, options):
    add_tokenizer(publish(tiny(family), here / "base"))
    result = train(f"--from base {options} --steps 8 --context 16 --lr 0.02")
    assert result["initial_validation_loss"] == pytest.approx(validation_loss("base", 16, 4), rel=1e-4)
    assert result["validation_loss"] < result["initial_validation_loss"] - 0.5
    saved, weight_keys = pn.load("text.safetensors"), {"adapters", "base_checksum"} if options else {"weights"}
    assert saved.keys() == {"kind", "version", "base", "training"} | weight_keys
    assert saved["training"]["state"].keys() == {"step", "stretches", "scores"}
    assert all(".lora." in name for name in saved.get("adapters", []))

    monkeypatch.chdir("base")
    assert validation_loss("../text.safetensors", 16, 4) == pytest.approx(result["validation_loss"], rel=1e-4)
    assert generate("../text.safetensors", "a") != generate(".", "a")


@pytest.mark.long
def test_adapters_can_be_fine_tuned_in_turn(train):
    first = train(f"{NEW} --steps 2")
    second = train(f"--from {first['out']} --lora 2 --steps 2")
    third = train(f"--from {second['out']} --steps 2")
    assert second["initial_validation_loss"] == pytest.approx(first["validation_loss"])
    assert third["initial_validation_loss"] == pytest.approx(second["validation_loss"], rel=1e-5)
    assert third["validation_loss"] == pytest.approx(validation_loss(third["out"], 8, 4), rel=1e-5)


def test_no_model_that_the_base_needs_is_replaced(train, refusal):
    train(f"{NEW} --steps 1 --out first")
    train("--from first --steps 1 --out second")
    assert "first, which this run reads" in refusal("train", "text", "poem.txt", "--from", "second", "--out", "first")
    load_text_model("second")


def test_only_an_earlier_run_is_replaced_in_a_folder_that_is_read(here, train, refusal):
    add_tokenizer(publish(tiny("gpt2"), here / "base"))
    Path("base/config.json").rename("blob")
    Path("base/config.json").symlink_to(here / "blob")  # as in the hub's cache
    for out in ["base/model.safetensors", "base/config.json"]:
        assert "reads the folder base" in refusal("train", "text", "poem.txt", "--from", "base", "--out", out)
    for _ in range(2):
        train("--from base --lora 2 --steps 1 --context 8 --eval-batches 1 --out base/adapters")


def test_the_files_of_version_1_still_open(generate):
    """The adapters were trained on another line, and name a base that is now only beside them."""
    assert generate(FIXTURES / "text-v1.safetensors", "añ") == LINE * 2
    assert generate(FIXTURES / "adapters-v1.safetensors", "añ") == "añ日" * 6 + "añ"


def test_generate_names_what_is_wrong_with_a_file(refusal):
    model = str(FIXTURES / "text-v1.safetensors")
    assert "does not know the character 'z'" in refusal("generate", model, "az")
    assert "there is no file lost.safetensors" in refusal("generate", "lost.safetensors", "a")
    assert "`portanet train text` did not save" in refusal("generate", str(FIXTURES / "classifier-v1.safetensors"), "a")
    for change, message in [
        ({"version": 2}, "version 2.*upgrade portanet"),
        ({"characters": "ab"}, "do not make a model"),
        ({"gpt2": {"colour": 1}}, "do not make a model"),
    ]:
        pn.save(pn.load(model) | change, "changed")
        assert re.search(message, refusal("generate", "changed", "a"))


def test_adapters_need_their_base(train, refusal):
    adapters = shutil.copy(FIXTURES / "adapters-v1.safetensors", ".")
    assert "text-v1.safetensors, which is gone" in refusal("generate", adapters, "a")
    train(f"{NEW} --steps 1 --width 4 --out text-v1.safetensors")
    assert "for other weights than text-v1.safetensors has now" in refusal("generate", adapters, "a")
    pn.save({key: value for key, value in pn.load(adapters).items() if key != "base_checksum"}, "unchecked")
    assert "for other weights" in refusal("generate", "unchecked", "a")
    shutil.copy(adapters, "text-v1.safetensors")
    assert "has replaced a model that it was trained from" in refusal("generate", adapters, "a")


def test_adapters_refuse_a_base_of_the_same_shape_with_other_weights(here, train, generate, refusal):
    weights = published_weights(tiny("gpt2"))
    add_tokenizer(publish(tiny("gpt2"), here / "base", weights))
    options = "--from base --lora 2 --steps 1 --context 8 --eval-batches 1 --precision bf16 --out adapters --resume"
    train(options)
    publish(tiny("gpt2"), here / "base", {f"transformer.{name}": array for name, array in weights.items()})
    generate("adapters", "a", "-n", "1", "--precision", "f16")

    publish(tiny("gpt2"), here / "base", weights | {"h.1.mlp.c_fc.weight": weights["h.1.mlp.c_fc.weight"] * 1.001})
    assert re.search("other weights than .*base has now; put back", refusal("generate", "adapters", "a"))
    assert "the checksum of the weights in --from was" in refusal("train", "text", "poem.txt", *options.split())


def test_the_checksum_that_files_hold_never_changes(here):
    """Whole numbers below 256 are the same in every dtype."""
    weights = {"h.0.weight": np.arange(200).reshape(20, 10), "bias": np.arange(3)}
    rows = weights["h.0.weight"][[0, 2, 5, 7, 10, 12, 15, 17]]
    expected = zlib.crc32(
        b"bias" + weights["bias"].astype("<f4").tobytes() + b"h.0.weight" + rows.astype("<f4").tobytes()
    )
    for dtype in (pn.float32, pn.bfloat16):
        write(here / "base", {}, {name: array.astype(dtype.numpy) for name, array in weights.items()})
        assert checksum_of("base") == f"{expected:08x}"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere.txt", "nowhere.txt"),
        ("empty.txt", "empty.txt is empty"),
        ("poem.txt --context 360", "has 360 tokens to train on .* needs 361 and 2; give more text"),
        ("poem.txt --lora 4", "--lora needs --from"),
        ("poem.txt --from old --width 128", "--width is for a new model"),
        ("poem.txt --from old --context 9", "at most 8 tokens"),
        ("poem.txt --from old --precision ternary", "ternary weights cannot be fine-tuned"),
        ("poem.txt --from old --out ./old", "--out would replace old"),
        ("poem.txt --out poem.txt", "--out would replace poem.txt"),
        ("poem.txt --out nowhere/model", "there is no folder"),
        ("poem.txt --heads 3", "--heads is 3, and must divide --width, 128"),
        ("poem.txt --dropout nan", "--dropout.*nan"),
        ("poem.txt --lr 0", "--lr.*not a positive number"),
        ("poem.txt --resume", "--resume needs --out"),
    ],
)
def test_a_mistake_gets_one_line_before_any_training(here, refusal, arguments, message):
    Path("empty.txt").touch()
    shutil.copy(FIXTURES / "text-v1.safetensors", "old")
    assert re.search(message, refusal("train", "text", *arguments.split()))
    assert {path.name for path in here.iterdir()} == {"empty.txt", "old", "poem.txt"}
