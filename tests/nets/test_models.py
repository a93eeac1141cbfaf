import copy

import pytest
import torch
import torchvision

from engine.infer.voting import hold_votes
from engine.train.augment import augment
from nets.backbones import IMAGENET, Intake, ResNet18, fold_batch_norm, orient
from nets.layers import END, PAD
from nets.ptsn import PTSN, PTSNConfig
from nets.sgmt import SGMT, SGMTConfig, vote
from nets.swin import Swin, SwinConfig
from nets.weights import load_strict


def sgmt(**changes):
    torch.manual_seed(0)
    return SGMT(
        SGMTConfig(
            **{
                "words": 12,
                "subtypes": 3,
                "backbone": "tiny",
                "width": 16,
                "hidden": 32,
                "heads": 2,
                "layers": 2,
                "length": 6,
            }
            | changes
        )
    )


def ptsn(**changes):
    torch.manual_seed(0)
    model = PTSN(PTSNConfig(12, "tiny", width=16, heads=2, hidden=32, layers=1, prototypes=(2, 5), length=6, **changes))
    model.set_prototypes([torch.randn(2, 16) / 4, torch.randn(5, 16) / 4])
    return model


def pixels(count, side):
    return torch.randint(256, (count, side, side, 3), dtype=torch.uint8)


@pytest.mark.parametrize("subtypes", [0, 3])
def test_patch_order_padding_and_batch_mates_change_nothing(subtypes):
    model, features = sgmt(subtypes=subtypes).eval(), torch.randn(9, 64)
    (alone,) = hold_votes(model, [features[:3]], [torch.tensor([[0, 1, 2]])], attention=True)
    draws = [torch.arange(6)[None].repeat(2, 1), torch.tensor([[2, 0, 1]])]
    _, beside = hold_votes(model, [features[3:], features[:3]], draws, attention=True)
    assert alone.captions == beside.captions
    torch.testing.assert_close(vars(alone) | {"captions": 0}, vars(beside) | {"captions": 0}, atol=1e-5, rtol=1e-4)
    assert alone.attention[0].mean() == pytest.approx(1)


def test_the_loss_is_equation_3():
    model, features, draws = sgmt().eval(), torch.randn(4, 64), torch.tensor([[0, 1, 2], [3, -1, -1]])
    rows = torch.tensor([[END, 5, 6, END], [END, 7, END, PAD]])
    memory, logits = model.encode(features, draws)
    words = model.decoder(rows[:, :-1], memory).log_softmax(-1)
    caption = words[0, 0, 5] + words[0, 1, 6] + words[0, 2, END] + words[1, 0, 7] + words[1, 1, END]
    expected = -(caption + 0.5 * logits.log_softmax(-1)[0, 2]) / 2
    torch.testing.assert_close(model.loss(features, draws, rows, torch.tensor([2, -1]), beta=0.5), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_one_patch_slide_beside_a_full_one_has_a_finite_loss_and_gradient(dtype):
    model, draws = sgmt(subtypes=0), torch.tensor([[0, 1, 2, 3], [4, -1, -1, -1]])
    with torch.autocast("cpu", dtype):
        loss = model.loss(torch.randn(5, 64), draws, torch.tensor([[END, 5, END]] * 2), torch.tensor([-1, -1]))
    loss.backward()
    assert loss.isfinite() and all(p.grad.isfinite().all() for p in model.encoder.parameters())


def test_the_commonest_caption_wins_and_ties_go_to_the_likelier():
    a, b, c = [5, END, PAD], [6, 7, END], [8, END, PAD]
    assert [caption for caption, _ in vote([a, b, c, b, a], [-2, -2.4, 0, -2.4, -2])] == [(6, 7), (5,), (8,)]


def test_the_eight_views_are_the_flips_and_turns():
    patch = pixels(1, 4)
    views = orient(patch.expand(8, -1, -1, -1), torch.arange(8))
    wanted = [side.rot90(turns) for side in (patch[0], patch[0].flip(0)) for turns in range(4)]
    assert sorted(views.tolist()) == sorted(torch.stack(wanted).tolist()) and torch.equal(views[0], patch[0])


def test_the_chunked_folded_resnet_equals_torchvisions():
    torch.manual_seed(0)
    theirs, ours, patches = torchvision.models.resnet18(), ResNet18(), pixels(5, 40)
    theirs(torch.randn(4, 3, 40, 40))  # gives BatchNorm statistics worth folding
    load_strict(ours, theirs.state_dict(), "test")
    theirs.fc = torch.nn.Identity()
    fold_batch_norm(ours)
    with torch.no_grad():
        wanted = theirs.eval()(
            torchvision.transforms.functional.normalize(patches.permute(0, 3, 1, 2) / 255, *IMAGENET)
        )
        torch.testing.assert_close(Intake(*IMAGENET, 2 * 40**2)(ours, patches), wanted, atol=1e-4, rtol=1e-4)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in ours.modules())


def test_augmentation_follows_the_seed():
    photos, results = pixels(4, 32), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(augment(photos))
    assert torch.equal(results[0], results[1]) and not torch.equal(results[0], results[2])
    assert results[0].shape == photos.shape and results[0].dtype == torch.uint8


