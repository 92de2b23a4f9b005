"""The GGUF container: sound files against the package's own reader, damaged ones, parts and the hub."""

import struct
import sys
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import pytest

from portanet.errors import FileFormatError, MissingFileError
from portanet.models.gguf.file import is_gguf, open_gguf
from tests.helpers.gguf_writing import write_gguf

TYPES = gguf.GGMLQuantizationType
METADATA = {
    "count": 7,
    "scale": 0.25,
    "flag": True,
    "title": "café",
    "words": ["a", "", "▁日本"],
    "numbers": [-1, 2],
    "scores": [0.5, -1.5],
    "flags": [True, False],
}
TENSORS = {
    "matrix": np.arange(24, dtype=np.float32).reshape(4, 6),
    "vector": np.arange(5, dtype=np.float16),
    "stack": np.arange(12, dtype=np.float32).reshape(2, 3, 2),
    "blocks": (np.arange(96, dtype=np.uint8).reshape(2, 48)[:, :36].copy(), TYPES.Q4_0),
    "last": (np.arange(32, dtype=np.uint8).reshape(2, 16), TYPES.BF16),
}
PARTS = [f"model-0000{number}-of-00003.gguf" for number in (1, 2, 3)]


@pytest.fixture
def path(tmp_path):
    return write_gguf(tmp_path / "model.gguf", METADATA, TENSORS)


@pytest.fixture
def parts(tmp_path):
    write_gguf(tmp_path / "model.gguf", METADATA, TENSORS, split_max_tensors=2)
    return [tmp_path / name for name in PARTS]


def contents(file):
    return [(name, each.shape, each.type, each.read(slice(None)).tobytes()) for name, each in file.tensors.items()]


def overwrite(path, after, skip, replacement):
    """Replace the bytes that come `skip` bytes after the first `after`."""
    content = path.read_bytes()
    at = content.index(after) + len(after) + skip
    path.write_bytes(content[:at] + replacement + content[at + len(replacement) :])


@pytest.mark.parametrize("alignment", [{}, {"general.alignment": 256}])
def test_it_agrees_with_the_packages_reader(tmp_path, alignment):
    path = write_gguf(tmp_path / "model.gguf", METADATA | alignment, TENSORS)
    file, stock = open_gguf(path), gguf.GGUFReader(path)
    expected = {name: field.contents() for name, field in stock.fields.items() if not name.startswith("GGUF.")}
    assert repr(dict(file.metadata)) == repr(expected)  # which would show a NumPy number
    assert file.metadata == {"general.architecture": "llama"} | METADATA | alignment
    assert contents(file) == [
        (each.name, tuple(each.shape[::-1]), each.tensor_type.name.lower(), each.data.tobytes())
        for each in stock.tensors
    ]
    assert (file.path, str(file), file.tensors["blocks"].shape) == (path, str(path), (2, 64))


@pytest.mark.parametrize("rows", [slice(1, 3), slice(2, 99), slice(-1, None), slice(3, 1), slice(None, None, -2)])
def test_rows(path, rows):
    tensors = open_gguf(path).tensors
    for name in ("matrix", "vector", "stack"):
        expected = TENSORS[name].reshape(-1, TENSORS[name].shape[-1]).view(np.uint8)[rows]
        np.testing.assert_array_equal(tensors[name].read(rows), expected, strict=True)


def test_a_file_is_known_by_its_name_or_its_start(path, tmp_path):
    blob = path.rename(tmp_path / "sha256-0a1b")
    (tmp_path / "notes").write_text("GG")
    assert all(map(is_gguf, [blob, "absent.GGUF", "someone/model/file.gguf"]))
    assert not any(map(is_gguf, [tmp_path, tmp_path / "notes", "someone/model-GGUF", "x" * 5000]))
    assert list(open_gguf(blob).tensors) == list(TENSORS)


def test_a_file_is_parsed_again_only_if_it_has_changed(path):
    first = open_gguf(path)
    assert open_gguf(path).metadata["words"] is first.metadata["words"]
    write_gguf(path, {"words": ["b"]})
    assert open_gguf(path).metadata["words"] == ["b"]
    with pytest.raises(FileFormatError, match="has shrunk"):
        first.tensors["last"].read(slice(None))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_nothing_stays_open_or_mapped(path):
    def is_held():
        links = [each.resolve() for each in Path("/proc/self/fd").iterdir()]
        return path in links or str(path) in Path("/proc/self/maps").read_text()

    rows = open_gguf(path).tensors["matrix"].read(slice(None))
    assert (is_held(), rows.flags.owndata) == (False, True)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(FileFormatError) as kept:  # with its traceback
        open_gguf(path)
    assert (is_held(), "truncated" in str(kept.value)) == (False, True)


