"""--columns, and the error that shows it."""

import argparse
import json
import shlex

import pytest
from test_photos import coco, make

from data.errors import InputError
from data.tables.photos import read_photo_set, read_photo_sets
from data.tables.predictions import read_references, read_results
from data.tables.table import Given, Row, read_cases, read_slide_table
from engine.flags import chosen_columns

LONG = ["Long crypts, and no atypia at all.", "Glands invade the wall; some hold mucin."]


def quiet(_):
    pass


def slides(path, flag=None, notice=quiet):
    return read_slide_table(path, notice, columns=flag and chosen_columns(flag))


def flag_shown_by(read):
    with pytest.raises(InputError) as caught:
        read()
    message = str(caught.value)
    assert "\n" not in message
    (flag,) = shlex.split(message.rpartition("--columns ")[2])
    return flag, message


def table(header, separator=",", before=""):
    lines = [f'{before}b{number}{separator}"{text}"' for number, text in enumerate(LONG)]
    return "\n".join([header, *lines] if header else lines)


@pytest.mark.parametrize(
    ("content", "flag", "said"),
    [
        (table("slide,Micro"), "text=Micro", "no column for the text among 'slide', 'Micro'"),
        (table("Block Ref;report", ";"), "id=Block Ref", "no column for the id among 'Block Ref', 'report'"),
        (table('Export of May\n\nref,"Gross, micro"'), "id=ref,text=Gross, micro", "for the id nor for the text"),
        (table("year,ref,Micro", before="2021,"), "id=ref,text=Micro", "'year', 'ref', 'Micro'"),
        (table("ref,caption_1"), "id=ref,text=caption_1", "'caption_1'; name"),
        (table(",Micro"), "id=1,text=Micro", "'', 'Micro'"),
        (table(""), "id=1,text=2", "seem to be no header"),
        (table("", "\t").replace('"', ""), "id=1,text=2", "seem to be no header"),
        (table("").replace('"', ""), "id=1,text=2", "seem to be no header"),
        (f"{LONG[0]}|b0\n{LONG[1]}|b1\n", "id=2,text=1", "seem to be no header"),
        (
            json.dumps([{"uid": f"b{n}", "impression": text} for n, text in enumerate(LONG)]),
            "id=uid,text=impression",
            "'uid'",
        ),
    ],
)
def test_the_flag_that_the_error_shows_reads_the_table(tmp_path, content, flag, said):
    path = make(tmp_path, {"t.csv": content}) / "t.csv"
    shown, message = flag_shown_by(lambda: slides(path))
    assert shown == flag and said in message
    assert slides(path, shown) == [Row("b0", LONG[0]), Row("b1", LONG[1])]


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("text=diagnosis", Row("n", "Polyp", patient="C1", case="C1")),
        ("subtype=", Row("n", "x", patient="C1", case="C1")),
        ("subtype=GRADE,patient=name,split=arm", Row("f", "x", "G2", "n", "test", "C1")),
        ("id=case_id,patient=", Row("C1", "x", "Polyp", case="C1")),
        ("image=file,case=", Row("f", "x", "Polyp", "C1")),
        ("id=2,text=5", Row("f", "G2", "Polyp", "C1", case="C1")),
    ],
)
def test_each_role_is_given_or_left_out(tmp_path, flag, expected):
    make(tmp_path, {"t.csv": "name,file,text,diagnosis,grade,case_id,arm\nn,f,x,Polyp,G2,C1,test\n"})
    assert slides(tmp_path / "t.csv", flag) == [expected]


def test_a_name_that_the_table_lacks_is_an_error_though_a_usual_one_would_do(tmp_path):
    path = make(tmp_path, {"t.csv": "ref,text,patient,Histotype\na,x,P,Polyp\n", "c.json": coco([1])}) / "t.csv"
    shown, message = flag_shown_by(lambda: slides(path, "id=ref,subtype=Histotyp"))
    assert shown == "id=ref,subtype=Histotype" and "no column 'Histotyp' for the subtype" in message
    for flag in "id=ref,patient=mrn", "id=1,text=9":
        with pytest.raises(InputError, match="no column '(mrn|9)'"):
            slides(path, flag)
    with pytest.raises(InputError, match="c.json: it is no table"):
        read_references(tmp_path / "c.json", columns={"text": "raw"})


@pytest.mark.parametrize("flag", ["", "title", "caption=a", "id=a,id=b", "id=0", "predicted_text=a"])
def test_a_flag_of_another_form_is_refused(flag):
    with pytest.raises(argparse.ArgumentTypeError):
        chosen_columns(flag)


