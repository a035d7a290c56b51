"""What a real site sends under a budget must not follow any one of its examples or patients."""

import json
import shutil

import numpy as np
import pytest
from flwr.app import ConfigRecord, Context, Message, RecordDict
from helpers import QUICK, tiny_model
from PIL import Image
from privacy_audit import seeded_noise

from fedmeadow.client.app import app
from fedmeadow.common.config.file import read_tables
from fedmeadow.common.privacy.accountant import Gaussian, epsilon_of
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.codec import RequestEncoder
from fedmeadow.common.protocol.frozen import FrozenArrays
from fedmeadow.common.protocol.handshake import SETUP, SITE_INFO, RunSetup
from fedmeadow.common.protocol.messages import QueryRequest, TrainRequest
from fedmeadow.common.protocol.packing import pack, unpack
from fedmeadow.server.grids.base import new_run
from fedmeadow.strategies.experiment import make_experiment

MODEL = tiny_model()
BUDGET = {"method": "fedavg+lda", "rounds": 2, "privacy.epsilon": 4.0}
DECLARED = BUDGET | {"data.classes": ["0", "1", "2"]}
TRAIN = TrainRequest(model=MODEL.arrays(), round=1, parts='{"fedavg": {}}')
CENTRE = QueryRequest(model=MODEL.arrays(), question="centre", parts='{"lda": {}}')


class RefusalError(Exception):
    """The site has answered with an error."""


class Site:
    """A site with a manifest of images."""

    def __init__(self, root, **terms):
        self.folder = root / "data"
        self.folder.mkdir()
        self.state = root / "state"
        self.config = {"name": "a", "data": str(self.folder), "state": str(self.state), **terms}
        self.rows = []
        self.rng = np.random.default_rng(0)

    def add(self, label, group=None, shape=(8, 8), deep=False, split="train"):
        name = f"{len(self.rows)}.png"
        pixels = self.rng.integers(4096 if deep else 256, size=shape)
        Image.fromarray(pixels.astype(np.uint16 if deep else np.uint8)).save(self.folder / name)
        self.rows.append(f"{name},{label},{group or name},{split}")
        (self.folder / "labels.csv").write_text("\n".join(["path,label,group,split", *self.rows]))

    def send(self, request, changes, run="run"):
        new_run()
        experiment = make_experiment(read_tables(None, QUICK | changes))
        # Another start makes a warm site read its data again.
        setup = RunSetup(start=str(len(self.rows)), experiment=experiment, run=run)
        parcels = {}
        if request:
            setup = setup.model_copy(update={"model": MODEL.spec})
            parcels["a"] = RequestEncoder(FrozenArrays()).encode(request)
        content = pack(parcels, flat=True)
        content[SETUP] = ConfigRecord({SETUP: setup.model_dump_json()})
        message = Message(content, 1, request.kind if request else wire.DESCRIBE)
        reply = app(message, Context(1, 0, self.config, RecordDict(), {}))
        if reply.has_error():
            raise RefusalError(reply.error.reason)
        if not request:
            return json.loads(reply.content[SITE_INFO][SITE_INFO])
        answer = unpack(reply.content)["a"]
        if isinstance(answer, str):
            raise RefusalError(answer)
        return answer

    def describe(self, changes=DECLARED, run="run"):
        return self.send(None, changes, run)

    def account(self, run="run"):
        return json.loads((self.state / "a" / "privacy-ledger.json").read_text())["runs"][run]


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path)
    site.add(0, split="test")
    for number in range(19):
        site.add(number % 2, shape=(8, 8) if number < 9 else (12, 12))
    return site


@pytest.mark.parametrize("request_", [None, TRAIN], ids=["roll call", "round"])
def test_a_site_asks_for_the_keys_and_does_not_say_their_values(site, request_):
    site.add("hiv")
    with pytest.raises(RefusalError, match=r"set data\.classes and data\.image-size") as refusal:
        site.send(request_, BUDGET | {"data.image-size": 0})
    assert "hiv" not in str(refusal.value)


def test_a_site_shows_the_values_in_its_own_log(site, caplog):
    with pytest.raises(RefusalError):
        site.describe(BUDGET)
    assert 'data.classes = ["0", "1"]' in caplog.text


@pytest.mark.parametrize(
    "example",
    [
        {"label": 2},
        {"label": 0, "shape": (8, 8, 3)},
        {"label": 0, "shape": (40, 40)},
        {"label": 0, "deep": True},
        {"label": 0, "group": "1.png"},
    ],
    ids=["class", "colour", "size", "depth", "group"],
)
def test_one_more_example_changes_nothing_in_a_description(site, example):
    changes = DECLARED | {"data.window": "full"}
    before = site.describe(changes)
    site.add(**example)
    assert site.describe(changes) == before


