"""The installed `plaincap` command. It only dispatches to the scripts beside it."""

import importlib
import sys
from pathlib import Path

COMMANDS = {
    "train_sgmt": "train the pathology slide captioner",
    "train_ptsn": "train the photo captioner",
    "caption": "caption slides or photos with a trained model",
    "score": "score predictions against references",
}


def main(argv: list[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if argv is None else argv) or [""]
    if command not in COMMANDS:
        asked = command in ("-h", "--help")
        lines = "".join(f"\n  {name:12}{text}" for name, text in COMMANDS.items())
        print(f"usage: plaincap COMMAND [--help]\n{lines}", file=sys.stdout if asked else sys.stderr)
        return 0 if asked else 2
    sys.path.insert(0, str(Path(__file__).parent))  # ahead of a user's own data/ or nets/
    sys.argv[0] = f"plaincap {command}"
    return int(importlib.import_module(command).main(rest))


if __name__ == "__main__":
    sys.exit(main())
