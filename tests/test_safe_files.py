"""No file of a user's is lost, no output passes for more than it is, and nothing else decides what a slide is."""

import itertools
import json
import os
import shutil
import warnings
from contextlib import redirect_stdout

import numpy as np
import pytest
import torch
from PIL import Image
from pyramids import texture
from toys import ROOT, arguments, launch, lines, write_bags, write_table

import caption
import plaincap
import score
import train_ptsn
import train_sgmt
from engine.infer.captioner import SlideCaptioner

PINNED = ROOT / "tests/format2"
WHOLE = PINNED / "runs/whole-finished/model.pt"
FAST = PINNED / "runs/fast-finished/model.pt"
every_format = pytest.mark.parametrize("file", ["out.txt", "out.jsonl", "out.csv", "out.json"])


def run(*args, model=WHOLE):
    return caption.main([str(part) for part in (*args, "--checkpoint", model, "--device", "cpu")])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def bag(path, kind):
    """The pinned model calls kind 0 "Tubular." and kind 1 "Signet."."""
    path.parent.mkdir(parents=True, exist_ok=True)
    np.save(path, np.random.default_rng(list(path.name.encode())).normal(2 * kind, size=(6, 8)))
    return path


# A user's own file in the way


@pytest.mark.parametrize("drawn_by", ["hand", "us, and edited"])
def test_geojson_does_not_replace_a_users_annotations(tmp_path, capsys, drawn_by):
    annotations = json.loads((PINNED / "outputs/placed.geojson").read_text())
    if drawn_by == "hand":
        annotations["features"][0]["properties"] = {"objectType": "annotation", "name": "margin"}
    (tmp_path / "placed.geojson").write_text(json.dumps(annotations, indent=None if drawn_by == "hand" else 2))
    before = contents(tmp_path)
    assert run(PINNED / "data/placed.pt", "--geojson", tmp_path, "--output", tmp_path / "out.txt") == 2
    assert contents(tmp_path) == before and "placed.geojson" in capsys.readouterr().err


@pytest.mark.parametrize("script", ["caption", "score"])
def test_a_report_replaces_a_page_of_any_release_and_no_other(tmp_path, capsys, script):
    def report():
        if script == "caption":
            return run(PINNED / "data/placed.pt", "--report", page)
        return score.main(list(map(str, [WHOLE.with_name("predictions.json"), PINNED / "data/bags", "--report", page])))

    page = tmp_path / "index.html"
    page.write_text('<!doctype html>\n<html lang="en"><body>Our lab</body></html>')
    assert report() == 2 and "Our lab" in page.read_text() and capsys.readouterr().out == ""
    shutil.copy(PINNED.parent / "format1/runs/sgmt-finished/report.html", page)
    assert report() == report() == 0 and "Training report" not in page.read_text()


@pytest.mark.parametrize("name", ["split.csv", "report.html", "run.json", "scores.json"])
@pytest.mark.parametrize("job", ["sgmt", "folds", "ptsn"])
def test_a_run_does_not_begin_where_it_would_replace_a_file(toy_data, tmp_path, capsys, job, name):
    kind, main = ("ptsn", train_ptsn.main) if job == "ptsn" else ("sgmt", train_sgmt.main)
    (tmp_path / name).write_text('{"mine": 1}')
    assert main(arguments(kind, toy_data[kind], tmp_path, *(["--folds", 2] if job == "folds" else []))) == 2
    assert list(contents(tmp_path).values()) == [b'{"mine": 1}'] and name in capsys.readouterr().err


def test_a_run_may_begin_among_other_files_and_leaves_them(tmp_path):
    data = write_bags(tmp_path / "data", rows=5)
    (data / ".scan.svs.1.partial").write_text("a download")
    before = contents(data)
    assert train_sgmt.main(arguments("sgmt", data, data)) == 0
    assert contents(data).items() >= before.items()


def test_an_output_does_not_replace_a_users_one_line_of_json(tmp_path):
    (tmp_path / "notes.jsonl").write_text('{"id": "S1", "note": "ask for a recut"}')
    assert run(PINNED / "data/placed.pt", "--output", tmp_path / "notes.jsonl") == 2
    assert "recut" in (tmp_path / "notes.jsonl").read_text()


# Outputs


