"""`portanet train images`, and `predict` on what it saves."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from portanet.cli import main
from portanet.cli.train import mnist as train_mnist
from portanet.cli.train_images import images as train_images
from portanet.data import load_mnist, mnist, read_picture
from portanet.data.preprocessing import style_of
from portanet.errors import ArgumentError
from portanet.models import ImageClassifier

pytestmark = pytest.mark.usefixtures("cpu")

DIGITS = load_mnist(mnist._SAMPLE).test_images
# All three have one grey level, so only a model that sees colour can tell them apart.
FRUIT = {"cherry": (200, 60, 60), "lime": (40, 140, 70), "mûre noire": (100, 80, 220)}


def labels_of(capsys, model, *pictures):
    capsys.readouterr()
    assert main(["predict", str(model), *map(str, pictures)]) == 0
    return [line.split("\t")[1] for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize("architecture", ["mlp", "cnn", "vit"])
def test_colour_pictures_in_named_folders(tmp_path, monkeypatch, capsys, architecture):
    monkeypatch.chdir(tmp_path)
    noise = np.random.default_rng(0)
    for name, colour in FRUIT.items():
        (folder := tmp_path / "fruit" / name).mkdir(parents=True)
        for number in range(10):
            Image.fromarray(noise.normal(colour, 5, (6, 9, 3)).astype(np.uint8)).save(folder / f"{number}.png")
        Image.new("RGB", (300, 200), colour).save(f"{name}.jpg")

    assert main(["train", "images", "fruit", "--model", architecture, "--batch-size", "6", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["train_examples"], result["accuracy"], result["out"]) == (24, 1, "images.safetensors")
    assert ImageClassifier.load(result["out"]).image_shape == (6, 9, 3)
    assert labels_of(capsys, result["out"], *(f"{name}.jpg" for name in FRUIT)) == list(FRUIT)


def test_a_grey_model_reads_either_polarity(tmp_path, capsys):
    bars = np.zeros((2, 8, 8), np.uint8)
    bars[0, 3:5, 1:7] = bars[1, 1:7, 3:5] = 255
    np.savez(tmp_path / "bars.npz", x=np.tile(bars, (10, 1, 1)), y=["across", "down"] * 10)
    assert main(["train", "images", str(tmp_path / "bars.npz"), "--out", str(model := tmp_path / "model")]) == 0
    for number, image in enumerate([*bars, *(255 - bars)]):
        Image.fromarray(image).resize((80, 80)).save(tmp_path / f"{number}.png")
    assert labels_of(capsys, model, *sorted(tmp_path.glob("*.png"))) == ["across", "down"] * 2


@pytest.mark.parametrize(
    ("size", "batch_size", "status"), [((1, 1), 1, 2), ((2, 2), 7, 2), ((2, 2), 6, 0), ((1, 3), 7, 0)]
)
def test_the_cnn_refuses_only_a_lone_image_that_it_pools_to_one_pixel(tmp_path, capsys, size, batch_size, status):
    np.savez(data := tmp_path / "dots.npz", x=np.zeros((10, *size), np.uint8), y=[0, 1] * 5)  # 8 to train on
    options = ["--model", "cnn", "--epochs", "1", "--batch-size", str(batch_size), "--out", str(tmp_path / "model")]
    assert main(["train", "images", str(data), *options]) == status
    assert ("use another --batch-size, or --model mlp" in capsys.readouterr().err) == bool(status)


def test_it_has_the_options_of_train_mnist():
    ours, theirs = ({each.opts[0] for each in command.params} for command in (train_images, train_mnist))
    assert ours ^ theirs == {"path", "--from", "--data", "--download"}


@pytest.mark.parametrize(
    ("images", "style"),
    [
        (DIGITS, "digit"),
        (DIGITS // 2, "light on dark"),
        (255 - DIGITS, "dark on light"),
        (np.concatenate([DIGITS[:50] // 2, 255 - DIGITS[:1]]), "plain"),
        (np.stack([DIGITS] * 3, axis=-1), "plain"),
    ],
)
def test_the_style_comes_from_the_data(images, style):
    assert style_of(images) == style


def test_read_picture(tmp_path):
    strokes = np.zeros((28, 28, 4), np.uint8)
    strokes[..., 3] = DIGITS[0]
    Image.fromarray(strokes).save(path := tmp_path / "black on nothing.png")
    assert_array_equal(read_picture(path, (28, 28)), 255 - DIGITS[0], strict=True)
    assert_array_equal(read_picture(path, (28, 28), "light on dark"), DIGITS[0], strict=True)
    assert_array_equal(read_picture(path, (28, 28, 3))[..., 1], 255 - DIGITS[0], strict=True)
    for shape, style in [(28, "plain"), ((0, 3), "plain"), ((4, 4, 2), "plain"), ((4, 4, 3), "digit"), ((4, 4), "odd")]:
        with pytest.raises(ArgumentError, match="read_picture"):
            read_picture(path, shape, style)
