import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_photos import coco, karpathy, make

from data.errors import InputError
from data.tables.annotations import read_annotations
from data.tables.predictions import SavedResult, read_line, read_references, read_results
from data.tables.table import Row
from engine.infer.output import WRITERS, open_results, output_format


def reference(captions, split=None, aliases=()):
    return tuple(captions), split, aliases


def without_labels(references):
    return {key: (row.captions, row.split, row.aliases) for key, row in references.items()}


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("captions_val2017.json", coco([42]), {"42": reference(["A 42", "B 42"], None, ("000000000042.jpg",))}),
        ("dataset_coco.json", karpathy(["test"]), {"0": reference(["A dog."], "test", ("p0.jpg", "val2014/p0.jpg"))}),
        ("f.token", "a.jpg#0\tx\na.jpg#1\ty\n", {"a.jpg": reference(["x", "y"])}),
        ("captions.csv", "image,caption\nin/a.jpg,x\n", {"a.jpg": reference(["x"], None, ("in/a.jpg",))}),
        ("captions.csv", "image,caption\n000000000042.jpg,x\n", {"42": reference(["x"], None, ("000000000042.jpg",))}),
        ("captions.csv", "id,subtype,text,split\n007,a,x,test\n007,a,x,test\n", {"007": reference(["x"], "test")}),
        ("captions.csv", "id,file,text\ns.1,s.1.tif,x\n", {"s.1": reference(["x"])}),
        ("captions.json", {"annotations": [{"image_id": "007", "caption": "x\ny"}]}, {"007": reference(["x y"])}),
    ],
)
def test_references_need_no_images(tmp_path, name, content, expected):
    make(tmp_path, {name: content})
    assert read_references(tmp_path / name) == read_references(tmp_path)
    assert without_labels(read_references(tmp_path)) == expected


def test_references_that_training_refuses(tmp_path):
    with pytest.raises(InputError, match="line 3: id 'a' is also on line 2"):
        read_references(make(tmp_path, {"captions.csv": "id,subtype,text\na,b,x\na,b,y\n"}))
    with pytest.raises(OSError, match="absent: no such file"):
        read_references(tmp_path / "absent")


def predictions(tmp_path, content):
    results = read_results(make(tmp_path, {"p.json": content}) / "p.json")
    return {key: result.caption for key, result in results.items()}


@given(st.dictionaries(st.text("07_.é", min_size=1), st.text('a "\n\u2028é{}'), min_size=1), st.booleans())
def test_both_formats_come_back(tmp_path, captions, escape):
    expected = {key: " ".join(text.split()) for key, text in captions.items()}
    results = [{"image_id": key, "id": 5, "caption": text} for key, text in captions.items()]
    assert predictions(tmp_path, "\ufeff" + json.dumps(results, indent=1, ensure_ascii=escape)) == expected
    lines = [json.dumps({"id": key, "caption": text}, ensure_ascii=escape) for key, text in captions.items()]
    assert predictions(tmp_path, "\r\n\r\n".join(lines)) == expected


def test_numbers_repeats_failures_and_retries(tmp_path):
    results = [{"image_id": key, "caption": "x"} for key in (42, 42.0, "42")]
    results += [{"id": key, "status": "error"} for key in "ab"] + [{"id": "b", "status": "uncertain", "caption": "y"}]
    assert predictions(tmp_path, "\n".join(map(json.dumps, results))) == {"42": "x", "a": None, "b": "y"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([{"image_id": 1, "caption": "x"}, {"image_id": "1", "caption": "y"}], "item 2: a second, different caption"),
        ([{"image_id": 1, "caption": ["x"]}], 'item 1: "caption" is missing or not a string'),
        ([{"image_id": 1.5, "caption": "x"}], "item 1: the id"),
        ('{"id": "a", "caption": "x"}\n{"id": "b", "capt', "line 2.*not valid JSON"),
        ('// run 2\n[{"id": "a", "caption": "x"}]', "line 1.*not valid JSON"),
        (coco([1]), "name the predictions first"),
        ("id,caption\na,x\n", "--format coco or jsonl"),
        ([], "no predictions"),
    ],
)
def test_faults_name_their_place(tmp_path, content, message):
    with pytest.raises(InputError, match=f"p.json.*{message}"):
        predictions(tmp_path, content)


@pytest.mark.parametrize(("folder", "count"), [("patchgastric", 991), ("colon_biopsies", 413), ("coco_sample", 30)])
def test_real_folders(shared, folder, count):
    assert len(read_references(shared / "data" / folder)) == count


