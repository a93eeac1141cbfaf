"""Time score.py against pycocoevalcap on the same two files, each in a fresh process. Needs Linux and Java.

python -m bench.scoring datasets/flickr8k [--images 5000] [--output scoring.json]

Each image keeps its five captions as references. Its candidate is one of them with the second half taken from another
image's caption, so that it is partly right, as a model's is. score.py runs twice: cold, when it has to index METEOR's
paraphrases, and warm. pycocoevalcap runs its tokenizer, BLEU, METEOR, ROUGE-L and CIDEr-D, and not SPICE.
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

PEER = """
import contextlib, json, sys
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

def tokenized(entries):
    groups = {}
    for entry in entries:
        groups.setdefault(entry["image_id"], []).append(entry)
    return PTBTokenizer().tokenize(groups)

with contextlib.redirect_stdout(sys.stderr):
    ours, theirs = tokenized(json.load(open(sys.argv[1]))), tokenized(json.load(open(sys.argv[2]))["annotations"])
    scores = {f"BLEU_{n}": score for n, score in enumerate(Bleu(4).compute_score(theirs, ours)[0], 1)}
    for name, scorer in (("METEOR", Meteor()), ("ROUGE_L", Rouge()), ("CIDEr_D", Cider())):
        scores[name] = float(scorer.compute_score(theirs, ours)[0])
print(json.dumps(scores))
"""


def write_inputs(flickr: Path, count: int, folder: Path) -> list[str]:
    captions = defaultdict(list)
    for line in (flickr / "Flickr8k.token.txt").read_text(encoding="utf-8").splitlines():
        name, text = line.split("\t")
        captions[name.partition("#")[0]].append(text)
    rng, chosen = random.Random(0), list(captions.values())[:count]
    results = []
    for number, texts in enumerate(chosen):
        own, other = rng.choice(texts).split(), rng.choice(rng.choice(chosen)).split()
        results.append({"image_id": number, "caption": " ".join(own[: len(own) // 2] + other[len(other) // 2 :])})
    references = {
        "images": [{"id": number, "file_name": f"{number}.jpg"} for number in range(len(chosen))],
        "annotations": [{"image_id": number, "caption": text} for number, texts in enumerate(chosen) for text in texts],
    }
    (folder / "results.json").write_text(json.dumps(results))
    (folder / "references.json").write_text(json.dumps(references))
    return [str(folder / "results.json"), str(folder / "references.json")]


def resident(pid: int) -> int:
    """Bytes in memory of a process and its descendants."""
    total = 0
    with contextlib.suppress(OSError):  # it has just ended
        total = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        total += sum(resident(int(child)) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
    return total


def measure(command: list[str], cache: Path) -> dict:
    """Wall time, CPU time and peak memory of a command, children included, with the scores that it prints."""
    with tempfile.TemporaryFile() as output:
        start, peak = time.perf_counter(), 0
        process = subprocess.Popen(command, stdout=output, env=os.environ | {"XDG_CACHE_HOME": str(cache)})
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            peak = max(peak, resident(process.pid))
            time.sleep(0.02)
        wall, (_, process.returncode, usage) = time.perf_counter() - start, ended
        if process.returncode:
            sys.exit("a scorer failed; its message is above")
        output.seek(0)
        peak = max(peak, usage.ru_maxrss * 1024)
        return {
            "wall_s": wall,
            "cpu_s": usage.ru_utime + usage.ru_stime,
            "peak_mb": peak / 1e6,
            "scores": json.load(output),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("flickr8k", type=Path, help="the folder that holds Flickr8k.token.txt")
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--output", type=Path, help="write the JSON here instead of printing it")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        files = write_inputs(args.flickr8k, args.images, Path(scratch))
        images = len(json.loads(Path(files[0]).read_text()))
        ours = [sys.executable, str(Path(__file__).resolve().parents[1] / "score.py"), *files, "--json"]
        commands = {
            "pycocoevalcap": [sys.executable, "-c", PEER, *files],
            "score.py, cold": ours,
            "score.py, warm": ours,
        }
        runs = {name: measure(command, Path(scratch)) for name, command in commands.items()}

    peer = runs["pycocoevalcap"]
    print(f"| {images} images | Wall, s | CPU, s | Peak memory, MB | Speed-up | Largest score gap |\n{'|---' * 6}|")
    for name, run in runs.items():
        run["speed_up"] = peer["wall_s"] / run["wall_s"]
        run["gap"] = max(abs(run["scores"][metric] - score) for metric, score in peer["scores"].items())
        print("| {} | {wall_s:.1f} | {cpu_s:.1f} | {peak_mb:.0f} | {speed_up:.1f} | {gap:.0e} |".format(name, **run))
    report = json.dumps({"images": images, "cores": os.cpu_count(), "load": os.getloadavg()[0], "runs": runs})
    if args.output:
        args.output.write_text(report + "\n")
    else:
        print(report)


if __name__ == "__main__":
    main()