def test_the_self_critical_gradient_equals_one_through_stepwise_decoding():
    model, photos = ptsn(dropout=0.0).eval(), pixels(2, 64)
    stepwise, rewards = copy.deepcopy(model), torch.tensor([[1.0, 0.0, 0.2], [0.3, 0.9, 0.0]])
    model.self_critical(photos, lambda _: rewards, 3)[0].backward()
    memory = stepwise.encode(photos)
    tokens, scores = stepwise.search(memory, 3)
    step, last, total = stepwise.decoder.stepper(memory), torch.full((6,), END), 0
    for word in tokens.flatten(0, 1).T:
        total, last = total + step(last, None)[range(6), word] * (word != PAD), word
    torch.testing.assert_close(total, scores.flatten())
    (-((rewards - rewards.mean(1, keepdim=True)).flatten() * total).mean()).backward()
    for ours, theirs in zip(model.parameters(), stepwise.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-5, rtol=1e-3)


def test_the_search_inside_autocast_leaves_every_weight_its_gradient():
    model = ptsn()
    with torch.autocast("cpu", torch.bfloat16):
        loss, _ = model.self_critical(pixels(2, 64), lambda tokens: torch.rand(tokens.shape[:2]), 3)
    loss.backward()
    assert all(p.grad is not None and p.grad.any() for p in model.parameters())


def test_prototypes_reach_the_grid_and_cached_features_equal_pixels():
    model, photos = ptsn(frozen=True).eval(), pixels(2, 64)
    keys = model.encode(photos).sources[0][0]
    assert torch.equal(keys, model.encode(model.features(photos), model.project_prototypes()).sources[0][0])
    model.blocks[1].prototypes.neg_()
    assert not torch.allclose(keys, model.encode(photos).sources[0][0])


def test_once_the_scale_is_set_the_features_units_do_not_matter():
    model, features, draws = sgmt().eval(), torch.randn(6, 64), torch.tensor([[0, 1, 2], [3, 4, 5]])
    logits = []
    for rescaled in (features, 40 * features + 7):
        model.set_feature_scale(rescaled)
        logits.append(model.encode(rescaled, draws)[1])
    torch.testing.assert_close(*logits)


def test_features_are_of_the_view_that_is_asked_for():
    model, patches = sgmt().eval(), pixels(2, 16)
    by_hand = torch.stack([patches[0].flip(1), patches[1].transpose(0, 1)])
    assert torch.equal(model.features(patches, torch.tensor([1, 4])), model.features(by_hand))


@pytest.mark.parametrize(
    ("build", "learns_weights", "learns_statistics"),
    [
        (lambda: sgmt(freeze="nothing"), True, True),
        (lambda: sgmt(freeze="batchnorm"), True, False),
        (lambda: sgmt(freeze="backbone"), False, False),
        (lambda: ptsn(frozen=False), True, True),
        (lambda: ptsn(frozen=True), False, False),
    ],
)
def test_what_is_frozen_stays_as_it_is_in_training(build, learns_weights, learns_statistics):
    model = build().train()
    assert model.features(pixels(2, 64)).requires_grad == learns_weights
    assert bool(model.backbone.layers[1].running_mean.any()) == learns_statistics


def test_an_unknown_way_to_freeze_or_resnet_stage_is_refused():
    with pytest.raises(ValueError, match="cannot freeze True"):
        sgmt(freeze=True)
    with pytest.raises(ValueError, match="1, 2, 3 and 4"):
        sgmt(backbone="resnet18", stages=(0, 4))


def test_cross_entropy_is_the_mean_over_photos_of_the_mean_over_their_captions():
    model, photos = ptsn().eval(), pixels(2, 64)

    def loss_alone(photo, row):
        logits = model.decoder(torch.tensor([row[:-1]]), model.encode(photos[photo][None]))[0]
        return torch.nn.functional.cross_entropy(logits, torch.tensor(row[1:]), reduction="sum")

    first = (loss_alone(0, [END, 5, 6, END]) + loss_alone(0, [END, 7, END])) / 2
    expected = (first + loss_alone(1, [END, 8, END])) / 2
    rows = torch.tensor([[END, 5, 6, END, 7, END], [END, 8, END, PAD, PAD, PAD]])
    torch.testing.assert_close(model.cross_entropy(photos, rows), expected)


def test_self_critical_beams_are_found_without_dropout_and_training_then_goes_on():
    model, photos, rewarded = ptsn(dropout=0.5), pixels(4, 64), []
    memory = model.eval().encode(photos)
    expected, _ = model.search(memory, 3)
    model.encode = lambda _: memory  # the encoder's own dropout would change the beams
    model.train().self_critical(photos, lambda tokens: rewarded.append(tokens) or torch.rand(4, 3), 3)
    assert torch.equal(rewarded[0], expected) and model.decoder.training


def test_unit_vectors_start_as_long_as_layer_norm_makes_the_grid():
    model, unit = ptsn(), torch.nn.functional.normalize(torch.randn(9, 16), dim=1)
    model.set_prototypes([unit[:2], unit[2:7]])
    model.set_word_vectors(unit)
    length = torch.nn.functional.layer_norm(torch.randn(16), [16]).norm()
    torch.testing.assert_close(model.blocks[1].prototypes[0], length * unit[2:7], atol=1e-3, rtol=0)
    torch.testing.assert_close(model.decoder.embedding.weight[END + 1 :], length * unit, atol=1e-3, rtol=0)
    assert torch.equal(model.decoder.head.weight[END + 1 :], unit)


def test_checkpointing_runs_the_backbones_blocks_again_in_the_backward_pass():
    model, calls = ptsn(), []
    model.backbone = Swin(SwinConfig(size=16, window=4, embed=8, depths=(1,), heads=(2,)))
    model.backbone.stages[0][0].register_forward_pre_hook(lambda *_: calls.append(1))
    for on, passes in ((True, 2), (False, 1)):
        calls.clear()
        model.set_checkpointing(on)
        model.features(pixels(1, 16)).sum().backward()
        assert len(calls) == passes
