import csv
import io
import json
import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import ROOT

from data.errors import InputError
from data.tables.cells import MAX_CAPTION
from data.tables.sheets import MAX_BYTES, MAX_LINES
from data.tables.table import Row, read_slide_table

ROWS = [
    Row("007", 'Large cells, with "signet" forms.', "Carcinoma, solid"),
    Row("s_1.2", "Крипты; 5 µm, 腺癌.", "Polyp"),
    Row("1e5", "Normal mucosa.", "Polyp"),
]


def written(header=("id", "subtype", "text"), cells=lambda row: (row.id, row.subtype, row.text), **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n", **dialect}).writerows([header, *map(cells, ROWS)])
    return buffer.getvalue()


def read(tmp_path, content, notices=None):
    path = tmp_path / "captions.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_slide_table(path, ([] if notices is None else notices).append)


CLEAN = written()
SAVED = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": written(lineterminator="\r\n"),
    "cr": written(lineterminator="\r"),
    "cr cr lf": written(lineterminator="\r\r\n"),
    "no last line end": CLEAN.rstrip(),
    "semicolons": written(delimiter=";"),
    "tabs": written(delimiter="\t"),
    "bars": written(delimiter="|"),
    "separator hint": "sep=;\n" + written(delimiter=";"),
    "all quoted": written(quoting=csv.QUOTE_ALL),
    "header case": written((" ID", "SubType ", "TEXT")),
    "synonyms": written(("Slide ID", "Diagnosis", "Report")),
    "order": written(("text", "id", "subtype"), lambda row: (row.text, row.id, row.subtype)),
    "index column": written(("", "id", "subtype", "text"), lambda row: (4, row.id, row.subtype, row.text)),
    "extra column": written(("id", "age", "subtype", "text"), lambda row: (row.id, 4, row.subtype, row.text)),
    "title": 'Gastric "cases, 2024,,\n\n' + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n , ,\n"),
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "trailing separators in rows": CLEAN.replace(".\n", ".,\n").replace('"\n', '",\n'),
    "comment": CLEAN + "# exported today\n",
    "stray spaces": written(cells=lambda row: (f" {row.id}\u00a0\u200b", f" {row.subtype} ", f"  {row.text} ")),
    "spaces around quotes": written(quoting=csv.QUOTE_ALL).replace('","', '" , "'),
    "line breaks": written(cells=lambda row: (row.id, row.subtype, row.text.replace(" ", "\r\n"))),
    "control codes": written(cells=lambda row: (row.id, row.subtype, f"\x1b[32m{row.text}\x1b[0m\x07")),
    "joined to itself": CLEAN + "\ufeff" + CLEAN,
    "no quotes": "id,subtype,text\n" + "".join(f"{row.id},{row.subtype},{row.text}\n" for row in ROWS),
}


@pytest.mark.parametrize("form", SAVED)
def test_saved_forms_equal_the_clean_file(tmp_path, form):
    assert read(tmp_path, SAVED[form]) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,text\na,one\nb,two\na,three\n", "line 4: id 'a' is also on line 2.*keep one"),
        ('id,text\na,"one\ntwo"\nb, \n', "line 4: the caption is empty"),
        ("id,text\na,#N/A\n", "line 2: the caption is empty"),
        ("id,text\n,one\n", "line 2: the id"),
        ("id,text\na,one\nb,café\n".encode("cp1252"), "line 3: not UTF-8.*CSV UTF-8"),
        ("id,text\na,one\n".encode("utf-16"), "line 1: not UTF-8"),
        ("id,text\na,one\n".encode("utf-16-le"), "line 1: a NUL byte"),
        ("", "empty"),
        ("id,text\n", "no rows"),
        ("a,Polyp,one\n", "no column for the id nor for the text among 'a', 'Polyp', 'one'"),
        ("id,text,Text\na,one,two\n", "two columns are named 'text'"),
        ('id,text\na,"one\nb,two\nc,three\n', "line 2: a quote is never closed"),
        ('id,text\na,"one\nb,"two"\nc,three\n', "line 2: a quote is never closed"),
        ('id,text\na,one\nb,"cut sho', "line 3: a quote is never closed"),
        ("id,subtype,text\na,Polyp,1,5 mm\n", "line 2: 4 cells under 3 columns.*quotes"),
        ("id,subtype,text\na, Polyp,1,5 mm\n", "line 2: 4 cells"),
        ("id,text,split\na,one,2\n", "line 2: unknown split '2'"),
        ("id,text\na," + "x" * (MAX_CAPTION + 1), "line 2: the caption is over the limit"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_faults_name_line_and_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=f"captions.csv.*{message}") as caught:
        read(tmp_path, content)
    assert "\n" not in str(caught.value)


