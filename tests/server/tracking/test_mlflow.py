"""MLflow takes every documented setting, and finds its logins under either engine."""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from helpers import quick_run

from fedmeadow.launch.environment import simulation_environment

READ_LOGINS = """
from mlflow.legacy_databricks_cli.configure.provider import ProfileConfigProvider
from mlflow.utils.credentials import read_mlflow_creds
print(read_mlflow_creds().username, ProfileConfigProvider().get_config().token)
"""


def without_tracking_settings(monkeypatch):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("MLFLOW", "DATABRICKS"))}
    monkeypatch.setattr(os, "environ", kept | {"MLFLOW_DISABLE_TELEMETRY": "true"})


def test_renamed_classes_are_one_parameter(tmp_path, monkeypatch):
    without_tracking_settings(monkeypatch)
    rename = {"1": "one", "*": "other"}
    changes = {"log.mlflow": True, "data.rename": rename, "method": "fedavg", "rounds": 1}
    quick_run(tmp_path, changes)
    import mlflow

    client = mlflow.MlflowClient((tmp_path / "mlruns").as_uri())
    [run] = client.search_runs([client.get_experiment_by_name("fedmeadow").experiment_id])
    assert json.loads(run.data.params["data.rename"]) == rename
    assert (run.data.params["rounds"], run.data.params["train.device"]) == ("1", "cpu")


def test_the_server_on_ray_finds_the_users_logins(tmp_path, monkeypatch):
    without_tracking_settings(monkeypatch)
    home = tmp_path / "home"
    (home / ".mlflow").mkdir(parents=True)
    credentials = home / ".mlflow" / "credentials"
    credentials.write_text("[mlflow]\nmlflow_tracking_username = ada\n")
    (home / ".databrickscfg").write_text("[DEFAULT]\nhost = https://localhost\ntoken = made-up\n")
    monkeypatch.setenv("HOME", str(home))

    with TemporaryDirectory(dir=tmp_path) as private:
        environment = simulation_environment(Path(private), threads=1)
        printed = subprocess.check_output([sys.executable, "-c", READ_LOGINS], env=environment)
    assert printed.decode().split() == ["ada", "made-up"]
    assert credentials.exists()  # the private home has gone without them
