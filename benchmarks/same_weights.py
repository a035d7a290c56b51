"""Whether two commits, or a commit and the working tree, give the same weights on tiny runs.

Each side runs in one process, and only through `api.run`, so it may be arranged in any way.
"""

import argparse
import hashlib
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from fnmatch import fnmatch
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from safetensors.numpy import load_file

ROOT = Path(__file__).resolve().parents[1]
SURFACE = "tests/released/surface.txt"  # a test holds its methods equal to the registry's
LIBRARIES = ("flwr", "numpy", "pillow", "scikit-learn", "torch", "torchvision")
MODELS = ("model.safetensors", "models/*.safetensors", "clients/*/personal.safetensors")
ERROR = "error"

Results = dict[str, dict[str, Any]]  # by case: each tensor's digest, and each accuracy

TINY: dict[str, Any] = {
    "format": 1,  # so that both sides have the same defaults
    "rounds": 3,
    "model.name": "convnet",  # with BatchNorm
    "data.image-size": 8,
    "data.limit": 150,
    "partition.clients": 3,
    "partition.alpha": 0.5,
    "train.batch-size": 25,
    "train.precision": "fp32",
    "train.device": "cpu",
    "evaluate.every": 0,
    "ccvr.samples": 50,
    "fedloge.steps": 50,
    "fedetf.cycles": 1,
    "fedbabu.epochs": 1,
    "fedrep.head-epochs": 1,
    "creff.features": 5,
    "creff.matching-steps": 3,
    "creff.epochs": 3,
    "distill.proxy": "proxy",
    "distill.samples": 16,
    "distill.batch-size": 8,
    "distill.generator-steps": 1,
}
WIDTHS = {"model.widths": [1.0, 0.5, 0.25]}
PARTIAL = {"partition.clients": 6, "train.fraction": 0.5}
COMPOSITIONS: dict[str, dict[str, Any]] = {
    "no-batchnorm": {"method": "fedprox+fedavgm+ccvr", "model.name": "cnn", "data.image-size": 16},
    "widths": {"method": "heterofl+lda+prior", **WIDTHS},
    "widths-control": {"method": "heterofl+scaffold", **WIDTHS},
    "widths-rolling": {"method": "fedrolex+fedetf", **WIDTHS},
    "widths-distilled": {"method": "fedfd", **WIDTHS},
    "widths-rolling-distilled": {"method": "fedrolex+fedfd", "model.widths": [0.5, 0.25]},
    "widths-generator": {"method": "feddf", "distill.proxy": "generator", **WIDTHS},
    "fraction": {"method": "fedloge+fedpw+ccvr", **PARTIAL},
    "fraction-state": {"method": "scaffold+ditto", **PARTIAL},
    "augment": {"method": "moon", "data.augment": "crop-flip"},
    "schedule": {"train.schedule": "cosine", "train.clip": 1.0, "train.weight-decay": 0.01},
    "lda-head": {"method": "fedavg", "model.head": "lda"},
    "secure": {"method": "fedavg+ccvr", "ccvr.secure": True},
    "validation": {"method": "fedavg+lda+prior", "data.validation": 0.2, "evaluate.every": 1},
}


def read_results(run: Path, summary: dict[str, Any]) -> dict[str, Any]:
    """Tensors, not files: a header may change while the model stays the same."""
    results = dict(accuracies(summary, "summary"))
    for file in sorted(file for pattern in MODELS for file in run.glob(pattern)):
        for name, array in load_file(file).items():
            digest = hashlib.sha256(array.tobytes()).hexdigest()[:16]
            results[f"{file.relative_to(run)} {name}"] = f"{array.dtype}{array.shape} {digest}"
    return results


