"""A site or a worker is lost at each phase of a run. No model or score shrinks in silence."""

import json
import random
import re
import shutil
from itertools import count

import pytest
from helpers import QUICK, as_flags, assert_same, interrupted, metrics, quick_run, weights
from safetensors.numpy import load_file
from tampering import kill_worker, skew_sites, skewed_simulation, tamper
from threaded_sites import NAMES, Crash, running_sites
from typer.testing import CliRunner

from fedmeadow import api
from fedmeadow.cli.main import app
from fedmeadow.common.errors import InputError, RunError
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.packing import pack
from fedmeadow.server.grids.inline import InlineGrid

# A closed-form start, rounds with their evaluation, two finishes that ask, and personal models.
PHASES = {
    "method": "heterofl+ccvr+prior",
    "model.name": "convnet",
    "model.head": "lda",
    "ccvr.covariance": "diagonal",
    "rounds": 2,
}
SITE_PHASES = {"method": "fedavg+ccvr+prior", "model.head": "lda", "rounds": 2, "faults.grace": 0.2}
# What a real site is sent in such a run: the start, the rounds, the finish and the first question
# of the final score. Its last question and the release are counted from the end.
SECURE_SUM = (wire.KEYS, wire.KEYS, wire.ASK, wire.KEYS)
SITE_MESSAGES = [
    *(wire.DESCRIBE, *SECURE_SUM, *SECURE_SUM),
    *("train", "train", "evaluate"),
    *(wire.ASK, *SECURE_SUM, *SECURE_SUM, "evaluate", "evaluate"),
]
# A site is lost at one step of the start's sums, and at each step of one of the finish's.
PLACES = [0, 7, *range(9, 13), *range(17, len(SITE_MESSAGES)), -2, -1]


def models(folder):
    files = [folder / "model.safetensors", *folder.glob("clients/*/personal.safetensors")]
    return {f"{f.relative_to(folder)} {k}": a for f in files for k, a in load_file(f).items()}


def first_words(folder):
    page = (folder / "report.html").read_text()
    return re.search(r'class="conclusion[^>]*>\s*<p>(.*?)</p>', page, re.S)[1]


