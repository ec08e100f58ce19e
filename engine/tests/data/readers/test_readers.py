import itertools
import logging
import re
import struct
import sys

import numpy as np
import pytest

import graphmill_engine as gm
from data_samples import FRAMES, KALDI, MLF, SAMPLES, cbf, hot, htk, libsvm_binary, png, saved, sections, values, zipped
from graphmill_engine.data import cntk_names
from graphmill_engine.data.readers import ctf
from graphmill_engine.data.readers.source import Source
from graphmill_engine.data.readers.uploads import receive

SAVINGS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "blank lines around": lambda text: f"\n\n{text} \n\n".encode(),
    "no last line feed": lambda text: text.rstrip("\n").encode(),
    "tabs to spaces": lambda text: text.replace("\t", "    ").encode(),
    "backslashes": lambda text: re.sub(r"(\bf|\.\.\.|@|\*)/(?=\w+[. /])", r"\1\\", text).encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(readers, max_errors=0, **files):
        for name, content in files.items():
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return values(readers, tmp_path, max_errors=max_errors)

    return read


@pytest.mark.parametrize("name", SAMPLES)
def test_every_format_however_it_was_saved(name, tmp_path):
    sample = SAMPLES[name]
    for way, save in SAVINGS.items():
        files = {file: save(text) if isinstance(text, str) else text for file, text in sample.files.items()}
        sample._replace(files=files).save(tmp_path)
        assert values(sample.readers, tmp_path) == sample.expected, way


@pytest.mark.parametrize(
    "text",
    [
        "1.5 -2\n3.25 4000\n",
        "1.5\t-2\t\n\n3.25\t4000\t\n",
        "1.5, -2\n3.25, 4000\n",
        "1,5;-2\n;\n3,25;4000\n",
        "1,5 -2\n3,25 4000\n",
        '"1,5","-2"\n"3,25","4000"\n',
        "a,b\n1.5,\u22122\n3.25,4E+03\n",
        "Results of 2024\n\nfirst width;second width\n1,5;-2\n3,25;4000\n",
        "Results, final,,\nfirst,second,,\n1.5,-2,,\n3.25,4000,,\n",
        "Results\n=======\n# ----\na,b\n-----\n1.5,-2\n3.25,4000\n",
        "sep=;\na;b\n1,5;-2\n3,25;4000\n",
        "#TYPE System.Object\na,b\n1.5,-2\n3.25,4000\n",
        "a,id,b\nm,,kg\n1.5,7,-2\n3.25,8,4000\n",
        "a,b,notes\n1.5,-2,checked\n3.25,4000,\n",
        '"1.5" ,"-2" \n"3.25" ,"4000" \n',
        "1.5\t-2\ta cat\n3.25\t4000\ta dog\n",
        ",0,1\n0,1.5,-2\n1,3.25,4000\n",
        '"a\nb",c\n1.5,-2\n3.25,4000\n',
    ],
)
def test_tables_as_people_save_them(read, text):
    assert read("d", d=text) == [{"features": [[1.5, -2]]}, {"features": [[3.25, 4000]]}]


MARKS = ["NA", "N/A", "n/a", "#N/A", "#DIV/0!", "null", "None", "<NA>", "?", "-", ".", "\\N", "-1.#IND", "fehlt", "$5"]
DAMAGED_ROWS = [
    *([mark] * 3 for mark in MARKS),
    ["NA", "?", "null"],
    ["NA", "NA", "3"],
    ["NA", "oops", "3"],
    ["1", "NA", "NA"],
    ["NA", "NA"],
    ["NA"],
    ["", "", "3"],
    ["", "NA", ""],
    ["", "0", "1"],
]


def rows_and_counts(folder, text, max_errors=0):
    (folder / "d").write_text(text)
    reading = gm.data.read("d", root=folder, max_errors=max_errors)
    return {int(reading.key): sequence["features"][0, 0] for sequence in reading}, reading.skipped


