"""A release stays usable until its successor is complete, and a run can go back to it."""

import json

import pytest
from helpers import QUICK, assert_same, checkpoint, metrics, quick_run, stop_after, weights
from threaded_sites import NAMES

from fedmeadow import api
from fedmeadow.client import release
from fedmeadow.common.errors import InputError
from fedmeadow.server.store.run_folder import RunFolder

# The clients keep private state, and make personal models of it.
PERSONAL = {"method": "ditto", "rounds": 2, "data.limit": 150, "partition.clients": 2}
FACTORY = "helpers:mlp"


def resume(out, changes, **keywords):
    return api.run(None, changes, out=out, resume=True, engine="inline", **keywords)


def stop_extension(out, number):
    with pytest.raises(KeyboardInterrupt):
        resume(out, {"rounds": 20_000}, report=stop_after(number))


def stop_at_start(event):
    if event["event"] == "start":
        raise KeyboardInterrupt


def released_models(out):
    choices = {"global": None, "personal": "client-0"}
    return {
        f"{name}/{key}": array
        for name, client in choices.items()
        for key, array in api.load_model(out, client=client, factory=FACTORY).arrays().items()
    }


def contents(out):
    """Every file but the status, and the private state that later rounds have left."""
    files = [file for file in out.rglob("*") if file.is_file()]
    kept = [file for file in files if not file.name.startswith(("status", "state-"))]
    return {file.relative_to(out): file.read_bytes() for file in kept}


def fill_the_disk(*_arguments):
    raise OSError("No space left on device")


def test_a_stopped_extension_leaves_the_release_in_use(tmp_path):
    out = tmp_path / "run"
    quick_run(out, PERSONAL)
    before = released_models(out)
    model_file = (out / "model.safetensors").read_bytes()
    scores = api.evaluate(out, "digits", factory=FACTORY)
    stop_extension(out, 4)
    assert api.status(out)["state"] == "interrupted"
    assert_same(released_models(out), before)
    assert (out / "model.safetensors").read_bytes() == model_file
    assert api.evaluate(out, "digits", factory=FACTORY) == scores
    assert api.publish(out, tmp_path / "published")


def test_going_back_before_any_further_round_gives_the_released_files(tmp_path):
    summary = quick_run(tmp_path, PERSONAL | {"train.schedule": "cosine"})
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        resume(tmp_path, {"rounds": 20_000}, report=stop_at_start)
    assert resume(tmp_path, {"rounds": 2}) == summary
    assert contents(tmp_path) == before


@pytest.mark.parametrize("lengths", [[6], [5], [3], [2, 4]], ids=str)
@pytest.mark.sampled
def test_an_extension_is_shortened_to_the_run_of_that_length(lengths, tmp_path):
    out = tmp_path / "run"
    quick_run(out, PERSONAL)
    stop_extension(out, 5)
    for rounds in lengths:
        summary = resume(out, {"rounds": rounds})
        assert summary["rounds"] == len(metrics(out)) == rounds
    quick_run(tmp_path / "unbroken", PERSONAL | {"rounds": lengths[-1]})
    assert_same(released_models(out), released_models(tmp_path / "unbroken"))
    assert summary["caveats"] == []
    assert not (out / "earlier-release").exists()


def test_an_extension_measures_only_its_own_last_round(tmp_path):
    changes = {"method": "diagnostics", "data.limit": 200, "train.fraction": 0.5}
    quick_run(tmp_path / "run", changes | {"rounds": 1})
    extended = resume(tmp_path / "run", {"rounds": 2})
    unbroken = quick_run(tmp_path / "unbroken", changes | {"rounds": 2})
    assert extended["findings"] == unbroken["findings"]


def test_what_cannot_be_gone_back_to_is_refused_and_changes_nothing(tmp_path):
    quick_run(tmp_path, PERSONAL)
    stop_extension(tmp_path, 4)
    before = contents(tmp_path)
    with pytest.raises(InputError, match="no fewer than 2"):
        resume(tmp_path, {"rounds": 1})
    with pytest.raises(InputError, match="seed was 0"):
        resume(tmp_path, {"rounds": 2, "seed": 1})
    assert contents(tmp_path) == before


