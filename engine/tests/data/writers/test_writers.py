import csv
import json
import math
import struct

import numpy as np
import pytest

import graphmill_engine as gm
from data_samples import FRAMES, KALDI, htk, values
from graphmill_engine.data import blocks, cntk_names

DATA = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32) * np.float32([1e-20, 1, 1e20])
SEQUENCES = [{"features": DATA[:2]}, {"features": DATA[2:]}]


@pytest.mark.parametrize("writer", ["o.ctf", "o.npz", "o.scp", "o.ark", {"type": "kaldi", "file": "ark,t:o"}], ids=str)
def test_sequences_read_back_to_the_bit(writer, tmp_path):
    gm.data.write(writer, SEQUENCES, root=tmp_path)
    got = values(writer if isinstance(writer, str) else "o", tmp_path)
    assert got == [{"features": DATA[:2].tolist()}, {"features": DATA[2:].tolist()}]


@pytest.mark.parametrize("kind", ["csv", "binary", "BinaryWriter", "Cntk.Reader.Binary"])
def test_formats_without_sequences_keep_the_steps(kind, tmp_path):
    gm.data.write({"type": kind, "file": "o"}, SEQUENCES, root=tmp_path)
    assert values("o", tmp_path) == [{"features": [row]} for row in DATA.tolist()]


def test_the_sectioned_layout(tmp_path):
    gm.data.write({"type": "binary", "file": "o", "wrecords": 3}, [{"x": FRAMES}], root=tmp_path)
    content = (tmp_path / "o").read_bytes()
    assert struct.unpack_from("<5H22xQ", content) == (0xACE9, 0x100, 320, 1, 1, 3)
    assert struct.unpack_from("<3Q", content, 256) == (320, len(content), 65536)
    assert struct.unpack_from("<9H14xQ", content, 65536) == (0x4ACE, 0x100, 320, 0, 2, 1, 4, 0, 2, 6)
    assert content[65536 + 320 :] == np.float32(FRAMES).tobytes()


@pytest.mark.parametrize("kind", ["htk", "HTKMLFWriter", "Cntk.Reader.HTKMLF"])
def test_htk_files_go_where_the_scp_says(kind, tmp_path):
    (tmp_path / "list").write_text("out\\a.htk\n")
    gm.data.write({"type": kind, "scp": "list"}, [{"x": FRAMES}], root=tmp_path)
    assert (tmp_path / "out/a.htk").read_bytes() == htk(FRAMES)


def test_kaldi_replaces_large_values_only_under_cntks_names(tmp_path, caplog):
    (tmp_path / "list").write_text("out/a.ark\n")
    gm.data.write({"type": "kaldi", "scp": "list"}, [{"x": FRAMES}], root=tmp_path)
    assert (tmp_path / "out/a.ark").read_bytes() == KALDI
    for options, file, count in ({"Kaldicmd": "ark:o"}, "o", 1), ({}, "out/a.ark", 2):
        gm.data.write({"type": "Kaldi2Writer", "scp": "list", **options}, [{"x": [[51, 50]]}], root=tmp_path)
        assert values(file, tmp_path) == [{"features": [[np.float32(math.log(count)), 50]]}]
    assert "1 values above 50 were replaced" in caplog.text


@pytest.mark.parametrize(
    ("old", "words"), [("LMSequenceWriter", "1 5 b 0\n0 5 a 0\n2 5 c 0\n"), ("LUSequenceWriter", "a\nb\nc\n")]
)
def test_words(old, words, tmp_path):
    (tmp_path / "v").write_text(words)
    scores = [{"z": [[0, 1, 0], [0.2, 0.1, 0.7]]}, {"z": [[1, 0, 0]]}]
    for kind, best, expected in (old, 1, "b c \na \n"), (cntk_names.OLD_NAMES[old], 2, "b c a \na \n"):
        gm.data.write({"type": kind, "file": "o", "vocabulary": "v", "nbest": best}, scores, root=tmp_path)
        assert (tmp_path / "o").read_text() == expected