@pytest.mark.parametrize("delimiter", [",", ";", "\t", "|", " "])
@pytest.mark.parametrize("top", [[], [["a", "b", "c"]], [["Results"], ["a", "b", "c"]]], ids=len)
def test_a_row_with_missing_values_is_never_taken_for_a_heading(tmp_path, top, delimiter):
    good = [["4", "5", "6"], ["7", "8", "9"]]
    for row, place, times in itertools.product(DAMAGED_ROWS, range(3), (1, 2)):
        rows = [*good[:place], *[row] * times, *good[place:], *good]
        text = "".join(delimiter.join(cells) + "\n" for cells in [*top, *rows])
        with pytest.raises(gm.DataError, match=f"line {len(top) + place + 1}:"):
            rows_and_counts(tmp_path, text)
        if row == ["", "0", "1"] and not top:
            continue  # It may be the header that pandas writes, which only the user can say.
        found, skipped = rows_and_counts(tmp_path, text, max_errors=2)
        assert found == {at: int(cells[0]) for at, cells in enumerate(rows) if cells in good}, text
        assert skipped == {"damaged records": times} | ({"title rows of d": 1} if len(top) == 2 else {}), text


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("a,b,c\nx1,oops,bad\n4,5,6\n", 2),
        ("a,b,c\noops\n4,5,6\n", 2),
        ("x\nNA\n4\n5\n", 2),
        ("NA\n4\n5\n", 1),
        ("id,a\nAnn,oops\nBob,5\n", 2),
        ("id,a,b\nAnn,,\nBob,5,6\n", 2),
        ("Ann,,\nBob,5,6\nEve,7,8\n", 1),
        ("Ann,NA,NA\nBob,5,6\nEve,7,8\n", 1),
        ("a,b\nm,kg\nNA,NA\n4,5.5\n", 3),
        ('"1,234.5","2,345.6"\n4.5,5.5\n6.5,7.5\n', 1),
        ("|x NA NA\n|x 1 2\n", 1),
        ("NA 1:NA\n1 1:2\n0 1:3\n", 1),
        ("a [\nNA NA\n1 2 ]\n", 1),
    ],
)
def test_other_damaged_first_rows(read, text, line):
    with pytest.raises(gm.DataError, match=f"line {line}:"):
        read("d", d=text)


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("top", ["", "a,b,c\n"])
@pytest.mark.parametrize("place", range(3))
def test_a_row_of_empty_cells_is_counted_and_shifts_no_key(tmp_path, place, top, delimiter):
    rows = ["4,5,6\n", "7,8,9\n"]
    rows.insert(place, ",,\n")
    found, skipped = rows_and_counts(tmp_path, (top + "\n".join(rows)).replace(",", delimiter))
    assert found == {at: int(row[0]) for at, row in enumerate(rows) if at != place}
    assert skipped == {"empty rows of d": 1}


def test_first_rows_that_only_look_like_headings_are_read(tmp_path):
    found, skipped = rows_and_counts(tmp_path, "NaN,nan,NaN\n4,5,6\n")
    assert np.isnan(found[0]) and found[1] == 4 and not skipped
    assert rows_and_counts(tmp_path, "name,a,b,label\n#one,1,2,0\ntwo,3,4,1\n")[0] == {0: 1, 1: 3}


@pytest.mark.parametrize("header", ["Na,Mg,Al", "NA,EU,Asia", "name,2020,weight", "a,a,b", "a,b,c\ncm,cm,cm", "m,s,g"])
def test_headers_that_only_look_like_data(tmp_path, header):
    assert rows_and_counts(tmp_path, f"{header}\n4,5,6\n")[0] == {0: 4}


def test_configured_tables(read):
    assert read({"file": "d", "decimal": ","}, d="1,250;2\n") == [{"features": [[1.25, 2]]}]
    assert read({"file": "d", "header": True}, d="0,1\n1.5,2\n") == [{"features": [[1.5, 2]]}]
    assert read({"type": "uci", "file": "d", "customDelimiter": "!"}, d="1!2\n") == [{"features": [[1, 2]]}]
    assert read({"file": "d", "streams": {"x": {"columns": ["B", 0]}}}, d="a,b\n1,2\n") == [{"x": [[2, 1]]}]