def test_references_of_subtypes_are_not_asked_for_a_text(tmp_path):
    path = make(tmp_path, {"t.csv": "subject,label,Micro\nP1,Polyp,x\n"}) / "t.csv"
    assert flag_shown_by(lambda: read_references(path))[0] == "id=subject"
    notices = []
    assert read_references(path, notices.append, columns={"id": "subject"})["P1"].subtype == "Polyp"
    assert "'Micro' has the texts, give --columns text=NAME" in notices[0]


def test_cases_and_what_is_given(tmp_path):
    make(tmp_path, {"t.csv": "Scan,MRN,organ\na,P1,Skin\nb,P1,Skin\n", "bare.txt": "a\tP1\nb\tP1\n", "ids.txt": "a\nb"})
    assert "--columns id=Scan" in flag_shown_by(lambda: read_cases(tmp_path / "t.csv"))[1]
    for name, flag in [("t.csv", "id=Scan,case=MRN"), ("t.csv", "image=scan,patient=mrn"), ("bare.txt", "id=1,case=2")]:
        assert read_cases(tmp_path / name, chosen_columns(flag)).bag_of == {"a": "P1", "b": "P1"}
    assert Given(["organ"], {}, tmp_path / "t.csv", {"id": "Scan"}).of("a", ["a"]) == {"organ": "Skin"}
    with pytest.raises(InputError, match="no column 'Scan'"):
        read_cases(tmp_path / "ids.txt", {"id": "Scan"})


def test_of_several_data_sets_it_is_for_those_that_have_the_names(tmp_path):
    files = {"web/t.tsv": "filepath\ttitle\na.jpg\tx\n", "own/captions.csv": "image,caption\nb.jpg,y\n"}
    make(tmp_path, files | {"web/a.jpg": "", "own/b.jpg": ""})
    sets = [tmp_path / "web", tmp_path / "own"]
    notices = []
    photos = read_photo_sets(sets, 0, notices.append, {"text": "title"})
    assert [(photo.id, photo.text) for photo in photos] == [("web/a.jpg", "x"), ("own/b.jpg", "y")]
    assert "own: it lacks what --columns names" in notices[0]
    for read in (lambda c: read_photo_sets(sets, 0, quiet, c), lambda c: read_photo_set(sets[1], 0, quiet, columns=c)):
        with pytest.raises(InputError, match="no column 'alt'"):
            read({"text": "alt"})


def captions(path, flag=None, notice=quiet):
    results = read_results(path, notice, flag and chosen_columns(flag, predictions=True))
    return {key: result.caption for key, result in results.items()}


@pytest.mark.parametrize(
    ("content", "flag"),
    [
        ([{"id": "a", "report": "said"}], None),
        ([{"file_name": "a", "caption": "said"}], None),
        ([{"ref": "a", "Micro": "said"}], "id=ref,text=Micro"),
        ([{"id": "a", "caption": "true", "output": "said"}], "predicted_text=output"),
        ([{"id": 9, "image_id": "a", "output": "said"}], "predicted_text=output"),
        ("key,truth,guess\na,true,said\n", "id=key,text=truth,predicted_text=guess"),
        ("a\tsaid\n", "predicted_id=1,predicted_text=2"),
    ],
)
def test_another_tools_predictions(tmp_path, content, flag):
    assert captions(make(tmp_path, {"p": content}) / "p", flag) == {"a": "said"}


@pytest.mark.parametrize(
    "content",
    [[{"id": "a", "report": "true", "output": "said"}], "id,report,output\na,true,said\n", "id,caption\na,x\n"],
)
def test_a_text_that_may_be_the_true_one_is_not_taken_for_the_prediction(tmp_path, content):
    shown, _ = flag_shown_by(lambda: captions(make(tmp_path, {"p": content}) / "p", "text=report"))
    assert shown.startswith("text=report,predicted_text=")


@pytest.mark.parametrize(
    "ours", ["a\tok\tx\n", "id,status,caption\na,ok,x\n", {"id": "a", "status": "ok", "caption": "x"}]
)
def test_our_own_output_is_compared_with_another_tools(tmp_path, ours):
    make(tmp_path, {"ours": ours, "theirs": [{"id": "a", "caption": "true", "output": "said"}]})
    notices = []
    assert captions(tmp_path / "ours", "predicted_text=outpt", notices.append) == {"a": "x"} and notices
    assert flag_shown_by(lambda: captions(tmp_path / "theirs", "predicted_text=outpt"))[0] == "predicted_text=output"