def test_flagged_references_are_left_out_and_counted(tmp_path):
    data = coco([1, 2])
    for annotation, rejected, precanned in zip(data["annotations"], [0, 1, 0, 0], [0, 0, 1, 1], strict=True):
        annotation |= {"is_rejected": bool(rejected), "is_precanned": bool(precanned)}
    notices = []
    references = read_references(make(tmp_path, {"val.json": data}), notices.append)
    assert {key: row.captions for key, row in references.items()} == {"1": ("A 1",)}
    assert "3 captions are flagged" in notices[0] and "1 photos have no caption" in notices[1]


@pytest.mark.parametrize("key", ["slide_id", "filename"])
@pytest.mark.parametrize(("column", "cell", "captions"), [(",text", ",x", ["x"]), ("", "", [])])
def test_labels_come_with_or_without_text(tmp_path, key, column, cell, captions):
    table = f"{key},label,patient,case,Site,age{column}\na,Polyp,P1,C1,Leeds,4{cell}\nb,polyp,P1,C2,,4{cell}\n"
    notices = []
    references = read_references(make(tmp_path, {"cohort.csv": table}), notices.append, group="site")
    assert references["a"] == Row("a", cell[1:], "Polyp", "P1", case="C1", group="Leeds", captions=tuple(captions))
    assert references["b"] == Row("b", cell[1:], "Polyp", "P1", case="C2", captions=tuple(captions))
    assert len(notices) == 2 and "'age'" in notices[0] and "no site to group by (b)" in notices[1]


def test_a_group_needs_a_table_and_training_needs_text(tmp_path):
    make(tmp_path, {"val.json": coco([1]), "cohort.csv": "id,subtype\na,Polyp\n"})
    with pytest.raises(InputError, match="val.json: no column 'site'"):
        read_references(tmp_path / "val.json", group="site")
    with pytest.raises(InputError, match="no column for the text"):
        read_annotations(tmp_path / "cohort.csv", print)


def test_histgens_annotation_file_goes_by_id(tmp_path):
    parts = {part: [{"id": f"{part}.1", "report": "x", "image_path": ["far/y.pt"]}] for part in ("train", "test")}
    references = read_references(make(tmp_path, {"annotation.json": parts}))
    assert without_labels(references) == {"train.1": reference(["x"], "train"), "test.1": reference(["x"], "test")}


RESULTS = [
    {"id": "-007", "status": "ok", "caption": '+2, "long" crypts.', "subtype": "a", "probabilities": {"a": 1, "b": 0}},
    {"id": "#2, left", "status": "uncertain", "caption": "", "subtype": "b", "warnings": ["pale", "small"]},
    {"id": "c", "status": "error", "error": "no tissue"},
]


@pytest.mark.parametrize("form", ["text", "jsonl", "csv", "coco"])
def test_each_of_our_formats_comes_back(tmp_path, form):
    with open_results(tmp_path / "out", form, "") as results:
        results.begin()
        for result in RESULTS:
            results.write(result)

    held = {"coco": 2, "text": 2, "csv": 3, "jsonl": 4}[form]  # how many of SavedResult's fields
    fields = ["caption", "status", "subtype", "probabilities"][:held]
    expected = {result["id"]: SavedResult(*map(result.get, fields)) for result in RESULTS}
    assert read_results(tmp_path / "out") == expected


@pytest.mark.parametrize("form", ["text", "jsonl", "csv", "coco"])
def test_a_line_that_is_read_back_is_written_alike_and_another_line_is_refused(form):
    writer = WRITERS[form]
    for line in map(writer.write, RESULTS):
        assert writer.write(read_line(line, form, "out")) == line
    for line in ("notes, on\tthe day", "[1]", '{"note": 1}', "a\rb"):
        with pytest.raises(InputError, match="^out"):
            read_line(line, form, "out")


def test_coco_results_may_carry_a_diagnosis(tmp_path):
    entry = {"image_id": 1, "caption": "x", "status": "ok", "subtype": 0, "probabilities": {"0": 0.75, "1": 0.25}}
    make(tmp_path, {"good.json": [entry], "bad.json": [entry | {"probabilities": {"0": 75}}]})
    assert read_results(tmp_path / "good.json") == {"1": SavedResult("x", "ok", "0", {"0": 0.75, "1": 0.25})}
    with pytest.raises(InputError, match="item 1: the probability of '0' is 75"):
        read_results(tmp_path / "bad.json")


def test_an_outputs_name_promises_its_format():
    names = ["a.CSV", "a.json", "a.jsonl", "a.txt", "a"]
    assert [output_format(Path(name), None) for name in names] == ["csv", "coco", "jsonl", "text", "text"]
    assert output_format(None, None) == "text" and output_format(Path("a.ndjson"), "jsonl") == "jsonl"
    for name, asked in [("a.xlsx", None), ("a.xlsx", "csv"), ("a.html", None), ("a.tsv", None)]:
        with pytest.raises(ValueError, match=f"--output {name}: .*not written"):
            output_format(Path(name), asked)
