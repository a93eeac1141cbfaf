"""Make a run's model the one that ships. Its weights are stored in half precision, which loading undoes.

python -m bench.pack_starter runs/starter/model.pt
"""

import argparse
from pathlib import Path

import torch

from plaincap.engine.api import STARTER
from plaincap.nets.checkpoint import read_checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path)
    args = parser.parse_args()

    saved = read_checkpoint(args.checkpoint)
    for name, tensor in saved["weights"].items():
        if not name.startswith("intake."):  # the pixels' normalisation must stay exact
            saved["weights"][name] = tensor.half()
    torch.save(saved, STARTER)
    print(f"{STARTER}: {STARTER.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
