import gzip
import json
import re
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from metrics.meteor import (
    EXACT_STEM,
    Language,
    installed_language,
    meteor,
    meteor_counts,
    normalise,
    paraphrase_index,
    phrases_in,
    stem,
)

ENDINGS = "s es ies ied sses ed eed ing ly y e l al ational izer ful ness ative ion ement li ogi bli iti ous 's '"


def write_table(path, entries):
    path.write_bytes(gzip.compress("".join(f"0.5\n{phrase}\n{other}\n" for phrase, other in entries).encode()))
    return path


def test_golden_normalisation(shared):
    for item in json.loads((shared / "golden/tokenizer.json").read_bytes())["items"]:
        assert " ".join(normalise(item["tokenized"])) == item["meteor_normalized"]


@pytest.mark.parametrize("name", ["coco_human", "coco_system", "gastric"])
def test_exact_stem_differs_from_java_only_by_its_function_words(shared, name):
    pytest.importorskip("pycocoevalcap")
    data = json.loads((shared / f"golden/{name}.json").read_bytes())
    texts = [[item[key] for item in data["items"]] for key in ("candidate_tokenized", "references_tokenized")]
    counts = meteor_counts(*texts, Language("", installed_language().function_words))
    assert meteor(counts) == pytest.approx([item["scores"]["METEOR_exact_stem"] for item in data["items"]], abs=1e-9)
    ours = meteor(meteor_counts(*texts, EXACT_STEM).sum(axis=0))
    assert ours == pytest.approx(data["corpus"]["METEOR_exact_stem"], abs=0.002)


def test_stems_of_real_words_equal_nltk(shared):
    from nltk.stem.snowball import EnglishStemmer

    files = "flickr8k/Flickr8k.token.txt", "patchgastric/captions.csv"
    words = set(re.findall(r"\b[a-z]+\b", " ".join((shared / "data" / file).read_text().lower() for file in files)))
    oracle = EnglishStemmer().stem
    assert len(words) > 8000 and [word for word in words if stem(word) != oracle(word)] == []


@given(st.text("abeiylst'", max_size=5), st.lists(st.sampled_from(ENDINGS.split()), max_size=2))
def test_a_stem_is_never_longer_than_its_word(start, endings):
    word = start + "".join(endings)
    assert len(stem(word)) <= len(word) and "Y" not in stem(word)


def test_the_index_finds_what_a_plain_search_finds(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    rng = np.random.default_rng(0)

    def words(most):
        return rng.choice(["a", "bb", "é", "cab"], rng.integers(1, most + 1)).tolist()

    entries = list(dict.fromkeys((" ".join(words(7)), " ".join(words(3))) for _ in range(9000)))  # several blocks
    sentences = [words(12), [], words(12), words(12)]
    phrases, paraphrases = phrases_in(sentences, paraphrase_index(write_table(tmp_path / "t.gz", entries)))
    text = {key: " ".join(s[i : i + n]) for s, found in zip(sentences, phrases, strict=True) for i, n, key in found}
    present = {" ".join(s[i : i + n]) for s in sentences for i in range(len(s)) for n in range(1, 8)}
    expected = sorted((entry for entry in entries if present.issuperset(entry)), key=lambda entry: entry[0])
    actual = [(text[key], text[other]) for key in sorted(paraphrases, key=text.get) for other in paraphrases[key]]
    assert actual == expected and len(expected) > 50


def test_the_cache_is_reused_mended_or_done_without(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    table = write_table(tmp_path / "t.gz", [("next to", "beside"), ("sofa", "couch")])
    index = paraphrase_index(table)
    (kept,) = (tmp_path / "plaincap").iterdir()
    whole = kept.read_bytes()
    for damaged in (b"", whole[:-8], b"not an array"):
        kept.write_bytes(damaged)
        assert np.array_equal(paraphrase_index(table), index) and kept.read_bytes() == whole
    with monkeypatch.context() as patch:
        patch.delattr(gzip, "open")
        assert np.array_equal(paraphrase_index(table), index)
    monkeypatch.setenv("XDG_CACHE_HOME", str(table))  # a file, so no folder can be made in it
    assert np.array_equal(paraphrase_index(table), index)


def test_without_the_extra_and_with_a_damaged_one(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocoevalcap", None)
    assert installed_language.__wrapped__() is EXACT_STEM
    monkeypatch.delitem(sys.modules, "pycocoevalcap")
    (tmp_path / "pycocoevalcap").mkdir()
    (tmp_path / "pycocoevalcap/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(OSError, match="reinstall pycocoevalcap"):
        installed_language.__wrapped__()


@given(st.text("ab é腺-'.,1", max_size=20), st.text("ab é腺-'.,1", max_size=20))
def test_scores_lie_between_nothing_and_the_reference_itself(candidate, reference):
    ours, itself = meteor(meteor_counts([candidate, reference], [[reference]] * 2, EXACT_STEM))
    assert 0 <= ours <= itself + 1e-12 and itself == pytest.approx(1 if reference.strip() else 0)
