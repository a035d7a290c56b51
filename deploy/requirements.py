"""Print what ./pyproject.toml requires, with the extras that the argument lists between commas.

The image installs these before it copies the source, so that a change of code downloads nothing.
"""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
extras = project["optional-dependencies"]
del extras["dev"]  # it names this package, which pip would look for on the index

requirements = project["dependencies"]
for name in sys.argv[1].replace(",", " ").split():
    if name not in extras:
        sys.exit(f"EXTRAS names '{name}', which is no extra. Choose from: {', '.join(extras)}.")
    requirements += extras[name]
print(*requirements, sep="\n")
