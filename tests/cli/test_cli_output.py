"""What reaches the terminal, and how a command ends."""

import csv
import io
import logging
import os
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
from helpers import QUICK, as_flags, quick_run, write_class_folders
from typer.main import get_command
from typer.testing import CliRunner

from fedmeadow import api
from fedmeadow.analysis.table_files import write_csv
from fedmeadow.cli import main
from fedmeadow.cli.results import format_comparison

HOSTILE, SHOWN = "x\x1b[2J\x9b\x07\u202e", r"x\x1b[2J\x9b\x07\u202e"
ORDINARY = "Zürich 病院 می\u200cشود"
NAMES = ["a\rb.png", "c\nd.png", "e\tf.png", "g\x1bh.png"]


def invoke(*words, **keywords):
    return CliRunner().invoke(main.app, list(map(str, words)), catch_exceptions=False, **keywords)


def controls(result):
    printed = (result.stdout_bytes + result.stderr_bytes).decode()
    return re.findall("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", printed)


def raising(error):
    def fail(*_arguments, **_keywords):
        raise error

    return fail


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_class_folders(tmp_path_factory.mktemp("data"), {HOSTILE: 20, ORDINARY: 20})


@pytest.fixture(scope="module")
def predict(tmp_path_factory, data):
    run, images = tmp_path_factory.mktemp("run"), tmp_path_factory.mktemp("images")
    quick_run(run, {"data.source": data, "method": "lda", "rounds": 1})
    for name in NAMES:
        shutil.copy(min((data / HOSTILE).iterdir()), images / name)
    return ["predict", "--factory", "helpers:mlp", str(run), str(images)]


def test_class_names_are_escaped_and_ordinary_unicode_stays(data):
    result = invoke("check", "--data", data)
    assert (result.exit_code, controls(result)) == (0, [])
    assert SHOWN in result.stdout
    assert ORDINARY in result.stdout


@pytest.mark.parametrize("terminal", ["0", "1"])
def test_progress_is_escaped(tmp_path, terminal):
    flags = as_flags(QUICK | {"rounds": 1, "method": "fedavg"})
    words = ("run", "--engine", "inline", "--out", tmp_path / f"{HOSTILE}\n[bold]", *flags)
    result = invoke(*words, env={"TTY_COMPATIBLE": terminal, "TERM": "xterm"})
    assert rf"{tmp_path}/{SHOWN}\n[bold]" in result.stderr
    assert terminal == "1" or not controls(result)  # the live bar has codes of its own


@pytest.mark.parametrize(
    "words",
    [
        ["run", f"{HOSTILE}.toml"],
        ["run", "--set", f"{HOSTILE}=1"],
        ["run", f"--{HOSTILE}"],
        [f"--{HOSTILE}"],
        ["methods", HOSTILE],
        ["report", HOSTILE],
    ],
    ids=ascii,
)
def test_errors_are_escaped(words):
    result = invoke(*words)
    assert (result.exit_code, controls(result)) == (2, [])
    assert SHOWN in result.stderr


def test_a_table_keeps_its_lines_and_columns():
    rows = [
        {"method": name, "few_mean": None, "failed": 0, "seeds": 1} for name in ("a\n\x1b", "b")
    ]
    table = [row | {"few_std": None, "balanced_accuracy_mean": None} for row in rows]
    table = [row | {"balanced_accuracy_std": None} for row in table]
    verdict = {"task": "single-label", "score": "accuracy", "conclusion": []}
    lines = format_comparison(table, verdict).splitlines()
    assert lines == ["method   seeds", r"a\n\x1b      1", "b            1"]


def test_warnings_and_logs_are_escaped(monkeypatch, caplog):
    def noisy(*_arguments, **_keywords):
        warnings.warn(HOSTILE, stacklevel=1)
        logging.getLogger("library").error("%s", HOSTILE, exc_info=ValueError(HOSTILE))
        return []

    monkeypatch.setattr(api, "study", noisy)
    assert invoke("study").stderr == f"Warning: {SHOWN}\n"
    assert caplog.text.count(SHOWN) == 2


def test_no_command_prints_past_the_gate():
    files = Path(main.__file__).parent.glob("*.py")
    printing = re.compile(r"\b(print|echo|secho|std(out|err)\.write)\(|writer\(sys")
    assert [file.name for file in files if printing.search(file.read_text())] == ["terminal.py"]


