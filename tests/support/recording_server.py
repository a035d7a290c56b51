"""The `fedmeadow` command, which also keeps all that sites send it in the folder $RECORDS."""

import os
from pathlib import Path
from uuid import uuid4

import numpy as np
from safetensors.numpy import save

from fedmeadow.cli.main import main


def keep(suffix, content):
    (Path(os.environ["RECORDS"]) / f"{uuid4().hex}{suffix}").write_bytes(content)


def record_messages():
    """Every message of a site's stream passes this bridge, before any of our code reads it."""
    from flwr.server.superlink.fleet.grpc_bidi.grpc_bridge import GrpcBridge

    hand_on = GrpcBridge.set_res_wrapper

    def recording(bridge, res_wrapper):
        keep(".message", res_wrapper.client_message.SerializeToString())
        hand_on(bridge, res_wrapper)

    GrpcBridge.set_res_wrapper = recording


def record_totals():
    """A masked message shows nothing, but the total of a secure sum may."""
    from fedmeadow.strategies.privacy import secure_sum

    open_total = secure_sum.from_words

    def recording(*arguments):
        total = open_total(*arguments)
        keep(".safetensors", save({name: np.array(array) for name, array in total.items()}))
        return total

    secure_sum.from_words = recording


if __name__ == "__main__":
    record_messages()
    record_totals()
    main()
