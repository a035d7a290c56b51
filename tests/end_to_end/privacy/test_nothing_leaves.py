"""All that reaches the server at the defaults, over real `serve` and `join` processes.

The sites' counts by class are announced, as the manual says, and so are not looked for.
"""

import json
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import recording_server
import torch
from flwr.common import serde
from flwr.proto.transport_pb2 import ClientMessage
from machines import Service, free_port, wait_until
from row_files import patients, without, write_csv
from safetensors.numpy import load_file

from fedmeadow import api
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.notices import Notices
from fedmeadow.common.protocol import wire
from fedmeadow.common.protocol.handshake import SITE_INFO
from fedmeadow.common.protocol.packing import PACK, unpack
from fedmeadow.deployment.direct import envelope
from fedmeadow.deployment.issuing import create_federation

pytestmark = pytest.mark.processes
SITES = ("east", "north", "west")
PATIENTS = 30  # at each site
VISITS = 6  # of each patient, so that a floor on rows would let any one of them through
PRIVATE_FOLDER = "oncology-export"
LONE_CLASS = "unique"


def name_of(patient):
    return f"Jane Zq{'abcdefghij'[patient // 10]}{'abcdefghij'[patient % 10]}"


def rows_of(site):
    """The last six patients are tested on. Among the others, some have what few have."""
    number = SITES.index(site)
    rows = without(patients(PATIENTS * VISITS, seed=number), "site")
    for place, row in enumerate(rows):
        local = place // VISITS
        patient = number * PATIENTS + local
        row["patient_id"] = f"MRN-77{patient:03}"
        row["patient_name"] = name_of(patient)
        row["split"] = "train" if local < PATIENTS - 6 else "test"
        row["transplant"] = "yes" if local < 2 else "no"
        row["stage"] = 2 if local == 2 else 1
        row["blood"] = "Bombay" if local == 3 else "AB"[local % 2]
        row["weight"] = "" if local == 4 else 60.5 + local
        if patient == 5:
            row["label"] = LONE_CLASS
    return rows


@dataclass
class Recording:
    root: Path
    logs: dict[str, str]

    @property
    def run(self):
        return self.root / "server" / "first"

    def messages(self):
        return [file.read_bytes() for file in (self.root / "records").glob("*.message")]

    def files(self):
        return [path for path in (self.root / "server").rglob("*") if path.is_file()]

    def replies(self):
        for content in self.messages():
            message = ClientMessage.FromString(content)
            if message.HasField("fit_res"):
                tensors = serde.fit_res_from_proto(message.fit_res).parameters.tensors
                if tensors:
                    yield envelope.unseal(tensors)

    def descriptions(self):
        described = [reply for reply in self.replies() if SITE_INFO in reply]
        return [json.loads(reply[SITE_INFO][SITE_INFO]) for reply in described]

    def arrays(self):
        """Yield every array that was sent, opened as a secure sum's total, or stored."""
        for reply in self.replies():
            for parcel in unpack(reply).values() if PACK in reply else ():
                for record in parcel.array_records.values():
                    yield from wire.from_record(record).values()
        stored = [*self.files(), *(self.root / "records").iterdir()]
        for file in stored:
            if file.suffix == ".safetensors":
                yield from load_file(file).values()


def record(root):
    """A run completes. Then a name slips into a number's cell, and a second run fails."""
    address = f"127.0.0.1:{free_port()}"
    create_federation(root / "federation", ["127.0.0.1"], list(SITES))
    (root / "records").mkdir()
    private = root / PRIVATE_FOLDER
    with ExitStack() as stack:

        def start(home, *command, **variables):
            service = Service([sys.executable, *map(str, command)], home, False, **variables)
            stack.callback(service.stop)
            return service

        def serve(name):
            server = start(
                root / "server",
                *(recording_server.__file__, "serve", "--out", root / "server" / name),
                *("--federation", root / "federation", "--address", address),
                *("--set", "data.kind=table", "--set", "partition.clients=3"),
                RECORDS=str(root / "records"),
            )
            wait_until(lambda: server.status is not None, "the server")
            return server

        joined = {}
        for site in SITES:
            file = write_csv(private / site / "cohort.csv", rows_of(site))
            joined[site] = start(
                private / site,
                *("-m", "fedmeadow", "join", "--stay", "--data", file, "--server", address),
                *("--bundle", root / "federation" / "sites" / site),
                *("--state", private / site / "state"),
            )
        first = serve("first")
        assert first.status == 0, first.output
        damaged = rows_of("north")
        damaged[7]["age"] = name_of(31)
        write_csv(private / "north" / "cohort.csv", damaged)
        second = serve("second")
        assert second.status == 1, second.output
        logs = {site: service.output for site, service in joined.items()}
    return Recording(root, logs | {"server": second.output})