def test_predicts_csv_parses_to_the_true_paths(predict):
    text = invoke(*predict).stdout_bytes.decode()
    rows = list(csv.DictReader(io.StringIO(text, newline="")))
    assert [Path(row["path"]).name for row in rows] == [*NAMES[:3], r"g\x1bh.png"]
    assert {row["label"] for row in rows} == {SHOWN}
    assert 'e\tf.png",' in text


def test_predict_escapes_line_breaks_on_a_terminal(predict, monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := io.StringIO())
    terminal.isatty = lambda: True
    main.app(predict, standalone_mode=False)
    names = [Path(row["path"]).name for row in csv.DictReader(terminal.getvalue().splitlines())]
    assert names == [r"a\rb.png", r"c\nd.png", r"e\tf.png", r"g\x1bh.png"]


def test_a_stored_table_quotes_a_carriage_return(tmp_path):
    write_csv(tmp_path / "t.csv", [{"candidate": "a\rb", "rank": 1}])
    assert (tmp_path / "t.csv").read_bytes() == b'candidate,rank\n"a\rb",1\n'


@pytest.mark.parametrize(
    ("command", "target"),
    [
        ("run", "fedmeadow.api.run"),
        ("study", "fedmeadow.cli.results.format_study"),
        ("methods", "fedmeadow.strategies.registry.method_table"),
    ],
)
def test_an_unexpected_error_gives_its_place_and_no_traceback(monkeypatch, command, target):
    monkeypatch.setattr(api, "study", lambda *_, **__: [])
    monkeypatch.setattr(target, fail := raising(EOFError(HOSTILE + "\nround 1")))
    result = invoke(command, env={"FEDMEADOW_TRACEBACK": None})
    *message, place = result.stderr.splitlines()
    assert (result.exit_code, message) == (1, [f"Error: EOFError: {SHOWN}", "  round 1"])
    assert place.startswith(f"Raised at {__file__}:{fail.__code__.co_firstlineno + 1}.")
    traced = invoke(command, env={"FEDMEADOW_TRACEBACK": "1"})
    assert (traced.exit_code, controls(traced)) == (1, [])
    assert "Traceback (most recent call last)" in traced.stderr


@pytest.mark.parametrize("line", ["--version", "cache list", "adapt --help"])
@pytest.mark.sampled
def test_a_closed_pipe_is_quiet(line):
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing) as closed:
        command = [sys.executable, "-m", "fedmeadow", *line.split()]
        buffered = os.environ | {"PYTHONUNBUFFERED": ""}
        result = subprocess.run(command, stdout=closed, stderr=subprocess.PIPE, env=buffered)
    assert (result.returncode, result.stderr) == (141, b"")


def test_another_broken_pipe_is_an_error(monkeypatch):
    monkeypatch.setattr(api, "run", raising(BrokenPipeError(32, "Broken pipe")))
    result = invoke("run")
    assert result.exit_code == 1
    assert result.stderr.startswith("Error: BrokenPipeError")


@pytest.mark.parametrize(
    ("line", "target", "advice"),
    [
        ("run", "api.run", "add --resume"),
        ("serve", "api.serve", "add --resume"),
        ("compare --methods a", "api.compare", "with its folder as --out"),
        ("diagnose", "api.diagnose", "with its folder as --out"),
        ("rank --candidates a", "api.rank", "with its folder as --out"),
        ("join --data a", "deployment.join.choose_connection", "To rejoin"),
        ("study", "api.study", "Interrupted.\n"),
        ("export a --to b", "inference.find_model.load_model", "Interrupted.\n"),
        ("federation add a b", "deployment.issuing.add_sites", "Interrupted.\n"),
    ],
)
def test_the_advice_after_ctrl_c_fits_the_command(monkeypatch, line, target, advice):
    monkeypatch.setattr(f"fedmeadow.{target}", raising(KeyboardInterrupt()))
    result = invoke(*line.split())
    assert result.exit_code == 130
    assert advice in result.stderr
    parameters = get_command(main.app).commands[line.split()[0]].params
    assert set(re.findall(r"--\w+", result.stderr)) <= {o for p in parameters for o in p.opts}


def test_every_command_argument_and_option_has_help():
    commands = [get_command(main.app)]
    for command in commands:
        commands.extend(getattr(command, "commands", {}).values())
        assert command.help, command.name
        assert [parameter.name for parameter in command.params if not parameter.help] == []
