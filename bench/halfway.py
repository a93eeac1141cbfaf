"""Write a model that lies between the two stages of a PTSN run, by default halfway.

    python -m bench.halfway runs/ptsn runs/halfway.pt [--share 0.5]

On a few thousand photos, self-critical training soon overfits. A mean of its first and last weights can beat every
epoch in between. The result has no limits of `ok` until train_ptsn.py is run on it with --init.
"""

import argparse
from pathlib import Path

import torch

from plaincap.nets.checkpoint import read_checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="a finished run folder")
    parser.add_argument("out", type=Path)
    parser.add_argument("--share", type=float, default=0.5, help="of the last weights (0.5)")
    args = parser.parse_args()

    # model.pt has the best epoch's weights. The last epoch's are in the file to resume from.
    saved = read_checkpoint(args.run / "model-xe.pt")
    last = torch.load(args.run / "resume-scst.pt", map_location="cpu")["model"]
    for name, first in saved["weights"].items():
        if first.is_floating_point():
            saved["weights"][name] = first.lerp(last[name], args.share)
    torch.save(saved, args.out)


if __name__ == "__main__":
    main()
