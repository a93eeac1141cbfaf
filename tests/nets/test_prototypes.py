import itertools
import re

import nltk
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from pretrained import downloaded

from nets.prototypes import build_tree, concept_words
from nets.word_vectors import BERT, bert_vectors, cooccurrence_vectors, resize, word_pieces, word_vectors

CAPTIONS = [
    f"a {colour} {animal} {verb} on the grass".split()
    for colour, animal, verb in itertools.product(["red", "black"], ["dog", "cat"], ["is running", "is sitting"])
]
WORDS = ["<pad>", "<eos>", *sorted({word for caption in CAPTIONS for word in caption})]


def assert_standard(vectors, shape):
    assert vectors.shape == shape
    assert vectors.mean(0).abs().max() < 1e-5 and vectors.norm(dim=1).mean() == pytest.approx(1, abs=1e-5)


@pytest.fixture(scope="module")
def bert():
    from transformers import BertTokenizer

    folder = downloaded(BERT, "vocab.txt")
    tokenizer = BertTokenizer.from_pretrained(folder)
    return folder, tokenizer, tokenizer.get_vocab()


@given(st.lists(st.sampled_from([*WORDS, *"-'.$¿éñßЖ犬鱻🙂1 ", "Skateboarder", "xqz"]), max_size=5).map("".join))
def test_word_pieces_match_transformers(bert, word):
    _, tokenizer, ids = bert
    assert word_pieces(word, ids) == [ids[piece] for piece in tokenizer.tokenize(word) if piece != "[UNK]"]


def test_bert_vectors_are_means_of_pieces(bert):
    from safetensors import safe_open

    (folder, tokenizer, _), words = bert, ["dog", "puppy", "snowboarder", "t-shirt", "red", "blue"]
    table = safe_open(folder / "model.safetensors", "pt").get_tensor("bert.embeddings.word_embeddings.weight")
    expected = torch.stack([table[tokenizer.encode(word, add_special_tokens=False)].mean(0) for word in words])
    torch.testing.assert_close(bert_vectors(str(folder), words), expected)
    vectors = word_vectors("bert", words, [], 64, pytest.fail)
    assert_standard(vectors, (6, 64))
    assert (vectors @ vectors.T).fill_diagonal_(-1).argmax(1)[[0, 4]].tolist() == [1, 5]


def test_resizing_is_scikit_learns_pca():
    from sklearn.decomposition import PCA

    x = torch.randn(50, 12, generator=torch.Generator().manual_seed(0)) + 3
    torch.testing.assert_close(resize(x, 5), torch.from_numpy(PCA(5).fit_transform(x.double().numpy())).float())


@given(st.lists(st.lists(st.sampled_from("abcde?"), max_size=8), max_size=6))
def test_cooccurrence_equals_brute_force(captions):
    words, counts = list("abcde"), torch.zeros(5, 5)
    for caption in captions:
        for (i, a), (j, b) in itertools.permutations(enumerate(caption), 2):
            if abs(i - j) <= 4 and "?" not in (a, b):
                counts[words.index(a), words.index(b)] += 1 / abs(i - j)
    information = (counts * counts.sum() / counts.sum(0) / counts.sum(1)[:, None]).log().nan_to_num().clamp_min(0)
    expected, found = F.normalize(information, dim=1), cooccurrence_vectors(words, captions)
    clear = information.norm(dim=1) > 1e-3  # the direction of a vector of rounding errors means nothing
    torch.testing.assert_close(found[clear] @ found[clear].T, expected[clear] @ expected[clear].T, atol=1e-3, rtol=0)


@pytest.mark.parametrize("width", [8, 64])
def test_cooccurrence_groups_words_that_are_used_alike(width):
    vectors = word_vectors("cooccurrence", WORDS, CAPTIONS, width, pytest.fail)
    assert_standard(vectors, (len(WORDS), width))
    assert torch.equal(vectors, word_vectors("cooccurrence", WORDS, CAPTIONS, width, pytest.fail))
    nearest = dict(zip(WORDS, torch.cdist(vectors, vectors).fill_diagonal_(9).argmin(1).tolist(), strict=True))
    assert [WORDS[nearest[word]] for word in ("dog", "red", "running")] == ["cat", "black", "sitting"]
    assert not torch.equal(vectors[0], vectors[1])


def test_glove(tmp_path):
    path, notices = tmp_path / "glove.txt", []
    path.write_bytes("\ufeffdog 1 0 0\r\ndog days 9 9 9\nbird 0 0 1\ncat 1 0.1 0 \n\ncafé 0 1 0\n".encode())
    vectors = word_vectors(f"glove:{path}", ["dog", "cat", "café", "zebra", "yak"], [], 8, notices.append)
    assert_standard(vectors, (5, 8))
    assert vectors[0].dist(vectors[1]) < 0.2 * vectors[0].dist(vectors[2]) and vectors[3].dist(vectors[4]) > 0.5
    assert len(notices) == 1 and "lacks 2 of 5 words (zebra, yak)" in notices[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"cat 1 2 3\ndog 1 2", "line 2"),
        (b"cat 1 2 3\ndog 1 nan 3\n", "line 2"),
        (b"400000 300\ndog 1 2 3\n", "line 1"),
        (b"word,x,y\n", "line 1"),
        (b"PK\x03\x04\xff\xfe", "unzipped"),
        (b"chien 1 2 3\n", "none of"),
        (b"", "none of"),
    ],
)
def test_a_bad_glove_file_is_refused(tmp_path, content, message):
    (tmp_path / "glove.txt").write_bytes(content)
    with pytest.raises(ValueError, match=f"glove.txt.*{message}"):
        word_vectors(f"glove:{tmp_path}/glove.txt", ["dog", "cat"], [], 8, pytest.fail)


