"""diagnosis.json and its report, from the summary of a probe."""

from typing import Any

from fedmeadow.analysis.advice import NO_PROBLEM, THRESHOLDS, advise
from fedmeadow.analysis.findings import FINDINGS, show_findings
from fedmeadow.analysis.page import render
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.storage import Format
from fedmeadow.strategies.components.class_statistics import large_upload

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
<p class="aside">Accuracy in percent on held-out training data, after {{ diagnosis.probe.rounds }}
rounds. So early, a refitted head gains on any data. The recommendation reads no score.</p>
<table class="scores">
{% for stage, score in diagnosis.probe.validation.items() %}
<tr><td class="name">{{ stage if loop.first else "after " ~ stage }}{{ parts.bar(score) }}
{% endfor %}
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
            "notes": probe["notes"],
        },
        "findings": probe["findings"],
    }


def conclude(diagnosis: dict[str, Any]) -> list[str]:
    problems = diagnosis["problems"] or [NO_PROBLEM]
    return [*diagnosis["caveats"], f"Use {diagnosis['recommended']}.", *problems]


def diagnosis_report(diagnosis: dict[str, Any]) -> str:
    return render(
        _ADVICE + FINDINGS + _NOTES,
        title="Diagnosis",
        subtitle=f"{diagnosis['probe']['clients']:,} clients",
        stopped=bool(diagnosis["caveats"]),
        conclusion=conclude(diagnosis),
        diagnosis=diagnosis,
        thresholds=THRESHOLDS,
        **show_findings(diagnosis["findings"]),
    )
