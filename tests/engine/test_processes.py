"""What only real processes show: ranks, signals and kills. PLAINCAP_KILLS=20 runs the full number of kills."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
from toys import ROOT, arguments, command, launch, lines, same, weights

import caption
import train_ptsn
import train_sgmt

KILLS = int(os.environ.get("PLAINCAP_KILLS", 2))
MAIN = {"sgmt": train_sgmt.main, "ptsn": train_ptsn.main}
ENV = os.environ | {"OMP_NUM_THREADS": "1"}


def start(kind, flags, env=ENV):
    return subprocess.Popen(
        command(f"train_{kind}.py", *flags), env=env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )


def wait_for_saves(out, process, count=1):
    def stamp():
        return [path.stat().st_mtime_ns for path in out.glob("resume*.pt")]

    for _ in range(count):
        before, deadline = stamp(), time.monotonic() + 300
        while stamp() == before and process.poll() is None:
            assert time.monotonic() < deadline
            time.sleep(0.002)


def assert_same_run(a, b):
    assert same(weights(a / "model.pt"), weights(b / "model.pt"))
    assert all(same(weights(path, "model"), weights(b / path.name, "model")) for path in a.glob("resume*.pt"))
    assert (a / "predictions.json").read_text() == (b / "predictions.json").read_text()
    for ours, theirs in zip(*(lines((run / "log.jsonl").read_text()) for run in (a, b)), strict=True):
        assert ours == pytest.approx(theirs)
    assert not list(a.glob(".*.partial"))


@pytest.mark.parametrize("kind", MAIN)
def test_killed_at_random_moments_a_run_ends_with_the_weights_of_an_uninterrupted_one(kind, toy_data, tmp_path):
    epochs = (
        ["--epochs", 2 * KILLS] if kind == "sgmt" else ["--epochs", KILLS, "--scst-epochs", 2 * KILLS, "--patience", 0]
    )
    flags, rng = arguments(kind, toy_data[kind], tmp_path / "killed", *epochs, "--save-every", 0), random.Random(0)
    for _ in range(KILLS):
        process = start(kind, flags)
        wait_for_saves(tmp_path / "killed", process, rng.randint(3, 10))
        time.sleep(rng.uniform(0, 0.05))
        process.kill()
        assert process.wait() == -signal.SIGKILL, process.communicate()[1]
    assert MAIN[kind](flags) == MAIN[kind](arguments(kind, toy_data[kind], tmp_path / "whole", *epochs)) == 0
    assert_same_run(tmp_path / "killed", tmp_path / "whole")


@pytest.mark.parametrize(("kind", "number"), [("sgmt", signal.SIGINT), ("ptsn", signal.SIGTERM)])
def test_a_signal_saves_first(kind, number, toy_data, tmp_path):
    more = ["--batch", 1, "--epochs", 3]
    flags = arguments(kind, toy_data[kind], tmp_path / "stopped", *more)
    process = start(kind, flags)
    wait_for_saves(tmp_path / "stopped", process)
    time.sleep(0.05)
    process.send_signal(number)
    assert "stopped and saved" in process.communicate()[1] and process.returncode == 128 + number
    assert MAIN[kind](flags) == MAIN[kind](arguments(kind, toy_data[kind], tmp_path / "whole", *more)) == 0
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")


def test_two_ranks_give_the_update_and_the_scores_of_one_process(toy_data, tmp_path):
    """21 training slides leave the last update one slide, so one rank idles; 3 validation slides split unevenly."""
    flags = ["--dropout", 0, "--freeze", "batchnorm", "--epochs", 1, "--clip", 0, "--lr", 1e-5]
    launch("train_sgmt.py", *arguments("sgmt", toy_data["sgmt"], tmp_path / "two", *flags, "--batch", 2), ranks=2)
    assert train_sgmt.main(arguments("sgmt", toy_data["sgmt"], tmp_path / "one", *flags, "--batch", 4)) == 0
    one, two = (torch.load(tmp_path / name / "resume.pt", weights_only=True) for name in ("one", "two"))
    torch.testing.assert_close(one["optimizer"]["state"], two["optimizer"]["state"], atol=1e-5, rtol=1e-3)  # gradients
    torch.testing.assert_close(one["model"], two["model"], atol=1e-4, rtol=0)
    one, two = (json.loads((tmp_path / name / "scores.json").read_text()) for name in ("one", "two"))
    assert one["systems"] == two["systems"]
    assert one["patch_limits"] == [pytest.approx(row, abs=1e-4) for row in two["patch_limits"]]


def test_both_ptsn_stages_leave_the_replicas_equal(toy_data, tmp_path):
    launch(
        "tests/replicas.py",
        *arguments("ptsn", toy_data["ptsn"], tmp_path / "run", "--batch", 3, "--accumulate", 2),
        ranks=2,
        cwd=tmp_path,
    )
    for stage in ("cross-entropy", "self-critical"):
        assert same(*(torch.load(tmp_path / f"{stage}-{rank}.pt", weights_only=True) for rank in (0, 1)))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def test_a_failing_rank_says_why_and_ends_ranks_that_would_wait_for_days(tmp_path):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "3"}
    ranks = [
        subprocess.Popen(
            command("tests/failing_rank.py", tmp_path / "failed"),
            env=ENV | meeting | {"RANK": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(3)
    ]
    try:
        said = [rank.communicate(timeout=120)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert time.time() - (tmp_path / "failed").stat().st_mtime < 60
    assert [rank.returncode for rank in ranks] == [1, 1, 1]
    assert "error: out of memory. Lower --batch." in said[2]
    assert all("another rank has failed" in text and "Traceback" not in text for text in said[:2])


@pytest.mark.parametrize("kind", MAIN)
def test_when_a_node_dies_the_other_stops_and_one_process_goes_on(kind, toy_data, tmp_path, capsys):
    flags = arguments(kind, toy_data[kind], tmp_path / "run", "--save-every", 0)
    meeting = ["--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", free_port()]

    def start_node(number):
        torchrun = [sys.executable, "-m", "torch.distributed.run", *meeting, "--node-rank", str(number)]
        script = [str(ROOT / f"train_{kind}.py"), *flags, "--epochs", "1000"]
        return subprocess.Popen([*torchrun, *script], env=ENV, stderr=subprocess.PIPE, text=True)

    first, second = start_node(0), start_node(1)
    try:
        wait_for_saves(tmp_path / "run", first, 2)

        # torchrun gives its rank a session of its own, so both must be killed.
        children = subprocess.run(["pgrep", "-P", str(second.pid)], capture_output=True, text=True, check=True)
        second.kill()
        for child in children.stdout.split():
            os.kill(int(child), signal.SIGKILL)
        said = first.communicate(timeout=60)[1]
    finally:
        for node in (first, second):
            node.terminate()
    assert first.returncode != 0 and "another rank has failed" in said and "FutureWarning" not in said

    epochs = torch.load(tmp_path / "run/resume.pt", weights_only=True)["position"]["epoch"]
    assert MAIN[kind]([*flags, "--epochs", str(epochs + 1)]) == 0 and "resuming" in capsys.readouterr().err


def test_ranks_share_a_cohort(toy_data, toy_runs, tmp_path):
    flags = [
        *sorted(toy_data["sgmt"].glob("slide-*"))[:5],
        "--checkpoint",
        toy_runs["sgmt"] / "model.pt",
        "--device",
        "cpu",
    ]
    launch("caption.py", *flags, "--output", tmp_path / "two.jsonl", ranks=2)
    assert caption.main([*map(str, flags), "--output", str(tmp_path / "one.jsonl")]) == 0
    assert (tmp_path / "two.jsonl").read_text() == (tmp_path / "one.jsonl").read_text()
