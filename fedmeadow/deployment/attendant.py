"""A joined site's answers to the server, over either kind of connection."""

from dataclasses import dataclass, field
from pathlib import Path

from flwr.app import Context, Error, Message, RecordDict
from flwr.common.constant import ErrorCode

from fedmeadow.analysis.cohort.files import TABLE_FILE
from fedmeadow.client.app import app as client_app
from fedmeadow.client.app import refusal_in, setup_in
from fedmeadow.client.failures import told_to_server
from fedmeadow.client.site.journal import Entry
from fedmeadow.client.site.settings import SiteSettings
from fedmeadow.client.site.site_log import SiteLog, logging_to
from fedmeadow.common.errors import InputError
from fedmeadow.common.models.weights_file import MODEL_FILE, MODEL_FORMAT, PERSONAL_FILE
from fedmeadow.common.protocol import wire
from fedmeadow.deployment.connection import RefusedError, Say


@dataclass
class Attendant:
    """Answers the server during one run, and keeps track of whether the site has its models."""

    site: SiteSettings
    say: Say
    stays: bool = False  # then a refusal is said, and the site waits for another run
    folder: Path | None = None  # of the run that the server last named
    awaiting: bool = False  # whether the run has gone on since the last release that it took
    failure: str = ""  # the cause of the latest one, as only the site knows it
    noted: set[str] = field(default_factory=set)  # what has been said of its data already
    _causes: list[str] = field(default_factory=list)  # that the latest reply has kept back

    def answer(self, message: Message) -> Message:
        """Reply to the server. The site's own log hears whatever the reply must not hold."""
        self._causes.clear()
        with logging_to(SiteLog(self.note, self._causes.append)):
            try:
                return self._answer(message)
            except RefusedError:
                raise
            except Exception as error:
                reason = told_to_server(error)
        self._fail(reason)
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)

    def _answer(self, message: Message) -> Message:
        kind = message.metadata.message_type
        site = self.site
        if kind == wire.REFUSE:
            refusal = f"The server refused {site.name}: {refusal_in(message)}."
            if not self.stays:
                raise RefusedError(refusal)
            self._fail(refusal)
        if kind in (wire.REFUSE, wire.PING, wire.END):
            return Message(RecordDict(), reply_to=message)
        setup = setup_in(message)
        self.folder = site.state_folder / setup.run
        if kind not in (wire.DESCRIBE, wire.KEYS):  # keys follow a secure release
            self.awaiting = True
        context = Context(message.metadata.run_id, 0, site.model_dump(), RecordDict(), {})
        reply = client_app(message, context)
        entry = Entry.of(setup, site.name, message, reply)
        if entry.error:
            self._fail(entry.error)
            return reply
        if entry.took_release:
            self.awaiting = False
        if kind != wire.KEYS:  # four to each request; sent.jsonl lists them
            self.say(entry.in_words())
        return reply

    def models(self) -> Path | None:
        """Return the folder of the released models if they are whole there, and otherwise None.

        An earlier process may have received them.
        """
        if self.folder and (self.folder / TABLE_FILE).exists():  # all that a description leaves
            return self.folder
        if self.folder is None or self.awaiting:
            return None
        try:
            for name in (MODEL_FILE, PERSONAL_FILE):
                MODEL_FORMAT.read(self.folder / name)
        except InputError:
            return None
        return self.folder

    def note(self, text: str) -> None:
        """Say this once in a run, though the site reads its data several times."""
        if text not in self.noted:
            self.noted.add(text)
            self.say(text)

    def _fail(self, reason: str) -> None:
        self.failure = " ".join(self._causes) or reason
        self.say(f"Failed: {self.failure}")
