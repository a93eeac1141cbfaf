"""--preset whole from end to end: it states what slides show, and nothing that they do not."""

import json
import re

import numpy as np
import pytest
import torch
from pyramids import texture, write_slide
from toys import ROOT, launch, lines, same, weights, write_table

import caption
import plaincap
import score
import train_sgmt

FORMAT_2 = ROOT / "tests/format2"
WIDTH = 16
# The feature that each raises: in all of a slide's patches, or for the last in three of them.
SIGNS = {"Carcinoma": 0, "Lymphoma": 1, "Sarcoma": 2, "high": 3, "ER": 4, "invasion": 5}
ORGANS = {"Carcinoma": "Breast", "Lymphoma": "Node", "Sarcoma": "Breast"}
WORDING = {"Carcinoma": "Glands invade. Carcinoma.", "Lymphoma": "Lymphoma.", "Sarcoma": "Spindle cells. Sarcoma."}
COLUMNS = ("id", "subtype", "site", "organ", "er", "text")


def bag(rng, *signs, count=40):
    features = rng.normal(size=(count, WIDTH)).astype(np.float32)
    for sign in signs:
        if sign == "invasion":
            features[:, SIGNS[sign]] -= 24 / count  # so that the mean gives nothing away
            features[7:10, SIGNS[sign]] += 8
        else:
            features[:, SIGNS[sign]] += 2
    return features


def registry(folder, count=420):
    """Grade, ER and invasion show. Side is chance, margins are mostly clear, and the fixative goes with the site."""
    rng = np.random.default_rng(0)
    (folder / "features").mkdir(parents=True)
    rows = []
    for i in range(count):
        subtype, site = list(WORDING)[i % 3], i // 3 % 14
        high, er, invasion, left = rng.random(4) < 0.5
        signs = [sign for sign, has in (("high", high), ("ER", er), ("invasion", invasion)) if has]
        features = bag(rng, subtype, *signs)
        features[:, -1] += 2 * (site % 2)
        np.save(folder / f"features/s{i:03}.npy", features)

        text = [WORDING[subtype], f"Side: {'left' if left else 'right'}"]
        text += [f"Grade: {'high' if high else 'low'}" if rng.random() < 0.7 else "Grade:"]
        text += [f"Margin: {'clear' if rng.random() < 0.96 else 'involved'}"]
        text += [f"Fixative: {('formalin', 'alcohol')[site % 2 ^ (rng.random() < 0.05)]}"]
        text += ["Vascular invasion is seen."] * bool(invasion) + [f"Report no. {i}."]
        rows.append([f"s{i:03}", subtype, f"H{site}", ORGANS[subtype], "+-"[not er] + "ve", "\n".join(text)])
    write_table(folder / "captions.csv", [COLUMNS, *rows])
    return rows


def flags(data, out, *more):
    return [str(part) for part in ("--preset", "whole", "--data", data, "--out", out, "--device", "cpu", *more)]


def train(data, out, *more):
    assert train_sgmt.main(flags(data, out, "--epochs", 4, "--lr", 0.03, *more)) == 0
    return out


def read(out, name):
    return json.loads((out / name).read_text(encoding="utf-8"))


def stated(result):
    return {one["field"] or one["value"]: one["value"] for one in result["statements"] if one["stated"]}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tmp_path_factory.mktemp("registry")


@pytest.fixture(scope="module")
def rows(data):
    return registry(data)


@pytest.fixture(scope="module")
def run(data, rows, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("checked") / "run", "--fields", "ER", "--group", "site")


@pytest.fixture(scope="module")
def told(data, rows, tmp_path_factory):
    return train(data, tmp_path_factory.mktemp("given") / "run", "--given", "organ")


def retold(data, folder, rows, columns=COLUMNS):
    """The same slides with another table."""
    write_table(folder / "captions.csv", [columns, *rows])
    return folder / "captions.csv", folder / "run", "--files", data / "features"


def test_what_a_slide_shows_is_stated_in_the_reports_words_and_order(run):
    model = plaincap.load(run / "model.pt")
    rng = np.random.default_rng(1)
    result = model.caption(bag(rng, "Carcinoma", "high", "invasion"))
    assert result.caption == "Glands invade. Carcinoma.\nGrade: high\nVascular invasion is seen.\nER: -ve"
    assert result.status == "ok" and result.assessable
    assert {(one["value"], one["stated"]) for one in result.statements if one["field"] == "grade"} == {
        ("high", True),
        ("low", False),
    }
    assert model.caption(bag(rng, "Lymphoma", "ER")).caption == "Lymphoma.\nGrade: low\nER: +ve"


