"""No model hides a class, and scores that stand side by side are of one kind."""

import numpy as np
import pytest
import torch
from helpers import quick_run, write_class_folders
from row_files import run, write_csv
from scipy.special import expit
from threaded_sites import NAMES

from fedmeadow import api
from fedmeadow.analysis.model_scores import gains
from fedmeadow.cli.results import format_summary
from fedmeadow.common.models.model_file import save_model
from fedmeadow.common.tasks.classification.lead import below_chance
from fedmeadow.common.tasks.summary import Summary

UNLIKE = {"data.columns": [{"name": "a", "differs": True}]}


def hospitals(file, sites, reversed_at=""):
    """`sites` gives each one's rows, and the mean of the column that raises the risk."""
    rng = np.random.default_rng(0)
    rows = []
    for site, (count, severity) in sites.items():
        for first, second in rng.normal([severity, 0], 1, (count, 2)):
            is_ill = rng.random() < expit(1.5 * first - second)
            label = int(is_ill != (site == reversed_at))
            rows.append({"a": f"{first:.3f}", "b": f"{second:.3f}", "label": label, "site": site})
    return write_csv(file, rows)


def test_a_site_that_lacks_a_class_still_predicts_it_from_its_folder(sites, tmp_path):
    for name in NAMES:
        counts = {"mole": 30, "wart": 30} | ({} if name == "client-1" else {"zoster": 30})
        sites.data[name] = write_class_folders(tmp_path / name, counts)
    sites.join(*NAMES)
    sites.serve({"method": "lda", "rounds": 0})
    [folder] = (sites.root / "state" / "client-1").glob("run-*")
    cases = [sites.data["client-0"] / "zoster"]
    for path in (folder, folder / "personal.safetensors"):
        model = api.load_model(path, factory="helpers:mlp")
        found = [row["label"] for row in api.predict(model, cases)]
        assert found == ["zoster"] * 30


def test_a_folder_means_its_personal_model_only_if_that_is_more_than_a_mask(tmp_path):
    quick_run(tmp_path, {"rounds": 0, "method": "lda"})
    model = api.load_model(tmp_path, factory="helpers:mlp")
    model.mask(torch.arange(10) > 0)
    save_model(tmp_path / "personal.safetensors", model.spec, model.arrays())
    assert api.load_model(tmp_path, factory="helpers:mlp").offset is None
    model.shift(torch.arange(10.0))
    save_model(tmp_path / "personal.safetensors", model.spec, model.arrays())
    assert api.load_model(tmp_path, factory="helpers:mlp").offset[1] == 1


def test_without_a_personal_method_the_personal_scores_are_the_global_ones(tmp_path):
    source = hospitals(tmp_path / "rows.csv", {"large": (600, 0), "ill": (60, 6), "well": (90, -1)})
    summary = run(source, tmp_path / "run", {"rounds": 2} | UNLIKE)
    assert summary["personal_accuracy"] == summary["accuracy"] != summary["fairness"]["mean"]
    for key in ("balanced_accuracy", "auroc", "auprc", "ece", "brier"):
        assert summary["personal"][key] == pytest.approx(summary[key], abs=0.003)


def test_dealt_clients_personal_mean_stands_beside_the_global_mean(tmp_path):
    summary = quick_run(tmp_path, {"rounds": 1, "method": "fedavg", "personal.mask": True})
    lines = [" ".join(line.split()) for line in format_summary(summary).splitlines()]
    mean = np.mean([client["accuracy"] for client in summary["clients"]])
    place = lines.index(f"accuracy, mean over clients {100 * mean:.2f} %")
    assert lines[place + 1].startswith("personal accuracy, mean over clients")


ALONE = {"model.name": "linear", "rounds": 3, "evaluate.alone": True, "evaluate.every": 0}


def test_an_unbalanced_joint_model_does_not_lose_to_a_rebalanced_lone_one(tmp_path):
    source = hospitals(tmp_path / "rows.csv", {"large": (2500, 1.5), "small": (400, 1.5)})
    summary = run(source, tmp_path / "run", ALONE | {"method": "fedavg"})
    assert summary["score"] == "balanced_accuracy"
    assert abs(summary["clients"][0]["gain"]["balanced_accuracy"]) < 0.04
    assert not any("loss at" in text for text in gains(Summary(**summary)))


def test_a_lone_model_that_is_judged_on_accuracy_is_not_rebalanced(tmp_path):
    source = hospitals(tmp_path / "rows.csv", {"ill": (1500, 1.7), "well": (1500, -1.7)})
    summary = run(source, tmp_path / "run", ALONE)
    assert summary["score"] == "accuracy"
    assert all(abs(site["gain"]["accuracy"]) < 0.03 for site in summary["clients"])


def test_a_site_with_reversed_labels_is_named_first(tmp_path):
    sites = dict.fromkeys(("bern", "oslo", "rome", "york"), (400, 0))
    source = hospitals(tmp_path / "rows.csv", sites, reversed_at="rome")
    summary = run(source, tmp_path / "run", {"rounds": 2})
    assert summary["caveats"][0].startswith("The model is clearly worse than chance at rome (AUROC")
    assert format_summary(summary).startswith("Caveat: The model is clearly worse")
    assert "at rome (" in api.evaluate(tmp_path / "run", source)["caveats"][0]

    sound = hospitals(tmp_path / "sound.csv", sites)
    assert not any("chance" in text for text in api.evaluate(tmp_path / "run", sound)["caveats"])


def test_classes_that_changed_places_and_one_reversed_finding_are_below_chance_too():
    def scores(auroc, balanced, classes):
        intervals = {"auroc": auroc, "balanced_accuracy": balanced}
        values = {key: np.mean(interval) for key, interval in intervals.items()}
        return {"name": "rome", "intervals": intervals, "classes": classes, **values}

    moved = scores([0.4, 0.55], [0.0, 0.06], [{}] * 10)
    assert "rome (balanced accuracy 3.0 %)" in next(below_chance({}, [moved], False))
    assert not list(below_chance({}, [scores([0.4, 0.55], [0.05, 0.15], [{}] * 10)], False))
    finding = scores([0.1, 0.3], [0, 1], []) | {"name": "effusion"}
    site = scores([0.6, 0.7], [0.5, 0.7], [finding])
    assert "AUROC 0.20 for effusion" in next(below_chance({}, [site], True))
