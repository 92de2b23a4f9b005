"""`portanet train images --from`, and `predict` on what it saves."""

import json
import shutil
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image

import portanet as pn
from portanet.bench.groups.inference import random_weights
from portanet.cli import main
from portanet.data import load_images, read_photo, read_picture
from portanet.data.photo import CentreCrop, read_random_crop
from portanet.data.photo_folder import list_photos
from portanet.data.picture import check_header
from portanet.errors import ArgumentError
from portanet.models import ImageClassifier, ResNet, ResNetConfig, configs
from portanet.training import photo_batches
from portanet.training.trainer import Trainer
from portanet.training.transfer import transferred
from tests.helpers.mpi import mpiexec
from tests.helpers.paths import FIXTURES
from tests.helpers.tiny_models import publish, tiny, write

TINY = ResNetConfig(blocks=(0, 0, 0, 0), width=8, num_classes=5)  # tracing a step takes time for every layer
PHOTOS = {"input_size": [3, 16, 12], "crop_pct": 0.8, "interpolation": "bicubic", "mean": [0.5, 0.4, 0.3]}
COLOURS = {"blue": (40, 60, 220), "red": (220, 50, 40)}
TRAIN = "train images pets --from base --epochs 2 --batch-size 4"  # 2 steps an epoch


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, cpu):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(configs._RESNETS, "tiny", TINY)  # the smallest that has a name has 11 million weights
    (base := tmp_path / "base").mkdir()
    write(base, {"architecture": "tiny", "pretrained_cfg": PHOTOS}, random_weights(ResNet, TINY))
    noise = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        (folder := Path("pets", name)).mkdir(parents=True)
        for number in range(5):  # the last is held out
            levels = noise.normal(colour, 30, (30 + number, 40, 3)).clip(0, 255)
            Image.fromarray(levels.astype(np.uint8)).save(folder / f"{number}.png")


def run(command):
    return main(command.split())


def refusal(capsys, command):
    capsys.readouterr()
    assert run(command) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


def after_step(monkeypatch, step, action):
    take_step = Trainer._take_step

    def counted_step(trainer):
        take_step(trainer)
        if trainer.step == step:
            action()

    monkeypatch.setattr(Trainer, "_take_step", counted_step)


def cut_short(path):
    Path(path).write_bytes(Path(path).read_bytes()[:500])


def test_it_learns_and_the_file_is_used_as_it_was_tested(capsys):
    assert run(f"{TRAIN} --lr 0.003 --out model --json") == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["train_examples"], result["accuracy"]) == (8, 1)
    saved, before = pn.load("model"), pn.load("base/model.safetensors")
    kept = {name for name in before if np.array_equal(before[name], saved["weights"][name])}
    assert kept == {name for name in before if "running" in name or "tracked" in name}
    # A release that lacks the architecture asks for an upgrade.
    assert (saved["version"], saved["architecture"]["name"]) == (1, "timm_resnet")

    resnet = pn.models.from_pretrained("base")
    resnet.fc = pn.nn.Linear(resnet.num_features, 2)
    resnet.load_state_dict(saved["weights"])
    shutil.rmtree("base")
    photos = ["pets/blue/4.png", "pets/red/4.png"]
    centres = np.stack([read_photo(each, (16, 12), 0.8, "bicubic") for each in photos])
    logits = resnet(resnet.normalize(pn.asarray(centres))).detach()
    loss = pn.nn.functional.cross_entropy(logits, pn.asarray([0, 1])).item()
    assert saved["training"]["state"]["scores"][-1, 1] == pytest.approx(loss, abs=1e-5)

    model = ImageClassifier.load("model")
    pixels = np.stack([read_picture(each, model.image_shape, model.style) for each in photos])
    assert_allclose(model(pn.asarray(pixels)).detach().numpy(), logits.numpy(), atol=1e-4)
    assert main(["predict", "model", *photos]) == 0
    _, labels, chances = zip(*(line.split("\t") for line in capsys.readouterr().out.splitlines()), strict=True)
    assert labels == ("blue", "red")
    assert_allclose(np.float32(chances), pn.nn.functional.softmax(logits, -1).numpy().max(1), atol=1e-4)