X = {"type": "ctf", "file": "d", "streams": {"x": {"dim": 2}}}
Y = {"type": "ctf", "file": "d", "streams": {"y": {"dim": 2, "sparse": True}}}
PICTURE = {"type": "image", "file": "d", "height": 1, "width": 1}


@pytest.mark.parametrize(
    ("readers", "content", "message"),
    [
        (X, "|x 1\n\n|x 1 2 3\n", "d, line 3: in the stream 'x', expected at most 2 numbers, but got 3"),
        (X, "|x 1,5\n", "line 1: .*expected a number, but got '1,5'"),
        (X, "|x 1_0\n", "expected a number"),
        (X, "|x 1 |x 2\n", "twice"),
        (X, "title\n|x 1\n", "line 1: expected a sequence id"),
        (X, "|z 1\n", "no stream 'x'. The file starts with the streams 'z'"),
        (Y, "|y 2:1\n", "expected an index from 0 to 1, but got '2'"),
        (Y, "|y 1\n", "expected index:value"),
        ({**X, "stream": {}}, "", "Did you mean 'streams'"),
        ({**X, "streams": {"x": {"dim": -1}}}, "|x 1", "'dim' of the stream 'x' must be from 1"),
        ({"type": "CNTKTextReader", "file": "d"}, "", "Did you mean 'CNTKTextFormatReader'"),
        ("d", "1,250;2\n3,500;4\n", "line 1: the ',' in '1,250' may mark decimals or thousands"),
        ("d", "7;2\n4.500;4\n", "line 2: the '.' in '4.500' may mark decimals or thousands"),
        ("d", "a,b,label\n1,$2.5,0\n", "line 2: in column 2, expected a number"),
        ("d", "0,1\n1.5,2\n2.5,3\n", "may be a header or data"),
        ("d", "1,5;2\n1,5;2\n1.000;2\n", "line 3: in column 1, expected a number with the decimal mark"),
        ("d", "1,oops,3\n1,2,3\n1,2,3\n", "line 1: in column 2, expected a number, but got 'oops'"),
        ("d", "a,b,c\n1,2,3\n1,,3\n1,2,3\n", "line 3: in column 2, .* an empty cell"),
        ("d", "1 2\n1 2 3\n1 2 3\n", "line 1: expected 3 columns, but got 2"),
        ("d", "id,a\n1,1.5\n2,2.5\nTotal,4\n", "line 4: the row 'Total' is a spreadsheet's total"),
        ("d", "a,b\n", "expected rows of numbers"),
        ("d", "1 1:1\n" * 1024 + "1 2:1\n", "line 1025: .*no 'dim' is configured"),
        ("d", "1 0:1\n", "set 'zero_based'"),
        ("d", "just some words\n", "format cannot be told"),
        ("d", cbf()[:-20], "d, offset"),
        ("d", KALDI[:-1], "d, offset 17: expected 24 bytes for a matrix, but only 23 are left"),
        ("d", b"\xd1\xba" + sections()[2:], "never finished"),
        ("d", saved(np.save, np.array([{}]), allow_pickle=True), "expected rows of numbers, but got object"),
        ("d", saved(np.save, np.ones(9))[:-1], "the file ends before"),
        ("d", saved(np.savez, x=np.ones(3), y=np.ones(2)), "it has 2 sequences"),
        ("d", saved(np.savez, x=np.ones(3), **{"x.lengths": [1, 1]}), "lengths add up to 2"),
        ("d", '#!MLF!#\n"a"\n0 2 s 0\n3 4 s 0\n.\n', "line 4: the segment starts at frame 3"),
        ("d", '#!MLF!#\n"a"\n0 2 s 0\n', "no closing"),
        ("d", "a=missing.htk[0,1]\n", "d, line 1: There is no file 'missing.htk'"),
        ({"type": "libsvm_binary", "file": "d"}, libsvm_binary("d"), "check the option 'precision'"),
        (PICTURE, "d\t0\n", "line 1: the image is none of JPEG"),
        ([X, X], "|x 1\n", "also has a stream called 'x'"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_faults_give_the_place_and_the_cause(read, readers, content, message):
    with pytest.raises(gm.DataError, match=message):
        read(readers, d=content)


@pytest.mark.parametrize("chunk", [1, 20, 1 << 20])
def test_ctf_sequences_cross_chunks_and_a_damaged_line_takes_its_sequence(read, tmp_path, monkeypatch, caplog, chunk):
    monkeypatch.setattr(ctf, "CHUNK_BYTES", chunk)
    text = "1 |x 1\n1 |x 2\n1 |x 3\n2 |x 4\n2 |x ?\n2 |x 6\n3 |x 7\n\n|x 8\n4 |x !\n"
    assert read(X, 2, d=text) == [{"x": [[1, 0], [2, 0], [3, 0]]}, {"x": [[7, 0], [8, 0]]}]
    assert "d, line 10" in caplog.text and "Left out damaged records: 2" in caplog.text
    with pytest.raises(gm.DataError, match=r"line 10.*more than 1 errors"):
        read(X, 1)
    assert len(read({**X, "skipSequenceIds": True}, 2)) == 7
    with pytest.raises(gm.DataError, match="line 100"):
        read(X, d="\n" * 99 + "|x ?\n")


def test_ctf_numbers(read):
    assert read(X, d="|x 1e39 -1e-50\n|x inf +5.\n") == [{"x": [[np.inf, 0]]}, {"x": [[np.inf, 5]]}]
    exact = [0.1 + 0.2, 1.2345678901234567e-300]
    assert read({**X, "precision": "double"}, d=f"|x {exact[0]} {exact[1]}\n") == [{"x": [exact]}]


def test_reading_is_lazy(tmp_path):
    (tmp_path / "d").write_text("|x 1 2\n" * 200_000 + "damaged\n")
    assert next(gm.data.read(X, root=tmp_path))["x"].tolist() == [[1, 2]]


def test_the_join_keeps_the_first_order_and_counts_what_it_drops(tmp_path):
    (tmp_path / "a").write_text("3 |x 3\n9 |x 9\n1 |x 1\n")
    (tmp_path / "b").write_text("1 |y 0:1\n7 |y 0:7\n8 |y 0:8\n3 |y 1:3\n")
    reading = gm.data.read({"type": "Cntk.Composite", "deserializers": ["a", "b"]}, root=tmp_path)
    assert [(reading.key, np.asarray(sequence["y"]).tolist()) for sequence in reading] == [
        ("3", [[0, 3]]),
        ("1", [[1, 0]]),
    ]
    assert reading.skipped == {"sequences of a whose key is not in b": 1, "sequences of b whose key is not in a": 2}
    (tmp_path / "b").write_text("4 |y 1\n")
    with pytest.raises(gm.DataError, match="No key is in all the files"):
        values(["a", "b"], tmp_path)


@pytest.mark.parametrize("reader", [{"ark": "ark:touch ran |"}, {"scp": "d"}, {"rx": "rx"}])
def test_a_kaldi_pipe_is_never_run(read, tmp_path, monkeypatch, reader):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(gm.DataError, match="pipes are never run"):
        read({"type": "kaldi", **reader}, d="a touch ran |\n", rx="scp:touch ran |\n")
    assert not (tmp_path / "ran").exists()


def test_a_confined_path_cannot_leave(tmp_path):
    (inside := tmp_path / "inside").mkdir()
    (tmp_path / "secret").write_text("1")
    (inside / "link").symlink_to(tmp_path / "secret")
    for name in ("../secret", "..\\secret", str(tmp_path / "secret"), ".../../secret", "link"):
        assert Source(inside).resolve(name).read_text() == "1"
        with pytest.raises(gm.DataError, match=r"leads out of the upload|no file 'link'"):
            Source(inside, confined=True).resolve(name)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"height": 1, "width": 2}, [[25, 45]]),
        ({"height": 1, "width": 2, "interpolation": "nearest"}, [[0, 20]]),
        ({"height": 2, "width": 2, "crop": {"type": "center"}}, [[10, 20], [50, 60]]),
        ({"height": 2, "width": 2, "scale_mode": "crop"}, [[10, 20], [50, 60]]),
        ({"height": 3, "width": 2, "scale_mode": "pad", "pad_value": 7}, [[7, 7], [25, 45], [7, 7]]),
        ({"height": 1, "width": 2, "mean_file": "mean"}, [[24, 42.5]]),
    ],
)
def test_image_transforms(read, options, expected):
    mean = "<opencv_storage><Row>1</Row><MeanImg><data>\n1 2.5e0</data></MeanImg></opencv_storage>"
    files = {"d": "picture\n", "picture": png(np.arange(8).reshape(2, 4) * 10), "mean": mean}
    assert read({"type": "image", "file": "d", "channels": 1, **options}, **files) == [{"features": [[expected]]}]


