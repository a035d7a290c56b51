"""Simulated runs with `privacy.epsilon`."""

import json
import shutil
from itertools import product

import numpy as np
import pytest
from helpers import QUICK, assert_same, checkpoint, interrupted, metrics, quick_run, weights
from privacy_audit import MODES, audit, least_epsilon, seeded_noise

from fedmeadow import api
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.errors import InputError, RunError
from fedmeadow.common.privacy.accountant import Gaussian, epsilon_of
from fedmeadow.common.privacy.budget import Budget
from fedmeadow.server.store.checkpoint import Checkpoint
from fedmeadow.strategies.experiment import make_experiment
from fedmeadow.strategies.registry import METHODS
from fedmeadow.strategies.rounds.sampling import Sampling
from fedmeadow.strategies.support import check_private_methods

PRIVATE = {"privacy.epsilon": 4.0, "partition.scheme": "iid"}
CLIENTS = PRIVATE | {"privacy.unit": "client"}
SECURE = {"privacy.secure": True}


def experiment_of(changes):
    return make_experiment(read_tables(None, QUICK | changes))


def accounts(out):
    files = sorted(out.glob("clients/*/privacy-ledger.json"))
    return [json.loads(file.read_text())["runs"]["simulation"] for file in files]


def turns(out):
    return [account["spent"]["round"]["times"] for account in accounts(out)]


def summary_of(out):
    return json.loads((out / "summary.json").read_text())


def dies_before_checkpoint(monkeypatch, out, changes, number):
    """The clients have answered round `number`, and the server loses what it made of that."""
    save = Checkpoint.save

    def dying(self, path):
        if self.round == number:
            raise KeyboardInterrupt
        save(self, path)

    with monkeypatch.context() as patched:
        patched.setattr(Checkpoint, "save", dying)
        with pytest.raises(KeyboardInterrupt):
            quick_run(out, changes)


def test_dp_sgd_learns_spends_its_budget_and_tells_nothing_else(tmp_path):
    summary = quick_run(tmp_path, PRIVATE | {"train.lr": 0.2, "train.epochs": 2})
    assert summary["method"] == "fedavg"
    assert summary["accuracy"] > 0.4
    assert summary["privacy"] == {"secure": False, "epsilon": 4, "delta": 1e-5, "unit": "example"}
    for account in accounts(tmp_path):
        [spent] = account["spent"].values()
        assert (spent["times"], spent["each"]["steps"], spent["each"]["rate"]) == (3, 16, 1 / 8)
        assert epsilon_of([Gaussian(**spent["each"])] * 3, 1e-5) == pytest.approx(4, abs=0.01)
    assert {line["train_loss"] for line in metrics(tmp_path)} == {None}
    assert {one["samples"] for one in summary["classes"]} == {None}
    assert {one["personal_accuracy"] for one in summary["clients"]} == {None}
    details = json.loads((tmp_path / "details.json").read_text())
    assert all(not one["classes"] and one["tested"] is None for one in details["clients"])
    assert "epsilon 4 was spent" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("changes", [PRIVATE, CLIENTS, PRIVATE | SECURE | {"rounds": 0}])
@pytest.mark.sampled
def test_the_seed_does_not_decide_the_noise(changes, tmp_path):
    for name in "ab":
        quick_run(tmp_path / name, {"rounds": 1} | changes)
    first, second = (weights(tmp_path / name)["head.weight"] for name in "ab")
    assert (first != second).mean() > 0.99


@pytest.mark.parametrize(("secure", "factor"), [(False, 1), (True, (4 / 2) ** 0.5)])
def test_the_sum_of_updates_has_the_noise_that_was_accounted(secure, factor, tmp_path):
    """Of four clients three must finish, and any two of them add the whole noise."""
    changes = CLIENTS | {"privacy.secure": secure, "privacy.clip": 0.5, "train.lr": 1e-9}
    quick_run(tmp_path / "start", {"rounds": 0, "method": "fedavg"})
    quick_run(tmp_path / "run", changes)
    before, after = weights(tmp_path / "start"), weights(tmp_path / "run")
    moved = np.concatenate([(after[name] - before[name]).ravel() for name in before])
    each = Budget.of(experiment_of(changes)).round()
    assert epsilon_of([each] * 3, 1e-5) == pytest.approx(4, abs=0.01)
    assert moved.std() == pytest.approx(factor * each.noise_multiplier * 0.5 / 4 * 3**0.5, rel=0.09)


