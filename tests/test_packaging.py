"""What an installation and the container image bring along."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DOCKERFILE = (ROOT / "deploy" / "Dockerfile").read_text()


def list_requirements(folder, **arguments):
    """Run the Dockerfile's own command on the files that it has copied by then."""
    admitted = (ROOT / "deploy" / "Dockerfile.dockerignore").read_text().splitlines()
    for name in re.search(r"^COPY (.*) /source/$", DOCKERFILE, re.MULTILINE)[1].split():
        assert f"!{name}" in admitted
        shutil.copy(ROOT / name, folder)
    command = re.search(r"&& python (.*) >requirements.txt", DOCKERFILE)[1]
    defaults = dict(re.findall(r"^ARG (\w+)=(.*)$", DOCKERFILE, re.MULTILINE))
    return subprocess.run(
        f"{shlex.quote(sys.executable)} {command}",
        shell=True,
        cwd=folder,
        env=os.environ | defaults | arguments,
        capture_output=True,
        text=True,
    )


def test_the_image_has_what_a_site_may_be_asked_to_read_or_train(tmp_path):
    listed = list_requirements(tmp_path).stdout.splitlines()
    assert set(PROJECT["dependencies"]) <= set(listed)
    needed = {"opacus", "dp-accounting", "pydicom", "transformers", "peft", "timm", "openpyxl"}
    assert needed <= {Requirement(line).name for line in listed}


def test_the_images_extras_can_be_left_out_and_a_mistyped_one_stops_the_build(tmp_path):
    assert list_requirements(tmp_path, EXTRAS="").stdout.splitlines() == PROJECT["dependencies"]
    mistyped = list_requirements(tmp_path, EXTRAS="privacy,dicon")
    assert mistyped.returncode == 1
    assert "'dicon', which is no extra" in mistyped.stderr


def test_no_peft_is_admitted_that_cannot_import_transformers_5():
    requirements = map(Requirement, PROJECT["optional-dependencies"]["text"])
    (peft,) = (requirement for requirement in requirements if requirement.name == "peft")
    assert "0.17.1" not in peft.specifier
    assert "0.18.0" in peft.specifier