def test_other_kaldi_compressions(read):
    header = struct.pack("<2f2i", 1, 2, 1, 2)
    content = b"a \0BCM2 " + header + struct.pack("<2H", 0, 65535) + b"b \0BCM3 " + header + b"\xff\0"
    assert read("d", d=content) == [{"features": [[1, 3]]}, {"features": [[3, 1]]}]


def test_a_missing_zip_member_is_an_error_of_its_line(read):
    with pytest.raises(gm.DataError, match="line 1: There is no item named 'b'"):
        read(PICTURE, d="z@/b\t0\n", z=zipped({"a": ""}))


OLD_READERS = {
    "HTKMLFReader": "htk",
    "HTKDeserializers": "htk",
    "LMSequenceReader": "lmsequence",
    "LUSequenceReader": "lusequence",
    "UCIFastReader": "uci",
    "LibSVMBinaryReader": "libsvm_binary",
    "SparsePCReader": "sparse_pc",
    "Kaldi2Reader": "kaldi",
    "BinaryReader": "binary",
    "CNTKTextFormatReader": "ctf",
    "CNTKBinaryReader": "cbf",
    "ImageReader": "base64_image",
    "CompositeDataReader": "htk and mlf",
}


@pytest.mark.parametrize("old", OLD_READERS)
def test_old_names_select_their_readers_and_log_once(old, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(cntk_names, "_announced", set())
    sample = SAMPLES[OLD_READERS[old]]
    sample.save(tmp_path)
    first, *others = sample.readers
    reader = {"readers": sample.readers} if others else {"file": first} if isinstance(first, str) else first
    for name in old, old.lower(), cntk_names.OLD_NAMES[old]:
        assert values({**reader, "type": name}, tmp_path) == sample.expected
    assert [(r.levelno, r.getMessage()) for r in caplog.records] == [
        (logging.WARNING, f"{old} is an old name; its replacement is {cntk_names.OLD_NAMES[old]}.")
    ]


def test_the_old_htk_reader_takes_features_and_labels_together(read):
    reader = {"type": "HTKMLFReader", "scp": "d", "mlf": "m", "state_list": "s"}
    got = read(reader, d="a=f[0,2]\n", f=htk(FRAMES), m=MLF, s="sil\nah\n")
    assert got == [{"features": FRAMES, "labels": hot([0, 1, 1], 2)}]


def test_an_abandoned_reading_closes_its_file(tmp_path):
    (tmp_path / "d").write_text("|x 1 2\n" * 9)
    reading = gm.data.read(X, root=tmp_path)
    next(reading)
    source = reading._source
    del reading
    assert source._main[0].closed


def test_images_without_pillow(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(gm.DataError, match="needs Pillow"):
        read(PICTURE, 9, d="picture\t0\n")


def test_a_zip_of_deep_folders_is_refused(tmp_path):
    with pytest.raises(gm.DataError, match="more than 64 parts"):
        receive(zipped({"a/" * 900 + "d": "1,2"}), None, Source(tmp_path, confined=True), 1000)
    assert not list(tmp_path.iterdir())
