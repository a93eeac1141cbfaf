"""--init and --split-seed, on the released checkpoints and data."""

import json
import shutil

import pytest
import torch
from toys import ROOT, same, weights, write_table

import plaincap
import train_ptsn
import train_sgmt
from data.features import Encoding
from engine.devices import World
from engine.train.fine_tune import adapted, check_features, follow_init
from engine.train.run_folder import open_run

PINNED = ROOT / "tests/format1"
START = PINNED / "runs/ptsn-finished/model.pt"  # its backbone is frozen
WHOLE = ROOT / "tests/format2"
CPU = World(torch.device("cpu"))


@pytest.fixture
def train(tmp_path):
    def call(*more, out="run", data=PINNED / "data/ptsn"):
        places = ["--data", data, "--out", tmp_path / out, "--cache", tmp_path / "cache"]
        quick = ["--device", "cpu", "--epochs", 1, "--scst-epochs", 0, "--beam", 1]
        return train_ptsn.main([str(part) for part in (*places, *quick, *more)])

    return call


@pytest.fixture
def adapt_sgmt(tmp_path):
    def call(start, *more, subtypes=()):
        parser = train_sgmt.flags()
        args = parser.parse([str(part) for part in ("--data", "slides", "--out", tmp_path, "--init", start, *more)])
        args = follow_init(parser, args, CPU)
        with open_run(args.out, parser.settings(args, "data"), CPU) as run:
            return args, adapted(args, run, ["Lymphoma, " * 20], subtypes)

    return call


def record(out):
    return json.loads((out / "run.json").read_text())


def recaptioned(folder):
    """The released photos with a caption in new words, and no split."""
    images = shutil.copytree(PINNED / "data/ptsn/images", folder / "images")
    write_table(
        folder / "captions.csv", [("image", "caption"), *((path.name, "zebra okapi") for path in images.iterdir())]
    )
    return folder


def test_new_words_are_appended_and_learnt(train, tmp_path, capsys):
    data = recaptioned(tmp_path / "data")
    flags = ["--init", START, "--lr", 0.05, "--batch", 4]
    photo = data / "images/scene-0000.png"

    assert train(*flags, "--epochs", 0, data=data) == 0
    said = capsys.readouterr().err
    assert "2 (okapi, zebra)" in said and "--preset demo" in said
    old, new = weights(START, "vocabulary"), weights(tmp_path / "run/model.pt", "vocabulary")
    assert new["words"] == old["words"] + ["okapi", "zebra"]
    before = plaincap.load(START).caption(photo, beam=1)
    assert plaincap.load(tmp_path / "run/model.pt").caption(photo).caption == before.caption

    assert train(*flags, "--epochs", 12, data=data) == 0
    assert plaincap.load(tmp_path / "run/model.pt").caption(photo).caption == "Zebra okapi."


def test_a_small_set_teaches_new_words_before_any_update_and_changes_nothing_else(train, tmp_path):
    data = recaptioned(tmp_path / "data")
    assert train("--init", START, "--lr", 0, data=data) == 0
    caption = plaincap.load(tmp_path / "run/model.pt").caption(data / "images/scene-0000.png").caption
    assert {"zebra", "okapi"} & set(caption.lower().strip(".").split())

    old, new = weights(START), weights(tmp_path / "run/model.pt")
    for name, tensor in old.items():
        assert torch.equal(tensor, new[name][: len(tensor)] if tensor.ndim else new[name]), name


def test_a_backbone_is_unfrozen_and_frozen_again_and_run_json_says_what_was_used(train, tmp_path, capsys):
    def backbone(path):
        return {name: tensor for name, tensor in weights(path, "model").items() if name.startswith("backbone.")}

    assert train("--init", START, "--no-frozen", "--dropout", 0.3, "--width", 8, "--heads", 4, out="thawed") == 0
    assert "not used: --heads, because" in capsys.readouterr().err
    thawed = record(tmp_path / "thawed")
    assert [thawed["fixed"][name] for name in ("frozen", "dropout", "width", "hidden")] == [False, 0.3, 8, 16]
    assert thawed["fixed"]["heads"] == "unused" and thawed["init"]["flags"]["heads"] == 2
    assert not same(backbone(tmp_path / "thawed/resume.pt"), backbone(START.with_name("resume.pt")))

    assert train("--init", tmp_path / "thawed/model.pt", "--frozen") == 0
    start = weights(tmp_path / "thawed/model.pt")
    assert all(torch.equal(tensor, start[name]) for name, tensor in backbone(tmp_path / "run/resume.pt").items())
    assert weights(tmp_path / "run/model.pt", "config")["dropout"] == 0.3


