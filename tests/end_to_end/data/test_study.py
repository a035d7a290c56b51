"""A rare finding, from its run to its external test and its paper."""

import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from helpers import QUICK, quick_run, write_class_folders
from PIL import Image
from rare_data import SITES, read_rows, study, write_rare_finding
from safetensors import safe_open
from sklearn import metrics
from typer.testing import CliRunner

from fedmeadow import api
from fedmeadow.analysis.table_files import as_csv, as_latex, as_markdown
from fedmeadow.cli.main import app
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.heads import FrameHead
from fedmeadow.common.storage import read_header
from fedmeadow.common.tasks.figures import Figure, Table
from fedmeadow.common.tasks.scoring import Score

OURS = {"factory": "helpers:mlp"}
CHOICES = {"evaluate.calibrate": True, "evaluate.sensitivity": 0.9, "evaluate.alone": True}
CHOICES |= {"evaluate.positive": "cancer"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    write_rare_finding(root / "new", 400, seed=1)
    settings = study(write_rare_finding(root / "data", 720))
    quick_run(root / "run", settings | CHOICES | {"method": "lda"})
    return root


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def command(*words):
    return CliRunner().invoke(app, [*map(str, words), "--factory", "helpers:mlp"])


def answers(run, files):
    rows = api.predict(api.load_model(run, **OURS), files, probabilities=True)
    return np.array([r["p_cancer"] for r in rows]), np.array([r["label"] == "cancer" for r in rows])


def recorded(root, split, sites=SITES):
    records = (read_rows(root / "run" / "clients" / site / "split.csv") for site in sites)
    rows = [row for record in records for row in record if row["split"] == split]
    files = [row["example"].partition(" (")[0] for row in rows]
    return files, np.array([row["label"] == "cancer" for row in rows])


def test_a_runs_scores_are_those_of_its_model_on_the_examples_that_the_sites_record(root):
    summary = summary_of(root / "run")
    for scores, sites in [(summary, SITES), *((c, [c["name"]]) for c in summary["clients"])]:
        files, ill = recorded(root, "test", sites)
        chances, said = answers(root / "run", files)
        assert scores["auroc"] == pytest.approx(metrics.roc_auc_score(ill, chances), abs=0.003)
        precision = metrics.average_precision_score(ill, chances)
        assert scores["auprc"] == pytest.approx(precision, abs=0.01)
        assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(ill, said))
        assert scores["sensitivity"] == pytest.approx(metrics.recall_score(ill, said))
        assert scores["tested"] == 2 * scores["tested_groups"] == len(files)
    assert (summary["score"], summary["positive"]) == ("balanced_accuracy", "cancer")
    assert summary["baseline"]["accuracy"] == pytest.approx(7 / 8, abs=0.01)


def test_the_threshold_just_reaches_its_sensitivity_on_the_validation_examples(root):
    files, ill = recorded(root, "validation")
    chances, said = answers(root / "run", files)
    assert 0.9 <= said[ill].mean() < 0.9 + 1 / ill.sum()
    assert np.array_equal(said, chances >= summary_of(root / "run")["threshold"])
    assert read_header(root / "run" / "model.safetensors")["format"] == 4


def test_calibration_brings_the_mean_probability_on_new_data_to_the_true_rate(root, tmp_path):
    quick_run(tmp_path, study(root / "data" / "rows.csv") | {"method": "lda"})
    before, after = (answers(run, root / "new")[0].mean() for run in (tmp_path, root / "run"))
    assert [before, after] == pytest.approx([1 / 8, 1 / 8], abs=0.02)


