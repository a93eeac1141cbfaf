"""Several slides with one report make one bag and one caption."""

import json
import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest
from pyramids import write_pyramid
from toys import ROOT, arguments, lines, write_table

import caption
import plaincap
import score
import train_sgmt
from data import tiling
from data.bags import CaseBag, FeatureFile
from data.errors import InputError
from data.sampling import Stream
from data.tables.table import Row, cases_of, read_cases, read_slide_table
from engine.train import slide_data
from engine.train.slide_data import Cohort

PINNED = ROOT / "tests/format1"
CASES = [f"c{i}" for i in range(8)]
SIZES = {"A": 3, "B": 5}  # patches in each slide of a case


def corners(block):
    """Slide A's patches are 100 wide, and B's 250."""
    return [[(100 if block == "A" else 250) * i, 7] for i in range(SIZES[block])]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with data/, where file names begin with the case's id, and run/."""
    root = tmp_path_factory.mktemp("cases")
    write_table(root / "data/captions.csv", [("id", "text"), *((case, f"Grade {int(case[1]) % 2}") for case in CASES)])
    rng = np.random.default_rng(0)
    for case in CASES:
        for block, size in SIZES.items():
            with h5py.File(root / f"data/{case}-{block}.h5", "w") as file:
                file.update(features=rng.normal(size=(size, 4)), coords=corners(block))
    assert train_sgmt.main(arguments("sgmt", root / "data", root / "run", "--epochs", 1)) == 0
    return root


def test_a_case_reads_as_its_slides_laid_end_to_end(tmp_path):
    arrays = [np.random.default_rng(size).normal(size=(size, 2)).astype(np.float32) for size in (1, 5000, 3)]
    for name, array in zip("abd", arrays, strict=True):
        np.save(tmp_path / f"{name}.npy", array)
    bag = CaseBag("case", [FeatureFile(name, str(tmp_path / f"{name}.npy"), 2) for name in "abcd"])
    whole = np.concatenate(arrays)
    assert np.array_equal(np.concatenate([chunk.inputs for chunk in Stream(bag, 1, 0)]), whole)
    assert np.array_equal(bag.read([0, 1, 5000, 5001]), whole[[0, 1, 5000, 5001]])
    assert [bag.file_of(patch) for patch in (0, 1, 5000, 5001)] == ["a.npy", "b.npy", "b.npy", "d.npy"]
    assert len(bag.warnings()) == 1 and "left out slide c" in bag.warnings()[0]


def test_rows_are_one_bag_only_with_one_case_and_one_text():
    def bags(*rows):
        return cases_of([Row(id, text, case=case, split=split) for id, case, text, split in rows], print)

    assert bags(("a", "x", "T", None), ("b", "x", "U", None), ("c", "y", "T", None), ("d", None, "T", None)) == {}
    assert bags(("a", "x", "T", "train"), ("b", "x", "T", "test")) == {}
    assert bags(("a", "x", "T", "val"), ("b", "x", "T", None), ("c", "y", "T", None)) == {"a": "x", "b": "x", "c": "y"}
    assert bags(("a", "x", "T", None), ("b", "x", "T", None), ("c", "x", "U", None))["b"] == "x with a"
    assert bags(("1", "2", "T", None), ("3", "2", "T", None), ("2", None, "U", None)) == {"1": "case 2", "3": "case 2"}


def test_each_patchs_slide_is_known_in_the_result_the_regions_and_the_page(trained, tmp_path, capsys):
    flags = ["--checkpoint", trained / "run/model.pt", "--output", tmp_path / "out.jsonl", "--geojson", tmp_path]
    command = [str(part) for part in (*sorted(trained.glob("data/*.h5")), *flags, "--infer-patches", 8)]
    assert caption.main([*command, "--report", str(tmp_path / "page.html")]) == 0
    assert "8 cases of 16 slides" in capsys.readouterr().err
    results = lines((tmp_path / "out.jsonl").read_text())
    assert [(one["id"], one["patches_total"]) for one in results] == [(case, 8) for case in CASES]

    everywhere = [(f"c0-{block}", corner) for block in SIZES for corner in corners(block)]
    for top in results[0]["top_patches"]:
        assert (top["slide"], [top["x"], top["y"]]) == everywhere[top["patch"]] and top["file"] == top["slide"] + ".h5"
    for block, width in (("A", 300), ("B", 1250)):
        region = json.loads((tmp_path / f"c0-{block}.geojson").read_text())["features"][0]
        assert max(x for x, _ in region["geometry"]["coordinates"][0]) == width
    page = (tmp_path / "page.html").read_text()
    assert "no. 3 in c0-B" in page and page.count('alt="overview"') == 8

    assert caption.main(command) == 0 and "8 of 8 inputs" in capsys.readouterr().err
    assert score.main([str(tmp_path / "out.jsonl"), str(trained / "data")]) == 0


@pytest.mark.parametrize(
    ("table", "sizes"),
    [
        ("c0\nc1\n", {"c0": 8, "c1": 8}),
        ("case_id\nc0\n", {"c0": 8, "c1-A": 3, "c1-B": 5}),
        ("PATIENT;FILENAME\np;c0-A.h5\np;c1-A.h5\nq;c0-B.svs\n", {"p": 6, "q": 5, "c1-B": 5}),
    ],
)
def test_new_data_is_grouped_by_a_table_of_ids(trained, tmp_path, table, sizes):
    for path in trained.glob("data/c[01]-*"):
        shutil.copy(path, tmp_path)
    (tmp_path / "ids.csv").write_text(table)
    results = plaincap.load(trained / "run/model.pt").caption_all(tmp_path, cases=tmp_path / "ids.csv")
    assert {one.id: one.patches_total for one in results} == sizes


