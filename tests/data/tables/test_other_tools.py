"""Tables and photo sets as other tools and sources write them."""

import csv
import io
import json
import tarfile

import numpy as np
import pytest
from test_photos import make, read

from data.errors import InputError
from data.tables.predictions import read_references, read_results
from data.tables.table import Row, read_cases, read_slide_table
from engine.console import spreadsheet_text
from engine.migrate import read_older_photo_set
from engine.train.slide_data import Cohort

TEXTS = ['A sign says "go", twice.', "A baker's café at dawn, with its shutters half open.", "Two 😀 on a wall."]


def as_csv(*rows):
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(rows)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "cell", [str(TEXTS), str(tuple(TEXTS)), str(np.array(TEXTS)), json.dumps(TEXTS), f"c({json.dumps(TEXTS)[1:-1]})"]
)
def test_a_list_printed_into_a_cell(tmp_path, cell):
    make(tmp_path, {"captions.csv": as_csv(("image", "caption"), ("a.jpg", cell)), "a.jpg": ""})
    assert read(tmp_path)[0][0].captions == read_references(tmp_path)["a.jpg"].captions == tuple(TEXTS)
    with pytest.raises(InputError, match="line 2: it holds a list of texts, and a slide has one"):
        read_slide_table(tmp_path / "captions.csv", print)


@pytest.mark.parametrize("cell", ["['a dog', nan]", "[{'raw': 'a dog'}]", "[]", repr(np.array(TEXTS))])
def test_any_other_list_is_refused_as_one(tmp_path, cell):
    with pytest.raises(InputError, match="line 2: the cell holds a list"):
        read_references(make(tmp_path, {"captions.csv": as_csv(("image", "caption"), ("a.jpg", cell))}))


def test_brackets_make_no_list_and_a_prediction_is_none(tmp_path):
    texts = ("[Part A] Polyp [see note]", '("Stop") and ("Go")', "[Redacted]")
    make(tmp_path, {"captions.csv": as_csv(("image", "caption"), *(("a.jpg", text) for text in texts))})
    assert read_references(tmp_path)["a.jpg"].captions == texts
    with pytest.raises(InputError, match="item 1: the caption is a printed list"):
        read_results(make(tmp_path, {"p": [{"id": "a", "caption": "['a dog']"}]}) / "p")


@pytest.mark.parametrize("name", ["{}.csv", "text/birds-{}-v2.tsv", "{}/captions.csv"])
def test_a_file_for_each_part(tmp_path, name):
    for part, photos in {"train": "abc", "dev": "d", "test": "ef"}.items():
        make(tmp_path, {name.format(part): "image,caption\n" + "".join(f"{one}.jpg,x\n" for one in photos)})
        make(tmp_path, {f"photos/{one}.jpg": "" for one in photos})
    assert [photo.split for photo in read(tmp_path)[0]] == ["train"] * 3 + ["val", "test", "test"]
    assert read_references(tmp_path)["d.jpg"].split == "val"

    make(tmp_path, {name.format("test"): "image,caption\na.jpg,x\n"})
    if name != "{}/captions.csv":  # there, it is that folder's own a.jpg
        with pytest.raises(InputError, match="a.jpg is in both"):
            read(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [("test_ids.txt", "a\n"), ("arms.csv", "id,arm\na,Train\nb,Test\n"), ("splits/0.csv", ""), ("fold-2.json", "{}")],
)
def test_a_split_in_a_file_of_its_own_is_named(tmp_path, capsys, name, content):
    make(tmp_path, {"captions.csv": "id,text\na,x\n", "ages.csv": "id,age\na,4\n", "a.jpg": "", "train/b.jpg": ""})
    np.save(tmp_path / "a.npy", np.ones((3, 4)))
    assert "not used" not in read(tmp_path)[1]

    make(tmp_path, {name: content})
    said = f"a split in {name.split('/')[0]} is not used; to keep to it, have one table with a split column"
    Cohort.find(tmp_path)
    assert said in read(tmp_path)[1] and said in capsys.readouterr().err
    assert said not in read(make(tmp_path, {"captions.csv": "id,text,split\na,x,train\n"}))[1]


