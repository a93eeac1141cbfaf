"""Runs scripts one after another on a pretend GPU, and prints for each where its training steps waited.

python on_pretend_gpu.py FOLDER_OF_PRETEND_GPU_PY '{"name": ["train_sgmt", "--device", "cuda", ...], ...}'
"""

import importlib
import json
import os
import sys
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path

import torch

sys.path.insert(0, sys.argv[1])
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import pretend_gpu

from plaincap.engine.train import loop

# torch.cuda.device() asks the driver, which the pretend GPU does not stand in for.
torch.cuda._exchange_device = torch.cuda._maybe_exchange_device = lambda index: 0


def source_of(wait):
    """From "file.py:12 why", the text of that line, which stays the same when the file changes elsewhere."""
    name, number = wait.split()[0].split(":")
    root = Path(sys.path[0])
    for path in [root / name, *root.glob(f"engine/**/{name}"), root / "nets" / name]:
        if path.exists():
            return f"{name}: {path.read_text().splitlines()[int(number) - 1].strip()}"
    return wait


def run(script, *flags):
    seen = {"waits": Counter(), "epochs": 0, "steps": 0, "cudnn_attention": False}
    train_epoch = loop._Loop.train_epoch
    step = loop.Updater.__call__
    attend = torch.nn.functional.scaled_dot_product_attention

    def watched_epoch(*arguments):
        seen["epochs"] += 1
        before = pretend_gpu.SYNCS.copy()
        train_epoch(*arguments)
        for wait, count in (pretend_gpu.SYNCS - before).items():
            seen["waits"][source_of(wait)] += count

    def watched_step(*arguments):
        seen["steps"] += 1
        return step(*arguments)

    def watched_attention(*arguments, **keywords):
        seen["cudnn_attention"] |= torch.backends.cuda.cudnn_sdp_enabled()
        return attend(*arguments, **keywords)

    loop._Loop.train_epoch = watched_epoch
    loop.Updater.__call__ = watched_step
    torch.nn.functional.scaled_dot_product_attention = watched_attention
    try:
        with redirect_stdout(sys.stderr):
            seen["code"] = importlib.import_module(script).main(list(flags))
    finally:
        loop._Loop.train_epoch = train_epoch
        loop.Updater.__call__ = step
        torch.nn.functional.scaled_dot_product_attention = attend
    return seen


if __name__ == "__main__":
    with pretend_gpu.pretend():
        results = {name: run(*command) for name, command in json.loads(sys.argv[2]).items()}
    print(json.dumps(results), flush=True)

    # The pretend GPU hands torch a table of methods that Python frees at exit, before torch's destructors call it.
    os._exit(0)
