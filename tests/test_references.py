import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_photos import coco, karpathy, make

from data.references import Reference, read_predictions, read_references


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("captions_val2017.json", coco([42]), {"42": Reference(["A 42", "B 42"], None, ("000000000042.jpg",))}),
        ("dataset_coco.json", karpathy(["test"]), {"0": Reference(["A dog."], "test", ("p0.jpg", "val2014/p0.jpg"))}),
        ("f.token", "a.jpg#0\tx\na.jpg#1\ty\n", {"a.jpg": Reference(["x", "y"])}),
        ("captions.csv", "image,caption\nin/a.jpg,x\n", {"a.jpg": Reference(["x"], None, ("in/a.jpg",))}),
        ("captions.csv", "image,caption\n000000000042.jpg,x\n", {"42": Reference(["x"], None, ("000000000042.jpg",))}),
        ("captions.csv", "id,subtype,text,split\n007,a,x,test\n007,a,x,test\n", {"007": Reference(["x"], "test")}),
        ("captions.csv", "id,file,text\ns.1,s.1.tif,x\n", {"s.1": Reference(["x"])}),
        ("captions.json", {"annotations": [{"image_id": "007", "caption": "x\ny"}]}, {"007": Reference(["x y"])}),
    ],
)
def test_references_need_no_images(tmp_path, name, content, expected):
    make(tmp_path, {name: content})
    assert read_references(tmp_path / name) == read_references(tmp_path) == expected


def test_references_that_training_refuses(tmp_path):
    with pytest.raises(ValueError, match="line 3: id 'a' is also on line 2"):
        read_references(make(tmp_path, {"captions.csv": "id,subtype,text\na,b,x\na,b,y\n"}))
    with pytest.raises(OSError, match="absent: no such file"):
        read_references(tmp_path / "absent")


def predictions(tmp_path, content):
    return read_predictions(make(tmp_path, {"p.json": content}) / "p.json")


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
        (coco([1]), "name the predictions first"),
        ("id,caption\na,x\n", "--format coco or jsonl"),
        ([], "no predictions"),
    ],
)
def test_faults_name_their_place(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"p.json.*{message}"):
        predictions(tmp_path, content)


@pytest.mark.parametrize(("folder", "count"), [("patchgastric", 991), ("colon_biopsies", 413), ("coco_sample", 30)])
def test_real_folders(shared, folder, count):
    assert len(read_references(shared / "data" / folder)) == count
