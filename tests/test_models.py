import copy

import pytest
import torch
import torchvision

from nets.convnet import ResNet18, fold_batch_norm
from nets.layers import END, PAD
from nets.pixels import IMAGENET, Intake, augment, orient
from nets.ptsn import PTSN, PTSNConfig
from nets.sgmt import SGMT, SGMTConfig, vote
from nets.voting import hold_votes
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
    assert alone.attention.mean() == pytest.approx(1)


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
