import random
import time

import pytest

from metrics.meteor import BEAM, EXACT, EXACT_STEM, PARAPHRASE, STEM, align, meteor_counts


def plain_align(matches):
    """The Java program's beam search, building every continuation. A cost is (-coverage, chunks, distance)."""
    every = [match for options in matches for match in options]

    def words(match):
        i, m, j, n, _ = match
        return {("candidate", k) for k in range(i, i + m)} | {("reference", k) for k in range(j, j + n)}

    paths = [((0, 0, 0), set(), None, [])]
    for j, options in enumerate([*matches, []]):
        forced = len(options) == 1 and sum(bool(words(other) & words(options[0])) for other in every) == 1
        grown = []
        for path in paths:
            (coverage, chunks, distance), used, end, chosen = path
            if ("reference", j) in used:
                grown.append(path)
                continue
            for match in options:
                if words(match) & used:
                    continue
                i, m, _, n, weight = match
                gain = 2 if weight == EXACT else m // 2 + n // 2
                cost = (coverage - gain, chunks + (end not in (None, i)), distance + forced * abs(i - j))
                grown.append((cost, used | words(match), i + m, [*chosen, match]))
                distance += abs(i - j)
            if not forced:
                grown.append(((coverage, chunks + (end is not None), distance), used, None, chosen))
        paths = sorted(grown, key=lambda path: path[0])[:BEAM]
    return paths[0][3], paths[0][0][1]


@pytest.mark.parametrize("seed", range(30))
def test_the_pruned_search_equals_one_that_builds_every_path(seed):
    rng = random.Random(seed)
    vocabulary = range(rng.choice([1, 2, 4, 20]))
    candidate = rng.choices(vocabulary, k=rng.randint(5, 30))
    reference = rng.choices(vocabulary, k=rng.randint(5, 30))
    matches = []
    for j, word in enumerate(reference):
        options = [(i, 1, j, 1, EXACT) for i, other in enumerate(candidate) if other == word]
        options += [(i, 1, j, 1, STEM) for i, other in enumerate(candidate) if other == word + 3]
        for _ in range(rng.choice([0, 0, 0, 2])):
            m = rng.randint(1, 4)
            n = rng.randint(1, min(4, len(reference) - j))
            options.append((rng.randint(0, len(candidate) - m), m, j, n, PARAPHRASE))
        matches.append(options)
    assert align(matches, len(candidate)) == plain_align(matches)


def test_a_loop_of_1500_words_is_quick():
    loop = "the tumor cells form small glands and invade into deep muscle layers " * 125
    start = time.process_time()
    meteor_counts([loop], [["in sections " + loop]], EXACT_STEM)
    assert time.process_time() - start < 10  # a search that builds every path is far over this
