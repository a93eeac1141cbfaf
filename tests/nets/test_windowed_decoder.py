"""Whole reports: the loss by pieces, the windowed search, and captions that loop."""

import csv

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.infer.uncertainty import loops
from nets import layers as module
from nets.layers import END, PAD, Decoder, caption_log_probs
from nets.search import REPEAT, search, without_repeats


def decoder_and_rows(layers, lengths):
    torch.manual_seed(0)
    decoder = Decoder(words=20, width=16, heads=2, hidden=16, layers=layers, dropout=0.0, window=5)
    captions = [torch.tensor([END, *torch.randint(3, 20, (length,)), END]) for length in lengths]
    rows = torch.nn.utils.rnn.pad_sequence(captions, batch_first=True, padding_value=PAD)
    present = torch.arange(6) <= torch.arange(len(lengths))[:, None]
    return decoder, rows, torch.randn(len(lengths), 6, 16), present


class OffTheCPU(torch.Tensor):
    """Such rows take a GPU's branches."""

    is_cpu = False


@pytest.mark.parametrize("kind", [torch.Tensor, OffTheCPU])
@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.integers(1, 2), st.lists(st.integers(0, 60), min_size=1, max_size=4))
def test_the_pieces_give_the_loss_and_the_gradient_of_the_whole(kind, layers, lengths):
    decoder, rows, encoded, present = decoder_and_rows(layers, lengths)
    encoded.requires_grad_()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "PIECE", 8)
        patch.setattr(module, "WORDS_AT_ONCE", 24)
        patch.setattr(module, "GPU_WORDS_AT_ONCE", 48)
        by_pieces = caption_log_probs(decoder, rows.as_subclass(kind), decoder.remember(encoded, present))
    by_pieces = by_pieces.as_subclass(torch.Tensor)
    whole = decoder.log_probs(rows, decoder.remember(encoded, present)).sum(1)
    torch.testing.assert_close(by_pieces, whole)

    inputs = [encoded, *decoder.parameters()]
    ours = torch.autograd.grad(by_pieces.sum(), inputs)
    torch.testing.assert_close(ours, torch.autograd.grad(whole.sum(), inputs), atol=1e-4, rtol=1e-4)


def test_what_the_loss_holds_for_its_gradient_does_not_grow_with_the_report():
    def floats_held(length):
        decoder, rows, encoded, present = decoder_and_rows(1, [length])
        held = []

        def note(tensor):
            held.append(tensor.numel() if tensor.is_floating_point() else 0)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            caption_log_probs(decoder, rows, decoder.remember(encoded, present))
        return sum(held)

    assert floats_held(4000) < floats_held(500) + 100


def test_a_search_with_a_window_scores_as_training_does_and_forgets_older_words():
    decoder, rows, encoded, present = decoder_and_rows(2, [30])
    memory = decoder.remember(encoded, present)
    step = decoder.stepper(memory)
    stepped = torch.stack([step(token, None) for token in rows.T[:-1]], dim=1)
    torch.testing.assert_close(stepped, decoder(rows[:, :-1], memory).log_softmax(-1))

    other = rows.clone()
    other[0, 1] = 3 + (rows[0, 1] - 2) % 17
    changed = (decoder(other, memory) != decoder(rows, memory)).any(-1)[0]
    assert changed.nonzero().max() == 1 + 2 * 5


@pytest.mark.parametrize("beam", [1, 3])
def test_a_search_without_repeats_leaves_a_cycle_that_it_would_never_leave(beam):
    following = torch.full((9, 9), 0.01)
    following[:, END] = 1e-9
    following[[2, 3, 4, 5], [3, 4, 5, 3]] = 1

    def runs_of(step):
        tokens = search(step, batch=2, beam=beam, length=40)[0][1, 0].tolist()
        return [tuple(tokens[i : i + REPEAT]) for i in range(len(tokens) - REPEAT + 1)]

    def step(tokens, parents):
        return following[tokens].log()

    assert len(set(runs_of(step))) == 3
    runs = runs_of(without_repeats(step))
    assert len(runs) == len(set(runs)) == 37


@pytest.mark.parametrize(
    "caption",
    [
        "Looking looking looking.",
        "A dog with a ball with a ball.",
        "No tumour. No tumour. No tumour.",
        "腺癌浸润腺癌浸润。",
        "The margin is free of tumor; node one. The margin is free of tumor; and two. The margin is free of tumor.",
    ],
)
def test_loops_are_seen(caption):
    assert loops(caption)


def test_real_captions_hardly_ever_count_as_loops(shared):
    with (shared / "data/patchgastric/captions.csv").open(encoding="utf-8") as file:
        gastric = [row["text"] for row in csv.DictReader(file)]
    assert 0 < sum(loops(text) for text in gastric) < 0.03 * len(gastric)  # those give their diagnosis twice
    assert not loops("Gleason score 3+3=6.") and not loops("")