def test_a_run_resumes_with_its_file_moved_or_gone_and_refuses_another(train, tmp_path, capsys):
    start = shutil.copy(START, tmp_path / "start.pt")
    assert train("--init", start, "--schedule", "paper") == 0
    shutil.copy(PINNED / "ptsn.pt", start)
    assert train("--init", start, "--epochs", 2) == 2 and "not that model" in capsys.readouterr().err
    start.unlink()
    assert train("--init", tmp_path / "other.pt", "--epochs", 2) == 2
    assert train("--init", START, "--schedule", "paper", "--epochs", 2) == 0
    assert train("--init", start, "--schedule", "paper", "--epochs", 3) == 0
    assert train("--init", START, "--schedule", "paper", "--epochs", 3, out="whole") == 0
    assert same(weights(tmp_path / "run/resume.pt", "model"), weights(tmp_path / "whole/resume.pt", "model"))


def test_a_released_run_that_had_init_goes_on_with_the_model_as_it_was(train, tmp_path):
    """It recorded the flags that it ignored, such as a width that was never the model's."""
    out = shutil.copytree(PINNED / "runs/ptsn-half", tmp_path / "run")
    old = record(out)
    old["fixed"] |= {"init": str(START), "width": 64, "frozen": False, "dropout": 0.0}
    (out / "run.json").write_text(json.dumps(old))
    assert train("--preset", "demo", "--init", START, "--epochs", 5) == 0
    assert weights(out / "model.pt", "config") == weights(START, "config")


def test_the_wrong_model_and_the_files_own_folder_are_refused(train, tmp_path, capsys):
    assert train("--init", PINNED / "sgmt.pt") == 2 and "train_sgmt.py" in capsys.readouterr().err
    out = shutil.copytree(START.parent, tmp_path / "run")
    assert train("--init", out / "model.pt") == 2 and "holds the --init file" in capsys.readouterr().err
    with pytest.raises(ValueError, match="takes pixels, but these slides are features 7 wide"):
        check_features(PINNED / "sgmt.pt", 7, Encoding())


def test_sgmt_gains_subtypes_and_length_and_keeps_its_scale(adapt_sgmt):
    start = PINNED / "runs/sgmt-finished/model.pt"
    known = weights(start, "subtypes")
    args, checkpoint = adapt_sgmt(start, "--freeze", "nothing", subtypes=["A first by name", known[0]])
    assert checkpoint.subtypes == [*known, "A first by name"] and checkpoint.model.config.length == 41
    assert torch.equal(checkpoint.model.spread, weights(start)["spread"])
    assert (args.preset, checkpoint.model.config.freeze) == ("demo", "nothing")
    with pytest.raises(ValueError, match="--mpp 0.5, not 0.25"):
        adapt_sgmt(start, "--mpp", 0.25)


def test_a_named_encoder_comes_from_weights_and_stays_frozen(adapt_sgmt):
    args, checkpoint = adapt_sgmt(WHOLE / "whole.pt", "--weights", WHOLE / "encoder", subtypes=["lymphoma"])
    assert args.preset == "whole" and checkpoint.model.config.encoder["source"] == str(WHOLE / "encoder")
    patches = torch.randint(256, (2, 28, 28, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    old = plaincap.load(WHOLE / "whole.pt", "cpu", weights=WHOLE / "encoder").checkpoint.model
    torch.testing.assert_close(checkpoint.model.features(patches), old.features(patches), atol=1e-2, rtol=1e-2)
    with pytest.raises(ValueError, match="stays frozen"):
        adapt_sgmt(WHOLE / "whole.pt", "--freeze", "nothing")


def test_two_seeds_on_one_split_make_an_ensemble(train, tmp_path):
    data = recaptioned(tmp_path / "data")
    for out, seeds in (("a", [3]), ("b", [4, "--split-seed", 3]), ("c", [4])):
        assert (
            train("--preset", "demo", "--prototypes", "none", "--epochs", 0, "--seed", *seeds, out=out, data=data) == 0
        )
    a, b, c = ((tmp_path / out / "split.csv").read_text() for out in "abc")
    assert a == b != c
    models = [tmp_path / out / "model.pt" for out in "ab"]
    assert not same(weights(models[0]), weights(models[1]))
    assert plaincap.load(models).caption(PINNED / "ptsn/scene-0000.png").status == "uncertain"  # untrained


def test_a_split_seed_is_named_where_the_data_gives_the_split(train, capsys):
    assert train("--init", START, "--epochs", 0, "--split-seed", 1) == 0
    assert "not used: --split-seed" in capsys.readouterr().err


@pytest.mark.parametrize("newer", [{"split_seed": 0}, {"every_patch": True}, {"text": "findings"}])
def test_a_flag_that_is_newer_than_a_folder_must_be_as_it_was_then(newer, tmp_path):
    (tmp_path / "resume.pt").touch()
    (tmp_path / "run.json").write_text(json.dumps({"fixed": {}, "goal": {}, "free": {}}))
    then = {"split_seed": None, "every_patch": False, "text": "full"}
    with pytest.raises(ValueError, match="another --out"), open_run(tmp_path, {"fixed": then | newer, "goal": {}}, CPU):
        pass
    with open_run(tmp_path, {"fixed": then, "goal": {}, "free": {}}, CPU) as run:
        assert not run.finished
