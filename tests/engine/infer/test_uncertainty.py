from dataclasses import replace

import numpy as np
import pytest
import torch

from engine.infer.uncertainty import Uncertainty
from engine.train.evaluate import cautious_threshold, farthest_familiar, fit_temperature
from engine.train.final_scores import coverage_curve


def test_distance_is_mahalanobis():
    torch.manual_seed(0)
    features = torch.randn(5000, 6) @ (torch.eye(6) + 0.3 * torch.randn(6, 6)) + 5
    doubt, point = Uncertainty.of_features(features), torch.randn(1, 6)
    covariance = (features / doubt.spread).T.cov(correction=0) + 1e-2 * torch.eye(6)
    offset = (point - features.mean(0)) / doubt.spread
    assert doubt.distance(point) == pytest.approx(float(offset @ covariance.inverse() @ offset.T) / 6, rel=1e-3)


def test_temperature_undoes_overconfidence():
    torch.manual_seed(0)
    logits = 2 * torch.randn(4000, 4)
    assert fit_temperature(3 * logits, torch.multinomial(logits.softmax(1), 1)[:, 0]) == pytest.approx(3, rel=0.1)


def test_equal_confidences_are_kept_or_dropped_together():
    assert coverage_curve([0.9, 0.5, 0.5, 0.1], [True, True, False, False]) == [
        (0.9, 0.25, 1),
        (0.5, 0.75, 2 / 3),
        (0.1, 1, 0.5),
    ]


def test_each_limit_gives_its_reason_only_when_it_is_passed():
    uncertainty = replace(Uncertainty.of_features(torch.randn(50, 4)), farthest=1.1, threshold=0.8)
    assert uncertainty.too_low(0.8) == uncertainty.unfamiliar(1.1) == []
    assert "threshold" in uncertainty.too_low(0.7)[0]
    assert "unlike" in uncertainty.unfamiliar(3.0)[0] and uncertainty.unfamiliar(float("nan"))


def test_the_gaussian_is_scikit_learns_probabilistic_pca():
    from sklearn.decomposition import PCA

    torch.manual_seed(0)
    features = (torch.randn(60, 20) @ torch.randn(20, 20) * torch.rand(20) + 5).double()
    doubt = Uncertainty.of_features(features)

    # 60 patches support 6 directions, so the other 14 share one variance. scikit-learn divides by n - 1.
    x = features.numpy()
    centre, spread = x.mean(0), x.std(0) + x.std(0).mean() / 10
    pca = PCA(6).fit((x - centre) / spread)
    variances = np.append(pca.explained_variance_[::-1], pca.noise_variance_) * 59 / 60 + 0.01
    for ours, theirs in ((doubt.centre, centre), (doubt.spread, spread), (doubt.variances, variances)):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5)

    patches = 3 * torch.randn(5, 20).double() + 5
    offsets = (patches.numpy() - centre) / spread
    precision = np.linalg.inv(pca.get_covariance() * 59 / 60 + 0.01 * np.eye(20))
    squared = np.einsum("ni,ij,nj->n", offsets, precision, offsets)
    assert doubt.distance(patches) == pytest.approx(np.median(squared) / 20, rel=1e-4)


def test_the_limit_is_a_tenth_past_the_95th_percentile_and_never_under_1():
    distances = [1 + i**2 / 100 for i in range(30)]
    assert farthest_familiar(distances) == pytest.approx(1.1 * np.percentile(distances, 95))
    assert farthest_familiar([0.2] * 30) == 1


@pytest.mark.parametrize(("wrong", "caution", "uncertain"), [(0, 3.0, 0), (2, 1.5, 3), (4, 0.5, 2), (6, 2.0, 10)])
def test_caution_sets_aside_that_many_of_the_least_likely_slides_for_each_wrong_one(wrong, caution, uncertain):
    uncertainty = Uncertainty.of_features(torch.eye(4))
    confidences = [uncertainty.confidence(None, tenths / 10, agreement=0.5) for tenths in range(10, 0, -1)]
    uncertainty.threshold = cautious_threshold(confidences, [False] * wrong + [True] * (10 - wrong), caution)
    too_low = [bool(uncertainty.too_low(confidence)) for confidence in confidences]
    assert too_low == [False] * (10 - uncertain) + [True] * uncertain


def test_an_overconfident_head_ends_as_confident_as_it_is_accurate():
    torch.manual_seed(0)
    logits = 2 * torch.randn(1000, 4)
    truth = torch.multinomial(logits.softmax(1), 1)[:, 0]
    uncertainty = Uncertainty.of_features(torch.eye(4))
    uncertainty.temperature = fit_temperature(3 * logits, truth)
    accuracy = float((logits.argmax(1) == truth).float().mean())
    assert np.mean([uncertainty.confidence(3 * row, 0.0, 1.0) for row in logits]) == pytest.approx(accuracy, abs=0.04)