def test_ctf_keeps_ids_sparseness_and_unequal_streams(tmp_path):
    (tmp_path / "d").write_text(text := "7 |x 1.0 |y 2:0.5\n7 |x 2.0\n3 |x 3.0 |y\n")
    gm.data.write("o.ctf", gm.data.read("d", root=tmp_path), root=tmp_path)
    assert (tmp_path / "o.ctf").read_text() == text


def test_json_lines_are_valid_json(tmp_path):
    gm.data.write("o.jsonl", [{"x": np.float32([[0.1, np.nan, -np.inf]])}], root=tmp_path)
    assert json.loads((tmp_path / "o.jsonl").read_text()) == {"key": "0", "outputs": {"x": [[0.1, "NaN", "-Infinity"]]}}


def test_text_in_csv_cannot_become_a_formula(tmp_path):
    keys = ["=1+1", " @a", "-b", 'c;=d,"e"']
    np.savez(tmp_path / "d", **{"+x": [-1, 2, 3, 4], ".keys": keys})
    gm.data.write("o.csv", gm.data.read("d.npz", root=tmp_path), root=tmp_path)
    rows = list(csv.reader((tmp_path / "o.csv").read_text().splitlines()))
    assert rows == [["key", "'+x"], ["'=1+1", "-1"], ["' @a", "2"], ["'-b", "3"], ['c;\'=d,"e"', "4"]]


@pytest.mark.parametrize("name", ["o.ctf", "o.csv", "o.jsonl", "o.npz", "o.scp", "o.ark"])
def test_a_failure_leaves_the_old_file_and_nothing_else(name, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_RECORDS", 1)

    def failing():
        yield from [{"x": np.zeros((1, 1))}] * 3
        raise KeyboardInterrupt

    (tmp_path / name).write_text("old")
    with pytest.raises(KeyboardInterrupt):
        gm.data.write(name, failing(), root=tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "old"}


def test_a_short_list_of_paths_leaves_no_file(tmp_path):
    (tmp_path / "list").write_text("out/a.htk\n")
    with pytest.raises(gm.DataError, match="more sequences than it has paths"):
        gm.data.write({"type": "htk", "scp": "list"}, SEQUENCES, root=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["list"]


def test_a_caller_may_reuse_its_array_and_reorder_its_streams(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_RECORDS", 2)

    def sequences(reused):
        for number in range(3):
            reused[:] = number
            yield {"a": reused, "b": [9]} if number < 2 else {"b": [9], "a": reused}

    gm.data.write("o.csv", sequences(np.zeros(1, int)), root=tmp_path)
    assert (tmp_path / "o.csv").read_text().split() == ["key,a,b", "0,0,9", "1,1,9", "2,2,9"]


@pytest.mark.parametrize(
    ("sequences", "message"),
    [
        ([{"x": [[1, 2], [3]]}], "Sequence 0: expected a map"),
        ({"x": [[1, 2]]}, "Sequence 0: expected a map"),
        ([{"x": [1]}, {3: [1]}], "Sequence 1: expected a map"),
        ([{"x": [[]]}], "Sequence 0: expected a map"),
        ([{"x": [1]}, {"x": [1.5]}], "start as int64, which cannot hold later float64"),
        ([{"x": [1], "x.lengths": [7]}], "keeps the name 'x.lengths'"),
    ],
)
def test_what_cannot_be_written_is_an_error(sequences, message, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_RECORDS", 1)
    with pytest.raises(gm.DataError, match=message):
        gm.data.write("o.npz", sequences, root=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["o.ctf", "o.csv", "o.scp"])
def test_a_sequence_without_steps_is_not_lost(name, tmp_path):
    with pytest.raises(gm.DataError, match="has no steps"):
        gm.data.write(name, [{"x": np.ones((1, 2))}, {"x": np.ones((0, 2))}], root=tmp_path)


@pytest.mark.parametrize("name", ["\0.csv", "o" * 300 + ".csv", "missing/o.csv"], ids=["zero", "long", "folder"])
def test_a_name_that_cannot_be_made_is_an_error(name, tmp_path):
    with pytest.raises(gm.DataError, match=r"zero byte|cannot be written"):
        gm.data.write(name, SEQUENCES, root=tmp_path)