@pytest.mark.exhaustive
def test_a_worker_that_dies_at_any_message_costs_nothing(tmp_path):
    changes = PHASES | skewed_simulation(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        kinds = kill_worker(patch)
        unbroken = quick_run(tmp_path / "unbroken", changes)
    assert set(kinds) == {wire.DESCRIBE, wire.ASK, "train", "evaluate", wire.RELEASE}
    for number in range(len(kinds)):
        with pytest.MonkeyPatch.context() as patch:
            kill_worker(patch, number)
            with pytest.raises(RunError, match="worker died"):
                quick_run(out := tmp_path / str(number), changes)
        assert not (out / "model.safetensors").exists()
        assert quick_run(out, changes, resume=True) == unbroken
        assert_same(models(out), models(tmp_path / "unbroken"))


def test_a_simulated_message_outlives_any_round(tmp_path, monkeypatch):
    push, lives = InlineGrid.push_messages, []

    def spy(grid, messages):
        lives.extend(m.metadata.ttl for m in messages if m.metadata.message_type == "train")
        return push(grid, messages)

    monkeypatch.setattr(InlineGrid, "push_messages", spy)
    quick_run(tmp_path, {"rounds": 1})
    assert min(lives) > 30 * 86400  # the longest faults.deadline


def dies_at(number, seen=None):
    numbers = count()

    def hear(kind):
        if seen is not None:
            seen.append(kind)
        if next(numbers) == number:
            raise Crash

    return hear


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    with running_sites(tmp_path_factory.mktemp("unbroken")) as sites:
        skew_sites(sites).join(*NAMES[:2])
        sites.join(NAMES[2], hear=dies_at(None, kinds := []))
        summary = sites.serve(SITE_PHASES)
    assert kinds[: len(SITE_MESSAGES)] == SITE_MESSAGES
    assert kinds[-2:] == ["evaluate", wire.RELEASE]
    return summary, weights(sites.out), kinds


def lose_a_site(sites, number, returns):
    victim = random.Random(number).choice(["client-0", "client-2"])  # each has classes of its own
    skew_sites(sites).join(*(name for name in NAMES if name != victim))
    sites.join(victim, hear=dies_at(number), returns=returns)
    return victim


@pytest.mark.parametrize("number", PLACES)
@pytest.mark.sampled
def test_a_site_that_returns_at_any_phase_costs_nothing(sites, unbroken, number):
    lose_a_site(sites, number % len(unbroken[2]), returns=True)
    assert sites.serve(SITE_PHASES | {"faults.grace": 60})["stages"] == unbroken[0]["stages"]
    assert_same(weights(sites.out), unbroken[1])


@pytest.mark.parametrize("number", PLACES)
@pytest.mark.sampled
def test_a_site_that_stays_away_is_named_first_and_the_run_resumes(sites, unbroken, number):
    victim, kind = lose_a_site(sites, number % len(unbroken[2]), returns=False), unbroken[2][number]
    if kind == wire.RELEASE:
        summary = sites.serve(SITE_PHASES)
        assert victim in summary["notes"][0]
        assert victim in first_words(sites.out)
    else:
        with pytest.raises(RunError, match="Only 2 of 3" if kind == wire.DESCRIBE else victim):
            sites.serve(SITE_PHASES | ({"faults.wait": 3} if kind == wire.DESCRIBE else {}))
        assert not (sites.out / "model.safetensors").exists()

    sites.join(victim)
    summary = sites.serve(SITE_PHASES | {"faults.grace": 60}, resume=True)
    assert list((sites.root / "state" / victim).glob("*/personal.safetensors"))
    if kind == "train":  # the rounds went on without it
        assert victim in summary["caveats"][0]
        assert victim in first_words(sites.out)
    else:
        assert_same(weights(sites.out), unbroken[1])
        assert summary["caveats"] == []
        for key in ("stages", "clients", "fairness", "classes"):
            assert summary[key] == unbroken[0][key]


def fail_from(monkeypatch, kind, client="client-2"):
    failed = []

    def edit(current, _request, _reply):
        failed.extend([current] if current == kind else [])
        return "it is gone" if failed else None

    tamper(monkeypatch, edit, client)


def test_a_user_may_go_on_without_a_site_and_is_told_first(tmp_path, monkeypatch):
    changes = skewed_simulation(tmp_path) | {"method": "fedavg+lda"}
    fail_from(monkeypatch, wire.ASK)
    with pytest.raises(RunError, match=r"Without client-2, .* would lose the classes 7, 8, 9"):
        quick_run(out := tmp_path / "run", changes)
    words = ["run", "--engine", "inline", "--out", str(out), "--resume"]
    result = CliRunner().invoke(app, [*words, "--set", "faults.allow-missing=true"])
    summary = json.loads((out / "summary.json").read_text())
    for text in (result.stdout.splitlines()[0], summary["notes"][0], first_words(out)):
        assert re.search("client-2.*7, 8, 9", text)
    assert summary["unscored"] == ["client-2"]
    # The stage before the finish had all three, and is counted again without the third.
    details = json.loads((out / "details.json").read_text())["clients"][:2]
    right = sum(client["tested"] * client["stages"]["trained"] for client in details)
    assert summary["stages"]["trained"] == pytest.approx(right / sum(c["tested"] for c in details))
    assert all(one["samples"] for one in summary["classes"])


@pytest.mark.parametrize("kind", ["evaluate", wire.ASK, wire.RELEASE])
def test_the_quorum_holds_for_every_exchange(tmp_path, monkeypatch, kind):
    tamper(monkeypatch, lambda current, *_: "it is gone" if current == kind else None)
    changes = {"method": "fedavg+lda", "partition.scheme": "iid", "faults.quorum": 1.0}
    with pytest.raises(RunError, match=r"3 of 4 replies .* client-2"):
        quick_run(tmp_path, changes)


def test_scores_over_other_sites_are_no_part_of_the_curve(tmp_path, monkeypatch):
    def edit(kind, request, _reply):
        return (
            "no time" if (kind, request[wire.CONFIG].get(wire.ROUND)) == ("evaluate", 2) else None
        )

    tamper(monkeypatch, edit)
    quick_run(out := tmp_path / "run", skewed_simulation(tmp_path))
    assert ["accuracy" in line for line in metrics(out)] == [True, False, True]
    assert metrics(out)[1]["unscored"] == ["client-2"]
    assert "test, without client-2" in (out / "report.html").read_text()


def test_a_site_that_never_trained_is_named_first_and_is_in_every_score(sites):
    def out_of_memory(_number, reply):
        reply.content = pack({"client-2": "CUDA out of memory"})

    skew_sites(sites).join(*NAMES[:2])
    sites.join("client-2", meddle=out_of_memory)
    summary = sites.serve({"method": "fedavg", "rounds": 4, "train.epochs": 10})
    for text in (summary["notes"][0], first_words(sites.out)):
        assert re.match("client-2 never trained.*out of memory.*7, 8, 9", text)
    assert all(line["accuracy"] < 0.85 for line in metrics(sites.out))


def test_notes_survive_a_resume(tmp_path):
    changes = {"method": "fedavg", "model.head": "lda", "partition.scheme": "iid"}
    with pytest.MonkeyPatch.context() as patch:
        tamper(patch, lambda kind, *_: "it is busy" if kind == wire.ASK else None)
        interrupted(tmp_path, changes, 1)
    assert "3 of 4 clients answered lda" in quick_run(tmp_path, changes, resume=True)["notes"][0]


STATEFUL = {"method": "scaffold+prior"}


@pytest.mark.parametrize("fault", ["deleted", "another's", "another run's"])
def test_a_lost_private_state_is_refused_by_name(tmp_path, fault):
    run = interrupted(tmp_path / "run", STATEFUL, 2)
    (file := run / "clients/client-1/state-2.safetensors").unlink()
    if fault == "another's":
        shutil.copy(run / "clients/client-0/state-2.safetensors", file)
    if fault == "another run's":
        other = interrupted(tmp_path / "other", STATEFUL | {"seed": 1}, 2)
        shutil.copy(other / file.relative_to(run), file)
    with pytest.raises(InputError, match=r"client-1.state-2\.safetensors"):
        quick_run(run, STATEFUL, resume=True)
    summary = quick_run(run, STATEFUL | {"faults.allow-missing": True}, resume=True)
    assert "client-1" in summary["notes"][0]


@pytest.mark.parametrize("file", ["state-2", "personal"])
def test_a_full_disk_fails_the_run_and_it_resumes(tmp_path, file):
    quick_run(tmp_path / "unbroken", STATEFUL)
    with pytest.MonkeyPatch.context() as patch:
        write = type(tmp_path).write_bytes

        def write_bytes(path, content):
            if path.parent.name == "client-2" and file in path.name:
                raise OSError(28, "No space left on device")
            return write(path, content)

        patch.setattr(type(tmp_path), "write_bytes", write_bytes)
        with pytest.raises(RunError, match=r"client-2.*No space left"):
            quick_run(tmp_path / "run", STATEFUL)
    quick_run(tmp_path / "run", STATEFUL, resume=True)
    assert_same(models(tmp_path / "run"), models(tmp_path / "unbroken"))


def test_a_comparison_leaves_out_a_run_that_covers_fewer_clients(tmp_path, monkeypatch):
    settings = QUICK | {"partition.scheme": "iid", "rounds": 1}
    api.compare(None, settings, methods=["fedavg"], out=tmp_path, engine="inline")
    fail_from(monkeypatch, "evaluate")
    words = ["compare", "--methods", "fedavg,fedprox", "--engine", "inline", "--out", str(tmp_path)]
    result = CliRunner().invoke(app, [*words, *as_flags(settings)])
    assert result.exit_code == 1
    assert "fedprox, seed 0: its scores leave out client-2" in result.stderr
    assert result.stdout.splitlines()[2].split()[:4] == ["fedprox", "0", "1", "n/a"]
