"""diagnosis.json and its report, from the summary of a probe."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedmeadow.analysis.advice import NO_PROBLEM, THRESHOLDS, advise
from fedmeadow.analysis.page import render
from fedmeadow.analysis.reports.findings import FINDINGS, show_findings
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.storage import Format
from fedmeadow.common.tasks.classification.lead import TITLES
from fedmeadow.common.text import percent, some
from fedmeadow.strategies.components.heads.class_statistics import large_upload

_FORMAT = Format("diagnosis", 1)

_ADVICE = """
{{ parts.listing("Why", diagnosis.reasons, "") }}
<p>experiment.toml, beside this page, is your experiment with that method.</p>
<h2>Measures</h2>
<table class="scores">
<thead><tr><th class="name">Measure<th>Here<th>It counts from</thead>
{% for key, threshold in thresholds.items() %}
<tr><td class="name">{{ key|replace("_", " ")|capitalize }}
<td>{{ "%.2f" % diagnosis.measures[key] }}<td>{{ "%g" % threshold }}
{% endfor %}
</table>
<h2>The probe</h2>
<p class="aside">{{ score|capitalize }} in percent on held-out training data, after
{{ diagnosis.probe.rounds }} rounds. The recommendation reads no score.</p>
<table class="scores">
{% for stage, score in diagnosis.probe.scores.items() %}
<tr><td class="name">{{ stage if loop.first else "after " ~ stage }}{{ parts.bar(score) }}
{% endfor %}
<tr><td class="name">always the largest class{{ parts.bar(diagnosis.probe.baseline) }}
</table>
"""
_NOTES = """{{ parts.listing("Notes", diagnosis.probe.notes, "None.") }}"""


def make_diagnosis(
    probe: dict[str, Any], experiment: Experiment, open_keys: list[str]
) -> dict[str, Any]:
    found = probe["findings"]["diagnostics"]
    measures = {key: found[key] for key in THRESHOLDS}
    upload = large_upload(len(probe["classes"]), found["feature_count"])
    advice = advise(measures, experiment, upload, open_keys)
    validated = probe["validation"] or {"score": "accuracy", "baseline": {}, "classes": []}
    key = validated["score"]
    stages = probe["validation_stages" if key == "accuracy" else "validation_balanced_stages"]
    return {
        "format": _FORMAT.version,
        "caveats": probe.get("caveats", []),
        "recommended": advice.recommended,
        "settings": advice.settings,
        "problems": advice.problems,
        "reasons": advice.reasons,
        "measures": measures,
        "probe": {
            "method": probe["method"],
            "rounds": probe["rounds"],
            "clients": len(probe["clients"]),
            "validation": probe["validation_stages"],
            "score": key,
            "scores": stages,
            "baseline": validated["baseline"].get(key),
            "never_predicted": [
                one["name"]
                for one in validated["classes"]
                if one["tested"] and not one["predicted"]
            ],
            "notes": probe["notes"],
        },
        "findings": probe["findings"],
    }


def conclude(diagnosis: dict[str, Any]) -> list[str]:
    problems = diagnosis["problems"] or [NO_PROBLEM]
    return [
        *diagnosis["caveats"],
        f"Use {diagnosis['recommended']}.",
        *problems,
        *probe_in_words(diagnosis["probe"]),
    ]


def probe_in_words(probe: Mapping[str, Any]) -> Iterator[str]:
    stages = (
        f"{percent(score, 1)} {'as trained' if stage == 'trained' else f'after {stage}'}"
        for stage, score in probe["scores"].items()
    )
    yield (
        f"The probe's validation {TITLES[probe['score']]} is {' and '.join(stages)}. Always "
        f"answering the largest class would get {percent(probe['baseline'], 1)}."
    )
    silent = probe["never_predicted"]
    if silent:
        yield f"The probe's model never predicts {some(silent, 10)}."


def diagnosis_report(diagnosis: dict[str, Any]) -> str:
    return render(
        _ADVICE + FINDINGS + _NOTES,
        title="Diagnosis",
        subtitle=f"{diagnosis['probe']['clients']:,} clients",
        stopped=bool(diagnosis["caveats"]),
        conclusion=conclude(diagnosis),
        diagnosis=diagnosis,
        score=TITLES[diagnosis["probe"]["score"]],
        thresholds=THRESHOLDS,
        **show_findings(diagnosis["findings"]),
    )
