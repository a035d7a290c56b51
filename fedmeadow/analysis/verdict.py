"""What the terminal, the report and the model card all say of a run, in sentences."""

from collections.abc import Iterator

from fedmeadow.common.tasks.registry import presenter_of
from fedmeadow.common.tasks.summary import ClientScores, ModelScores, Scored, Scores, Summary
from fedmeadow.common.text import some


def gains(summary: Summary) -> Iterator[str]:
    """Yield whether joining paid, where the sites were also trained alone."""
    judged = [site for site in summary.clients if site.alone]
    if not judged:
        return
    for score in presenter_of(summary.task).gain_scores(summary):
        verdicts: dict[str, list[str]] = {"gain": [], "loss": [], "no clear difference": []}
        for site in judged:
            _, gain = joined_model(site)
            low, high = gain.intervals.get(score.key) or (0, 0)
            if low > 0:
                verdicts["gain"].append(site.name)
            elif high < 0:
                verdicts["loss"].append(site.name)
            else:
                verdicts["no clear difference"].append(site.name)
        said = (f"{verdict} at {some(names)}" for verdict, names in verdicts.items() if names)
        yield f"Against training alone, by {score.title}: {'; '.join(said)}."


def joined_model(site: ClientScores) -> tuple[Scores, Scored]:
    """Return the scores of the model that a site got by joining, and its gain over a lone one."""
    joined = site if site.gain or not site.personal else site.personal
    return joined, joined.gain or Scored()


def pooled_personal(summary: Summary) -> Scores | None:
    """Return the personal models' scores over all examples, if the clients are sites.

    A dealt client is scored on a mix of the whole test set instead, so only a mean is fair to it.
    """
    basic = presenter_of(summary.task).basic
    is_dealt = summary.value(f"personal_{basic.key}_on_all") is not None
    return None if is_dealt else summary.personal


def model_title(model: ModelScores) -> str:
    """Return what to call one of several released models."""
    covered = f", without {some(model.unscored, 3)}" if model.unscored else ""
    return f"{model.architecture} at width {model.width:g}{covered}"
