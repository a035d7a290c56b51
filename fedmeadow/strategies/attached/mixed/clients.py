"""The Grid of attached nodes that each run one of a user's models, as the round loop sees it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from flwr.app import ArrayRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedmeadow.common.arrays import Arrays, are_unnamed
from fedmeadow.common.config.settings import Experiment
from fedmeadow.common.errors import InputError
from fedmeadow.common.protocol.attached import NO_FEATURES, Meeting, NodeModel
from fedmeadow.common.text import list_failures, printable
from fedmeadow.strategies.attached.clients import AttachedClients
from fedmeadow.strategies.attached.exchanges import agreed_head, meet
from fedmeadow.strategies.attached.mixed.federation import MixedFederation
from fedmeadow.strategies.attached.mixed.mixture import Mixture
from fedmeadow.strategies.attached.mixed.models import Catalogue, OwnModel
from fedmeadow.strategies.attached.mixed.proxy import ProxyBatches
from fedmeadow.strategies.channel.clients import (
    Directory,
    ForeignClients,
    Names,
    log_warning,
)
from fedmeadow.strategies.channel.participation import TooFewRepliesError
from fedmeadow.strategies.flower.arguments import Arguments

ANY_MODEL = Meeting(shapes=None, parts="{}", summed=NO_FEATURES)
_UNLISTED = (
    "its model is none of the Strategy's. Add it to model=[...], or correct attach(model=...)"
)


class MixedClients(AttachedClients):
    """It renames each node's arrays on their way, so that the methods and the node see their own.

    Making it meets the nodes. The model of an evaluation holds all the user's models, each below
    the `label` of its spec, and a node gets its own.

    Attributes:
        errors: What each node said when its training last failed.
        statistics: The running statistics of the model that each node returned last.

    Raises:
        InputError: A node is not ready, the nodes' models are not the listed ones, or the proxy
            does not fit them.
    """

    _federation: MixedFederation

    def __init__(self, grid: Grid, mixture: Mixture, arguments: Arguments, timeout: float) -> None:
        if isinstance(grid, Directory):
            raise InputError(
                "`model` and `proxy` are for your own ClientApp on the plain Grid. Leave them out "
                "with connect, whose experiment names both."
            )
        self._present = ForeignClients(grid, arguments.sampling(seed=0).nodes_to_await)
        self._catalogue = Catalogue(mixture.factories)
        self._key = arguments.arrayrecord_key
        self._timeout = timeout
        self._training: set[str] = set()  # the ids of the messages that await a trained model
        self.errors: dict[str, str] = {}
        self.statistics: dict[str, Arrays] = {}
        nodes = self._present.client_names()
        met = meet(grid, nodes, ANY_MODEL, timeout, strict=True)
        models = self._catalogue.with_heads(self._heads(met))
        holders, _ = self._match(met, models)
        proxy = ProxyBatches(mixture.proxy, models, mixture.distill)
        experiment = Experiment(rounds=0, distill=mixture.distill)
        super().__init__(grid, nodes, MixedFederation.holding(experiment, models, holders, proxy))

    def federation(self) -> MixedFederation:
        """Return what is known of the nodes and their models."""
        return self._federation

    def client_names(self) -> dict[int, str]:
        """Return the nodes that are there, after a meeting with those that have just joined."""
        present = self._present.client_names()
        new = {node: name for node, name in present.items() if node not in self._nodes}
        if new:
            self._nodes |= new
            self._admit(new)
        return {node: name for node, name in present.items() if name in self._federation.holders}

    def get_node_ids(self) -> Iterable[int]:
        """Return the nodes that a wrapped Strategy may draw."""
        return list(self.client_names())

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        """Send training and evaluation to the user's handlers, and questions to ours."""
        messages = list(messages)
        kinds = {message.metadata.message_type for message in messages}
        if not kinds & {MessageType.TRAIN, MessageType.EVALUATE}:
            return super().push_messages(messages)
        for message in messages:
            model = self._model_at(message.metadata.dst_node_id)
            prefix = f"{model.spec.label}/" if MessageType.EVALUATE in kinds else ""
            ours = message.content.array_records[self._key]
            theirs = ArrayRecord({name: ours[prefix + key] for name, key in model.names.items()})
            message.content = RecordDict({**message.content, self._key: theirs})
        ids = list(self._grid.push_messages(messages))
        self._training = set(ids) if MessageType.TRAIN in kinds else set()
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        """Yield the replies that have come, with a trained model under the methods' names."""
        for reply in self._grid.pull_messages(message_ids):
            node = reply.metadata.src_node_id
            if reply.metadata.reply_to_message_id not in self._training or node not in self._nodes:
                yield reply
                continue
            if reply.has_error():
                self.errors[self._nodes[node]] = printable(reply.error.reason or "")
            else:
                for key, record in list(reply.content.array_records.items()):
                    renamed = _renamed(record, self._model_at(node))
                    reply.content[key] = renamed
                    self.statistics[self._nodes[node]] = _running_statistics(renamed)
            yield reply

    def _model_at(self, node: int) -> OwnModel:
        return self._federation.holders[self._nodes[node]]

    def _heads(self, met: Mapping[str, NodeModel]) -> dict[int, str]:
        """Return the name of each listed model's head, as its nodes have found it."""
        places = {name: self._catalogue.place_of(node.shapes) for name, node in met.items()}
        unlisted = {name: _UNLISTED for name, place in places.items() if place is None}
        if unlisted:
            raise InputError(f"Not every node is ready. Node {list_failures(unlisted)}.")
        heads = {}
        for place, title in enumerate(self._catalogue.titles):
            its_nodes = [node for name, node in met.items() if places[name] == place]
            if not its_nodes:
                raise InputError(
                    f"None of the {len(met)} nodes has {title}, so nothing would train it. Give "
                    "attach a `model` that chooses by the node's Context, or raise "
                    "min_available_nodes if more nodes are to come."
                )
            heads[place] = agreed_head(its_nodes, title)
        return heads

    def _match(
        self, met: Mapping[str, NodeModel], models: Sequence[OwnModel]
    ) -> tuple[dict[str, OwnModel], dict[str, str]]:
        """Return each node's model, and why the other nodes have none."""
        holders = {}
        for name, node in met.items():
            place = self._catalogue.place_of(node.shapes)
            if place is not None and models[place].head.name == node.head:
                holders[name] = models[place]
        return holders, dict.fromkeys(met.keys() - holders.keys(), _UNLISTED)

    def _admit(self, nodes: Names) -> None:
        try:
            met = meet(self._grid, nodes, ANY_MODEL, self._timeout, strict=False)
        except TooFewRepliesError as error:
            log_warning(str(error))
            return
        holders, unlisted = self._match(met, self._federation.models)
        self._federation.holders.update(holders)
        if unlisted:
            log_warning(f"Left out: {list_failures(unlisted)}.")


def _renamed(record: ArrayRecord, model: OwnModel) -> ArrayRecord:
    """A name that the model lacks stays, for the round's checks to refuse."""
    names = model.names
    if are_unnamed(record):
        names = {str(place): name for place, name in enumerate(names.values())}
    return ArrayRecord({names.get(name, name): array for name, array in record.items()})


def _running_statistics(record: ArrayRecord) -> Arrays:
    endings = (".running_mean", ".running_var")
    return {name: array.numpy() for name, array in record.items() if name.endswith(endings)}
