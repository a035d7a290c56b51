"""`method = "auto"` with the model left open, against the default method and model.

    python benchmarks/auto_against_default.py SOURCE... [--seeds 0,1,2] [--set KEY=VALUE]...

Each source is dealt to ten clients at Dirichlet 0.1, unless it names its sites. It prints the mean
test scores over the seeds, `auto`'s least lead in accuracy on any seed, and what it chose.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import Any

from fedmeadow import api
from fedmeadow.common.config.file import parse_overrides

SCORES = ("accuracy", "balanced_accuracy")


def run(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the summary of a run that leaves nothing behind."""
    with tempfile.TemporaryDirectory() as folder:
        return api.run(None, settings, out=Path(folder, "run"), engine="inline")


def row(source: str, seeds: list[int], changes: dict[str, Any]) -> list[str]:
    """Return the cells of one source."""
    runs = [{"data.source": source, "seed": seed, **changes} for seed in seeds]
    defaults = [run(settings) for settings in runs]
    autos = [run(settings | {"method": "auto"}) for settings in runs]
    means = [fmean(one[key] for one in arm) for key in SCORES for arm in (defaults, autos)]
    pairs = zip(autos, defaults, strict=True)
    least_lead = min(auto["accuracy"] - default["accuracy"] for auto, default in pairs)
    chosen = Counter(auto["models"][0]["architecture"] for auto in autos)
    return [
        Path(source).name,
        *(f"{100 * mean:.1f}" for mean in means),
        f"{100 * least_lead:+.1f}",
        ", ".join(f"{model} ({count})" for model, count in chosen.items()),
    ]


def main() -> None:
    """Print a row for each source."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+")
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    seeds = [int(seed) for seed in arguments.seeds.split(",")]
    print("| Data | Default | auto | Default, balanced | auto, balanced | Least lead | Chosen |")
    for source in arguments.sources:
        print(f"| {' | '.join(row(source, seeds, parse_overrides(arguments.set)))} |", flush=True)


if __name__ == "__main__":
    main()
