"""What people get wrong when they call a metric, and what they may rely on."""

import gzip
import inspect
import os
import subprocess
import sys
import zipfile
from functools import partial

import numpy as np
import pytest
from toys import ROOT

from metrics import bleu, cider, meteor, rouge
from metrics.scores import evaluate

METRICS = {
    "bleu": bleu.bleu_counts,
    "cider": cider.cider,
    "rouge": rouge.rouge_l,
    "meteor": partial(meteor.meteor_counts, language=meteor.EXACT_STEM),
    "evaluate": lambda candidates, references: np.array(list(evaluate(candidates, references).items.values())),
}
CANDIDATES = ["a dog runs", "two cats sleep on a sofa"]
REFERENCES = [["a dog runs on grass", "a brown dog"], ["two cats sleep", "cats on a bed"]]

# The candidates, the references, and what the message must point at.
MISTAKES = {
    "flat references": (["a dog"], ["a dog"], "references[0] must be a list, not str"),
    "flat array of references": (["a dog"], np.array(["a dog"]), "references[0] must be a list"),
    "one string as candidates": ("ab", [["a"], ["b"]], "candidates must be a list, not str"),
    "one string as references": (["a"], "a", "references must be a list, not str"),
    "tokens as a candidate": ([["a", "dog"]], [["a dog"]], "candidates[0] must be a string, not list"),
    "tokens as a reference": (["a dog"], [[["a", "dog"]]], "references[0][0] must be a string, not list"),
    "None as candidates": (None, [["a dog"]], "candidates must be a list, not None"),
    "None as a candidate": (["a", None], [["a"], ["b"]], "candidates[1] must be a string, not None"),
    "NaN as a candidate": ([np.nan], [["a dog"]], "candidates[0] must be a string, not nan"),
    "NaN as references": (["a dog"], [np.nan], "references[0] must be a list, not nan"),
    "NaN as a reference": (["a dog"], [["a dog", np.nan]], "references[0][1] must be a string, not nan"),
    "bytes": ([b"a dog"], [["a dog"]], "candidates[0] must be a string, not bytes"),
    "too few references": (["a", "b"], [["a"]], "2 captions against 1 sets"),
    "too many references": (["a"], [["a"], ["b"]], "1 captions against 2 sets"),
    "no references at all": (["a"], [], "1 captions against 0 sets"),
    "an empty set of references": (["a", "b"], [["a"], []], "references[1] is empty"),
    "pycocoevalcap's dicts": ({"7": ["a dog"]}, {"7": ["a dog"]}, "candidates must be a list, not dict"),
    "candidates without an order": ({"a", "b"}, [["a"], ["b"]], "candidates must be in order"),
}


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_gets_one_line_that_shows_the_right_form(metric, mistake):
    candidates, references, cause = MISTAKES[mistake]
    with pytest.raises(ValueError) as error:
        METRICS[metric](candidates, references)
    message = str(error.value)
    assert cause in message and "\n" not in message
    assert 'candidates=["' in message and 'references=[["' in message


def test_flat_documents_are_refused():
    with pytest.raises(ValueError, match=r"documents\[0\] must be a list"):
        cider.cider(CANDIDATES, REFERENCES, documents=CANDIDATES)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("container", [tuple, np.array, partial(np.array, dtype=object), iter])
def test_any_sequence_scores_as_a_list_does(metric, container):
    references = container([container(texts) for texts in REFERENCES])
    scores = METRICS[metric](container(CANDIDATES), references)
    assert np.array_equal(scores, METRICS[metric](CANDIDATES, REFERENCES))


@pytest.mark.parametrize("module", [cider, meteor, rouge])
def test_the_copies_of_the_checks_are_the_same(module):
    assert module.RIGHT_FORM == bleu.RIGHT_FORM
    for name in ("check_inputs", "_reference_lists", "_strings"):
        assert inspect.getsource(getattr(module, name)) == inspect.getsource(getattr(bleu, name))


def test_scoring_prints_nothing_even_while_it_builds_the_index(tmp_path):
    # A small stand-in for the installed package, so that the index takes no time to build.
    folder = tmp_path / "pycocoevalcap/meteor"
    (folder / "data").mkdir(parents=True)
    (folder.parent / "__init__.py").touch()
    (folder / "data/paraphrase-en.gz").write_bytes(gzip.compress(b"0.5\nsofa\nbed\n"))
    with zipfile.ZipFile(folder / "meteor-1.5.jar", "w") as jar:
        for name in ("function/english.words", "synonym/english.synsets", "synonym/english.exceptions"):
            jar.writestr(name, "")

    code = (
        "from metrics.scores import compare, evaluate, intervals;"
        f"scores = evaluate({CANDIDATES}, {REFERENCES}); intervals(scores); compare(scores, scores);"
        "assert evaluate([''], [['a dog']]).notices"
    )
    env = os.environ | {"PYTHONPATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=env, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert len(list((tmp_path / "cache/plaincap").iterdir())) == 1


@pytest.mark.parametrize(("start", "end"), [("<s>", "</s>"), ("[CLS]", "[SEP]"), ("startseq", "<|endoftext|>")])
def test_a_decoders_marks_count_as_words_and_are_named(start, end):
    plain = ["a dog runs on the grass", "eos [see end note] under <5 mm"]
    marked = [f"{start} {text} {end}" for text in plain]
    scores = evaluate(marked, [[text] for text in plain])
    assert scores.corpus["BLEU_4"] < 0.9 and f"2 of 2 captions hold the marks {start} {end}," in scores.notices[0]
    assert "references hold the marks" in evaluate(plain, [[text] for text in marked]).notices[0]
    assert not any("marks" in line for line in evaluate(plain, [[text] for text in plain]).notices)