@pytest.fixture
def cohort(tmp_path):
    for i in range(4):
        bag(tmp_path / f"cohort/s{i}.npy", i % 2)
    write_table(tmp_path / "true.csv", [("id", "text"), *((f"s{i}", ["Tubular.", "Signet."][i % 2]) for i in range(4))])
    return tmp_path / "cohort"


@every_format
def test_a_failure_is_in_every_format_and_lowers_the_score(cohort, tmp_path, capsys, file):
    (cohort / "s3.npy").write_bytes(b"")
    np.save(cohort / "s0.npy", np.load(cohort / "s0.npy") - 9)
    assert run(cohort, "--output", tmp_path / file) == 1
    assert all(text in (tmp_path / file).read_text() for text in ("error", "uncertain", "unlike the training data"))
    capsys.readouterr()
    assert score.main([str(tmp_path / file), str(tmp_path / "true.csv"), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["ROUGE_L"] == pytest.approx(0.75)


def stop_after_two(monkeypatch):
    outcomes = SlideCaptioner.outcomes

    def stopped(*args, **keywords):
        for count, outcome in enumerate(outcomes(*args, **keywords)):
            if count == 2:
                raise KeyboardInterrupt
            yield outcome

    monkeypatch.setattr(SlideCaptioner, "outcomes", stopped)


@every_format
def test_a_stopped_runs_output_is_not_scored_until_it_is_finished(cohort, tmp_path, monkeypatch, file):
    scoring = [str(tmp_path / file), str(tmp_path / "true.csv")]
    with monkeypatch.context() as patch:
        stop_after_two(patch)
        assert run(cohort, "--output", tmp_path / file) == 130
    assert score.main(scoring) == 2
    assert run(cohort / "s2.npy", "--output", tmp_path / file) == 0 and score.main(scoring) == 2

    # The slide that stopped it is deleted, and then counts as a failure.
    (cohort / "s3.npy").unlink()
    assert run(cohort, "--output", tmp_path / file) == 0 and score.main(scoring) == 1


def test_two_ranks_check_a_renamed_output_together(cohort, tmp_path):
    assert run(cohort / "s0.npy", cohort / "s1.npy", "--output", tmp_path / "out.jsonl") == 0
    renamed = (tmp_path / "out.jsonl").rename(tmp_path / "final.jsonl")
    launch("caption.py", cohort, "--checkpoint", WHOLE, "--output", renamed, ranks=2)
    assert [result["id"] for result in lines(renamed.read_text())] == ["s0", "s1", "s2", "s3"]


def test_a_released_output_that_dropped_its_failures_is_not_scored(capsys):
    assert score.main([str(PINNED / "outputs/out.json"), str(PINNED / "data/new/captions.csv")]) == 2
    assert "C3" in capsys.readouterr().err


@every_format
def test_a_renamed_outputs_rows_are_checked_and_another_caption_is_refused(tmp_path, capsys, file):
    ours, theirs = bag(tmp_path / "here/S1.npy", 0), bag(tmp_path / "there/S1.npy", 1)
    assert run(ours, "--output", tmp_path / file) == 0
    renamed = (tmp_path / file).rename(tmp_path / f"final-{file}")
    before = renamed.read_text()
    assert run(theirs, bag(tmp_path / "there/S2.npy", 1), "--output", renamed) == 2 and renamed.read_text() == before
    assert "S1" in capsys.readouterr().err.splitlines()[-1]
    assert run(ours, "--output", renamed) == 0 and renamed.read_text() == before


def test_a_released_ok_row_with_a_warning_is_captioned_again(tmp_path):
    output = shutil.copytree(PINNED / "outputs", tmp_path / "outputs") / "out.txt"
    output.write_text(output.read_text().replace("C2\tok\tSignet.", "C2\tok\tBenign.\tleft out slide f"))
    assert run(PINNED / "data/new", "--output", output) == 0
    assert "Benign" not in output.read_text() and "C2\t" in output.read_text()


# A table that is about other slides


def ids_at(path, capsys, model=WHOLE):
    capsys.readouterr()
    assert run(path, "--format", "jsonl", model=model) == 0
    return [result["id"] for result in lines(capsys.readouterr().out)]


@pytest.mark.parametrize("ids", [range(1, 3), range(1, 40)], ids=["few", "many"])
def test_a_strangers_table_does_not_split_a_slide(tmp_path, capsys, ids):
    folder = tmp_path / "incoming/biopsy"
    folder.mkdir(parents=True)
    for x, y in itertools.product(range(1, 6), range(2)):
        texture((32, 32), seed=x + y).save(folder / f"{x}_{y}.png")
    write_table(tmp_path / "captions.csv", [("id", "text"), *((i, "Normal.") for i in ids)])
    assert ids_at(folder, capsys, FAST) == ids_at(folder.parent, capsys, FAST) == ["biopsy"]


@pytest.mark.parametrize("own", ["features", "encoded/run1"])
def test_a_strangers_table_does_not_merge_patients_and_its_own_slides_are_still_joined(tmp_path, capsys, own):
    write_table(tmp_path / "captions.csv", [("id", "text"), ("17", "Normal."), ("18", "Normal.")])
    for name in "17-A", "17-B", "18-A":
        bag(tmp_path / own / f"{name}.npy", 0)
    assert ids_at(tmp_path / own, capsys) == ["17", "18"]

    names = ["17-0412", "17-0977", "19-0031", "20-0555"]  # a year and an accession number
    for name in names:
        bag(tmp_path / "other-lab" / f"{name}.npy", 1)
    assert ids_at(tmp_path / "other-lab", capsys) == names


def test_a_tables_cases_do_not_join_another_sites_slides_of_the_same_names(tmp_path, capsys):
    write_table(tmp_path / "captions.csv", [("id", "case", "text"), ("sample_01", "K", "A."), ("sample_02", "K", "A.")])
    for folder, name in itertools.product(["features", "site2"], ["sample_01", "sample_02"]):
        bag(tmp_path / folder / f"{name}.npy", folder == "site2")
    assert ids_at(tmp_path / "features", capsys) == ["K"]
    assert ids_at(tmp_path / "site2", capsys) == ["sample_01", "sample_02"]


# Generators


@pytest.mark.parametrize("holder", ["array", "tensor", "image"])
def test_caption_all_streams_a_generator_that_reuses_its_buffer(holder):
    if holder == "image":
        model = plaincap.load(PINNED.parent / "format1/ptsn.pt")
        items = [Image.open(path).convert("RGB") for path in sorted((PINNED.parent / "format1/ptsn").iterdir())]
        buffer = items[0].copy()
        fill = buffer.paste
    else:
        model = plaincap.load(WHOLE)
        items = [torch.full((6, 8), value) for value in (0.0, 2.0, 0.1)]
        fill = (tensor := torch.zeros(6, 8)).copy_
        buffer = tensor if holder == "tensor" else tensor.numpy()
    taken = []

    def frames():
        for item in items * 100:
            taken.append(fill(item))
            yield buffer

    expected = [result.caption for result in model.caption_all(items)]
    assert [result.caption for result in itertools.islice(model.caption_all(frames(), batch=2), 3)] == expected
    assert len(set(expected)) > 1 and len(taken) < 10


def test_a_generator_of_paths_streams_and_still_joins_cases(cohort):
    model = plaincap.load(WHOLE)
    paths = iter(sorted(cohort.iterdir()))
    assert next(model.caption_all(paths)).id == "s0" and list(paths)
    slides = sorted((PINNED / "data/new").glob("*.npy"))
    assert list(model.caption_all(iter(slides))) == list(model.caption_all(slides))


# A GPU that torch cannot use


@pytest.mark.parametrize("fault", ["old driver", "old driver, warned of before", "no kernels", "CPU build"])
def test_a_gpu_that_torch_cannot_use_stops_the_job(tmp_path, monkeypatch, capsys, fault):
    def is_available():
        if fault == "old driver":
            text = "CUDA initialization: The NVIDIA driver on your system is too old (found version 12040). Please"
            warnings.warn(text, stacklevel=1)
        return fault == "no kernels"

    def no_kernel_image(*args, **keywords):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nSearch for")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(
        torch.cuda, "device_count", lambda: int(fault in ("no kernels", "old driver, warned of before"))
    )
    monkeypatch.setattr(torch.version, "cuda", None if fault == "CPU build" else "13.0")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Tesla V100'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))

    flags = [str(PINNED / "data/placed.pt"), "--checkpoint", str(WHOLE)]
    assert caption.main([*flags, "--device", "cpu"]) == 0
    if fault == "no kernels":
        monkeypatch.setattr(torch, "ones", no_kernel_image)
    assert caption.main(flags) == 2
    error = capsys.readouterr().err.splitlines()[-1]
    assert "cu126" in error and "--device cpu" in error and ("driver" in error) == ("driver" in fault)
    if fault != "no kernels":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert caption.main(flags) == 0


# An output that cannot be written


@pytest.mark.parametrize(
    ("flag", "name"),
    [
        ("--report", "file/page.html"),
        ("--report", "x" * 245 + ".html"),
        ("--report", "folder.html"),
        ("--output", "file/deep/out.txt"),
        ("--geojson", "file/regions"),
        ("--geojson", "dangling/regions"),
    ],
    ids=lambda value: value[:20],
)
def test_it_is_refused_before_any_slide_is_read(flag, name, tmp_path, capsys, monkeypatch):
    (tmp_path / "file").touch()
    (tmp_path / "folder.html").mkdir()
    (tmp_path / "dangling").symlink_to(tmp_path / "file/nowhere")
    monkeypatch.setattr(SlideCaptioner, "outcomes", lambda *args, **kwargs: pytest.fail("the work began"))
    assert run(PINNED / "data/placed.pt", flag, tmp_path / name) == 2
    error = capsys.readouterr().err.splitlines()[-1]
    assert str(tmp_path / name) in error and flag in error and len(list(tmp_path.iterdir())) == 3


SCORED = [str(PINNED / "runs/whole-finished/predictions.json"), str(PINNED / "data/bags/captions.csv")]


def test_score_refuses_its_report_before_it_scores(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert score.main([*SCORED, "--report", str(tmp_path / "file/page.html")]) == 2
    out, err = capsys.readouterr()
    assert out == "" and len(err.splitlines()) == 1 and "--report" in err


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("script", ["caption", "score"])
def test_a_closed_pipe_ends_quietly_and_a_full_stdout_is_named(script, capsys):
    def errors_with_stdout(target):
        with open(target, "w") as file, redirect_stdout(file):  # closing it stands for Python's last flush
            code = run(PINNED / "data/placed.pt") if script == "caption" else score.main(SCORED)
        return code, [line for line in capsys.readouterr().err.splitlines() if line.startswith("error")]

    reader, writer = os.pipe()
    os.close(reader)
    assert errors_with_stdout(writer) == (141, [])
    code, (error,) = errors_with_stdout("/dev/full")
    assert code == 2 and "/dev/full" in error and "No space" in error


def test_an_output_that_fills_its_disk_is_named_and_a_rerun_finishes_it(tmp_path, capsys):
    resource = pytest.importorskip("resource")
    slides = [bag(tmp_path / f"{name}.npy", 0) for name in "abcd"]
    output = tmp_path / "out.jsonl"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        code = run(*slides, "--output", output)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert code == 2 and f"error: {output}: not written to its end" in capsys.readouterr().err
    assert run(*slides, "--output", output) == 0 and len(lines(output.read_text())) == 4


def test_a_region_has_its_own_colour_since_qupath_keeps_a_classs_first(tmp_path):
    assert run(PINNED / "data/placed.pt", "--geojson", tmp_path) == 0
    drawn = [one["properties"] for one in json.loads((tmp_path / "placed.geojson").read_text())["features"]]
    colours = {"stated": [255, 200, 0], "rival": [0, 200, 255]}
    assert drawn and all(one["color"] == colours[one["name"]] for one in drawn)


def test_nan_in_one_slide_costs_a_case_only_that_slide(tmp_path, capsys):
    bag(tmp_path / "c1/a.npy", 1)
    features = np.zeros((5000, 8))
    features[-1, 3] = np.nan
    np.save(tmp_path / "c1/b.npy", features)
    write_table(tmp_path / "cases.csv", [("slide", "case"), ("a", "c1"), ("b", "c1")])
    assert run(tmp_path / "c1", "--cases", tmp_path / "cases.csv", "--format", "jsonl") == 0
    (result,) = lines(capsys.readouterr().out)
    assert (result["status"], result["patches_total"]) == ("uncertain", 6)
    assert any("left out slide b" in warning and "row 4999 holds NaN" in warning for warning in result["warnings"])