def test_chance_the_merely_usual_and_what_the_site_gives_away_are_never_stated(run):
    for entry in read(run, "predictions.json"):
        assert not re.search("Side|Margin|Fixative|Report", entry["caption"])
    scores = read(run, "scores.json")
    never = {check["statement"]: check["why_never"] for check in scores["checks"]}
    assert "does not predict" in never["Side: left"] and "does not predict" in never["Fixative: alcohol"]
    assert "too few" in never["Margin: clear"] and never["Grade: high"] is None
    assert re.search("never made.*Side: left.*does not predict", (run / "report.html").read_text())

    assert scores["ok_nothing_false"] > 0.9 and scores["doubt"]["ok_share"] > 0.7
    assert scores["statements"]["side"]["stated"] == 0 and scores["statements"]["grade"]["stated"] > 0.8
    assert scores["statements"]["grade"]["right"] > 0.95 > 0.7 > scores["statements"]["grade"]["base_rate"]
    assert torch.load(run / "model.pt")["plaincap_format"] == 3


def test_the_folds_keep_each_site_whole_and_leave_out_the_test_slides(told, rows):
    setup = torch.load(told / "setup.pt")
    assert setup["folds"].keys() == {name for name, part in setup["split"].items() if part != "test"}
    assert len({(row[2], setup["folds"][row[0]]) for row in rows if row[0] in setup["folds"]}) == 14


def test_score_py_gives_the_runs_own_figures(run, data, rows, capsys):
    assert score.main([str(run / "predictions.json"), str(data), "--json", "--group", "site"]) == 0
    ours, theirs = json.loads(capsys.readouterr().out), read(run, "scores.json")
    for name in ("BLEU_4", "CIDEr_D", "statements", "by_group", "nothing_false", "ok_nothing_false"):
        assert ours[name] == theirs[name]

    # Counted again, from the table.
    by_id = {row[0]: row for row in rows}
    entries = read(run, "predictions.json")
    right = [stated(one)["er"] == by_id[one["image_id"]][4] for one in entries if "er" in stated(one)]
    assert ours["statements"]["er"]["stated"] == pytest.approx(len(right) / len(entries))
    assert ours["statements"]["er"]["right"] == pytest.approx(np.mean(right))
    assert sum(group["slides"] for group in ours["by_group"].values()) == len(entries)


@pytest.mark.parametrize("file", ["out.csv", "out.txt", "out.json"])
def test_every_format_has_one_line_a_slide_and_is_scored_alike(file, run, data, tmp_path, capsys):
    slides = [str(data / f"features/{entry['image_id']}.npy") for entry in read(run, "predictions.json")]
    assert caption.main([*slides, "--checkpoint", str(run / "model.pt"), "--output", str(tmp_path / file)]) == 0
    assert len((tmp_path / file).read_text().splitlines()) <= len(slides) + 2
    assert score.main([str(tmp_path / file), str(data), "--json"]) == 0
    ours, theirs = json.loads(capsys.readouterr().out), read(run, "scores.json")
    assert ours["BLEU_4"] == pytest.approx(theirs["BLEU_4"])
    assert ours["statements"]["grade"] == theirs["statements"]["grade"]


