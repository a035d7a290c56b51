"""A model reads each new cell by itself, with the schema that it has stored."""

import numpy as np
import onnxruntime
import pytest
from row_files import run, write_csv

from fedmeadow import api
from fedmeadow.common.config.data_table import Data
from fedmeadow.common.errors import InputError
from fedmeadow.common.modalities.tables.source import TableSource
from fedmeadow.common.modalities.tables.spec import Column, TableSpec
from fedmeadow.common.notices import Notices

USUAL = {"cost": "700", "dose": "3 mg", "fat": "12 %", "smoker": "ja", "ward": "N"}
CELLS = {
    "cost": ["4.321", "4,321", "700", "0,5", "0.5", "1.200", "1.234,5", "-999", "", "none"],
    "dose": ["3 mg", "3 g", "3", "0 mg", "1.500 mg", "-9999", "3 IU", "no"],
    "fat": ["12 %", "0%", "12", "0,12", "1,125 %"],
    "smoker": ["ja", "N", "1", "0", "2", "maybe"],
    "ward": ["N", "no", "NO", "1", "Y", "01", ""],
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("german")
    rng = np.random.default_rng(0)
    rows = [
        {
            "cost": f"{rng.integers(200, 4000) + 1000 * label:,}".replace(",", ".")
            if n % 9
            else -999,
            "dose": f"{rng.integers(10) + 4 * label} mg",
            "fat": f"{rng.uniform(5, 50):.1f} %".replace(".", ","),
            "smoker": rng.choice(["ja", "nein"]),
            "ward": rng.choice(["N", "NO", "1", "X", "Y"]),
            "label": label,
        }
        for n, label in enumerate([0, 1] * 100)
    ]
    changes = {"partition.scheme": "iid", "partition.clients": 2, "model.name": "linear"}
    run(write_csv(folder / "rows.csv", rows, "\t"), folder / "run", changes | {"rounds": 2})
    return folder / "run"


@pytest.fixture(scope="module")
def spec(trained):
    return api.load_model(trained).spec.inputs


def inputs(spec, folder, rows, separator="\t", **keys):
    file = write_csv(folder / "new.csv", rows, separator)
    return TableSource.read_unlabelled(str(file), spec, Data(**keys), Notices())[1]


@pytest.mark.parametrize(
    ("heading", "cell", "number"),
    [
        ("cost", "4.321", 4321),
        ("cost", "0.5", 0.5),
        ("cost", "-999", np.nan),
        ("dose", "3 g", 3000),
        ("dose", "0 mg", 0),
        ("dose", "3", 3),
        ("dose", "-9999", np.nan),
        ("fat", "0%", 0),
        ("fat", "12", 12),
    ],
)
def test_a_cell_is_read_as_in_training(heading, cell, number, spec, tmp_path):
    [row] = inputs(spec, tmp_path, [USUAL | {heading: cell}])
    np.testing.assert_equal(row[list(USUAL).index(heading)], number)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dose": "3 IU"}, "cannot be converted to mg"),
        ({"dose": "no"}, "which is no number"),
        ({"cost": "3 mg"}, "which is no number"),
        ({"fat": "0,12"}, "may be a fraction"),
        ({"cost": "4.321", "fat": "12.5 %"}, r"contradict.*data\.decimal"),
    ],
)
def test_a_cell_that_would_be_misread_is_refused(changes, message, spec, tmp_path):
    with pytest.raises(InputError, match=message):
        inputs(spec, tmp_path, [USUAL | changes])


def test_keys_settle_a_file_that_is_written_in_another_way(spec, tmp_path):
    row = USUAL | {"cost": "4.321", "dose": "3", "fat": "12.5 %"}
    [read] = inputs(spec, tmp_path, [row], decimal=".", columns=[{"name": "dose", "unit": "g"}])
    assert read[:2].tolist() == pytest.approx([4.321, 3000])
    [read] = inputs(
        spec, tmp_path, [USUAL | {"cost": "$7"}], columns=[{"name": "cost", "unit": "$"}]
    )
    assert read[0] == 7


@pytest.mark.parametrize("decimal", [",", ".", "auto", "both"])
def test_a_row_is_read_the_same_among_any_other_rows(decimal, spec, tmp_path):
    """A file may be refused for one of its rows, but no answer may change."""
    columns = tuple(column.model_copy(update={"decimal": decimal}) for column in spec.columns)
    spec = spec.model_copy(update={"columns": columns})
    rng = np.random.default_rng(0)
    rows = [USUAL | {heading: cell} for heading, cells in CELLS.items() for cell in cells]
    seen = {}
    compared = 0
    for _ in range(50):
        chosen = rng.choice(len(rows), rng.integers(1, 7))
        separator = rng.choice(list(",;\t"))
        try:
            read = inputs(spec, tmp_path, [rows[n] for n in chosen], separator, strict=False)
        except InputError:
            continue
        for number, row in zip(chosen, read, strict=True):
            compared += number in seen
            np.testing.assert_equal(row, seen.setdefault(number, row))
    assert compared > 25


def test_a_prediction_depends_neither_on_the_other_rows_nor_on_their_order(trained, tmp_path):
    rng = np.random.default_rng(0)
    cells = {"cost": ["4.321", "700", "0,5", "-999"], "dose": ["3 g", "0 mg", "3"], "ward": "NY1"}
    rows = [USUAL | {key: rng.choice(list(cells[key])) for key in cells} for _ in range(12)]

    def answers(chosen):
        file = write_csv(tmp_path / "new.csv", [rows[n] for n in chosen], "\t")
        lenient = {"data.strict": False}  # so many doses in grams would refuse the file
        answered = api.predict(trained, file, overrides=lenient)
        return [(one["label"], one["confidence"]) for one in answered]

    together = answers(range(12))
    for size in (1, 1, 1, 3, 12):
        chosen = rng.permutation(12)[:size]
        assert answers(chosen) == [(together[n][0], pytest.approx(together[n][1])) for n in chosen]


def test_evaluate_does_not_infer_another_mark(trained, tmp_path):
    rows = [USUAL | {"cost": "4.321", "fat": f"{n}.5 %", "label": n % 2} for n in range(30)]
    with pytest.raises(InputError, match="contradict"):
        api.evaluate(trained, write_csv(tmp_path / "new.csv", rows))


@pytest.mark.exhaustive
def test_onnx_knows_the_codes_and_names_the_units(trained, tmp_path):
    api.export(trained, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    numbers = {"cost": [-999, np.nan, 700], "dose": [3] * 3, "fat": [12] * 3, "smoker": [1] * 3}
    feeds = {name: np.array(cells, np.float32) for name, cells in numbers.items()}
    [found] = session.run(["probabilities"], feeds | {"ward": np.array(["N"] * 3)})
    file = write_csv(tmp_path / "new.csv", [USUAL | {"cost": c} for c in ("-999", "", "700")])
    expected = [one["confidence"] for one in api.predict(trained, file)]
    np.testing.assert_allclose(found.max(1), expected, atol=1e-4)
    assert '"unit": "mg"' in session.get_modelmeta().custom_metadata_map["columns"]


def test_a_model_of_0_3_reads_cells_as_it_did(tmp_path):
    columns = (Column(name="fat"), Column(name="dose"), Column(name="ward", categories=("1", "38")))
    rows = [{"fat": "12 %", "dose": "3 mg", "ward": ward} for ward in ("Y", "038")]
    read = inputs(TableSpec(columns=columns).upgraded(3), tmp_path, rows)
    np.testing.assert_allclose(read, [[0.12, 3, 0], [0.12, 3, 1]])
