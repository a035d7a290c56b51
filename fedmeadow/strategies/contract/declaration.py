"""What a method says of itself, so that no other code needs to know it by name."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from fedmeadow.common.tasks.registry import DEFAULT_TASK, TASKS

# For a method that takes the task's own loss, and never looks at a label or a softmax.
ANY_TASK = frozenset(TASKS)
# For a method that neither sends nor reads anything beyond the noisy sum of the updates.
EITHER_UNIT = frozenset({"example", "client"})
# The two reasons for which a method is private under one `privacy.unit` alone.
READS_SINGLE_UPDATES = "it reads single updates, and the noise is only on their sum"
MIXES_EXAMPLES = "an example's gradient would depend on the client's other examples"


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """What a method supports, must see, sends and does to the head. It is a part's `declares`.

    The defaults are the strictest: one label an example, and no privacy budget. Whether a method
    can run under `privacy.secure` is not declared, since it follows from the hooks that it defines.

    Attributes:
        tasks: The values of `data.task` that it supports, or `ANY_TASK`.
        private_under: The values of `privacy.unit` under which it may run with `privacy.epsilon`.
            A real site takes this only from FedMeadow's own methods.
        why_not_private: Why it is refused under any other unit.
        options_not_private: The keys of its table whose present values no budget covers, and why.
        needs_images: It takes no other kind of data.
        needs_sgd: Why it cannot run with another optimiser, if it cannot.
        needs_trained_backbone: Why it cannot run with a frozen backbone or none, if it cannot.
        needs_one_architecture: It fixes one classifier for one architecture's features.
        uses_proxy: It needs the examples of `distill.proxy`.
        reads_models: It reads each client's model in `refine`, as `Round.cohort`.
        pools_data: One client trains on everyone's data, which only a simulation can do.
        predicts_locally: A client runs the model that it receives in evaluation mode.
        weighs_at_client: `weight` reads nothing but its update, so a client can call it before a
            secure sum.
        withholds: Clients keep the arrays whose names begin so out of their replies.
        sends_by_class: Clients send statistics of each class's features, so a site holds its
            option `min-count` to the site's own.
        informs_peers: Every client gets the total of its answers, which describe the inputs. So a
            site must allow it by name, and answers only in a secure sum.
        least_reported: The fewest examples of a class that a client must hold for `answer` to
            cover that class.
        fits_head: Its finish fits a new global head, whatever the head was before.
        freezes_head: The global head must stay as it began.
        balances: The head that it releases favours no class for being frequent.
        finish_only: It acts only after training, so it can follow any Strategy.
        finish_options: The options that only its finish and its personal models read. Runs that
            differ in no others can share their rounds.
    """

    # What it supports
    tasks: Collection[str] = (DEFAULT_TASK,)
    private_under: Collection[str] = ()
    why_not_private: str = "what it sends has not been accounted for"
    options_not_private: Mapping[str, str] = field(default_factory=dict)
    needs_images: bool = False
    needs_sgd: str = ""
    needs_trained_backbone: str = ""
    needs_one_architecture: bool = False
    # What it must see
    uses_proxy: bool = False
    reads_models: bool = False
    pools_data: bool = False
    predicts_locally: bool = False
    weighs_at_client: bool = False
    # What its clients send
    withholds: tuple[str, ...] = ()
    sends_by_class: bool = False
    informs_peers: bool = False
    least_reported: int = 1
    # What it does to the model
    fits_head: bool = False
    freezes_head: bool = False
    balances: bool = False
    finish_only: bool = False
    finish_options: Collection[str] = ()