@pytest.mark.parametrize("lr", [0.5, 1e30])
def test_a_client_moves_the_model_by_the_clip_at_most(lr, tmp_path):
    changes = CLIENTS | {"rounds": 1, "partition.clients": 1, "train.lr": lr, "privacy.clip": 0.1}
    quick_run(tmp_path / "start", {"rounds": 0, "method": "fedavg"})
    with seeded_noise(0, strength=0):
        quick_run(tmp_path / "run", changes)
    before, after = weights(tmp_path / "start"), weights(tmp_path / "run")
    length = np.sqrt(sum(np.square(after[k].astype(float) - before[k]).sum() for k in before))
    assert 0.0999 < length <= 0.1 if lr < 1 else length == 0


@pytest.mark.parametrize("changes", [PRIVATE, CLIENTS])
def test_batchnorm_keeps_its_statistics(changes, tmp_path):
    model = {"model.name": "resnet8", "model.norm": "batch", "train.freeze-norm": False}
    small = {"rounds": 1, "data.limit": 40, "privacy.clip": 0.01}
    summary = quick_run(tmp_path, changes | model | small)
    for name, array in weights(tmp_path).items():
        if "running" in name or "tracked" in name:
            assert (array == name.endswith("var")).all(), name
    assert any("BatchNorm is frozen" in note for note in summary["notes"])
    assert experiment_of(changes | {"model.name": "resnet8"}).model.norm == "group"


def test_a_repeated_round_of_dp_sgd_is_the_same_and_free(tmp_path, monkeypatch):
    dies_before_checkpoint(monkeypatch, tmp_path, PRIVATE, 3)
    lost = metrics(tmp_path)[-1]
    summary = quick_run(tmp_path, PRIVATE, resume=True)
    assert (summary["accuracy"], summary["caveats"]) == (lost["accuracy"], [])
    assert turns(tmp_path) == [3] * 4


@pytest.mark.parametrize("secure", [False, True])
def test_a_round_whose_noisy_sum_was_lost_is_not_repeated(secure, tmp_path, monkeypatch):
    changes = CLIENTS | {"privacy.secure": secure}
    dies_before_checkpoint(monkeypatch, tmp_path, changes, 2)
    two_of_three = epsilon_of([Budget.of(experiment_of(changes)).round()] * 2, 1e-5)
    assert summary_of(tmp_path)["privacy"]["epsilon"] == pytest.approx(two_of_three, abs=0.01)
    summary = quick_run(tmp_path, changes, resume=True)
    assert "Round 2 left the model as it was" in summary["caveats"][0]
    assert [line["clients"] for line in metrics(tmp_path)] == [4, 0, 4]
    assert (turns(tmp_path), summary["privacy"]["epsilon"]) == ([3] * 4, 4)


@pytest.mark.parametrize("changes", [PRIVATE | SECURE, CLIENTS])
@pytest.mark.exhaustive
def test_a_resumed_finish_gives_the_same_head_without_asking(changes, tmp_path):
    changes = changes | {"method": "fedavg+lda", "model.head": "lda", "rounds": 1}
    quick_run(tmp_path, changes)
    first, spent = weights(tmp_path), accounts(tmp_path)
    assert [account["epsilon"] for account in spent] == pytest.approx([4] * 4, abs=0.01)
    (tmp_path / "summary.json").unlink()
    quick_run(tmp_path, changes, resume=True)
    assert_same(weights(tmp_path), first)
    assert accounts(tmp_path) == spent


def test_a_spent_budget_buys_no_more_rounds_and_no_other_finish(tmp_path):
    interrupted(tmp_path, PRIVATE)
    with pytest.raises(InputError, match="method was 'fedavg'"):
        quick_run(tmp_path, PRIVATE | {"method": "fedavg+lda"}, resume=True)
    with pytest.raises(InputError, match="budget was laid out"):
        quick_run(tmp_path, PRIVATE | {"rounds": 5}, resume=True)
    shutil.rmtree(tmp_path / "checkpoint")  # the server forgets, and the clients do not
    with pytest.raises(RunError, match="budget for rounds is spent"):
        quick_run(tmp_path, PRIVATE, resume=True)
    assert turns(tmp_path) == [3] * 4