@pytest.mark.parametrize("source", ["glove", "word2vec", "cooccurrence:x"])
def test_an_unknown_source_lists_the_choices(source):
    with pytest.raises(ValueError, match="glove:FILE"):
        word_vectors(source, WORDS, CAPTIONS, 8, pytest.fail)


def test_concepts_are_nouns_adjectives_and_verbs(shared, monkeypatch):
    monkeypatch.setattr(nltk.data, "path", [str(shared / "nltk_data")])
    concepts = {WORDS[index] for index in concept_words(WORDS, CAPTIONS)}
    assert concepts == set(WORDS) - {"<pad>", "<eos>", "a", "on", "the"}


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (ValueError("Error loading it:\n  407 Proxy Authentication Required"), "it: 407 Proxy"),
        (SyntaxError("mismatched tag: line 6, column 2"), "a web page .* proxy"),
    ],
)
def test_a_missing_tagger_says_why_and_what_to_do(error, cause, monkeypatch, tmp_path):
    def offline(*args, **kwargs):
        raise error

    monkeypatch.setattr(nltk.data, "path", [str(tmp_path)])
    monkeypatch.setattr(nltk, "download", offline)
    with pytest.raises(OSError, match=f"{cause}.*NLTK_DATA.*--concepts all"):
        concept_words(WORDS, CAPTIONS)


def test_nltks_refusals_are_passed_on_with_their_own_remedies(monkeypatch, tmp_path):
    pathsec = pytest.importorskip("nltk.pathsec")  # older versions refuse nothing

    def through_a_proxy(*args, **kwargs):
        """NLTK's own refusal, as its downloader hands it on. Nothing is sent."""
        try:
            pathsec._reject_unpinnable_proxied_fetch("index.xml")
        except PermissionError as error:
            raise ValueError(f"Error loading it: {error}") from None

    monkeypatch.delenv("NLTK_ALLOW_PROXIED_URLOPEN", raising=False)
    monkeypatch.setenv("NLTK_DATA", str(tmp_path))
    monkeypatch.setattr(nltk.data, "path", [str(tmp_path)])
    monkeypatch.setattr(nltk, "download", through_a_proxy)
    with pytest.raises(
        OSError, match="proxy; if you trust yours, set NLTK_ALLOW_PROXIED_URLOPEN=1, or pass --concepts"
    ):
        concept_words(WORDS, CAPTIONS)

    tmp_path.chmod(0o775)
    with pytest.raises(OSError, match=f"will not read data from '{tmp_path}'.*chmod go-w.*--concepts all"):
        concept_words(WORDS, CAPTIONS)


def test_the_tagger_is_fetched_on_first_use(shared, monkeypatch):
    monkeypatch.setattr(nltk.data, "path", [])
    monkeypatch.setattr(nltk, "download", lambda *args, **kwargs: nltk.data.path.append(str(shared / "nltk_data")))
    assert concept_words(["a", "dog"], CAPTIONS) == [1]


@pytest.mark.parametrize("method", ["kmeans", "gmm"])
def test_the_tree_recovers_a_planted_hierarchy(method):
    places = list(itertools.product(range(2), range(3), range(4)))
    vectors = torch.tensor([[100.0 * top, 10.0 * middle, 0.1 * leaf] for top, middle, leaf in places])
    tree = build_tree(vectors, (2, 6, 2), method, 0, pytest.fail)
    assert [len(block) for block in tree.blocks] == [2, 6, 2] and torch.equal(tree.blocks[0], tree.blocks[2])
    for block, expected in ((tree.blocks[0], vectors.view(2, 12, 3)), (tree.blocks[1], vectors.view(6, 4, 3))):
        assert (block[:, None] - expected.mean(1)).norm(dim=2).min(0).values.max() < 1e-3
    outline = tree.outline([f"w{top}{middle}{leaf}" for top, middle, leaf in places])
    assert re.fullmatch(r"(\[w(\d).*\]\n(  w\2(\d)0, w\2\4(?:1), .*\n){3}){2}", outline)


@given(st.integers(1, 40), st.lists(st.integers(1, 30), min_size=1, max_size=4))
def test_any_counts_give_a_tree_that_lists_every_word_once(size, counts):
    notices, words = [], [f"w{index}" for index in range(size)]
    tree = build_tree(torch.arange(size * 2.0).view(size, 2).sin(), counts, "kmeans", 0, notices.append)
    scale = size / 4 / max(counts) if 3 * max(counts) > size else 1
    assert len(notices) == (scale != 1)
    for block, count in zip(tree.blocks, counts, strict=True):
        assert abs(len(block) - max(1, count * scale)) <= 0.5001
    leaves = [line for line in tree.outline(words).splitlines() if "[" not in line]
    assert sorted(re.findall(r"w\d+", " ".join(leaves))) == sorted(words)


def test_no_prototypes_and_bad_requests():
    tree = build_tree(torch.zeros(0, 4), (), "kmeans", 0, pytest.fail)
    assert tree.blocks == [] and tree.outline([]) == ""
    for size, counts, method, message in (
        (9, [0], "gmm", "at least 1"),
        (0, [2], "gmm", "no conc"),
        (9, [2], "", "gmm"),
    ):
        with pytest.raises(ValueError, match=message):
            build_tree(torch.zeros(size, 4), counts, method, 0, pytest.fail)
