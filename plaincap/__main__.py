"""The `plaincap` command, and `python -m plaincap`. It only dispatches to the scripts."""

import importlib
import sys

COMMANDS = {
    "train_sgmt": "train the pathology slide captioner",
    "train_ptsn": "train the photo captioner",
    "caption": "caption slides or photos with a trained model",
    "extract": "encode slides into feature files",
    "score": "score predictions against references",
}
USAGE = "usage: plaincap COMMAND [--help]\n" + "".join(f"\n  {name:12}{text}" for name, text in COMMANDS.items())


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    command = words[0] if words else ""
    if command in ("-h", "--help"):
        print(USAGE)
        return 0
    if command not in COMMANDS:
        print(USAGE, file=sys.stderr)
        return 2

    sys.argv[0] = f"plaincap {command}"  # for the script's usage line
    script = importlib.import_module(f"plaincap.{command}")
    return int(script.main(words[1:]))


if __name__ == "__main__":
    sys.exit(main())
