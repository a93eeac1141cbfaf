"""Cells that shift, rows that are swallowed, and what else a spreadsheet leaves behind."""

import csv
import io
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_tables import read

from data.errors import InputError
from data.tables.predictions import read_references
from data.tables.table import Row, read_slide_table


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,text,label,case\nA1,Fine.,Normal,C1\nA2,Long crypts, no atypia,Polyp\n", "line 3: 'no atypia' may be"),
        ("id,text,label\nA1,Dense glands, Ki-67 high\n", "line 2: 'Ki-67 high' may be a cell"),
        ("id;label;text;case\nA1;Adenoma; low grade;Long crypts\n", "line 2: 'low grade' may be a cell"),
        ("id,text,label,case\nA1,Depth 2,5 mm,Polyp\n", "line 2: '5 mm' may be a cell"),
        ("id,text,label,case,,\nA1,Long crypts, no atypia,Polyp,,\n", "line 2: 'no atypia' may be a cell"),
        ("id,text,label\nA1,Long crypts, low grade\nA2,x,low grade\n", "line 2: 'low grade' may be a cell"),
        ("id,text,label\nA1,Seen in e.g., polyps\n", "line 2: 'polyps' may be a cell"),
        ("id,text,label\nA1,Positive for CK7, CK20\n", "line 2: 'CK20' may be a cell"),
        ("id,text,label\nA1,x, low grade\nA2,y, high grade\n", "line 2: 'low grade' may be a cell"),
        ("id,text,case\nA1,Long crypts, case-17\n", "line 2: 'case-17' may be a cell"),
        ("id,text,,,\nA1,See fig.,2\n", "line 2: '2' is under a column with no name"),
        ('id,text,label\nA1, "x\ny",b,c\n', "line 2: 4 cells under 3 columns"),
        ("id,text,label,case\nA1,Long, 2,5 mm deep,Polyp\n", "line 2: '5 mm deep' may be a cell"),
        ("id,text,label,case\nA1,Depth 2,5mm,Polyp\n", "line 2: '5mm' may be a cell"),
        ("id,text,,,\nA1,Depth 2,5 mm\n", "line 2: '5 mm' is under a column with no name"),
        ("id,text,label,,\nA1,CK7,CK20 positive,Polyp\n", "line 2: 'Polyp' is under a column with no name"),
        ('id\ttext\nA9\t"Mucin.\nA10\tFine.\n\nA11\tA 2"\n', "line 2: a quote opens here.*line 5"),
        ('id,text,label\nA1,x,a\nA2,"Mucin.,b\nA3,A core of 2",c\n', "line 3: a quote opens here.*line 4"),
        ('image,caption\ncat.jpg,"A cat\ndog.jpg,A sign says stop"\n', "line 2: a quote opens here"),
        ('text;id\n"Mucin;1\nFine;2\nA 2";3\n', "line 2: a quote opens here"),
        ("id,text\nA1,x\n#REF!,\n", "line 3: 'id' holds '#REF!'"),
        ("id,text,Label\nA1,x,#DIV/0!\n", "line 2: 'Label' holds '#DIV/0!'"),
        ("id;text;case\nA1;x;#BEZUG!\n", "line 2: 'case' holds '#BEZUG!'"),
        ("id,text\nA1,#¿NOMBRE?\n", "line 2: 'text' holds"),
        ("id,text\nA1,Err:502\n", "line 2: 'text' holds"),
        ('id,text\nA1,"=VLOOKUP(A2,B:C,2)"\n', "line 2: 'text' holds"),
    ],
)
def test_a_row_with_two_readings_or_a_slip_is_refused_with_its_line(tmp_path, content, message):
    with pytest.raises(InputError, match=f"captions.csv, {message}"):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("content", "text", "said"),
    [
        ("id,text,label\nA1,Long crypts,low grade\n", "Long crypts", ""),
        ("id,text,case\nA1,Grade 2,4f3a\n", "Grade 2", ""),
        ("id,text,split,label\nA1,Long crypts,train, low grade\n", "Long crypts", ""),
        ('id,text,label\nA1,Long crypts,"low grade"\nA2,x,"low grade"\n', "Long crypts", ""),
        ("id, text, label\nA1, Long crypts, low grade\n", "Long crypts", ""),
        ("id,label,text\nA1,Polyp, long crypts\n", "long crypts", ""),
        ('id,text,label\nA1,"Long crypts", low grade\n', "Long crypts", ""),
        ('id,text\nA1,"Parts:\nB2, left lobe"\n', "Parts: B2, left lobe", ""),
        ('id,text\n17,"Depth:\n2,5 mm"\n', "Depth: 2,5 mm", ""),
        ('id\ttext\nA1\t"Stains:\nSize\t2 mm"\n', "Stains: Size 2 mm", ""),
        ("id,text\nA1,#sunset!\n", "#sunset!", ""),
        ("id,text,age\nA1,x,#REF!\n", "x", "not used"),
        ("id,text,,\nA1,Long crypts,ask Ann,\n", "Long crypts", "no name, which are not read (lines 2)"),
        ("id,label,text,case\nA1,Long crypts,C1\n", "C1", "too few cells"),
    ],
)
def test_a_row_with_one_reading_is_read_and_what_is_left_out_is_named(tmp_path, content, text, said):
    notices = []
    assert read(tmp_path, content, notices)[0].text == text
    assert said in " ".join(notices) and bool(said) == bool(notices)


PHRASES = st.lists(st.sampled_from(["Long crypts", "no atypia", "Ki-67 high", "2,5 mm deep"]), min_size=1, max_size=3)


@given(st.lists(PHRASES, min_size=1, max_size=4), st.booleans(), st.sampled_from(["", ",case", ",case,,"]))
def test_a_table_typed_without_quotes_is_never_misread_in_silence(tmp_path, reports, with_stop, more_columns):
    meant = [Row(f"A{n}", ", ".join(words) + ("." if with_stop else ""), "P") for n, words in enumerate(reports)]
    typed = f"id,text,label{more_columns}\n" + "".join(f"{row.id},{row.text},{row.subtype}\n" for row in meant)
    notices = []
    try:
        rows = read(tmp_path, typed, notices)
    except InputError as error:
        assert "line" in str(error)
    else:
        assert rows == meant or any("no name" in line for line in notices)


def test_real_reports_wrapped_at_each_sentence_come_back(shared, tmp_path):
    rows = read_slide_table(shared / "data/tcga_reports/summaries.csv", lambda _: None)
    buffer = io.StringIO()
    csv.writer(buffer).writerows([("id", "text"), *((row.id, row.text.replace(". ", ".\n")) for row in rows)])
    assert [row.text for row in read(tmp_path, buffer.getvalue())] == [row.text for row in rows]


def zipped():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("reports.XLSX", zipped(), "workbook; save it as CSV"),
        ("reports.ods", zipped(), "workbook; save it as CSV"),
        ("renamed.csv", zipped(), "workbook; save it as CSV"),
        ("reports.xls", bytes.fromhex("d0cf11e0a1b11ae1"), "workbook; save it as CSV"),
        ("metadata.parquet", b"PAR1\x15\x00", "parquet files are not read; save it as CSV"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_other_formats_are_refused_by_name(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read_slide_table(tmp_path / name, print)
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read_references(tmp_path)