def test_a_lost_ledger_is_no_new_budget(tmp_path):
    interrupted(tmp_path, PRIVATE, 1)
    (tmp_path / "clients" / "client-2" / "privacy-ledger.json").unlink()
    with pytest.raises(RunError, match=r"client-2: Its privacy ledger .* is lost"):
        quick_run(tmp_path, PRIVATE, resume=True)
    assert checkpoint(tmp_path).round == 1


@pytest.mark.parametrize("fraction", [0.1, 0.25, 1 / 3, 0.57, 0.9, 1.0])
@pytest.mark.parametrize("clients", [10, 11, 100])
def test_nobody_gets_more_turns_than_were_accounted(fraction, clients):
    names = {node: f"site-{node}" for node in range(clients)}
    sampling, taken = Sampling(fraction, takes_turns=True), np.zeros(clients, int)
    for number in range(1, 31):
        taken[list(sampling.cohort(number, names, absent={"site-0"})[0])] += 1
        budget = Budget.of(experiment_of(PRIVATE | {"rounds": number, "train.fraction": fraction}))
        assert taken.max() <= budget.turns
        assert np.ptp(taken) <= 1


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"method": "fedavg+ccvr"}, "'ccvr' .* without noise; 'lda' has a private form"),
        ({"method": "balanced-softmax"}, 'other examples. It needs privacy.unit = "client"'),
        ({"method": "median", "privacy.unit": "client"}, "'median' .* reads single updates"),
        ({"method": "lda", "lda.min-count": 5}, "lda.min-count cannot"),
        ({"evaluate.held-out": 0.2}, "evaluate.held-out cannot"),
        ({"evaluate.select": "auroc"}, "evaluate.select .* validation examples"),
        ({"evaluate.alone": True}, "evaluate.alone cannot"),
        ({"train.fraction": 0.2}, "less than one of the 4 clients"),
        ({"rounds": 0, "method": "fedavg"}, "nothing to spend"),
    ],
)
def test_what_cannot_be_accounted_is_refused_with_the_reason(changes, words, tmp_path):
    with pytest.raises(InputError, match=words):
        quick_run(tmp_path / "run", PRIVATE | changes)
    assert not (tmp_path / "run" / "config.toml").exists()


def refusals():
    for unit, name in product(("example", "client"), METHODS):
        try:
            check_private_methods({name: {}}, unit, real=True)
            yield unit, name, ""
        except InputError as error:
            yield unit, name, str(error)


def test_each_of_our_methods_is_allowed_or_has_its_reason():
    assert not [name for _, name, why in refusals() if "has not been accounted" in why]


@pytest.mark.parametrize("changes", [PRIVATE, SECURE])
def test_a_diagnosis_is_refused(changes, tmp_path):
    with pytest.raises(InputError, match="diagnose reads each client's counts and updates"):
        api.diagnose(None, QUICK | changes, out=tmp_path, engine="inline")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("unit", "method"), [one[:2] for one in refusals() if not one[2]])
def test_every_allowed_method_runs_on_half_of_the_clients(unit, method, tmp_path):
    changes = {"privacy.unit": unit, "method": method, "rounds": 4, "train.fraction": 0.5}
    changes |= {"partition.clients": 6, "train.batch-clients": 2}
    summary = quick_run(tmp_path, PRIVATE | changes)
    # A head that was trained to be balanced has no counts by which to go back to the true rates.
    is_balanced = method in ("balanced-softmax", "class-weights", "fedrod")
    caveats = [caveat.partition(",")[0] for caveat in summary["caveats"]]
    expected = ["The probabilities are those of equally frequent classes"] if is_balanced else []
    assert (caveats, turns(tmp_path)) == (expected, [2] * 6)


def test_the_audit_s_bound_is_the_paper_s():
    assert least_epsilon(100, 100, 75) == pytest.approx(0.70, abs=0.01)
    assert least_epsilon(100, 100, 50) == 0


@pytest.mark.parametrize(
    "mode", [pytest.param(m, marks=[pytest.mark.exhaustive] * ("client" in m)) for m in MODES]
)
@pytest.mark.sampled
def test_an_audit_stays_under_epsilon_and_exceeds_it_without_noise(mode):
    assert audit(mode, epsilon=2.0, strength=1) < 2 < audit(mode, epsilon=2.0, strength=0)
