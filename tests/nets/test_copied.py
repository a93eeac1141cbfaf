"""The papers' models as a researcher copies them: into an empty folder, and into a training loop of their own."""

import subprocess
import sys

import pytest
import torch
from toys import copy_model

from nets.ptsn import PTSN, PTSNConfig
from nets.sgmt import SGMT, SGMTConfig

LOOP = """
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from mine.{name} import *
from mine.vocab import Vocab

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
texts = ["a dark thing", "a light thing sits here", "green", "red it is"]
vocab = Vocab.build(texts, written=True)
colours = torch.tensor([[0, 0, 0], [200, 200, 200], [0, 200, 0], [200, 0, 0]])
images = (colours[:, None, None] + torch.randint(50, (4, 64, 64, 3))).to(torch.uint8)
rows = torch.tensor(vocab.pack([[text] for text in texts]))
small = dict(words=len(vocab), backbone="tiny", width=32, hidden=64, layers=1, dropout=0.0)
{build}
parallel = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(parallel.parameters(), lr=3e-3)
for step in range(80):
    order = torch.arange(4)
    loss = parallel({batch})
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
model.eval()
tokens = {decode}
assert [vocab.decode(row) for row in tokens.tolist()] == texts, tokens
open(f"weights-{{rank}}", "w").write(str(model.decoder.head.weight.tolist()))
"""
PARTS = {
    "sgmt": {
        "build": "model = SGMT(SGMTConfig(subtypes=4, **small))",
        "batch": "images, order[rank::2, None], rows[rank::2], order[rank::2]",
        "decode": "model.search(model.encode(model.features(images), order[:, None])[0])[0]",
    },
    "ptsn": {
        "build": "model = PTSN(PTSNConfig(prototypes=(4,), **small))\nmodel.set_prototypes([torch.randn(4, 32) / 6])",
        "batch": "images, rows",
        "decode": "model.search(model.encode(images), beam=2)[0][:, 0]",
    },
}


@pytest.mark.parametrize(("name", "most_files"), [("sgmt", 5), ("ptsn", 6)])
def test_a_short_loop_trains_a_copy_on_two_ranks_and_decodes_what_it_learnt(name, most_files, tmp_path):
    """Each rank has its own noise and, for SGMT, half of the captions. So only shared gradients can give them all."""
    assert len(copy_model(name, tmp_path / "mine")) <= most_files
    loop = LOOP.format(name=name, **PARTS[name]).strip()
    assert len(loop.splitlines()) <= 30
    (tmp_path / "loop.py").write_text(loop)

    command = [sys.executable, "-I", "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", "loop.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "weights-0").read_text() == (tmp_path / "weights-1").read_text()


SMALL = {"words": 9, "width": 8, "heads": 2, "hidden": 8, "layers": 1, "backbone": "tiny"}
PIXELS = torch.zeros(2, 64, 64, 3, dtype=torch.uint8)
ROWS = torch.tensor([[2, 3, 2], [2, 4, 2]])
GOOD = {"patches": PIXELS, "draws": torch.tensor([[0], [1]]), "rows": ROWS, "subtypes": torch.tensor([0, -1])}


@pytest.mark.parametrize(
    ("wrong", "expected"),
    [
        ({"patches": PIXELS.float()}, r"uint8 pixels \[patches, height, width, 3\].*not float32 \[2, 64, 64, 3\]"),
        ({"patches": PIXELS.permute(0, 3, 1, 2)}, r"not uint8 \[2, 3, 64, 64\]"),
        ({"patches": PIXELS[None]}, r"not uint8 \[1, 2, 64, 64, 3\]"),
        ({"patches": torch.zeros(2, 5)}, r"features \[patches, 64\], not float32 \[2, 5\]"),
        ({"draws": torch.tensor([0, 1])}, r"draws as int64 \[slides, patches\], not int64 \[2\]"),
        ({"draws": torch.tensor([[0], [2]])}, "draws from -1 to 1, not from 0 to 2"),
        ({"rows": ROWS[:1]}, r"rows as int64 \[2, tokens\], not int64 \[1, 3\]"),
        ({"rows": ROWS.tolist()}, "not a list"),
        ({"rows": ROWS * 3}, "rows from 0 to 8"),
        ({"subtypes": None}, r"subtypes \[2\]"),
        ({"subtypes": torch.tensor([0, 2])}, "subtypes from -1 to 1"),
    ],
)
def test_sgmt_says_what_it_expected(wrong, expected):
    model = SGMT(SGMTConfig(subtypes=2, **SMALL))
    assert model(**GOOD).shape == ()
    with pytest.raises(ValueError, match=expected):
        model(**GOOD | wrong)


def test_sgmt_for_features_refuses_pixels():
    model = SGMT(SGMTConfig(subtypes=2, **SMALL | {"backbone": "none", "features": 5}))
    with pytest.raises(ValueError, match=r"expected float features \[patches, 5\], not uint8"):
        model(**GOOD)


def test_ptsn_says_what_it_expected_and_refuses_unset_prototypes():
    model = PTSN(PTSNConfig(prototypes=(2, 3), **SMALL))
    with pytest.raises(ValueError, match="call set_prototypes"):
        model(PIXELS, ROWS)
    with pytest.raises(ValueError, match=r"shaped \[\[2, 8\], \[3, 8\]\].*not \[\[1, 8\], \[3, 8\]\]"):
        model.set_prototypes([torch.ones(1, 8), torch.ones(3, 8)])

    model.set_prototypes([torch.ones(2, 8), torch.ones(3, 8)])
    assert torch.equal(model.eval()(PIXELS, ROWS), model.cross_entropy(PIXELS, ROWS))
    with pytest.raises(ValueError, match=r"uint8 photos \[B, 64, 64, 3\].*not float32 \[2, 3, 64, 64\]"):
        model(PIXELS.permute(0, 3, 1, 2).float(), ROWS)
    with pytest.raises(ValueError, match=r"rows as int64 \[2, tokens\]"):
        model(PIXELS, ROWS[0])
    with pytest.raises(ValueError, match="rows or, for self-critical training, a reward"):
        model(PIXELS)
