"""A cohort's evidence page: the doubtful first, and each row leading to its slide."""

import html
import re
from urllib.parse import unquote

import pytest

from engine.infer.results import Result
from engine.pages import evidence as worklist

ABOUT = {"data": "toy", "items": "3 slides", "demo": False}
RESULTS = [
    Result("sure", "ok", "Benign.", confidence=0.9),
    Result("<script>a/b#?", "uncertain", "Benign.", confidence=0.5, warnings=["a rival"]),
    Result("unsure", "uncertain", "Benign.", confidence=0.2, warnings=["low confidence"]),
    Result.failure("broken", "no tissue"),
]


def write(path, results):
    report = worklist.EvidenceReport(path, ABOUT, len(results))
    for result in results:
        report.add(result, None)
    report.finish()
    text = path.read_text(encoding="utf-8")
    return text, re.findall(r'<td><a href="([^"]*)"[^>]*>([^<]*)</a>', text)


@pytest.mark.parametrize("limit", [100, 2])
def test_the_failed_and_doubtful_come_first_and_each_row_leads_to_its_own_evidence(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(worklist, "ONE_FILE_INPUTS", limit)
    text, rows = write(tmp_path / "my #1.html", RESULTS)
    assert [html.unescape(name) for _, name in rows] == ["broken", "unsure", "<script>a/b#?", "sure"]
    assert "<script" not in text
    for link, name in rows:
        if limit > len(RESULTS):
            evidence = text.split(f'id="{link[1:]}"')[1].split("Back to the worklist")[0]
        else:
            evidence = (tmp_path / unquote(link)).read_text(encoding="utf-8")
        assert f"<h2>{name}" in evidence


def test_a_rerun_removes_its_own_old_pages_and_no_other_file(tmp_path, monkeypatch):
    monkeypatch.setattr(worklist, "ONE_FILE_INPUTS", 1)
    write(tmp_path / "r.html", RESULTS)
    (tmp_path / "r_files/notes.html").write_text("mine")
    _, rows = write(tmp_path / "r.html", RESULTS[2:])
    assert {f"r_files/{file.name}" for file in (tmp_path / "r_files").iterdir()} == {
        "r_files/notes.html",
        *(link for link, _ in rows),
    }
