import json
import shutil

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from nets.word_vectors import clip_vectors, load_clip, word_vectors

MERGES = "t h|i n|a a|th e</w>|in g</w>|d o|do g</w>|aa a|Ã ©</w>|' s</w>|# #|a t</w>|c at</w>"
WORDS = ["the", "dog", "dog's", "Café", "skating", "t-shirt", "4x4", "cat", "<pad>", "犬", "aaaaa"]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """A small random CLIP saved by transformers: its folder, model and tokenizer."""
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    folder, merges = tmp_path_factory.mktemp("clip"), [tuple(pair.split()) for pair in MERGES.split("|")]
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(c + "</w>" for c in letters), *map("".join, merges), "<|startoftext|>", "<|endoftext|>"]
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges), encoding="utf-8")
    tokenizer = transformers.CLIPTokenizer.from_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    ids = {"vocab_size": len(tokens), "bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1}
    torch.manual_seed(0)
    config = transformers.CLIPConfig(text_config=sizes | ids, vision_config=sizes, projection_dim=24)
    model = transformers.CLIPModel(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder, model, tokenizer


@pytest.fixture(scope="module")
def pairs(clip):
    return load_clip(str(clip[0]))[0]


@given(st.lists(st.sampled_from([*WORDS, *"aaathing'sd #-_.1½é\u0301ßЖ🙂\t", "'ll", "'re"]), max_size=12).map("".join))
@example("it's THE dog'é... ##a aaaa")
def test_byte_pairs_match_transformers(clip, pairs, text):
    assert pairs.encode(text) == clip[2](text)["input_ids"]


@torch.no_grad()
def test_text_features_match_transformers(clip):
    folder, model, tokenizer = clip
    expected = model.text_projection(model.text_model(**tokenizer(WORDS, padding=True, return_tensors="pt"))[1])
    torch.testing.assert_close(clip_vectors(str(folder), WORDS), expected, atol=1e-4, rtol=0)


def test_a_word_too_long_for_clip_is_reported(clip):
    notices, state = [], torch.get_rng_state()
    vectors = word_vectors(f"clip:{clip[0]}", [*WORDS, "z" * 80], [], 16, notices.append)
    assert vectors.shape == (len(WORDS) + 1, 16) and "lacks 1 of" in notices[0]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("name", "text", "message"), [("config.json", "<html>", "not a CLIP model"), ("merges.txt", "a b", "does not fit")]
)
def test_foreign_side_files_are_refused(clip, tmp_path, name, text, message):
    shutil.copytree(clip[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        load_clip(str(tmp_path))
