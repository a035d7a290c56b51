import subprocess
import sys

import pytest
from helpers import QUICK, as_flags
from typer.testing import CliRunner

from fedmeadow.cli.main import app
from fedmeadow.common.config.settings import Experiment, Partition, Train
from fedmeadow.launch.resources import size_workers


def invoke(out, changes, *flags, **keywords):
    arguments = ["run", "--engine", "inline", "--out", str(out), *as_flags(QUICK | changes), *flags]
    return CliRunner().invoke(app, arguments, catch_exceptions=False, **keywords)


def test_results_go_to_stdout_and_progress_to_stderr(tmp_path):
    result = invoke(tmp_path / "[bold]x", {})
    assert result.exit_code == 0
    assert result.stdout.startswith("accuracy, trained")
    assert "accuracy after ccvr" in result.stdout
    assert "round" not in result.stdout
    assert "round 2/3" in result.stderr
    assert " left" in result.stderr
    assert "[bold]x" in result.stderr


def test_a_terminal_gets_a_live_bar(tmp_path):
    result = invoke(tmp_path, {}, env={"TTY_COMPATIBLE": "1", "TERM": "xterm"})
    assert "\x1b[" in result.stderr
    assert "finishing" in result.stderr


@pytest.mark.parametrize(
    ("changes", "status", "message"),
    [({"train.lrr": 1}, 2, "train.lr'"), ({"train.lr": 1e30}, 1, "No usable reply to round 1")],
)
def test_exit_status(tmp_path, changes, status, message):
    result = invoke(tmp_path, changes)
    assert (result.exit_code, result.stdout) == (status, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("cores", "threads", "gpus", "wanted", "workers", "share"),
    [
        (8, 1, 0, None, 8, 0),
        (8, 3, 0, None, 2, 0),
        (1, 4, 0, None, 1, 0),
        (64, 1, 0, None, 10, 0),
        (16, 1, 2, None, 4, 0.5),
        (16, 1, 2, 5, 5, 0.3333),
        (1, 1, 4, None, 1, 1),
        (6, 1, 4, None, 4, 1),
        (64, 1, 8, None, 8, 1),
    ],
)
def test_workers_fit_the_cores_gpus_and_clients(cores, threads, gpus, wanted, workers, share):
    experiment = Experiment(train=Train(threads=threads), partition=Partition(scheme="dirichlet"))
    resources = size_workers(experiment, cores, gpus, wanted)
    assert (resources.workers, resources.gpu_share) == (workers, share)


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["run", "--set", "train.lrr=1"],
        ["run", "--set", "method=cvr"],
        ["run", "--set", "model.pretrained=true"],
        ["compare", "--methods", "fedavg,cvr"],
        ["diagnose", "--set", "rounds=-1"],
    ],
    ids=" ".join,
)
@pytest.mark.sampled
def test_help_and_mistakes_load_neither_pytorch_nor_flower(tmp_path, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "fedmeadow", *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == (0 if "--help" in arguments else 2)
    assert not {"torch", "flwr", "ray"} & set(result.stderr.split())