def assert_no_name_and_no_path(recording):
    secrets = [name_of(patient) for patient in range(len(SITES) * PATIENTS)]
    secrets += ["MRN-77", "Bombay", PRIVATE_FOLDER, "cohort.csv"]
    names = {file.name for file in recording.files()}
    assert {"log.txt", "model.safetensors", "report.html", "model-card.md"} <= names
    for content in (*recording.messages(), *(file.read_bytes() for file in recording.files())):
        lowered = content.lower()
        assert [secret for secret in secrets if secret.lower().encode() in lowered] == []
    assert not any(str(recording.root).encode() in content for content in recording.messages())


def counts_in(column, rows):
    """Return the counts of rows that a column's report states, or that follow from it."""
    known = column["known"]
    counts = [known, column["missing"], rows - known, *column["categories"].values()]
    if column["holds"] == "categories":
        counts.append(known - sum(column["categories"].values()))
    if column["name"] in ("smoker", "transplant", "stage"):
        upper = column["sums"][0] - (known if column["name"] == "stage" else 0)
        counts += [upper, known - upper]
    return counts


def assert_no_small_count(recording):
    descriptions = recording.descriptions()
    assert {description["name"] for description in descriptions} == set(SITES)
    for description in descriptions:
        columns = {column["name"]: column for column in description["columns"]}
        for name in ("transplant", "stage", "blood", "weight"):
            counts = counts_in(columns[name], description["samples"])
            assert not any(0 < count < 5 * VISITS for count in counts), columns[name]
        for column in columns.values():
            assert not any(0 < count < 5 for count in counts_in(column, description["samples"]))


def assert_no_features_of_the_lone_patient(recording):
    """A sum over that patient's rows would point the way that their mean does."""
    model = api.load_model(recording.run)
    lone = [row for row in rows_of("east") if row["label"] == LONE_CLASS]
    file = write_csv(recording.root / "lone.csv", lone)
    with torch.no_grad():
        inputs = torch.from_numpy(
            model.spec.modality.read_unlabelled(
                str(file), model.spec.inputs, Data(), Notices()
            ).inputs
        )
        features = model.extract(inputs).double()
    means = torch.stack([features.mean(0), features.clamp(min=0).sqrt().mean(0)])
    width = features.shape[1]
    vectors = [
        torch.from_numpy(array.astype(np.float64).reshape(-1, width))
        for array in recording.arrays()
        if array.shape[-1:] == (width,)
    ]
    likeness = torch.cosine_similarity(torch.cat(vectors)[:, None], means, dim=2)
    assert likeness.max() < 0.9999


def test_the_server_gets_no_name_no_small_count_no_path_and_no_lone_patient(tmp_path):
    recording = record(tmp_path)
    api.publish(recording.run, tmp_path / "server" / "card", anonymous=True)

    assert_no_name_and_no_path(recording)
    assert_no_small_count(recording)
    assert_no_features_of_the_lone_patient(recording)

    features = {column.name for column in api.load_model(recording.run).spec.inputs.columns}
    assert features == {"age", "blood", "dose", "smoker", "stage", "transplant", "ward", "weight"}
    assert "north could not load the experiment: A cell of its table" in recording.logs["server"]
    assert f"cohort.csv, line 9: the column 'age' holds '{name_of(31)}'" in recording.logs["north"]
