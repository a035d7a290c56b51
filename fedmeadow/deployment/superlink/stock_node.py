"""`flower-supernode`, as a child that signs out and ends when its parent's pipe closes."""

import os
import signal
import sys
import threading

from flwr.supernode.cli.flower_supernode import flower_supernode


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    flower_supernode()
    # It returns when it has given up on its link, and its own server's thread would live on.
    os._exit(1)
