"""The CUDA branches on a pretend GPU in host memory. It shows devices, dtypes and waits, not speed."""

import json

import pytest
import torch
from toys import arguments, launch, lines, write_bags, write_table

# A training step may wait here alone: for the progress line, and for the tokens that the reward needs.
LOOKS = ("loop.py: return {name: float(total)", "loop.py: failures = int(")
TOKENS = "ptsn.py: samples = tokens.cpu()"
TRAINING = ["sgmt", "frozen", "ptsn", "whole", "init", "reports"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("pretend")


@pytest.fixture(scope="module")
def results(shared, toy_data, root):
    """What each job did, all in one process."""
    if not (torch.__version__.startswith("2.14.") and torch.version.cuda):
        pytest.skip("the pretend GPU needs a CUDA build of torch 2.14")

    bags = write_bags(root / "bags", rows=40)
    rows = [("id", "subtype", "text")]
    for i in range(8):
        subtype = ("benign", "carcinoma")[i % 2]
        rows.append((f"s{i:02d}", subtype, f"It is {subtype}. " * (70 if i < 4 else 3)))
    write_table(root / "reports.csv", rows)

    def toy(kind, name, *more):
        return [f"train_{kind}", *arguments(kind, toy_data[kind], root / name, "--epochs", 1, "--batch", 8, *more)]

    def whole(name, data, *more):
        sizes = ["--width", 16, "--heads", 2, "--hidden", 16, "--batch", 4, "--epochs", 1]
        return ["train_sgmt", "--preset", "whole", *sizes, "--data", data, "--out", root / name, *more]

    def caption(name, source, precision):
        files = ["--checkpoint", root / name / "model.pt", "--output", root / f"{name}.jsonl"]
        return ["caption", source, *files, "--precision", precision]

    jobs = {
        "sgmt": toy("sgmt", "sgmt", "--precision", "fp16"),
        "frozen": toy("sgmt", "frozen", "--freeze", "backbone", "--views", 2),
        "ptsn": toy("ptsn", "ptsn", "--augment", "--scst-epochs", 1, "--accumulate", 2),
        "whole": whole("whole", bags),
        "init": whole("init", bags, "--init", root / "whole/model.pt", "--precision", "fp16"),
        "reports": whole("reports", root / "reports.csv", "--files", bags, "--text", "full", "--min-patients", 1),
        "caption-sgmt": caption("sgmt", toy_data["sgmt"] / "slide-000", "bf16"),
        "caption-ptsn": caption("ptsn", toy_data["ptsn"] / "images/scene-0000.png", "fp16"),
        "caption-whole": caption("whole", next(bags.rglob("*.npy")), "bf16"),
    }
    commands = {name: [*map(str, job), "--device", "cuda"] for name, job in jobs.items()}
    return json.loads(launch("tests/on_pretend_gpu.py", shared / "tools", json.dumps(commands)).stdout)


@pytest.mark.parametrize("job", TRAINING)
def test_no_training_step_waits_for_the_gpu(job, results):
    result = results[job]
    assert result["code"] == 0 and result["steps"] >= 2
    assert [line for line in result["waits"] if not line.startswith((*LOOKS, TOKENS))] == []

    # These epochs are short, so the loop looks after the first step of each, and at its end.
    (looks,) = [count for line, count in result["waits"].items() if line.startswith(LOOKS[1])]
    assert looks == 2 * result["epochs"]


@pytest.mark.parametrize("name", ["sgmt", "ptsn", "whole"])
def test_a_model_captions_on_the_gpu(name, results, root):
    (result,) = lines((root / f"{name}.jsonl").read_text())
    assert results[f"caption-{name}"]["code"] == 0 and result["status"] != "error" and result["caption"]


def test_the_jobs_reach_the_branches_that_they_are_for(results, root):
    assert results["ptsn"]["waits"][TOKENS] > 0
    assert torch.load(root / "reports/model.pt")["config"]["window"] > 0
    assert torch.load(root / "whole/model.pt")["weights"]["probe_weight"].any()
    assert lines((root / "ptsn/log.jsonl").read_text())[-1]["stage"] == "self-critical"


def test_no_attention_may_go_to_cudnn(results):
    assert [job for job, result in results.items() if result["cudnn_attention"]] == []