@pytest.mark.parametrize("text", ["reports/case {}.TXT", "{}.pdf", "C:\\photos\\{}.jpg"])
def test_file_names_are_no_texts(tmp_path, text):
    rows = [(name, text.format(name)) for name in "ab"]
    make(tmp_path, {"all.csv": as_csv(("id", "text"), *rows), "one.csv": as_csv(("id", "text"), rows[0], ("b", "x"))})
    with pytest.raises(InputError, match="2 of 2 texts are file names"):
        read_slide_table(tmp_path / "all.csv", print)
    notices = []
    assert len(read_slide_table(tmp_path / "one.csv", notices.append)) == 2 and "1 of 2 texts" in notices[0]


def test_photos_are_found_at_any_depth_and_a_loop_of_links_ends(tmp_path):
    make(tmp_path, {"1/2/3/4/5/6/a.jpg": "", "1/2/3/4/5/6/a.txt": "beside", "b.jpg": "", "b.txt": "near"})
    (tmp_path / "1/2/up").symlink_to(tmp_path)
    assert [photo.text for photo in read(tmp_path)[0]] == ["beside", "near"]
    photos, notices = read(make(tmp_path, {"captions.csv": "image,caption\n6/a.jpg,x\nb.jpg,y\nc.jpg,z\n"}))
    assert [photo.path for photo in photos] == [tmp_path / "1/2/3/4/5/6/a.jpg", tmp_path / "b.jpg"]
    assert "left out (c.jpg)" in notices


@pytest.mark.parametrize("mark", ["'--", "--", "[Not Available]", "<NA>", "\\N", ".", "—"])
def test_a_sources_own_mark_for_a_blank(tmp_path, mark):
    row = {"id": "a", "text": "x", "subtype": mark, "patient": mark, "split": mark, "grade": mark}
    make(tmp_path, {"t.csv": as_csv(row, row.values()), "t.json": [row]})
    for name in "t.csv", "t.json":
        assert read_slide_table(tmp_path / name, print, named=["grade"]) == [Row("a", "x")]


def test_cells_that_we_guard_from_a_spreadsheet_come_back(tmp_path):
    cells = ("-7", "=SUM(A1) is no formula", "+ve", "@3")
    make(tmp_path, {"t.csv": as_csv(("id", "text", "subtype", "patient"), map(spreadsheet_text, cells))})
    assert read_slide_table(tmp_path / "t.csv", print) == [Row(*cells)]
    assert "-7" in read_cases(make(tmp_path, {"split.csv": "id,split\n'-7,test\n"}) / "split.csv").ids


def test_an_older_run_reads_its_table_as_it_did(tmp_path):
    cells = ("a", "['x', 'y']", "'+ve", "'--")
    make(tmp_path, {"captions.csv": as_csv(("id", "text", "subtype", "patient"), cells, ("b", "b.txt", "", ""))})
    make(tmp_path, {"a.jpg": "", "1/2/3/4/b.jpg": ""})
    assert [photo.captions for photo in read_older_photo_set(tmp_path, 0, print)] == [cells[1:2]]
    np.save(tmp_path / "a.npy", np.ones((3, 4)))
    (row,) = Cohort.find(tmp_path, older_run=True).rows
    assert (row.id, row.text, row.subtype, row.patient) == cells


def test_shards_and_json_keyed_by_photo_are_named(tmp_path):
    make(tmp_path, {"a.json": {"n": 1}, "b.json": {"n": 1}})
    tarfile.open(tmp_path / "part-0.tar", "w").close()
    with pytest.raises(InputError, match=r"archives are not read \(part-0.tar\); unpack them"):
        read(tmp_path)
    make(tmp_path, {"dog.jpg": "", "captions.json": {"dog.jpg": ["x", "y"]}})
    with pytest.raises(InputError, match=r'keyed by photo.*\[{"image": "dog.jpg", "caption"'):
        read(tmp_path)
