"""An experiment's keys in `flwr run --run-config`, by way of Flower's own parser."""

import json
from pathlib import Path

import pytest
import tomli_w
from flwr.common.config import get_fused_config_from_dir, parse_config_args

from fedmeadow.common.config.file import read_tables
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.server.run_config import settings_in
from fedmeadow.strategies.experiment import make_experiment

ROOT = Path(__file__).parents[2]


def settings(line):
    return settings_in(get_fused_config_from_dir(ROOT, parse_config_args([line])))


def test_only_the_keys_that_are_given_are_set(tmp_path):
    assert settings('out="/abs/run" resume=true') == {}
    file = tmp_path / "experiment.toml"
    file.write_text('rounds = 9\nseed = 4\n[data]\ngroup-column = "id"\n')
    given = settings('rounds=2 method="fedpw" train.lr=1 fedpw.aw=false data.group-column=""')
    experiment = make_experiment(read_tables(file, given))
    assert (experiment.rounds, experiment.seed, experiment.train.lr) == (2, 4, 1.0)
    assert experiment.data.group_column == ""
    assert experiment.options["fedpw"]["aw"] is False


def test_lists_and_tables_are_given_as_text():
    line = """model.widths="[1, 0.5]" model.name="[cnn, resnet10]" data.rename='{a = "b c"}'"""
    assert settings(line) == {
        "model.widths": [1, 0.5],
        "model.name": ["cnn", "resnet10"],
        "data.rename": {"a": "b c"},
    }
    assert settings('data.label-column="2024"') == {"data.label-column": "2024"}


def test_every_key_can_be_set(tmp_path):
    defaults = Experiment().to_flat()
    texts = {k: json.dumps(v) if isinstance(v, list) else v for k, v in defaults.items()}
    file = tmp_path / "run-config.toml"
    file.write_text(tomli_w.dumps(texts))
    assert settings(str(file)) == defaults


def test_other_packages_keys_are_given_as_json():
    assert settings("""settings='{"topk.share": 0.1}' seed=1""") == {"topk.share": 0.1, "seed": 1}
    with pytest.raises(InputError, match="settings must be JSON"):
        settings('settings="rounds=2"')