def test_a_stopped_run_gives_the_same_bits_though_its_photos_have_moved(monkeypatch, capsys):
    command = f"{TRAIN} --batch-size 3 --precision mixed_f16 --resume --out"  # 3 steps an epoch, the last ragged
    assert run(f"{command} whole") == 0
    after_step(monkeypatch, 4, lambda: signal.raise_signal(signal.SIGTERM))
    assert run(f"{command} broken") == 128 + signal.SIGTERM
    shutil.copytree("pets", "moved")
    shutil.copy("pets/red/0.png", "pets/red/1.png")
    assert "the data was" in refusal(capsys, f"{command} broken")
    assert "the model in --from was" in refusal(
        capsys, f"{command} broken".replace("pets --from base", "moved --from whole")
    )
    assert run(f"{command} broken".replace("pets", "moved")) == 0
    np.testing.assert_equal(pn.load("broken"), pn.load("whole"))
    assert ImageClassifier.load("whole").precision.compute is pn.float16


def test_an_earlier_file_keeps_its_head_only_for_the_same_classes():
    assert run(f"{TRAIN} --epochs 1 --out first") == 0
    again = "train images pets --from first --epochs 1 --lr 1e-12 --out"
    assert run(f"{again} same") == 0
    Path("pets/red").rename("pets/pink")
    assert run(f"{again} other") == 0
    first, same, other = map(pn.load, ["first", "same", "other"])
    assert_allclose(same["weights"]["fc.weight"], first["weights"]["fc.weight"], atol=1e-8)
    assert np.abs(other["weights"]["fc.weight"]).max() < 1e-8 < np.abs(first["weights"]["fc.weight"]).max()
    assert (other["classes"], other["input"]) == (["blue", "pink"], first["input"])


@pytest.mark.long
def test_two_ranks_match_one_process():
    transferred("base", ["a", "b"], "f32")[0].save("first")  # other processes know no tiny architecture
    command = "train images pets --from first --epochs 1 --batch-size 7 --out"  # the last batch leaves a rank none
    assert run(f"{command} one") == 0
    done = mpiexec(2, "-m", "portanet", *command.split(), "two")
    assert done.returncode == 0, done.stderr
    one, two = pn.load("one"), pn.load("two")
    assert_allclose(two["training"]["state"]["scores"], one["training"]["state"]["scores"], atol=1e-5)
    assert_allclose(two["weights"]["fc.weight"], one["weights"]["fc.weight"], atol=1e-5)


def test_a_crop_depends_on_the_seed_the_epoch_and_the_photo_alone():
    def crop(seed=0, epoch=1, rows=(2,)):
        photos = photo_batches.PhotoBatches(list_photos("pets"), (8, 8), CentreCrop(1, "box"), seed=seed, warn=print)
        ((pixels, _),) = photos.training(epoch, [np.array(rows)])
        return pixels[-1].tobytes()

    assert crop() == crop(rows=(5, 0, 2))
    assert len({crop(), crop(seed=1), crop(epoch=2)}) == 3


def test_crops_vary_in_size_and_place_and_half_are_mirrored():
    Image.fromarray(np.tile(np.arange(256, dtype=np.uint8), (256, 1))).save(path := Path("ramp.png"))
    random = np.random.RandomState(0)
    ends = np.array([read_random_crop(path, (4, 64), "bilinear", random)[0, [0, -1], 0] for _ in range(60)], int)
    widths = np.abs(ends[:, 1] - ends[:, 0])
    assert 20 <= (ends[:, 0] > ends[:, 1]).sum() <= 40
    assert 145 < widths.min() < 170 < 235 < widths.max()
    assert np.ptp(ends.min(axis=1)) > 50
    Image.new("L", (5000, 1), 77).save(path)
    assert_array_equal(read_random_crop(path, (6, 4), "bicubic", random), np.full((6, 4, 3), 77))


@pytest.mark.parametrize(("mode", "name"), [("RGBA", "a.png"), ("P", "a.gif"), ("CMYK", "a.jpg"), ("I;16", "a.png")])
def test_crops_of_any_kind_of_picture_are_upright(mode, name):
    levels = np.repeat(np.uint8([[40, 200]]), 16, axis=1).repeat(32, axis=0)  # dark on the left
    picture = Image.fromarray(levels * np.uint16(257)) if mode == "I;16" else Image.fromarray(levels).convert(mode)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # which turns the left to the top
    (picture.rotate(-90) if mode == "P" else picture).save(name, exif=exif)  # a GIF has no EXIF
    crop = read_random_crop(Path(name), (8, 8), "nearest", np.random.RandomState(0))
    assert_allclose(crop[[0, -1]], np.full((8, 3, 2), [40, 200]).transpose(2, 0, 1), atol=2)


