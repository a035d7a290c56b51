"""A completed run's release, kept for the clients that missed it.

The other clients have left by then, so the finishes could not be done again.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fedmeadow.common.arrays import Arrays, nest, unnest
from fedmeadow.common.models.spec import ModelSpec
from fedmeadow.common.protocol.handshake import Roster
from fedmeadow.common.storage import Format
from fedmeadow.common.tasks.decision import Decision
from fedmeadow.server.store.run_folder import RunFolder
from fedmeadow.server.summary.score_warnings import first_caveats, run_warnings
from fedmeadow.server.summary.scores import client_scores, domain_scores
from fedmeadow.strategies.contract.composition import has_global_head
from fedmeadow.strategies.release.delivery import ReleasedModel, deliver, describe_undelivered
from fedmeadow.strategies.rounds.evaluation import Evaluation
from fedmeadow.strategies.rounds.exchange import absent_clients
from fedmeadow.strategies.rounds.queries import Queries

_FORMAT = Format("undelivered release", 3)


@dataclass(frozen=True)
class Undelivered:
    models: list[ReleasedModel]
    reported: dict[str, dict[str, float]]  # by the clients that have it
    assessed: dict[str, dict[str, Any]]

    def save(self, path: Path) -> None:
        arrays: Arrays = {}
        for number, one in enumerate(self.models):
            arrays |= nest(f"{number}/model/", one.model) | nest(f"{number}/trained/", one.replaced)
        models = [
            {
                "spec": one.variant and one.variant.model_dump(),
                "trained": list(one.trained),
                "decision": one.decision.model_dump(),
            }
            for one in self.models
        ]
        _FORMAT.write(
            path, arrays, {"models": models, "reported": self.reported, "assessed": self.assessed}
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        arrays, details = _FORMAT.read(path)
        models = []
        for number, one in enumerate(details["models"]):
            model = unnest(f"{number}/model/", arrays)
            before = model | unnest(f"{number}/trained/", arrays)
            spec = one["spec"] and ModelSpec.model_validate(one["spec"])
            trained = {name: before[name] for name in one["trained"]}
            decision = Decision.model_validate(one.get("decision", {}))
            models.append(ReleasedModel(spec, model, trained, decision=decision))
        return cls(models, details["reported"], details.get("assessed", {}))


def deliver_late(
    queries: Queries, roster: Roster, folder: RunFolder, summary: dict[str, Any]
) -> None:
    """Hand the release to the summary's `undelivered` who are here, and add their scores."""
    kept = Undelivered.load(folder.undelivered)
    waiting = summary["undelivered"]
    delivery = deliver(queries, kept.models, waiting.keys() - absent_clients(queries.context.grid))
    reported = kept.reported | delivery.reported
    assessed = kept.assessed | delivery.assessed
    missed = {name: delivery.missed.get(name, why) for name, why in waiting.items()}
    missed = {name: why for name, why in missed.items() if name not in delivery.reported}
    has_global = has_global_head(queries.context.parts, finished=True)
    federation = queries.context.federation
    assert federation is not None
    decision = kept.models[0].decision
    changes = client_scores(roster, reported, has_global, assessed, decision, federation.has_sites)
    changes["undelivered"] = missed
    if not has_global:
        changes |= domain_scores(roster, Evaluation(federation), reported, has_global)
    outdated = describe_undelivered(waiting)
    now = [describe_undelivered(missed)] if missed else []
    for key in ("caveats", "notes"):
        changes[key] = [new for old in summary[key] for new in (now if old == outdated else [old])]
    Undelivered(kept.models, reported, assessed).save(folder.undelivered)
    earlier = list(first_caveats(summary, federation))
    summary |= changes
    first = list(first_caveats(summary, federation))
    for key in ("caveats", "notes"):
        summary[key] = first + [text for text in summary[key] if text not in earlier]
    if "warnings" in summary:  # earlier releases have none, nor the scores that they read
        summary["warnings"] = run_warnings(summary, federation)
    folder.write_summary(summary)
    if not missed:
        folder.undelivered.unlink()
