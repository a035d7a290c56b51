"""The scores in summary.json and details.json. Global and personal ones are kept apart."""

from collections.abc import Mapping
from statistics import fmean

from fedmeadow.common.arrays import Array, nest
from fedmeadow.common.models.spec import task_of
from fedmeadow.common.protocol.handshake import Roster
from fedmeadow.common.tasks.decision import Decision
from fedmeadow.common.tasks.scoring import Assessment, Described
from fedmeadow.common.tasks.site_scores import ALONE, GLOBAL, PERSONAL, pool_personal_scores
from fedmeadow.common.tasks.summary import fairness, mean_of
from fedmeadow.strategies.contract.federation_info import FederationInfo
from fedmeadow.strategies.release.delivery import ReleasedModel
from fedmeadow.strategies.rounds.evaluation import Evaluation

Reported = Mapping[str, Mapping[str, float]]  # by client


def global_scores(
    released: ReleasedModel, assessments: Mapping[str, Assessment], federation: FederationInfo
) -> Described:
    """Return the released model's scores on the test and on the validation examples."""
    scoring = federation.task.scoring
    stages = released.stages
    described = {
        split: scoring.reading_aids(assessment, released.decision)
        for split, assessment in {"test": scoring.untested(), **assessments}.items()
    }
    # A model without a global head has no assessment, and yet a score to read first.
    announced = federation.class_counts("test")
    lead = {"score": scoring.lead(announced)} if announced.any() else {}
    statistics = {name: (s.test.statistic, s.validation.statistic) for name, s in stages.items()}
    return {
        **described["test"],
        **lead,
        **({} if "test" in assessments else released.evaluation.test.statistic.scores()),
        **nest("validation_", released.evaluation.validation.statistic.scores()),
        "task": federation.task.name,
        "temperature": released.temperature,
        "validation": described.get("validation"),
        "stages": {name: stage.test.basic for name, stage in stages.items()},
        "validation_stages": {name: stage.validation.basic for name, stage in stages.items()},
        **scoring.breakdown(described["test"], statistics, federation.class_counts("train")),
    }


def client_scores(
    roster: Roster,
    reported: Reported,
    has_global: bool,
    assessed: Mapping[str, Described],
    decision: Decision,
    has_sites: bool,
) -> Described:
    """Return the scores by client. One that was not scored is left out, never counted as 0."""
    task = task_of(roster.model)
    basic = task.scores[0].key
    keys = (f"personal_{basic}", f"personal_validation_{basic}", f"personal_{basic}_on_all")
    summary: Described = {
        key: mean_of(scores.get(key) for scores in reported.values()) for key in keys
    }
    for key, split in (("personal", "test"), ("personal_validation", "validation")):
        pooled = pool_personal_scores(task, assessed, split, decision)
        summary[key] = pooled
        if has_sites and pooled:  # over all examples, as the global model's score is
            summary[f"{key}_{basic}"] = pooled[basic]
    clients = []
    for name, count in roster.samples.items():
        models = assessed.get(name, {})
        clients.append(
            {"name": name, "samples": count, "domain": roster.homes.get(name)}
            | models.get(GLOBAL, {})
            | {model: models[model] for model in (PERSONAL, ALONE) if model in models}
            | {key: reported.get(name, {}).get(key) for key in (basic, "loss", keys[0])}
        )
    served = _served(roster, reported, has_global)
    return summary | {"clients": clients, "fairness": fairness(served.values())}


def domain_scores(
    roster: Roster, last: Evaluation, reported: Reported, has_global: bool
) -> Described:
    """Return the scores by domain, if there are several."""
    if len(roster.domains) < 2:
        return {}
    basic = task_of(roster.model).scores[0].key
    test = last.test.by_domain()
    validation = last.validation.by_domain()
    if not has_global:
        served = _served(roster, reported, has_global)
        for number, domain in enumerate(roster.domains):
            pairs = [served[name] for name in served if roster.homes.get(name) == domain]
            if pairs:
                scores, losses = zip(*pairs, strict=True)
                test[number] = (fmean(scores), fmean(losses))
    unscored = (None, None)
    return {
        "domains": [
            {
                "name": name,
                basic: test.get(number, unscored)[0],
                "loss": test.get(number, unscored)[1],
                f"validation_{basic}": validation.get(number, unscored)[0],
            }
            for number, name in enumerate(roster.domains)
        ],
        "domain_fairness": fairness(test.values()),
        "validation_domain_fairness": fairness(validation.values()),
    }


def gather_details(
    stages: Mapping[str, Evaluation], roster: Roster, census: Mapping[str, Array]
) -> Described:
    """Return the counts behind the summary, by class, client and stage."""
    scoring = task_of(roster.model).scoring
    *_, last = stages.values()
    clients = []
    for client in roster.samples:
        counts = census[client][scoring.class_cells] if client in census else ()
        clients.append(
            {
                "classes": [[label, round(n)] for label, n in enumerate(counts) if n],
                "tested": last.of_client(client)[0],
                "stages": {name: stage.of_client(client)[1] for name, stage in stages.items()},
            }
        )
    by_class = scoring.details({name: stage.test.statistic for name, stage in stages.items()})
    return by_class | {"clients": clients}


def _served(roster: Roster, reported: Reported, has_global: bool) -> dict[str, tuple[float, float]]:
    """Return each client's basic score and loss, with the global model or else with its own."""
    whose = "" if has_global else "personal_"
    basic = whose + task_of(roster.model).scores[0].key
    loss = f"{whose}loss"
    return {name: (held[basic], held[loss]) for name, held in reported.items() if loss in held}