def test_photos_are_read_at_most_a_batch_ahead(monkeypatch):
    read, counts = [], []
    monkeypatch.setattr(photo_batches, "read_random_crop", lambda *given: read.append(0) or read_random_crop(*given))
    after_step(monkeypatch, 1, lambda: counts.append(len(read)))
    assert run(f"{TRAIN} --batch-size 2") == 0
    assert (counts[0] <= 4, len(read)) == (True, 16)


@pytest.mark.parametrize("layout", ["pets", "wrapped", "split"])
def test_the_sets_are_those_of_load_images(layout):
    shutil.copytree("pets", "wrapped/inner")
    shutil.copytree("pets", "split/train")
    shutil.copytree("pets/red", "split/val/red")
    for clutter in ("pets/red/.hidden.png", "pets/red/notes.txt"):
        Path(clutter).write_text("not a picture")
    photos, images = list_photos(layout), load_images(layout)
    assert photos.classes == images.classes
    for part, (paths, labels) in {"train": photos.train, "test": photos.test}.items():
        assert_array_equal(labels, getattr(images, f"{part}_labels"))
        expected = getattr(images, f"{part}_images")
        assert_array_equal([read_picture(path, expected.shape[1:]) for path in paths], expected)


def test_files_that_are_no_pictures_are_named_before_training(capsys):
    Path("pets/blue/0.png").write_bytes(b"")
    Image.new("RGB", (4, 4)).save("pets/red/scan.tiff")
    line = refusal(capsys, TRAIN)
    assert "0.png is not a picture" in line
    assert line.endswith(f"1 more cannot be read: {Path('pets/red/scan.tiff')}")


def test_a_photo_that_fails_later_is_named_once_and_passed_over(monkeypatch, capsys):
    cut_short("pets/blue/1.png")
    cut_short("pets/red/4.png")
    after_step(monkeypatch, 2, Path("pets/red/0.png").unlink)
    assert run(TRAIN) == 0
    named = [line.split()[7] for line in capsys.readouterr().err.splitlines()]
    assert list(map(Path, named)) == [Path("pets", each) for each in ("blue/1.png", "red/4.png", "red/0.png")]


@pytest.mark.parametrize(("step", "message"), [(5, "photos in a row cannot be read"), (8, "none of the test photos")])
def test_a_folder_that_goes_stops_the_run_at_its_checkpoint(monkeypatch, capsys, step, message):
    after_step(monkeypatch, step, lambda: Path("pets").rename("gone"))
    assert run(f"{TRAIN} --batch-size 2 --out model") == 2
    last = capsys.readouterr().err.splitlines()[-1]
    assert message in last
    assert last.endswith("model keeps the checkpoint of step 4")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("pets --from base --model mlp", "--model is for a new model"),
        ("pets --from base --precision ternary", "--precision ternary is for a new model"),
        ("pets --from base --out base/model.safetensors", "this run reads the folder base"),
        ("pets --from gpt", "gpt is a language model"),
        ("pets --from digits", "digits holds a small mlp"),
        ("pets --from odd", "odd asks for photos as 'crop 1.5 bicubic'"),
        ("pets --from absent.safetensors", "there is no file"),
        ("pets/red --from base", "pets/red does not hold a folder of them"),
        ("pets/red/0.png --from base", "leave out --from"),
        ("absent --from base", "absent does not exist"),
    ],
)
def test_what_cannot_apply_is_refused_by_name(tmp_path, capsys, arguments, message):
    shutil.copy(FIXTURES / "classifier-v1.safetensors", "digits")
    shutil.copytree("base", "odd")
    Path("odd/config.json").write_text(json.dumps({"architecture": "tiny", "crop_pct": 1.5}))
    (tmp_path / "gpt").mkdir()
    publish(tiny("gpt2"), tmp_path / "gpt")
    assert message in refusal(capsys, f"train images {arguments}").replace("\\", "/")


def test_a_crop_and_levels_by_channel_must_fit_the_image():
    with pytest.raises(ArgumentError, match="always in colour"):
        read_picture("pets/red/0.png", (4, 4), "crop 0.9 box")
    with pytest.raises(ArgumentError, match="mean has 3 numbers"):
        ImageClassifier("mlp", image_size=(2, 2), classes="ab", mean=[1, 2, 3])


def test_threads_keep_pillow_quiet_and_leave_the_warning_filters_as_they_were(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)  # so that each is warned of, which here would raise
    before = list(warnings.filters)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check_header, [Path("pets/red/0.png")] * 200))
    assert warnings.filters == before
