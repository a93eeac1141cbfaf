"""The classifier of --preset whole and the statistics of its checks, against brute force and scipy."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu, norm

from engine.infer.regions import joint_limits
from engine.train.evaluate import NOTHING_IS_OK, least_confidence
from engine.train.whole_checks import stratified_z
from nets.whole import CENTRING, STRONGEST, ClassifierConfig, SlideClassifier

seeded = settings(max_examples=30, derandomize=True, deadline=None)


def classifier():
    torch.manual_seed(0)
    model = SlideClassifier(ClassifierConfig(heads=(3, 2), folds=2, features=6)).eval()
    for tensor in (model.weight, model.bias, model.centre):
        torch.nn.init.normal_(tensor)
    model.fold_shares.copy_(torch.tensor([0.25, 0.75]))
    return model


def strongest(logits):
    return logits.sort(0).values[-STRONGEST:].mean(0)


@seeded
@given(st.lists(st.integers(1, 120), min_size=1, max_size=3), st.integers(1, 50))
def test_training_on_the_kept_patches_gives_the_loss_of_all_of_them(counts, chunk):
    model = classifier()
    slides = [torch.randn(count, 6) for count in counts]
    targets = torch.tensor([[2, -1], [0, 1], [1, 0]])[: len(slides)]
    ours = model([model.keep(slide.split(chunk)) for slide in slides], targets)

    for slide, (diagnosis, value), log_probs in zip(slides, targets, ours, strict=True):
        standard = model.standardise(slide)
        for fold in range(2):
            logits = strongest((standard - CENTRING * standard.mean(0)) @ model.weight[fold].T) + model.bias[fold]
            wanted = [logits[:3].log_softmax(0)[diagnosis], logits[3:].log_softmax(0)[value] * (value >= 0)]
            torch.testing.assert_close(log_probs[fold], torch.stack(wanted), atol=1e-4, rtol=1e-4)


@seeded
@given(st.integers(1, 120), st.integers(1, 50))
def test_in_use_a_slides_parts_are_the_average_of_its_folds(count, chunk):
    model = classifier()
    torch.nn.init.normal_(model.probe_weight)
    slide = torch.randn(count, 6)
    by_fold = [model.parts(model.score_slide([slide], fold), fold) for fold in range(2)]
    torch.testing.assert_close(
        model.parts(model.score_slide(slide.split(chunk))), 0.25 * by_fold[0] + 0.75 * by_fold[1]
    )

    logits = (model.standardise(slide) @ model.weight[1].T + model.bias[1]).detach()
    torch.testing.assert_close(by_fold[1][:, 0], strongest(logits) - logits.mean(0))


def test_a_folds_probe_knows_nothing_of_the_slides_that_it_holds_out():
    torch.manual_seed(0)
    means, folds = torch.randn(40, 6), torch.arange(40) % 2
    targets = torch.stack([torch.arange(40) % 3, torch.arange(40) // 20], dim=1)
    models = [classifier(), classifier()]
    models[0].fit_probes(means, targets, folds)
    models[1].fit_probes(means + (folds == 0)[:, None] * torch.randn(40, 6), targets, folds)
    assert [torch.equal(*pair) for pair in zip(*(model.probe_weight for model in models), strict=True)] == [True, False]


@seeded
@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), min_size=4, max_size=40))
def test_in_one_stratum_the_test_is_mann_and_whitneys(cases):
    scores, has = map(np.array, zip(*cases, strict=True))
    z = stratified_z(scores, has, [0] * len(cases))
    if has.all() or not has.any() or len(set(scores)) == 1:
        assert z == 0
    else:
        theirs = mannwhitneyu(scores[has], scores[~has], False, "greater", method="asymptotic")
        assert norm.sf(z) == pytest.approx(theirs.pvalue, abs=1e-6)


def test_what_only_the_site_predicts_does_not_count():
    rng = np.random.default_rng(0)
    sites = np.arange(400) % 2
    has = rng.random(400) < 0.1 + 0.8 * sites
    scores = sites + rng.random(400)
    assert abs(stratified_z(scores, has, sites)) < 2 < 10 < stratified_z(scores, has, [0] * 400)


def test_a_threshold_allows_for_chance_and_for_errors_that_come_by_site():
    confidences = [i / 200 for i in range(200)]
    right = [i >= 10 for i in range(200)]
    assert least_confidence(confidences, right, 0.9) == 0
    assert 0 < least_confidence(confidences, right, 0.95) < 0.05
    assert least_confidence(confidences, right, 0.9, groups=[i // 10 for i in range(200)]) > 0
    assert least_confidence(confidences, [not one for one in right], 0.5) == NOTHING_IS_OK


def test_many_diagnoses_do_not_multiply_the_false_rivals():
    torch.manual_seed(0)
    fitted, new = 5 * torch.randn(2, 400, 30)
    (limits,) = joint_limits([fitted])
    assert (new > limits).any(1).float().mean() < 0.08 and limits.max() < 20