def test_two_runs_do_not_show_that_the_data_is_the_same(site):
    assert site.describe(run="first")["data_digest"] != site.describe(run="second")["data_digest"]


@pytest.mark.parametrize("example", [{"label": 0, "deep": True}, {"label": "0|1"}])
def test_one_example_chooses_neither_the_window_nor_the_task(site, example):
    site.add(**example)
    with pytest.raises(RefusalError, match="shown only at the site"):
        site.describe()


def test_a_site_with_no_training_example_left_does_not_say_so_and_sends_noise(site):
    changes = DECLARED | {"data.validation": 1 - 1e-12}
    assert site.describe(changes)["samples"] is None
    trained = wire.from_record(site.send(TRAIN, changes)[wire.ARRAYS])
    assert (trained["head.weight"] != TRAIN.model["head.weight"]).all()
    assert wire.from_record(site.send(CENTRE, changes)[wire.STATISTICS])["sums"].all()


def test_a_site_s_size_leaves_with_noise_that_the_budget_pays_for(site):
    changes = DECLARED | {"method": "fedavg", "privacy.epsilon": 30.0}
    runs = [f"run-{number}" for number in range(30)]
    with seeded_noise(0, strength=1):
        sizes = [site.send(TRAIN, changes, run)[wire.METRICS][wire.EXAMPLES] for run in runs]
    second = TrainRequest(model=TRAIN.model, round=2, parts=TRAIN.parts)
    assert site.send(second, changes, runs[0])[wire.METRICS][wire.EXAMPLES] == sizes[0]
    assert len(set(sizes)) > 1
    spent = site.account(runs[0])["spent"]
    assert np.mean(sizes) == pytest.approx(19, abs=1)
    assert np.std(sizes) == pytest.approx(spent["size"]["each"]["noise_multiplier"], rel=0.35)
    used = [Gaussian(**kind["each"]).repeated(kind["times"]) for kind in spent.values()]
    assert 29.9 < epsilon_of(used, 1e-5) <= 30


def test_a_site_holds_its_data_to_the_run_by_itself(site):
    site.send(TRAIN, DECLARED)
    site.add(0)
    with pytest.raises(RefusalError, match="data has changed since this run began"):
        site.describe()


def add_patient(site):
    for _ in range(15):
        site.add(1, group="one patient")


def test_a_patient_moves_the_head_s_sums_no_more_than_the_noise_is_made_for(site):
    def sums(run):
        answer = wire.from_record(site.send(CENTRE, DECLARED, run)[wire.STATISTICS])
        return np.concatenate([array.ravel() for array in answer.values()])

    with seeded_noise(0, strength=0):
        before = sums("before")
        add_patient(site)
        assert 0.5 < np.linalg.norm(sums("after") - before) <= 1


def test_a_patient_moves_a_step_of_dp_sgd_no_more_than_the_clip(site):
    changes = DECLARED | {"privacy.clip": 0.01, "train.lr": 1.0, "privacy.epsilon": 30.0}

    def gradient_sum(run):
        reply = site.send(TRAIN, changes, run)
        trained = wire.from_record(reply[wire.ARRAYS])
        step = np.concatenate([(TRAIN.model[name] - trained[name]).ravel() for name in trained])
        return step * reply[wire.METRICS][wire.EXAMPLES]

    with seeded_noise(0, strength=0):
        before = gradient_sum("before")
        add_patient(site)
        assert 0.005 < np.linalg.norm(gradient_sum("after") - before) <= 0.01


def test_a_site_s_limit_is_an_example_s_also_where_the_unit_is_the_client(site):
    changes = DECLARED | {"privacy.unit": "client", "privacy.secure": True}
    site.config["max-epsilon"] = 4.0
    with pytest.raises(RefusalError, match=r"allows 4 in all.* which is 9\.0\d+ for one of its"):
        site.describe(changes)
    site.config["max-epsilon"] = 9.1
    assert site.describe(changes)["name"] == "a"


def test_a_run_s_name_is_no_way_around_the_keys(site):
    site.describe(DECLARED)
    with pytest.raises(RefusalError, match=r"set data\.classes"):
        site.describe(BUDGET)
    shutil.rmtree(site.state / "a" / "run")
    with pytest.raises(RefusalError, match=r"set data\.classes"):
        site.describe(BUDGET)
