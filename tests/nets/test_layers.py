import pytest
import torch
from torch import nn

from nets.layers import END, PAD, Attention, Decoder, DecoderLayer, Dropout, EncoderLayer


def copy_attention(ours, theirs):
    theirs.in_proj_weight.data = torch.cat([ours.query.weight, ours.key_value.weight])
    theirs.in_proj_bias.data = torch.cat([ours.query.bias, ours.key_value.bias])
    theirs.out_proj.load_state_dict(ours.out.state_dict())


def scrambled(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.3)
    return module.eval()


PRESENT = torch.tensor([[True] * 5, [True, True, False, False, False]])


def test_encoder_layer_equals_torchs():
    ours, theirs = scrambled(EncoderLayer(16, 4, 32, 0.0)), nn.TransformerEncoderLayer(16, 4, 32, 0.0, batch_first=True)
    copy_attention(ours.attention, theirs.self_attn)
    theirs.linear1, theirs.linear2, theirs.norm1, theirs.norm2 = (
        ours.feed[0],
        ours.feed[3],
        ours.attention_norm,
        ours.feed_norm,
    )
    x = torch.randn(2, 5, 16)
    torch.testing.assert_close(ours(x, mask=PRESENT[:, None, None]), theirs(x, src_key_padding_mask=~PRESENT))


def test_decoder_equals_torchs():
    ours, encoded = scrambled(Decoder(20, 16, 4, 32, 2, 0.0)), torch.randn(2, 5, 16)
    tokens = torch.tensor([[END, 5, 6, 7], [END, 8, 9, 3]])
    x = ours._embed(tokens, torch.arange(4))
    for layer in ours.layers:
        theirs, cross = nn.TransformerDecoderLayer(16, 4, 32, 0.0, batch_first=True), layer.cross
        copy_attention(layer.attention, theirs.self_attn)
        copy_attention(cross.attention, theirs.multihead_attn)
        theirs.linear1, theirs.linear2 = cross.feed[0], cross.feed[3]
        theirs.norm1, theirs.norm2, theirs.norm3 = layer.attention_norm, cross.attention_norm, cross.feed_norm
        x = theirs(x, encoded, torch.ones(4, 4, dtype=torch.bool).triu(1), memory_key_padding_mask=~PRESENT)
    torch.testing.assert_close(ours(tokens, ours.remember(encoded, PRESENT)), ours.head(x))


def test_shared_keys_and_attention_weights_equal_torchs_on_copies():
    ours, theirs = scrambled(Attention(16, 4)), nn.MultiheadAttention(16, 4, batch_first=True)
    copy_attention(ours, theirs)
    x, source = torch.randn(6, 3, 16), torch.randn(2, 5, 16)
    copies = source.repeat_interleave(3, 0)
    out, weights = theirs(x, copies, copies, key_padding_mask=~PRESENT.repeat_interleave(3, 0))
    torch.testing.assert_close(ours(x, ours.project(source), PRESENT[:, None, None]), out)
    torch.testing.assert_close(ours.weights(x, ours.project(source), PRESENT[:, None, None]), weights)


def test_cached_decoding_equals_uncached_as_beams_are_reordered():
    decoder = scrambled(Decoder(20, 16, 4, 32, 2, 0.0))
    memory = decoder.remember(torch.randn(2, 5, 16), PRESENT)
    step, tokens, parents = decoder.stepper(memory), torch.full((6, 1), END), None
    for _ in range(6):
        torch.testing.assert_close(step(tokens[:, -1], parents), decoder(tokens, memory)[:, -1].log_softmax(-1))
        parents = torch.randint(3, (6,)) + torch.tensor([0, 0, 0, 3, 3, 3])
        tokens = torch.cat([tokens[parents], torch.randint(3, 20, (6, 1))], dim=1)


def test_packed_captions_score_as_they_do_alone():
    decoder = scrambled(Decoder(20, 16, 4, 32, 2, 0.0))
    memory = decoder.remember(torch.randn(1, 5, 16))
    packed = decoder.log_probs(torch.tensor([[END, 5, 6, END, 7, 8, 9, END, PAD]]), memory)[0]
    alone = [decoder.log_probs(torch.tensor([row]), memory)[0] for row in ([END, 5, 6, END], [END, 7, 8, 9, END])]
    torch.testing.assert_close(packed, torch.cat([*alone, torch.zeros(1)]))


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_drops_its_share_and_keeps_the_mean(p):
    torch.manual_seed(0)
    out = Dropout(p)(torch.ones(1001, 199))
    assert all((out.flatten()[lane::4] == 0).float().mean() == pytest.approx(p, abs=0.01) for lane in range(4))
    assert out.mean() == pytest.approx(1, abs=0.01)
    assert Dropout(p).eval()(out) is out


def test_dropping_everything_gives_zeros():
    assert torch.equal(Dropout(1.0)(torch.ones(9)), torch.zeros(9))


def test_one_call_of_a_decoder_layer_equals_its_two_halves():
    layer, x = scrambled(DecoderLayer(16, 4, 32, 0.0)), torch.randn(2, 3, 16)
    words, causal = layer.attention.project(x), torch.ones(3, 3, dtype=torch.bool).tril()
    image, mask = layer.cross.attention.project(torch.randn(2, 5, 16)), PRESENT[:, None, None]
    assert torch.equal(layer(x, words, causal, image, mask), layer.cross(layer(x, words, causal), image, mask))


def test_attention_maps_are_the_last_layers_weights_in_a_forward_pass():
    decoder, rows = scrambled(Decoder(20, 16, 4, 32, 2, 0.0)), torch.tensor([[END, 5, 6, END], [END, 8, END, PAD]])
    memory, attention, calls = decoder.remember(torch.randn(2, 5, 16), PRESENT), decoder.layers[-1].cross.attention, []
    attention.register_forward_pre_hook(lambda _, arguments: calls.append(arguments))
    decoder(rows[:, :-1], memory)
    assert torch.equal(decoder.attention_maps(rows, memory), attention.weights(*calls[0]))


def test_likely_mistakes_are_refused():
    decoder, layer, x = Decoder(20, 16, 4, 32, 1, 0.0), EncoderLayer(16, 4, 32, 0.0), torch.zeros(2, 5, 16)
    for message, mistake in {
        "booleans": lambda: decoder.remember(x, PRESENT.float()),
        "open with END": lambda: decoder.log_probs(torch.tensor([[5, 6, END]] * 2), decoder.remember(x)),
        "3 rows cannot share 2": lambda: layer(torch.zeros(3, 4, 16), layer.attention.project(x)),
        "batch, tokens, width": lambda: layer(x[0]),
        "attention.project": lambda: layer(x, x),
        "3 heads": lambda: Attention(16, 3),
        "even": lambda: Decoder(20, 15, 3, 32, 1, 0.0),
    }.items():
        with pytest.raises(ValueError, match=message):
            mistake()