def test_the_default_number_of_rounds_drops_none(tmp_path):
    settings = {key: value for key, value in (QUICK | PERSONAL).items() if key != "rounds"}
    settings |= {"method": "fedavg", "evaluate.every": 0}
    file = tmp_path / "empty.toml"
    file.touch()
    out = tmp_path / "run"
    released = api.run(file, settings, out=out, engine="inline")["rounds"]
    stop_extension(out, released + 1)
    with pytest.raises(InputError, match="rounds was 20000"):
        api.run(file, settings, out=out, resume=True, engine="inline")
    assert checkpoint(out).round == released + 1


def test_a_crash_in_the_middle_of_a_release_leaves_the_earlier_one_whole(tmp_path, monkeypatch):
    summary = quick_run(tmp_path, PERSONAL)
    before = released_models(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "write_details", fill_the_disk)  # after the models
        with pytest.raises(OSError, match="No space"):
            resume(tmp_path, {"rounds": 3})
    assert_same(released_models(tmp_path), before)
    assert resume(tmp_path, {"rounds": 2}) == summary
    assert_same(released_models(tmp_path), before)


def test_another_finish_keeps_the_personal_models_until_it_is_complete(tmp_path):
    quick_run(tmp_path, PERSONAL | {"method": "prior"})
    file = tmp_path / "clients" / "client-0" / "personal.safetensors"
    before = file.read_bytes()
    model = api.load_model(tmp_path, factory=FACTORY).arrays()
    (tmp_path / "summary.json").unlink()
    with pytest.raises(KeyboardInterrupt):
        resume(tmp_path, {"method": "fedavg+lda"}, report=stop_at_start)
    assert file.read_bytes() == before
    assert_same(api.load_model(tmp_path, factory=FACTORY).arrays(), model)
    assert resume(tmp_path, {})["method"] == "fedavg+lda"
    assert not file.exists()


def test_going_back_asks_nothing_of_real_sites_and_they_can_then_go_on(sites, tmp_path):
    changes = {"method": "ditto", "rounds": 1, "faults.grace": 60}
    sites.join(*NAMES, stay=True)
    summary = sites.serve(changes)
    with pytest.raises(KeyboardInterrupt):
        sites.serve(changes | {"rounds": 20_000}, on=stop_after(3), resume=True)
    journals = list(sites.root.glob("state/*/*/sent.jsonl"))
    sent = [file.read_bytes() for file in journals]
    assert sites.serve(changes, resume=True) == summary
    assert [file.read_bytes() for file in journals] == sent
    assert sites.serve(changes | {"rounds": 2}, resume=True)["caveats"] == []
    quick_run(tmp_path / "unbroken", changes | {"rounds": 2, "partition.clients": 3})
    assert_same(weights(sites.out), weights(tmp_path / "unbroken"))


@pytest.mark.exhaustive
def test_a_site_that_cannot_store_a_release_keeps_the_earlier_one_whole(sites, monkeypatch):
    def fill_at_the_last_model(path, *arguments, save=release.save_model):
        if "client-2" in path.parts and "personal" in path.name:
            fill_the_disk()
        save(path, *arguments)

    changes = {"method": "fedavg", "rounds": 1, "faults.grace": 60}
    sites.join(*NAMES, stay=True)
    sites.serve(changes)
    [folder] = sites.root.glob("state/client-2/run-*")
    names = ("model.safetensors", "personal.safetensors", "test-scores.json")
    before = [(folder / name).read_bytes() for name in names]
    monkeypatch.setattr(release, "save_model", fill_at_the_last_model)
    summary = sites.serve(changes | {"rounds": 2}, resume=True)
    assert list(summary["undelivered"]) == ["client-2"]
    assert [(folder / name).read_bytes() for name in names] == before


@pytest.mark.exhaustive
def test_sites_that_got_a_crashed_release_get_the_earlier_one_again(sites, monkeypatch):
    changes = {"method": "ditto", "rounds": 1, "faults.grace": 60}
    sites.join(*NAMES, stay=True)
    sites.serve(changes)
    models = [*sites.root.rglob("model.safetensors"), *sites.root.rglob("personal.safetensors")]
    before = [file.read_bytes() for file in models]
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "write_details", fill_the_disk)
        with pytest.raises(OSError, match="No space"):
            sites.serve(changes | {"rounds": 3}, resume=True)
    assert json.loads((sites.out / "summary.json").read_text())["status"] == "failed"
    assert sites.serve(changes, resume=True)["rounds"] == 1
    assert [file.read_bytes() for file in models] == before