def test_unquoted_commas_do_not_shift_columns(tmp_path):
    notices = []
    rows = read(tmp_path, "id,text,patient,split\na,one, two,,\nb,three, four,P1,val\n", notices)
    assert rows == [Row("a", "one, two"), Row("b", "three, four", None, "P1", "val")]
    assert "lines 2, 3" in notices[0]
    assert read(tmp_path, "id,text\na,1,5 mm, wide\n") == [Row("a", "1,5 mm, wide")]


def test_keywords_are_read_however_typed(tmp_path):
    notices = []
    rows = read(
        tmp_path,
        "id,label,text,Patient ID,set,Pt\na,Low grade,x,p1,Training\nb,Low grade,x,P1,DEV\n"
        "c,LOW  GRADE.,x,P1,Test.\nd,Ｌｏｗ grade,x,N/A,\ne,,x,P2,Validation\n",
        notices,
    )
    assert [row.subtype for row in rows] == ["Low grade"] * 4 + [None]
    assert [row.patient for row in rows] == ["P1", "P1", "P1", None, "P2"]
    assert [row.split for row in rows] == ["train", "val", "test", None, "val"]
    assert all(part in " ".join(notices) for part in ["not used: 'Pt'", "no subtype (e)", "no patient (d)"])


def test_a_long_report_is_kept_whole(tmp_path):
    report = " ".join(["Drüsen"] * 2000)
    assert read(tmp_path, f"id,text\na,{report}\n")[0].text == report


