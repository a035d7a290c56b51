"""What a paper needs of a run, as files: a model card, tables and figures."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from fedmeadow.analysis.figure_file import figure_file
from fedmeadow.analysis.record import Record
from fedmeadow.analysis.reports.model_card import model_card
from fedmeadow.analysis.reports.run_report import learning_charts
from fedmeadow.analysis.score_tables import curve_charts, score_tables
from fedmeadow.common.errors import InputError
from fedmeadow.common.storage import check_empty, write_bytes
from fedmeadow.common.text_file import read_text
from fedmeadow.inference.evaluate import FORMAT, file_digest
from fedmeadow.server.store.run_folder import RunFolder


def publish(folder: RunFolder, to: Path, external: Sequence[Path], anonymous: bool) -> list[Path]:
    summary = folder.config.is_file() and folder.completed_summary()
    if not summary:
        raise InputError(f"{folder.path} holds no completed run. A comparison has its own files.")
    if not folder.model.is_file():
        raise InputError(f"The model {folder.model} does not exist.")
    check_empty(to, "Publishing")
    record = folder.record(summary)
    digest = file_digest(folder.model)
    tests = {f"external-{n}": _read_external(path, digest) for n, path in enumerate(external, 1)}
    stems = [path.stem for path in external]
    titles = [
        key if anonymous else stem + f" ({key})" * (stems.count(stem) > 1)
        for key, stem in zip(tests, stems, strict=True)
    ]
    if anonymous:
        record, tests = _without_names(record, tests)
    files = {
        "model-card.md": model_card(record, digest, dict(zip(titles, tests.values(), strict=True)))
    }
    files |= {f"figures/{k}.svg": figure_file(one) for k, one in learning_charts(record).items()}
    own = record.summary | {"sites": record.summary["clients"]}
    own["curves"] = (record.details or {}).get("curves", {})
    for prefix, scores in {"": own, **{f"{key}-": one for key, one in tests.items()}}.items():
        for table in score_tables(scores, scores["sites"]):
            files |= {f"tables/{prefix}{name}": text for name, text in table.files().items()}
        for name, chart in curve_charts(scores["curves"]).items():
            files[f"figures/{prefix}{name}.svg"] = figure_file(chart)
    for name, text in files.items():
        write_bytes(to / name, text.encode(errors="replace"))
    return [to / name for name in files]


def _read_external(path: Path, digest: str) -> dict[str, Any]:
    try:
        result = json.loads(read_text(path))
        version = result["format"]
        model = result["model_sha256"]
        _ = result["intervals"]
    except (KeyError, RecursionError, TypeError, json.JSONDecodeError):
        raise InputError(f"{path} is not what `fedmeadow evaluate --json` prints.") from None
    FORMAT.check_version(path, version)
    if model != digest:
        raise InputError(f"{path} has the scores of another model than this run's global one.")
    return dict(result)


def _without_names(
    record: Record, tests: Mapping[str, dict[str, Any]]
) -> tuple[Record, dict[str, dict[str, Any]]]:
    """Sites get numbers, in sentences too. The settings that could name one are dropped."""
    sites = [*record.summary["clients"], *(site for one in tests.values() for site in one["sites"])]
    listed = dict.fromkeys(site["name"] for site in sites)
    # In a sentence, a small number cannot be told from a count, so a site of that name keeps it.
    kept = {name: f"site {name}" for name in listed if re.fullmatch(r"\d{1,2}", name)}
    unused = (f"site {n}" for n in count(1) if str(n) not in kept)
    aliases = {name: kept.get(name) or next(unused) for name in listed}
    names = "|".join(map(re.escape, sorted(aliases.keys() - kept, key=len, reverse=True)))
    named = re.compile(rf"(?<!\w)(?:{names or '(?!)'})(?!\w)")

    def hidden(scores: dict[str, Any], sites: str) -> dict[str, Any]:
        said = {
            key: [named.sub(lambda name: aliases[name[0]], text) for text in scores.get(key, ())]
            for key in ("caveats", "warnings")
        }
        return scores | said | {sites: [s | {"name": aliases[s["name"]]} for s in scores[sites]]}

    config = re.sub(r"(?ms)^(source|leave-out) = (\[\n.*?^\]|[^\n]*)$", "", record.config)
    rounds = [{k: v for k, v in line.items() if k != "partial"} for line in record.rounds]
    record = replace(
        record, summary=hidden(record.summary, "clients"), config=config, rounds=rounds
    )
    return record, {key: hidden(one, "sites") for key, one in tests.items()}
