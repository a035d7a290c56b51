"""What a real site decides for itself: its node config."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from fedmeadow.client.site.site_reading import as_read_here, own_keys
from fedmeadow.client.site.terms import ANY, Terms, listed_methods
from fedmeadow.common.config.file import anchor_source
from fedmeadow.common.config.settings import Experiment, validate
from fedmeadow.common.config.table import Table
from fedmeadow.common.errors import ExperimentError, InputError
from fedmeadow.common.models.spec import is_factory
from fedmeadow.common.privacy.budget import Budget
from fedmeadow.common.privacy.identity import Identity
from fedmeadow.common.privacy.ledger import PrivacyLedger
from fedmeadow.common.privacy.secure_terms import FEWEST
from fedmeadow.common.site_names import check_name


class SiteSettings(Table):
    name: str = ""
    data: str = ""
    state: str = ""
    max_width: float = Field(1.0, gt=0, le=1)
    # The model factories that it will run, with commas. A bare SuperNode runs any code anyway.
    factories: str = "*"
    methods: str = ANY  # that it allows, with commas
    # The groups of a class whose statistics it will send. 0: five, but any number in a secure sum.
    min_count: int = Field(0, ge=0)
    require: Literal["", "secure"] = ""
    min_sites: int = Field(FEWEST, ge=FEWEST)  # of a secure sum that it will be in
    max_epsilon: float | None = Field(None, gt=0)  # of all its runs together
    max_delta: float = Field(1e-5, gt=0)  # of each run, if it has that limit
    bundle: str = ""  # the folder of its credentials, by which it knows its peers
    reading: str = ""  # its own keys of [data], as a JSON object

    @classmethod
    def of(cls, node_config: Mapping[str, object]) -> Self | None:
        """None for a node of a simulation. Keys that are not ours may belong to other apps."""
        known = cls().model_dump()
        own = {key: value for key, value in node_config.items() if key in known}
        if not own.keys() & {"name", "data"}:
            return None
        settings = validate(cls, own, "node-config: ")
        if not (settings.name and settings.data):
            raise InputError('A site\'s node config needs both name="NAME" and data="FOLDER".')
        check_name(settings.name)
        listed_methods(settings.methods)  # refuses a mistyped one
        own_keys(settings.reading)
        return settings.changed(data=anchor_source(settings.data, Path.cwd()))

    @property
    def state_folder(self) -> Path:
        """Always under the site's name, so sites on one machine cannot share state by mistake."""
        if self.state:
            return Path(self.state).expanduser().resolve() / self.name
        home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
        return Path(home) / "fedmeadow" / self.name

    @property
    def terms(self) -> Terms:
        privacy = self.require == "secure", self.max_epsilon, self.max_delta
        return Terms(listed_methods(self.methods), self.min_count, *privacy)

    def privacy_ledger(self, experiment: Experiment, run: str) -> PrivacyLedger:
        limit = self.max_epsilon or math.inf
        return PrivacyLedger(self.state_folder, run, Budget.of(experiment), limit)

    @property
    def identity(self) -> Identity | None:
        return Identity.open(Path(self.bundle).expanduser()) if self.bundle else None

    def adopt(self, experiment: Experiment) -> Experiment:
        """The server's experiment, on this site's data."""
        for name in filter(is_factory, experiment.model.names):
            if not {"*", name} & set(self.factories.split(",")):
                raise ExperimentError(
                    f"The experiment's model runs the code '{name}'. If the site trusts it, it "
                    "must name it with --factory."
                )
        data = as_read_here(experiment.data, self.reading, self.data, experiment.format == 1)
        return experiment.changed(data=data.changed(source=self.data, limit=0))
