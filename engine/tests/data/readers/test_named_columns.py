"""A pipeline with an input for each column, on a table."""

import json

import pytest

import graphmill_engine as gm
from onnx_models import load
from table_models import parse

PIPELINE = parse("""(string[N, 1] home_town, float[N, 1] age, int64[N, 1] pets)
=> (string[N, 1] town, float[N, 1] years) {
    town = Identity(home_town)
    known = ai.onnx.ml.Imputer<imputed_value_floats = [30.0], replaced_value_float = nan>(age)
    count = Cast<to = 1>(pets)
    years = Add(known, count)
}""")
EXPECTED = [(["Köln"], [2.5]), (["a, b"], [32]), (["NA"], [33]), ([""], [5])]


def scored(folder, text, model=PIPELINE, **keywords):
    (folder / "table.csv").write_text(text, encoding="utf-8")
    lines = []
    gm.data.evaluate(load(model), "table.csv", root=folder, write=lines.append, device="numpy", **keywords)
    rows = [json.loads(line)["outputs"] for line in b"".join(lines).splitlines()]
    return [tuple(steps[0] for steps in row.values()) for row in rows]


@pytest.mark.parametrize(
    "text",
    [
        'pets,note,Home Town,age\n1,x,Köln,1.5\n2,,"a, b",\n3,y,NA,NA\n4,z,,1\n',
        "\ufeffSurvey 2020\r\n\r\nage;home_town;pets\r\n1,5;Köln;1\r\n;a, b;2\r\n;;\r\n?;NA;3\r\n1;;4\r\n",
    ],
)
def test_columns_are_found_by_name(tmp_path, text):
    assert scored(tmp_path, text) == EXPECTED


def test_another_column_can_be_bound(tmp_path):
    text = "city,age,pets\nKöln,1.5,1\n"
    with pytest.raises(gm.DataError, match=r"one column for the input 'home_town'.*--bind"):
        scored(tmp_path, text)
    assert scored(tmp_path, text, bind={"home_town": "city"}) == EXPECTED[:1]


@pytest.mark.parametrize(
    ("row", "message"), [("a,1", "expected 3 columns"), ("a,old,1", "column 2"), ("a,1,", "an empty cell")]
)
def test_a_damaged_row_is_named(tmp_path, row, message):
    with pytest.raises(gm.DataError, match=f"line 3.*{message}"):
        scored(tmp_path, f"home_town,age,pets\nb,1,1\n{row}\n")


def test_a_table_of_text_alone(tmp_path):
    model = parse("(string[N] text) => (string[N] twice) {twice = StringConcat(text, text)}")
    assert scored(tmp_path, 'text\nsee a.png\n"b\n1:2"\n', model) == [("see a.pngsee a.png",), ("b\n1:2b\n1:2",)]


def test_a_matrix_may_have_missing_values(tmp_path):
    model = parse("""(float[N, 3] x) => (float[N, 3] y) {
        y = ai.onnx.ml.Imputer<imputed_value_floats = [9.0], replaced_value_float = nan>(x)
    }""")
    assert scored(tmp_path, "a,b,c\n1,2,3\n4,,6\n7,8,\n", model) == [([1, 2, 3],), ([4, 9, 6],), ([7, 8, 9],)]


def test_strings_are_saved_as_text_only(tmp_path):
    scored(tmp_path, 'home_town,age,pets\n"a, b",1,1\n')
    gm.data.evaluate(load(PIPELINE), "table.csv", root=tmp_path, write=tmp_path / "out.csv", device="numpy")
    assert (tmp_path / "out.csv").read_text().splitlines()[1] == '0,"a, b",2.0'
    with pytest.raises(gm.DataError, match="holds strings"):
        gm.data.evaluate(load(PIPELINE), "table.csv", root=tmp_path, write=tmp_path / "out.npz", device="numpy")