@given(
    st.dictionaries(st.text("0_.a-é", max_size=6), st.text("ab ,;|\t\n\"'#é腺", max_size=20), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_the_csv_module_writes_comes_back(tmp_path, table, separator, quoting):
    rows, buffer = [("0" + name, text + "x") for name, text in table.items()], io.StringIO()
    csv.writer(buffer, delimiter=separator, quoting=quoting).writerows([("id", "text"), *rows])
    assert read(tmp_path, buffer.getvalue()) == [Row(name, " ".join(text.split())) for name, text in rows]


@given(st.lists(st.text('ab ,";\n\r\t#\x0c\u2028', max_size=14), max_size=8))
def test_any_text_gives_rows_or_one_line(tmp_path, lines):
    for line in lines:
        try:
            rows = read(tmp_path, f"id,subtype,text\n{line}")
        except InputError as error:
            assert "captions.csv" in str(error) and "\n" not in str(error)
        else:
            assert all(row.id and row.text for row in rows)


def test_the_real_gastric_table(shared):
    path = shared / "data/patchgastric/captions.csv"
    rows = read_slide_table(path, pytest.fail)
    with open(path, newline="", encoding="utf-8") as file:
        assert rows == [Row(r["id"], " ".join(r["text"].split()), r["subtype"]) for r in csv.DictReader(file)]
    assert sorted(Counter(row.subtype for row in rows).values())[:3] == [1, 3, 17]


CAPPED = """
import resource, sys
from pathlib import Path
from data.images import open_image
from data.errors import INPUT_ERRORS
from data.tables.predictions import read_references, read_results
from data.tiling import Slide
assert "torch" not in sys.modules
used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 300 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
readers = {".png": open_image, ".jpg": lambda path: Slide(path, 64, 0.5, 0.5), ".jsonl": read_results}
for path in map(Path, sys.argv[1:]):
    try:
        readers.get(path.suffix, read_references)(path)
    except INPUT_ERRORS as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_limits_refuse_under_a_cap_on_memory_and_time(tmp_path):
    from test_images import claim_size

    cases = {
        "lines.csv": ("id,text\n" + "\n" * MAX_LINES, "over the limit"),
        "commas.csv": ("id,text\n" + "," * 40_000_000, "over the limit"),
        "quote.csv": ('id,text\na,"' + "word\n" * 2_000_000, "never closed"),
        "caption.json": ('{"annotations": [{"image_id": 1, "caption": "' + "a " * 10**7 + '"}]}', "over the limit"),
        "deep.json": ('{"images": ' + "[" * 10**6, "nested too deeply"),
        "deep.jsonl": ("[" * 10**6, "nested too deeply"),
        "bytes.csv": ("", "over the limit"),
        "pixels.png": ("", "over the limit"),
        "pixels.jpg": ("", "over the limit"),
    }
    for name, (content, _) in cases.items():
        (tmp_path / name).write_text(content)
    with open(tmp_path / "bytes.csv", "wb") as file:
        file.truncate(MAX_BYTES + 1)
    claim_size(tmp_path / "pixels.png", 60_000, 60_000)
    (tmp_path / "pixels.jpg").write_bytes((tmp_path / "pixels.png").read_bytes())
    command = [sys.executable, "-c", CAPPED, *(tmp_path / name for name in cases)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for line, (name, (_, cause)) in zip(done.stdout.splitlines(), cases.items(), strict=True):
        assert name in line and cause in line


@pytest.mark.parametrize("length", [24_000, 150_000])  # the second is past the csv module's own limit
def test_the_longest_real_reports_are_far_from_the_limit(tmp_path, length):
    report = ('Margin, "free".\n' * length)[:length].strip()
    quoted = report.replace('"', '""')
    for cell in quoted, quoted.replace("\n", " "):
        assert read(tmp_path, f'id,text\na,"{cell}"\n')[0].text == " ".join(report.split())


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("slide,Case ID,text\na,C1,x\n", Row("a", "x", patient="C1", case="C1")),
        ("slide,case,patient,text\na,C1,P1,x\n", Row("a", "x", patient="P1", case="C1")),
        ("slide,Accession No.,text\na,C1,x\n", Row("a", "x", case="C1")),
        ("case_id,report\n007,x\n", Row("007", "x", patient="007", case="007")),
    ],
)
def test_the_case_column(tmp_path, content, expected):
    assert read(tmp_path, content) == [expected]


def test_the_group_is_any_column(tmp_path):
    path = tmp_path / "captions.csv"
    path.write_text("id,text,Source Site,Patient ID\na,x,Leeds,P1\nb,x,leeds,P2\nc,x,N/A,P3\n")
    notices = []
    assert [row.group for row in read_slide_table(path, notices.append, "source_site")] == ["Leeds", "Leeds", None]
    assert notices == [f"{path}: 1 rows have no source_site to group by (c)"]
    assert [row.group for row in read_slide_table(path, print, "patient")] == ["P1", "P2", "P3"]
    with pytest.raises(InputError, match="no column 'site'.*'id', 'text', 'Source Site', 'Patient ID'"):
        read_slide_table(path, print, "site")


def test_r2gens_annotation_file_is_a_slide_table(tmp_path):
    parts = {
        "train": [{"id": 7.0, "report": "Long\ncrypts.", "image_path": ["far/7.pt"], "split": "train", "label": 0}],
        "validate": [{"id": "b.1", "report": "x", "image_path": ["b/0.png", "b/1.png"], "subject_id": 12}],
        "test": [],
    }
    expected = [Row("7", "Long crypts.", "0", None, "train"), Row("b.1", "x", None, "12", "val")]
    assert read(tmp_path, json.dumps(parts, indent=1)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"train": [{"id": "a", "report": "x"}], "test": [{"id": "a", "report": "x"}]}, r"test\[0\].*on train\[0\]"),
        ({"train": [{"id": "a", "report": "x", "split": "test"}]}, r"train\[0\]: its split is 'test'"),
        ({"train": [{"id": "a", "report": "x"}, {"id": "b", "report": None}]}, r"train\[1\]: the caption is empty"),
        ({"train": [{"id": "a", "report": "x"}], "extra": []}, "unknown split 'extra'"),
        ({"train": ["a", "b"]}, "each row must be an object"),
        ([{"id": "a", "image": "a.jpg", "conversations": []}], "LLaVA"),
        ({"images": [], "annotations": []}, "COCO's and Karpathy's files are for photos"),
    ],
)
def test_faults_in_a_json_table_name_their_place(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, json.dumps(content))
