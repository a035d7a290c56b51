"""`evaluate.personal-every`: the personal models' scores while the rounds go on."""

from fedmeadow.common.protocol.meter import EVALUATION, UNCOUNTED
from fedmeadow.server.run.gathering import Run
from fedmeadow.server.summary.scores import client_scores
from fedmeadow.strategies.release.delivery import ReleasedModel, rehearse
from fedmeadow.strategies.rounds.context import ServerState


def personal_scores(run: Run, state: ServerState) -> dict[str, float]:
    """Return what the summary would say of the personal models, if the run ended here unfinished.

    It returns nothing unless the round is due and every client answered. Real sites are never
    asked this, so it is no part of a run's traffic.
    """
    every = run.experiment.evaluate.personal_every
    if not every or state.round % every:
        return {}
    engine = run.engine
    meter = engine.context.meter
    queries = engine.queries(state, decisive=False)
    with meter.during(EVALUATION), meter.taking(UNCOUNTED):
        models = []
        for variant in engine.context.variants:
            model = engine.extract(state.model, variant, queries)
            models.append(ReleasedModel(variant, model, model))
        delivery = rehearse(queries, models)
    if delivery.missed:
        return {}
    federation = run.federation
    scores = client_scores(
        run.clients.roster,
        delivery.reported,
        False,
        delivery.assessed,
        models[0].decision,
        federation.has_sites,
    )
    key = f"personal_{federation.task.scores[0].key}"
    return {} if scores[key] is None else {key: scores[key]}