def test_slides_can_be_captioned_alone_and_then_score_only_one_a_case(trained, tmp_path, capsys):
    model = plaincap.load(trained / "run/model.pt")
    assert len(list(model.caption_all(trained / "data", cases="none"))) == 16
    assert model.caption(trained / "data/c0-A.h5").id == "c0-A"

    def run(captions):
        results = [{"image_id": name, "caption": text} for name, text in captions.items()]
        (tmp_path / "p.json").write_text(json.dumps(results))
        return score.main([str(tmp_path / "p.json"), str(trained / "data")]), capsys.readouterr().err

    code, err = run({"c0-A": "x", "c0-B": "x", "c1-A": "y"})
    assert code == 0 and "c1-A with c1" in err and "scored 2 of the 8" in err
    code, err = run({"c0-A": "x", "c0-B": "y"})
    assert code == 2 and "--cases" in err
    code, err = run({"c0": "x", "c0-B": "y"})
    assert code == 1 and "no reference, left out: 1 (c0-B)" in err


def test_slide_files_keep_their_tissue_and_their_cached_features(tmp_path, monkeypatch, capsys):
    write_table(tmp_path / "data/captions.csv", [("id", "text"), ("a", "One"), ("b", "Two")])
    for name, side in {"a/1.svs": 768, "a/2.svs": 1024, "b/1.svs": 768}.items():
        (tmp_path / "data" / name).parent.mkdir(exist_ok=True)
        write_pyramid(tmp_path / "data" / name, side)
    flags = arguments("sgmt", tmp_path / "data", tmp_path / "run", "--freeze", "backbone", "--patch-size", 32)
    flags += ["--mpp", "2", "--views", "1", "--min-patients", "1"]
    assert train_sgmt.main([*flags, "--epochs", "1"]) == 0
    assert "2 cases of 3 slides, in 3 slide files" in capsys.readouterr().err

    monkeypatch.setattr(tiling.Slide, "tissue", None)
    assert train_sgmt.main([*flags, "--epochs", "2"]) == 0
    assert "caching" not in capsys.readouterr().err


def test_a_column_joins_slides_and_scoring_takes_cases_or_slides(trained, tmp_path, capsys):
    rows = [(f"{case}-{block}", f"P{case}", "Grade 1") for case in CASES for block in SIZES]
    data = shutil.copytree(trained / "data", tmp_path / "data")
    write_table(data / "captions.csv", [("slide_id", "case_id", "text"), *rows])
    assert {name: len(one.files) for name, one in Cohort.find(data).sources.items()} == {f"P{c}": 2 for c in CASES}
    for flags, count in (([], 8), (["--cases", "none"], 16)):
        output = str(tmp_path / f"{count}.jsonl")
        assert caption.main([str(data), f"--checkpoint={trained}/run/model.pt", "--output", output, *flags]) == 0
        assert score.main([output, str(data)]) == 0 and f"scored {count} of the {count}" in capsys.readouterr().err


def test_a_run_that_began_with_one_row_a_bag_goes_on_so(tmp_path, monkeypatch):
    """The pinned run's table has no case column, so here all slides with one text are a case."""
    data = PINNED / "data/sgmt"
    rows = [replace(row, case=row.text) for row in read_slide_table(data / "captions.csv", print)]
    monkeypatch.setattr(slide_data, "read_slide_table", lambda *_: rows)
    began = json.loads((PINNED / "runs/sgmt-half/run.json").read_text())["fixed"]["data"]
    new = Cohort.find(data, run=tmp_path)
    resumed = Cohort.find(data, run=PINNED / "runs/sgmt-half", older_run=True)
    assert resumed.fingerprint().whole == began
    assert len(new.rows) == len({row.text for row in resumed.rows}) < len(resumed.rows)
    files = [sorted(file for source in one.sources.values() for file in source.files) for one in (new, resumed)]
    assert files[0] == files[1]


def test_the_tcga_reports_are_1749_cases_of_1946_slides(shared, capsys):
    Cohort.find(shared / "data/tcga_reports").introduce(0.5)
    assert "1,749 cases of 1,946 slides" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text",
    [
        "FILENAME,PATIENT\na,p1\nb,p1\nc,007\n",
        "Exported cases;\n\nPatient ID;Slide;Stain\r\np1;a;HE\r\np1; b ;PAS\r\n;;\r\n007;c;HE",
        "sep=,\nslide_id,case_id,text\na,p1,\nb,p1,\nc,007,\n",
    ],
)
def test_a_table_of_cases_is_read_as_a_spreadsheet_saves_it(text, tmp_path):
    (tmp_path / "cases.csv").write_text(text, newline="")
    table = read_cases(tmp_path / "cases.csv")
    assert table.bag_of == {"a": "p1", "b": "p1", "c": "007"}
    assert len(table.ids) == 3 and all(name in table.ids for name in "abc")


@pytest.mark.parametrize(
    ("text", "cause"), [("slide,case\n,p1\n", "no ids under 'slide'"), ("slide,case\na,p1\na,p2\n", "line 3.*one")]
)
def test_a_table_of_cases_that_names_no_slide_or_one_twice_is_refused(text, cause, tmp_path):
    (tmp_path / "cases.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_cases(tmp_path / "cases.csv")