def test_onnx_has_the_calibration_and_the_threshold(root, tmp_path):
    import onnxruntime

    api.export(api.load_model(root / "run", **OURS), tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    files = sorted((root / "new").glob("*.png"))[:100]
    pixels = np.stack([np.asarray(Image.open(file))[..., None] for file in files])
    _, chances, labels = session.run(None, {"images": pixels})
    ours, said = answers(root / "run", files)
    np.testing.assert_allclose(chances[:, 0], ours, atol=1e-5)
    assert np.array_equal(labels == 0, said)
    assert not np.array_equal(labels, chances.argmax(1))
    stored = session.get_modelmeta().custom_metadata_map
    assert float(stored["threshold"]) == summary_of(root / "run")["threshold"]


def test_a_state_dict_names_the_threshold_and_is_refused_if_it_would_answer_otherwise(
    root, tmp_path, caplog
):
    api.export(model := api.load_model(root / "run", **OURS), tmp_path / "a.safetensors")
    with safe_open(tmp_path / "a.safetensors", "np") as file:
        stored = [json.loads(file.metadata()[key]) for key in ("positive", "threshold")]
    assert stored == ["cancer", summary_of(root / "run")["threshold"]]
    assert "has a threshold" in caplog.text
    model.head, model.decision = FrameHead(2, 24, projected=True), model.decision.for_another_head()
    with pytest.raises(InputError, match="would give other answers"):
        api.export(model, tmp_path / "b.safetensors")
    model.offset = torch.tensor([0, -torch.inf])  # a mask changes no order
    api.export(model, tmp_path / "b.safetensors")


def test_evaluate_agrees_with_the_probabilities_that_predict_prints(root, tmp_path):
    source, page = root / "new" / "rows.csv", tmp_path / "page.html"
    result = json.loads(
        command("evaluate", root / "run", source, "--json", "--report", page).stdout
    )
    printed = command("predict", root / "run", root / "new", "--probabilities").stdout
    rows = list(csv.DictReader(printed.splitlines()))
    ill = [int(Path(row["path"]).stem[:-1]) % 8 == 0 for row in rows]
    area = metrics.roc_auc_score(ill, [float(row["p_cancer"]) for row in rows])
    assert result["auroc"] == pytest.approx(area, abs=0.003)
    assert result["intervals"].keys() == summary_of(root / "run")["intervals"].keys()
    assert ([site["name"] for site in result["sites"]], result["caveats"]) == (list(SITES), [])
    assert "Reliability" in page.read_text()
    assert f"{result['auroc']:.3f} [" in command("evaluate", root / "run", source).stdout


def test_evaluate_knows_the_training_data_and_matches_classes_by_name(root, tmp_path):
    seen = api.evaluate(root / "run", root / "data" / "rows.csv", **OURS)
    assert "trained on" in seen["caveats"][0]
    moles = api.evaluate(root / "run", write_class_folders(tmp_path / "a", {"Mole": 9}), **OURS)
    assert [one["tested"] for one in moles["classes"]] == [0, 9]
    assert (moles["auroc"], moles["undefined"]["auroc"]) == (None, "no example is of cancer")
    with pytest.raises(InputError, match=r"'moles', which the model does not know.*'mole'"):
        api.evaluate(root / "run", write_class_folders(tmp_path / "b", {"moles": 2}), **OURS)
    with pytest.raises(InputError, match=r"does not read 'data\.limit'"):
        api.evaluate(root / "run", tmp_path / "a", {"data.limit": 3}, **OURS)
    with pytest.raises(InputError, match=r"'data\.window' cannot be set here"):
        api.evaluate(root / "run", tmp_path / "a", {"data.window": "image"}, **OURS)


def test_evaluate_asks_when_the_run_gave_a_name_another_meaning(tmp_path):
    swapped = {"data.rename": {"0": "1", "1": "0"}}
    source = write_class_folders(tmp_path / "data", {"0": 10, "1": 10})
    short = {"data.source": source, "method": "lda", "rounds": 0, "partition.clients": 1}
    quick_run(tmp_path / "run", short | swapped)
    with pytest.raises(InputError, match="renamed 0 to 1, 1 to 0"):
        api.evaluate(tmp_path / "run", source, **OURS)
    plain, renamed = (
        api.evaluate(tmp_path / "run", source, keys, **OURS)
        for keys in ({"data.rename": {}}, swapped)
    )
    assert (plain["accuracy"], renamed["accuracy"]) == (0, 1)


def test_a_runs_own_test_split_is_no_external_test(tmp_path):
    for split in ("train", "test"):
        write_class_folders(tmp_path / "data" / split, {"a": 6, "b": 6}, size=8 + len(split))
    settings = {"data.source": str(tmp_path / "data"), "rounds": 1, "partition.clients": 1}
    quick_run(tmp_path / "run", settings)
    result = api.evaluate(tmp_path / "run", tmp_path / "data", split="test", **OURS)
    assert "no external test" in result["caveats"][0]


def test_evaluate_says_when_the_data_never_has_a_finding(tmp_path):
    source = write_class_folders(tmp_path / "data", {"a": 8, "b": 8, "a|b": 8})
    quick_run(tmp_path / "run", {"data.source": source, "rounds": 1, "partition.clients": 1})
    outside = write_class_folders(tmp_path / "outside", {"a": 3, "No Finding": 3}, size=9)
    assert "No example has b." in api.evaluate(tmp_path / "run", outside, **OURS)["caveats"][0]


def test_evaluate_takes_a_source_that_holds_only_tests(root, tmp_path):
    source = write_rare_finding(tmp_path / "tests", 16, seed=2, split="test")
    assert api.evaluate(root / "run", source, **OURS)["tested"] == 32
    with pytest.raises(InputError, match="holds no training examples"):
        quick_run(tmp_path / "run", {"data.source": source})


def test_each_site_is_compared_with_training_alone(root):
    for site in summary_of(root / "run")["clients"]:
        assert site["gain"]["auroc"] == pytest.approx(site["auroc"] - site["alone"]["auroc"])
        assert site["alone"]["auroc"] > 0.5
    assert "Is it worth joining?" in (root / "run" / "report.html").read_text()


def test_a_site_that_is_left_out_trains_nothing_and_is_tested_whole(root, tmp_path):
    settings = QUICK | study(root / "new" / "rows.csv") | {"method": "lda"}
    results = api.leave_out(None, settings, out=tmp_path, engine="inline")
    assert [one["name"] for one in results] == list(SITES)
    assert sum(one["tested"] for one in results) == 800
    assert not any(one["caveats"] for one in results)
    trained = summary_of(tmp_path / "without-north")["clients"]
    assert [client["name"] for client in trained] == ["east", "west"]
    assert float(read_rows(tmp_path / "leave-out.csv")[1]["AUROC"]) == results[1]["auroc"]
    with pytest.raises(InputError, match="Did you mean 'north'"):
        quick_run(tmp_path / "typo", settings | {"partition.leave-out": "nort"})


def test_publishing_writes_a_card_tables_and_figures(root, tmp_path):
    result = api.evaluate(root / "run", root / "new" / "rows.csv", **OURS)
    (external := tmp_path / "outside.json").write_text(json.dumps(result))
    files = api.publish(root / "run", tmp_path / "paper", external=[external])
    card = (tmp_path / "paper" / "model-card.md").read_text()
    for words in ("External test: outside", result["model_sha256"], "north", "## Limits"):
        assert words in card
    assert str(root) not in card
    figures = {f.stem: ElementTree.parse(f).getroot() for f in files if f.suffix == ".svg"}
    assert "cancer" in "".join(figures["roc"].itertext())
    row = read_rows(tmp_path / "paper" / "tables" / "sites.csv")[0]
    assert (
        float(row["AUROC, low"]) == summary_of(root / "run")["clients"][0]["intervals"]["auroc"][0]
    )

    hidden = api.publish(root / "run", tmp_path / "blind", external=[external], anonymous=True)
    assert not any(site in file.read_text() for file in hidden for site in ("north", "west"))
    external.write_text(json.dumps(result | {"model_sha256": "0"}))
    with pytest.raises(InputError, match="another model"):
        api.publish(root / "run", tmp_path / "other", external=[external])


def test_a_card_has_each_external_test_and_true_counts_whatever_the_names(root, tmp_path):
    source = write_rare_finding(tmp_path / "few", 24, seed=2)
    text = source.read_text()
    for name, number in zip(SITES, ("1", "10", "south"), strict=True):
        text = text.replace(name, number)
    source.write_text(text)
    result, files = api.evaluate(root / "run", source, **OURS), []
    for folder in (tmp_path / "a", tmp_path / "b"):
        folder.mkdir()
        files.append(folder / "scores.json")
        files[-1].write_text(json.dumps(result))
    for anonymous, last in ((False, "south"), (True, "site 5")):
        to = tmp_path / f"paper-{anonymous}"
        card = api.publish(root / "run", to, external=files, anonymous=anonymous)[0].read_text()
        assert card.count("## External test") == 2
        assert "fewer than 10 independent" in card
        assert f"rough: 1 (1), 10 (1), {last} (1)." in card


def test_names_stay_text_in_a_papers_tables():
    figure = Figure(Score("auroc", "AUROC", is_share=False), 0.5)
    table = Table("T", ["Site", "AUROC"], [["=a|<b>\n\\input{x}_%", figure], ["[1]*", figure]])
    assert "\n{[}1{]}{*} & 0.500" in as_latex(table)
    assert r"| =a\|\<b\>\\n\\input{x}\_% | 0.500 |" in as_markdown(table)
    assert r"\textbackslash{}input\{x\}\_\% & 0.500" in as_latex(table)
    assert as_csv(table).splitlines()[1].startswith("\"'=a|")
