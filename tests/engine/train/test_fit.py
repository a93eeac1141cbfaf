import shutil
from dataclasses import replace

import pytest
import torch
from toys import lines, same, weights

from engine.console import guarded
from engine.devices import World, pick_device
from engine.train.cache import BLOCK, FeatureCache
from engine.train.loop import Stage, fit
from engine.train.run_folder import Run, open_run

CPU = World(torch.device("cpu"))
X = torch.randn(11, 3, generator=torch.Generator().manual_seed(0))


def regression(folder, scores=None, poisoned=lambda epoch: False, **changes):
    torch.manual_seed(0)
    model, scores = torch.nn.Linear(3, 1), iter(scores or range(99))
    stage = Stage(
        name="toy",
        unit="rows",
        items=len(X),
        load=lambda chosen, epoch: [X[chosen] * (torch.nan if poisoned(epoch) else 1)],
        loss=lambda x: {"loss": (model(x) - 1).square().mean()},
        validate=lambda: {"score": next(scores)},
        groups=[{"params": list(model.parameters()), "lr": 0.1}],
        schedule=lambda done: 1.0,
        epochs=3,
        batch=4,
    )
    folder.mkdir(exist_ok=True)
    return model.state_dict(), fit(model, replace(stage, **changes), Run(folder, CPU))


def test_accumulation_gives_the_update_of_one_large_batch(tmp_path):
    torch.testing.assert_close(
        regression(tmp_path / "a", batch=6)[0], regression(tmp_path / "b", batch=2, accumulate=3)[0]
    )


def test_the_best_epoch_is_kept_and_patience_stops_the_run(tmp_path):
    best, log = regression(tmp_path / "a", [1, 5, 4, 3, 9], epochs=9, patience=2)
    assert same(best, regression(tmp_path / "b", epochs=2)[0])
    assert log == lines((tmp_path / "a/log.jsonl").read_text()) and len(log) == 4


def test_the_starting_model_survives_a_stage_that_makes_it_worse(tmp_path):
    kept, _ = regression(tmp_path / "a", [5, 4, 3, 2], validate_first=True)
    assert same(kept, regression(tmp_path / "b", epochs=0)[0])


def test_a_loss_that_stays_non_finite_stops_with_the_last_good_state(tmp_path):
    with pytest.raises(FloatingPointError, match="epoch 3"):
        regression(tmp_path / "a", poisoned=lambda epoch: epoch == 2, epochs=5)
    assert same(weights(tmp_path / "a/resume.pt", "model"), regression(tmp_path / "b", epochs=2)[0])


def test_a_full_disk_keeps_the_last_save(tmp_path, monkeypatch):
    regression(tmp_path, epochs=1)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def full(state, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="resume.pt.*No space"):
        patch.setattr(torch, "save", full)
        regression(tmp_path)
    assert before == {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert same(regression(tmp_path)[0], regression(tmp_path / "whole")[0])


def test_two_runs_cannot_share_a_folder(tmp_path):
    settings = {"fixed": {}, "goal": {}, "free": {}}
    with (
        open_run(tmp_path, settings, CPU),
        pytest.raises(OSError, match="in use.*--out"),
        open_run(tmp_path, settings, CPU),
    ):
        pass
    with open_run(tmp_path, settings, CPU) as run:
        assert not run.finished


def test_the_cache_resumes_and_never_serves_other_files_or_weights(tmp_path):
    net, file, computed = torch.nn.Linear(1, 1), tmp_path / "a.jpg", []
    file.write_text("one")

    def build():
        def compute(rows):
            computed.append(rows[0])
            return torch.tensor(rows)[:, None]

        return FeatureCache(tmp_path, net, [str(file)], None).build(2 * BLOCK + 3, list, compute, CPU)

    (build().folder / "000001.npy").unlink()
    assert build().read([130, 0, 70]).tolist() == [[130], [0], [70]] and computed == [0, BLOCK, 2 * BLOCK, BLOCK]
    folders = {build().folder}
    file.write_text("other")
    folders.add(build().folder)
    net.weight.data += 1
    assert len(folders | {build().folder}) == 3


def test_a_cache_that_would_not_fit_is_refused_up_front(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _, real=shutil.disk_usage: real(tmp_path)._replace(free=10))
    with pytest.raises(OSError, match="--cache"):
        FeatureCache(tmp_path, torch.nn.Identity(), [], None).build(99, list, torch.tensor, CPU)


def test_running_out_of_memory_names_the_flags(capsys):
    def job():
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")

    assert guarded(job, "Lower --batch.") == 1 and "--batch" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["tpu", "cuda:x", "cuda:99"])
def test_a_device_that_is_not_there_is_named(name):
    with pytest.raises(ValueError, match=name):
        pick_device(name)


def test_each_epoch_takes_every_item_once_in_a_new_order(tmp_path):
    orders = [[], [], []]
    regression(tmp_path, load=lambda chosen, epoch: orders[epoch].extend(chosen) or [X[chosen]])
    assert all(sorted(order) == list(range(len(X))) for order in orders) and len(set(map(tuple, orders))) == 3


def test_the_schedule_scales_the_rate_and_gradients_are_clipped(tmp_path):
    assert same(regression(tmp_path / "a", schedule=lambda done: 0.0)[0], regression(tmp_path / "b", epochs=0)[0])
    regression(tmp_path / "c", clip=1e-3, epochs=1, batch=len(X))
    moments = [state["exp_avg"].flatten() for state in weights(tmp_path / "c/resume.pt", "optimizer")["state"].values()]
    assert float(torch.cat(moments).norm()) == pytest.approx((1 - 0.9) * 1e-3, rel=1e-3)


def test_an_epoch_that_began_without_a_logged_value_still_gets_its_mean(tmp_path):
    regression(tmp_path, epochs=1)
    saved = torch.load(tmp_path / "resume.pt", weights_only=True)
    saved["position"] |= {"seen": 8, "sums": {"loss": 1.0, "updates": 2.0}}
    torch.save(saved, tmp_path / "resume.pt")
    _, log = regression(tmp_path)
    assert [row["lr"] for row in log] == pytest.approx([0.1] * 3)


@pytest.mark.parametrize(("key", "file"), [("epochs", "resume.pt"), ("scst_epochs", "resume-scst.pt")])
@pytest.mark.parametrize(("seen", "least"), [(0, 5), (4, 6)])
def test_a_stopped_run_refuses_fewer_epochs_than_it_has_had(key, file, seen, least, tmp_path):
    def claim(epochs):
        return open_run(tmp_path, {"fixed": {}, "goal": {key: epochs}, "free": {}}, CPU)

    with claim(2) as run:
        regression(tmp_path, epochs=2, file=file)
        run.save("model.pt", {})
        run.finish()
    with claim(50) as run:
        regression(tmp_path, epochs=5, file=file)
        saved = run.load(file)
        saved["position"]["seen"] = seen
        run.save(file, saved)

    record = (tmp_path / "run.json").read_text()
    for epochs in (2, least - 1):
        with pytest.raises(ValueError, match=f"epochs {least}; give at least that"), claim(epochs):
            pass
    assert (tmp_path / "run.json").read_text() == record
    with claim(least) as run:
        assert not run.finished
