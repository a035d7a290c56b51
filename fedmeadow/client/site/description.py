"""A real site holds the server's description of the model to the experiment and to its own keys."""

from fedmeadow.client.site.settings import SiteSettings
from fedmeadow.client.site.site_reading import own_keys
from fedmeadow.common.errors import ExperimentError, PrivacyError
from fedmeadow.common.names.spelling import class_key
from fedmeadow.common.protocol.handshake import RunSetup


def check_description(setup: RunSetup, site: SiteSettings) -> None:
    """Refuse a model that is not the experiment's. This takes no look at the site's data.

    The classes and the columns decide where each example stands in a reply.
    """
    spec = setup.model
    if spec is None:
        return
    data = setup.experiment.data
    # A site holds only the experiment's names to its factories, so no other may be built.
    if spec.architecture not in setup.experiment.model.names:
        raise ExperimentError(f"The experiment has no model '{spec.architecture}'.")
    described = [class_key(name) for name in spec.classes]
    if data.classes and described != list(dict.fromkeys(map(class_key, data.classes))):
        raise PrivacyError("The model's classes are not those of the experiment's data.classes.")
    listed_here = own_keys(site.reading).get("classes", [])
    if not set(map(class_key, listed_here)) <= set(described):
        raise PrivacyError("The model lacks a class of the site's data.classes.")
    if not spec.inputs.is_as_declared(data):
        raise PrivacyError("The model's columns are not those of the experiment's data.columns.")
