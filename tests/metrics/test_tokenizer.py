import csv
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from metrics import tokenizer
from metrics.tokenizer import tokenize

AWKWARD = r"""
The letter A. The end|type B.|a T. rex|see Fig. 3 and no. 5, No. x|rock 'n' roll, rock'n'roll|the '90s and '99 cars
y'all gonna wanna|ma'am d'Artagnan|It's 5'10" tall, 6' wide|AT&T H&E b&w|#1 #tag @you|:) :-( ;)|wow!! what?! ok?
a -- b --- c ----- d|a_b __ * **|3.5-inch 1,000-piece 2.5cm 5x5 .5 -3 +4|12/25/2020 24/7 and/or a/b/c/d w/ w/o
dog., cat.; x.:|The mass. Mass. a wash. Sat.|p.m. a.m 5p.m. U.S.A|James' it’s don’t ‘hi’ I’m|pro- and anti-war
C++ US$5 5¢ ¥3|m² CO₂ ≥5 α-SMA|< 5 >3 <5|&amp; &lt; &quot;x&quot; &nbsp;|(555) 123-4567|pT1a(m), ly0; 3+ (2+) HER2/neu
CAN'T DOG'S shouldn't've|a...b a. . . b a..b|Это рак. 胃がん、です 한국어|t.v. tv. no.1 St.Louis|„a“ ‹c›
"""


def java_tokens(texts):
    ptb = pytest.importorskip("pycocoevalcap.tokenizer.ptbtokenizer")
    if not shutil.which("java"):
        pytest.skip("the oracle needs Java")
    # The oracle reads all captions as one text, so a neutral line keeps each from affecting the one before.
    result = ptb.PTBTokenizer().tokenize({i: [{"caption": text}, {"caption": "x"}] for i, text in enumerate(texts)})
    return [result[i][0] for i in range(len(texts))]


def test_golden_tokens(shared):
    pairs = [(i["raw"], i["tokenized"]) for i in json.loads((shared / "golden/tokenizer.json").read_bytes())["items"]]
    for name in ("coco_human", "coco_system", "gastric"):
        for item in json.loads((shared / f"golden/{name}.json").read_bytes())["items"]:
            pairs.append((item["candidate"], item["candidate_tokenized"]))
            pairs += zip(item["references"], item["references_tokenized"], strict=True)
    assert len(pairs) > 3000
    assert [(raw, tokenize(raw), tokens) for raw, tokens in pairs if tokenize(raw) != tokens] == []


def test_flickr_gastric_and_awkward_text_against_java(shared):
    texts = [line.split("\t")[1] for line in (shared / "data/flickr8k/Flickr8k.token.txt").read_text().splitlines()]
    with open(shared / "data/patchgastric/captions.csv", encoding="utf-8") as file:
        texts += [row["text"] for row in csv.DictReader(file)]
    texts += AWKWARD.strip().replace("\n", "|").split("|")
    assert [(raw, java) for raw, java in zip(texts, java_tokens(texts), strict=True) if tokenize(raw) != java] == []


@pytest.mark.parametrize("gap", ["\n", "\r\n", "\t", "\u2028", "\x00", "  "])
def test_a_line_break_is_a_space(gap):
    assert tokenize(f"A dog{gap}runs.{gap}") == "a dog runs"


@given(st.text() | st.text("aAn't.,-/ 1<>(’\n"))
def test_any_text_gives_clean_tokens_and_loses_no_letter(text):
    tokens = tokenize(text)
    assert tokens == " ".join(filter(None, tokens.split(" "))) and "\n" not in tokens
    assert tokens.count("a") >= text.count("a") + text.count("A")


@pytest.mark.parametrize("unit", ["a,", "<a ", "a'", "1 ", "a-", "a@"])
def test_no_rule_reads_far_into_hostile_text(unit, monkeypatch):
    windows = []

    class Spy:
        def match(self, text, start, end):
            windows.append(end - start)

    monkeypatch.setattr(tokenizer, "RULES", [*tokenizer.RULES, Spy()])
    tokenize(unit * 500)
    assert 0 < len(windows) <= len(unit) * 500 and max(windows) <= tokenizer.LOOKAHEAD