def accuracies(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from accuracies(inner, f"{path}.{key}")
    elif any(word in path for word in ("accuracy", "stages", "alternatives")):
        yield path, value


def run_here(tree: Path, cases: list[str]) -> None:
    """The process of one side, in a scratch folder."""
    from fedmeadow import api

    if not Path(api.__file__).is_relative_to(tree):
        sys.exit(f"Python found {api.__file__}, which is not in {tree}.")
    (proxy := Path("proxy", "any")).mkdir(parents=True)
    for number, image in enumerate(np.random.default_rng(0).integers(256, size=(20, 8, 8))):
        Image.fromarray(image.astype(np.uint8)).save(proxy / f"{number}.png")
    results: Results = {}
    for case in cases:
        settings, out = TINY | COMPOSITIONS.get(case, {"method": case}), Path("runs", case)
        try:
            results[case] = read_results(out, api.run(None, settings, out=out, engine="inline"))
        except Exception as error:
            results[case] = {ERROR: f"{type(error).__name__}: {error}"}
    Path("results.json").write_text(json.dumps(results))


def run_tree(tree: Path, cases: list[str]) -> Results:
    with tempfile.TemporaryDirectory() as scratch:
        own = {"PYTHONPATH": str(tree), "FEDMEADOW_CACHE": str(Path(scratch, "cache"))}
        command = [sys.executable, str(Path(__file__).resolve()), "--side", str(tree), *cases]
        subprocess.run(command, cwd=scratch, env=os.environ | own, check=True)
        results: Results = json.loads(Path(scratch, "results.json").read_text())
    return results


def git(*words: str) -> bytes:
    return subprocess.run(["git", "-C", ROOT, *words], stdout=subprocess.PIPE, check=True).stdout


def choose_cases(surface: str, patterns: list[str]) -> list[str]:
    methods = [line.split()[1] for line in surface.splitlines() if line.startswith("method ")]
    return [case for case in [*methods, *COMPOSITIONS] if any(fnmatch(case, p) for p in patterns)]


def cache_file(commit: str) -> Path:
    """Bits repeat only on one machine, with the same libraries and the same cases."""
    setting = (
        platform.uname(),
        sys.version,
        [*map(version, LIBRARIES)],
        Path(__file__).read_text(),
    )
    key = hashlib.sha256(repr(setting).encode()).hexdigest()[:16]
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return home / "fedmeadow-same-weights" / f"{commit}-{key}.json"


def run_revision(revision: str | None, patterns: list[str]) -> Results:
    """None is the working tree."""
    if revision is None:
        return run_tree(ROOT, choose_cases((ROOT / SURFACE).read_text(), patterns))
    commit = git("rev-parse", "--verify", f"{revision}^{{commit}}").decode().strip()
    cases = choose_cases(git("show", f"{commit}:{SURFACE}").decode(), patterns)
    file = cache_file(commit)
    known: Results = json.loads(file.read_text()) if file.exists() else {}
    if missing := [case for case in cases if case not in known or ERROR in known[case]]:
        with tempfile.TemporaryDirectory() as tree:
            archive = git("archive", commit, "fedmeadow")
            subprocess.run(["tar", "-x", "-C", tree], input=archive, check=True)
            known |= run_tree(Path(tree).resolve(), missing)
        file.parent.mkdir(parents=True, exist_ok=True)
        (partial := file.with_suffix(f".{os.getpid()}")).write_text(json.dumps(known))
        partial.replace(file)
    return {case: known[case] for case in cases}


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """A summary may gain keys. A case that fails differs, even if it fails on both sides."""
    if ERROR in old or ERROR in new:
        return [f"old: {old.get(ERROR, 'ran')}", f"new: {new.get(ERROR, 'ran')}"]
    keys = sorted(old.keys() | {key for key in new if not key.startswith("summary.")})
    pairs = ((key, old.get(key, "absent"), new.get(key, "absent")) for key in keys)
    return [f"{key}: {before} -> {after}" for key, before, after in pairs if before != after]


def main() -> None:
    if sys.argv[1:2] == ["--side"]:
        return run_here(Path(sys.argv[2]), sys.argv[3:])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", help="a commit")
    parser.add_argument("new", nargs="?", help="a commit; default: the working tree")
    parser.add_argument(
        "--only",
        default="*",
        metavar="A,B*,...",
        help=f"methods, or any of: {', '.join(COMPOSITIONS)}",
    )
    parser.add_argument("--lines", type=int, default=5, help="differences to show for each case")
    arguments = parser.parse_args()
    patterns = arguments.only.split(",")
    old = run_revision(arguments.old, patterns)
    if unknown := [p for p in patterns if not any(fnmatch(case, p) for case in old)]:
        parser.error(f"{arguments.old} has no case {', '.join(unknown)}")
    new = run_revision(arguments.new, patterns)
    found = {case: differences(old[case], new.get(case, {ERROR: "no such case"})) for case in old}
    for case, lines in found.items():
        if lines:
            print(f"{case}: {len(lines)} differences", *lines[: arguments.lines], sep="\n  ")
    if added := sorted(new.keys() - old.keys()):
        print(f"New, so not compared: {', '.join(added)}")
    print(f"{sum(not lines for lines in found.values())} of {len(found)} cases are the same.")
    sys.exit(any(found.values()))


if __name__ == "__main__":
    main()