def test_a_file_cut_anywhere_is_truncated(path):
    with path.open("r+b") as file:
        for size in range(path.stat().st_size - 1, 0, -1):
            file.truncate(size)
            with pytest.raises(FileFormatError, match=r"model\.gguf is truncated"):
                open_gguf(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html><html>", "is a web page"),
        (bytes(100), "is not a GGUF file"),
        (b"GGUF\1\0\0\0" + bytes(8), "version 1,"),
        (b"GGUF\4\0\0\0" + bytes(16), "version 4,"),
        (b"GGUF\0\0\0\3" + bytes(16), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 5) + bytes(100), r"damaged \(Duplicate"),
    ],
)
def test_other_files_are_named(path, content, cause):
    path.write_bytes(content)
    with pytest.raises(FileFormatError, match=cause):
        open_gguf(path)


@pytest.mark.parametrize(
    ("after", "skip", "replacement", "cause"),
    [
        (b"GGUF", 4, struct.pack("<Q", 2**60), "damaged .* tensors"),
        (b"GGUF", 12, struct.pack("<Q", 2**64 - 1), "damaged .* keys"),
        (b"GGUF", 20, struct.pack("<Q", 2**64 - 1), "damaged .*its header claims"),
        (b"title", 0, b"\x63", "damaged .*99"),
        (b"title", 4, struct.pack("<Q", 2**40), "damaged .*its header claims"),
        (b"words", 4, b"\x09", "array of arrays"),
        (b"words", 8, struct.pack("<Q", 2**40), "damaged .* items in an array"),
        (b"numbers", 8, struct.pack("<Q", 2**20), "truncated"),
        (b"matri", 0, b"\xff", "damaged .*not UTF-8"),
        (b"matrix", 0, b"\x05", "damaged .*5 axes"),
        (b"matrix", 4, struct.pack("<QQ", 2**62, 4), "its tensors need"),
        (b"matrix", 20, b"\xc8", "holds 'matrix' as GGML type 200, which is not supported"),
        (b"matrix", 24, struct.pack("<Q", 2**64 - 1), "its tensors need"),
        (b"blocks", 4, b"\x21", "damaged .*not whole blocks of 32"),
        (b"vector", -6, b"matrix", "damaged .*'matrix' twice"),
    ],
)
def test_damage_is_named(path, after, skip, replacement, cause):
    overwrite(path, after, skip, replacement)
    with pytest.raises(FileFormatError, match=cause):
        open_gguf(path)


def test_a_string_that_is_not_utf8_does_not_spoil_the_file(path):
    overwrite(path, b"caf", 0, b"\xe9!")
    assert open_gguf(path).metadata["title"] == r"caf\xe9!"


def test_parts_load_whole(parts, path):
    file = open_gguf(parts[0])
    assert (file.path, file.metadata["words"]) == (parts[0], METADATA["words"])
    assert contents(file) == contents(open_gguf(path))


def test_a_wrong_part_is_named(parts, tmp_path):
    open_gguf(parts[0])
    with pytest.raises(FileFormatError, match=f"not the first of its 3 parts; load {PARTS[0]}"):
        open_gguf(parts[1])
    parts[2].write_bytes(parts[1].read_bytes())
    with pytest.raises(FileFormatError, match=f"{PARTS[2]} is not the part that its name says"):
        open_gguf(parts[0])
    parts[1].unlink()
    with pytest.raises(MissingFileError, match=f"there is no file .*{PARTS[1]}; it is a part of"):
        open_gguf(parts[0])
    with pytest.raises(FileFormatError, match="is one of 3 parts"):
        open_gguf(parts[0].rename(tmp_path / "renamed.gguf"))


def test_parts_that_lack_a_tensor_are_refused(parts):
    overwrite(parts[0], b"split.tensors.count", 4, b"\x06")
    with pytest.raises(FileFormatError, match="hold 5 tensors, not 6"):
        open_gguf(parts[0])


def test_only_a_name_that_is_no_path_is_fetched(parts, tmp_path, monkeypatch):
    asked = []

    def download(repository, file, revision):
        asked.append((repository, file, revision))
        return str(tmp_path / file.removeprefix("q4/"))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.chdir(tmp_path)
    file = open_gguf(f"someone/model/q4/{PARTS[0]}", "v2")
    assert (str(file), list(file.tensors)) == (f"someone/model/q4/{PARTS[0]}", list(TENSORS))
    (tmp_path / "local/folder.gguf").mkdir(parents=True)
    paths = ["a.gguf", "a/b.gguf", "./a/b/c.gguf", "~/a/b.gguf", "C:/a/b.gguf", "a/b/../c.gguf", Path("a/b/c.gguf")]
    for name in [*paths, "local/folder.gguf/c.gguf"]:
        with pytest.raises(MissingFileError, match=r"no .*[abc]\.gguf; check the name"):
            open_gguf(name)
    with pytest.raises(FileFormatError, match="is a folder"):
        open_gguf("local/folder.gguf")
    assert asked == [("someone/model", f"q4/{name}", "v2") for name in PARTS]