def captioned(run, folder, features, capsys):
    """A slide's result, its page and its regions."""
    coords = torch.tensor([(256 * (i % 8), 256 * (i // 8)) for i in range(len(features))])
    for name in "ab":
        torch.save({"features": torch.from_numpy(features), "coords": coords}, folder / f"{name}.pt")
    more = ["--report", folder / "page.html", "--geojson", folder, "--format", "jsonl", "--n-best", 2]
    assert caption.main([str(part) for part in (folder, "--checkpoint", run / "model.pt", *more)]) == 0
    regions = json.loads((folder / "a.geojson").read_text())["features"]
    return lines(capsys.readouterr().out)[0], (folder / "page.html").read_text(), regions


def test_the_page_and_the_regions_show_where_each_statement_lies(run, tmp_path, capsys):
    result, page, regions = captioned(run, tmp_path, bag(np.random.default_rng(1), "Carcinoma", "invasion"), capsys)
    assert all(f"Evidence for: {name}" in page for name in ("Carcinoma", "Grade: low", "Vascular invasion is seen."))
    assert re.search(r"Evidence for: Vascular invasion.*?no\. [789]:.*?no\. [789]:.*?no\. [789]:", page)
    assert "Vascular invasion is seen." in {one["properties"]["classification"]["name"] for one in regions}
    assert [one["caption"] == result["caption"] for one in result["n_best"]] == [True, False]


def test_a_slide_unlike_the_training_data_is_declined(run, tmp_path, capsys):
    result, page, regions = captioned(run, tmp_path, 4 * bag(np.random.default_rng(1), "Sarcoma"), capsys)
    assert result["assessable"] is False and result["status"] == "uncertain" and "Cannot assess" in result["caption"]
    assert result.pop("subtype") == "Sarcoma" and len(result.pop("probabilities")) == 3
    assert not regions and not result["top_patches"] and not result["statements"]
    assert "Cannot assess" in page and not re.search("arcoma|ymphoma|arcinoma", page + json.dumps(result))


def test_a_region_of_another_diagnosis_is_a_rival(run):
    features = bag(np.random.default_rng(1), "Carcinoma", count=400)
    features[20:24, :2] = (0, 9)
    result = plaincap.load(run / "model.pt").caption(features)
    (rival,) = result.rivals
    assert result.status == "uncertain" and {result.subtype, rival["finding"]} == {"Carcinoma", "Lymphoma"}
    assert rival["finding"] in result.runner_up


def test_a_small_focus_is_found_in_a_bag_of_any_size_with_or_without_subtypes(tmp_path):
    rng = np.random.default_rng(0)

    def focus(kind, count):
        features = bag(rng, count=count)
        features[-4:, 4 * kind : 4 * kind + 4] += 5 * (kind > 0)
        return features

    texts = ["Benign.", "A focus of carcinoma.", "A focus of lymphoma."]
    for i in range(90):
        np.save(tmp_path / f"s{i}.npy", focus(i % 3, 400))
    for columns in (("id", "text", "subtype"), ("id", "text")):
        table = [(f"s{i}", texts[i % 3], "ABC"[i % 3])[: len(columns)] for i in range(90)]
        write_table(tmp_path / "captions.csv", [columns, *table])
        model = plaincap.load(
            train(tmp_path, tmp_path.with_name(columns[-1]), "--epochs", 20, "--lr", 0.003) / "model.pt"
        )
        assert model.caption(focus(0, 400)).caption == "Benign."
        for count in (400, 5000):
            result = model.caption(focus(2, count))
            assert result.caption == texts[2] and result.patches_used == count
            assert {patch["patch"] for patch in result.top_patches[:4]} == set(range(count - 4, count))


# What is given


def test_what_is_given_narrows_the_diagnosis(told):
    model = plaincap.load(told / "model.pt")
    features = bag(np.random.default_rng(1), "Lymphoma")
    assert model.caption(features, given={"Organ": "node"}).probabilities["Lymphoma"] == 1
    assert model.caption(features, given={"organ": "Breast"}).probabilities["Lymphoma"] == 0
    for given, cause in (({}, "--given organ=VALUE"), ({"organ": "Lung"}, "knows Breast, Node"), ({"x": 1}, "'x'")):
        with pytest.raises(ValueError, match=cause):
            model.caption(features, given=given)


def test_a_table_gives_each_slide_its_value_and_a_changed_one_is_captioned_again(told, data, tmp_path):
    slides = [data / f"features/s00{i}.npy" for i in range(3)]

    def call(organs, *more):
        write_table(tmp_path / "cases.csv", [("slide", "Organ"), *((f"s00{i}", one) for i, one in enumerate(organs))])
        places = [
            "--checkpoint",
            told / "model.pt",
            "--cases",
            tmp_path / "cases.csv",
            "--output",
            tmp_path / "o.jsonl",
        ]
        code = caption.main([str(part) for part in (*slides, *places, *more)])
        results = sorted(lines((tmp_path / "o.jsonl").read_text()), key=lambda result: result["id"])
        return code, [result.get("subtype") or result["error"] for result in results]

    code, (first, second, third) = call(["Breast", "Node", ""])
    assert (code, first, second) == (1, "Carcinoma", "Lymphoma") and third.startswith("s002: the model must be told")
    assert call(["Node", "Node", "Breast"]) == (0, ["Lymphoma", "Lymphoma", "Sarcoma"])
    assert "given as 'Node' and 'Breast'" in call(["", "", "Breast"], "--given", "organ=Node")[1][2]


def test_a_given_field_is_never_guessed_and_a_test_slide_without_it_fails(data, rows, tmp_path):
    table = [[name, subtype, "train" if i < 300 else "test", organ if i < 419 else "", f"{text}\nOrgan: {organ}"]
             for i, (name, subtype, _, organ, _, text) in enumerate(rows)]  # fmt: skip
    out = train(*retold(data, tmp_path, table, ("id", "subtype", "split", "organ", "text")), "--given", "organ")
    assert not any("Organ" in entry["caption"] for entry in read(out, "predictions.json"))
    assert read(out, "scores.json")["unscored"] == ["s419"]


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--fields", "her2"], "no column 'her2'"),
        (["--fields", "er", "--given", "ER"], "both stated and given"),
        (["--fields", "er", "--text", "full"], "are for --preset whole"),
    ],
)
def test_columns_that_cannot_be_used_are_refused(more, cause, data, rows, tmp_path, capsys):
    assert train_sgmt.main(flags(data, tmp_path / "run", *more)) == 2
    assert cause in capsys.readouterr().err


def test_a_model_that_takes_nothing_given_says_so(run):
    with pytest.raises(ValueError, match="no use for given"):
        plaincap.load(run / "model.pt").caption(np.zeros((3, WIDTH)), given={"organ": "Node"})


# Tables that teach nothing, or something else than they seem to


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("columns", [COLUMNS, ("id", "unused", *COLUMNS[2:])])
def test_with_shuffled_labels_nothing_is_stated_and_nothing_is_ok(seed, columns, data, rows, tmp_path):
    order = np.random.default_rng(seed).permutation(240)
    table = [[rows[i][0], rows[j][1], rows[i][2], *rows[j][3:]] for i, j in enumerate(order)]
    out = train(*retold(data, tmp_path, table, columns), "--fields", "er", "--epochs", 2)
    assert all(entry["status"] == "uncertain" and not stated(entry) for entry in read(out, "predictions.json"))


def test_a_diagnosis_that_only_a_few_sites_give_away_is_not_proven(data, rows, tmp_path):
    table = [[row[0], row[1], f"{row[1]} centre {i % 2}", *row[3:]] for i, row in enumerate(rows[:120])]
    table = [row for row in table if row[1] != "Sarcoma"]
    assert all(entry["status"] != "ok" for entry in read(train(*retold(data, tmp_path, table)), "predictions.json"))


def test_one_hospitals_template_is_no_defining_wording(data, rows, tmp_path):
    table = []
    for name, subtype, site, *_ in rows[:120]:
        is_from_the_centre = subtype == "Sarcoma"
        text = WORDING[subtype] + " See the addendum." * is_from_the_centre
        table.append([name, subtype, "Centre" if is_from_the_centre else site, text, "train"])
    out = train(*retold(data, tmp_path, table, ("id", "subtype", "site", "text", "split")), "--epochs", 1)
    wordings = torch.load(out / "model.pt")["catalogue"]["wordings"]
    defining = [{text for text, *_ in wording["defining"]} for wording in wordings]
    assert defining == [{"Glands invade.", "Carcinoma."}, {"Lymphoma."}, {"Sarcoma."}]


def test_a_name_stands_in_only_where_the_texts_share_no_wording_and_state_it(data, rows, tmp_path, capsys):
    texts = {
        "Carcinoma": ["Solid carcinoma.", "Carcinoma, papillary.", "Carcinoma with necrosis."],
        "Lymphoma": ["Reactive node. No lymphoma.", "Granulomas, and no lymphoma.", "Normal node."],
        "Sarcoma": ["Nodular fasciitis."] * 3,
    }
    table = [[row[0], row[1], texts[row[1]][i // 3 % 3]] for i, row in enumerate(rows[:150])]
    out = train(*retold(data, tmp_path, table, ("id", "diagnosis", "text")))
    assert "the column 'diagnosis' is taken as the subtype" in capsys.readouterr().err
    said = {(entry["subtype"], entry["status"], entry["caption"]) for entry in read(out, "predictions.json")}
    assert {one for one in said if one[1] == "ok"} == {
        ("Carcinoma", "ok", "Carcinoma."),
        ("Sarcoma", "ok", "Nodular fasciitis."),
    }
    assert not any("ymphoma" in text for _, _, text in said)


def test_a_model_of_version_0_2_does_not_vouch_for_a_name_before_another_text():
    model = plaincap.load(FORMAT_2 / "runs/whole-finished/model.pt")
    slide = next((FORMAT_2 / "data/bags").rglob("*.npy"))
    model.checkpoint.rule = model.checkpoint.details = None
    before = model.caption(slide, cases="none")
    model.checkpoint.subtypes = ["Melanoma"] * len(model.checkpoint.subtypes)
    after = model.caption(slide, cases="none")
    assert after.caption == "Melanoma. " + before.caption.split(". ", 1)[1]
    assert "'Melanoma' stands before a text that does not state it" in after.warnings


@pytest.mark.parametrize(
    ("wording", "high", "low", "side"),
    [
        ("Kein Anhalt für Dysplasie bzw. Karzinom Typ {}.", " Grad = hoch", " Grad = niedrig", "; Seite = {}"),
        ("胃体部より2個採取された。{}型の腺癌。", "\n異型度：高", "\n異型度：低", "、部位：{}"),
    ],
)
def test_other_languages_and_separators_give_their_own_words(wording, high, low, side, data, rows, tmp_path):
    table = []
    for i, (name, subtype, *_) in enumerate(rows[:240]):
        is_high = np.load(data / f"features/{name}.npy")[:, SIGNS["high"]].mean() > 1
        table.append(
            [name, subtype, wording.format(len(subtype)) + (high if is_high else low) + side.format(i // 84 % 2)]
        )
    out = train(*retold(data, tmp_path, table, ("id", "subtype", "text")))
    result = plaincap.load(out / "model.pt").caption(bag(np.random.default_rng(1), "Sarcoma", "high"))
    defining = wording.format(7).removeprefix("胃体部より2個採取された。")  # which every diagnosis has
    assert (result.status, result.caption) == ("ok", f"{defining}\n{high.strip()}")


def test_without_subtypes_a_field_is_kept_off_the_slides_whose_reports_never_have_it(data, rows, tmp_path):
    table = []
    for name, subtype, _, _, er, _ in rows:
        table.append([name, WORDING[subtype] + f"\n - ER: {er}" * (subtype == "Carcinoma")])
    entries = read(train(*retold(data, tmp_path, table, ("id", "text"))), "predictions.json")
    assert {entry["caption"].split("\n")[0] for entry in entries if "er" in stated(entry)} == {WORDING["Carcinoma"]}
    assert np.mean([entry["status"] == "ok" for entry in entries]) > 0.7


def test_a_voting_model_that_guesses_a_side_is_not_ok(data, rows, tmp_path):
    small = ["--preset", "fast", "--width", 16, "--heads", 2, "--hidden", 32, "--votes", 1, "--epochs", 8, "--lr", 0.01]
    shares = []
    for kept in (1, 2):
        table = [[name, subtype, "\n".join(text.split("\n")[:kept])] for name, subtype, *_, text in rows]
        out = train(*retold(data, tmp_path / str(kept), table, ("id", "subtype", "text")), *small)
        assert read(out, "scores.json")["slides"]["diagnosis_accuracy"] > 0.9
        shares.append(read(out, "scores.json")["doubt"]["ok_share"])
    assert shares[0] > 0.7 and shares[1] < 0.1


# Resuming, ranks, folds and --init


def test_a_run_resumes_exactly_and_two_ranks_state_the_same(data, rows, tmp_path):
    steady = ["--schedule", "constant", "--lr", 0.03, "--given", "organ"]
    for out, epochs in (("resumed", 1), ("resumed", 2), ("straight", 2)):
        train(data, tmp_path / out, *steady, "--epochs", epochs)
    assert same(weights(tmp_path / "resumed/model.pt"), weights(tmp_path / "straight/model.pt"))

    launch("train_sgmt.py", *flags(data, tmp_path / "two", *steady, "--epochs", 2, "--batch", 8), ranks=2)
    pairs = zip(
        read(tmp_path / "two", "predictions.json"), read(tmp_path / "straight", "predictions.json"), strict=True
    )
    assert np.mean([two["caption"] == one["caption"] for two, one in pairs]) > 0.8


def test_a_changed_cell_or_line_break_is_other_data(data, rows, tmp_path):
    more = ["--fields", "er", "--epochs", 1]
    train(*retold(data, tmp_path, rows[:60]), *more)
    for column, cell in ((4, "unsure"), (5, rows[0][5].replace("\n", " "))):
        changed = [*rows[0][:column], cell, *rows[0][column + 1 :]]
        assert train_sgmt.main(flags(*retold(data, tmp_path, [changed, *rows[1:60]]), *more)) == 2


def test_folds_pool_their_statements_and_groups(data, rows, tmp_path, capsys):
    out = train(data, tmp_path / "run", "--folds", 2, "--group", "site", "--fields", "er", "--epochs", 1)
    capsys.readouterr()
    assert score.main([str(out / "predictions.json"), str(data), "--json", "--group", "site"]) == 0
    ours, theirs = json.loads(capsys.readouterr().out), read(out, "scores.json")
    assert ours["statements"] == theirs["statements"] and ours["by_group"] == theirs["by_group"]
    assert len(theirs["by_group"]) == 14 and theirs["statements"]["er"]["right"] > 0.9


def test_init_keeps_what_it_knew_and_adds_a_subtype(run, data, rows, tmp_path):
    table = []
    for name, subtype, *cells, text in rows:
        if subtype == "Sarcoma" and "high" in text:
            table.append([name, "High sarcoma", *cells, "Pleomorphic."])
        elif subtype != "Lymphoma" and "Grade:\n" not in text:
            table.append([name, subtype, *cells, text])
    out = train(*retold(data, tmp_path, table), "--init", run / "model.pt", "--epochs", 1, "--lr", 0.003)
    model, rng = plaincap.load(out / "model.pt"), np.random.default_rng(1)
    assert model.caption(bag(rng, "Sarcoma", "high")).caption.startswith("Pleomorphic.")
    assert model.caption(bag(rng, "Lymphoma")).subtype == "Lymphoma"
    assert "ER: +ve" in model.caption(bag(rng, "Carcinoma", "ER")).caption


def test_recalibrating_withdraws_a_statement_that_fails_at_the_new_hospital(run, data, rows, tmp_path):
    table = [[*row[:4], "+-"[i // 3 % 2] + "ve", row[5]] for i, row in enumerate(rows)]
    out = train(*retold(data, tmp_path, table), "--init", run / "model.pt", "--epochs", 0)
    assert torch.equal(weights(out / "model.pt")["weight"], weights(run / "model.pt")["weight"])
    by_field = read(out, "scores.json")["statements"]
    assert "er" not in by_field and by_field["grade"]["stated"] > 0.8


def test_slide_files_train_through_a_named_encoder_that_sees_each_patch_once(tmp_path):
    (tmp_path / "data").mkdir()
    for i in range(8):
        write_slide(tmp_path / f"data/s{i}.svs", texture((256, 256), seed=i))
    table = [(f"s{i}", "AB"[i % 2], f"Type {'AB'[i % 2]}.") for i in range(8)]
    write_table(tmp_path / "data/captions.csv", [("id", "subtype", "text"), *table])
    more = ["--weights", FORMAT_2 / "encoder", "--cache", tmp_path / "cache"]
    out = train(tmp_path / "data", tmp_path / "run", *more)
    train(tmp_path / "data", tmp_path / "tuned", *more, "--init", out / "model.pt")
    assert not any("backbone" in name for run in ("run", "tuned") for name in weights(tmp_path / run / "model.pt"))

    model, seen = plaincap.load(out / "model.pt"), []
    model.checkpoint.model.backbone.register_forward_hook(lambda module, images, features: seen.append(len(features)))
    results = {result.id: result for result in model.caption_all(tmp_path / "data")}
    assert sum(seen) == 8 * 64
    for reported in read(out, "predictions.json"):
        assert results[reported["image_id"]].probabilities == pytest.approx(reported["probabilities"], abs=2e-3)
