"""Runs a stock SuperNode, and takes the place of the executor that would run the server's code."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import click
import httpx
import psutil
from flwr.app import Context, RecordDict
from flwr.common.constant import SubStatus
from flwr.proto import runtime_pb2 as calls
from flwr.supercore.constant import TaskType
from flwr.supercore.heartbeat import HeartbeatSender
from flwr.supercore.inflatable.inflatable_utils import ObjectPullError, ObjectPushError
from flwr.supercore.interceptors import (
    RuntimeTokenHttpInterceptor,
    RuntimeVersionHttpInterceptor,
    SuperExecAuthHttpInterceptor,
)
from flwr.supercore.protobuf.client import ProtobufClientInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode.runtime.run_clientapp import push_message

from fedmeadow.common.errors import explain
from fedmeadow.common.protocol.pulling import pull_message, release_message
from fedmeadow.common.storage import write_bytes
from fedmeadow.common.text import printable
from fedmeadow.deployment.connection import Answer, DisconnectedError
from fedmeadow.launch.environment import KEEP_MEMORY, offline_environment

_PAUSE = 0.25  # seconds
_USUAL_DOWNLOAD = 5.0  # seconds
_GIVES_UP_AFTER = 20  # seconds without a SuperLink; `join` then waits for it, and says why
_ACQUIRE = frozenset({"/flwr.proto.Runtime/AcquireTask"})


@dataclass(frozen=True)
class SuperNode:
    """A running SuperNode, whose tasks this process claims through its runtime API."""

    process: "subprocess.Popen[bytes]"
    port: int
    secret: bytes  # without which another user of this machine could claim its tasks
    log: Path

    def serve(self, answer: Answer) -> Iterator[str | None]:
        """Answer messages for ever. Yield the type of each, and None while there is none."""
        self._await_listening()
        proof = SuperExecAuthHttpInterceptor(master_secret=self.secret, protected_methods=_ACQUIRE)
        request = calls.AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])
        with self._runtime(proof) as runtime:

            def next_task() -> str:
                return runtime.AcquireTask(request).token

            while True:
                token = next_task()
                if token:
                    yield self._do_task(token, answer, next_task)
                else:
                    time.sleep(_PAUSE)
                    yield None

    def _do_task(self, token: str, answer: Answer, next_task: Callable[[], str]) -> str:
        """Answer a task's message, and return its type. The task's code is never read."""
        start = time.monotonic()

        def abandoned() -> bool:
            """Return whether the SuperNode went on to another task, as it does if a run ends."""
            return time.monotonic() - start > _USUAL_DOWNLOAD and bool(next_task())

        with self._runtime(RuntimeTokenHttpInterceptor(token)) as runtime, _beating(runtime):
            task = runtime.PullTaskInput(calls.PullTaskInputRequest())
            run = task.run.run_id
            node = task.context.node_id
            TaskIdentity.task_id = task.task_id
            TaskIdentity.run_id = run
            TaskIdentity.node_id = node
            while True:  # the task exists a moment before its message
                found = runtime.PullMessages(calls.PullAppMessagesRequest())
                if found.messages_list:
                    break
                if abandoned():
                    raise self._ended("it dropped a message")
                time.sleep(_PAUSE / 10)
            tree = found.message_object_trees[0]
            message = pull_message(runtime, tree, node, run, abandoned)
            release_message(runtime, tree, node, run)
            reply = answer(message)
            push_message(runtime, reply, Context(run, node, {}, RecordDict(), {}))
            runtime.PushTaskOutput(calls.PushTaskOutputRequest(sub_status=SubStatus.COMPLETED))
        return message.metadata.message_type

    @contextmanager
    def _runtime(self, proof: ProtobufClientInterceptor) -> Iterator[RuntimeHttpClient]:
        """Yield a client of the runtime API. Any fault counts as a broken link.

        The SuperNode is then started anew, and the server sends its message again.
        """
        interceptors = [RuntimeVersionHttpInterceptor(component_name="SuperExec"), proof]
        runtime = RuntimeHttpClient(f"http://127.0.0.1:{self.port}", interceptors=interceptors)
        try:
            with closing(runtime):
                yield runtime
        except (httpx.HTTPError, ObjectPullError, ObjectPushError) as error:
            raise self._ended(explain(error)) from None

    def _await_listening(self) -> None:
        """Wait until the port is known to be the SuperNode's. Nothing is asked of it before."""
        while self.process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                for held in psutil.Process(self.process.pid).net_connections("tcp"):
                    if held.status == psutil.CONN_LISTEN and held.laddr[1] == self.port:
                        return
            time.sleep(_PAUSE)
        raise self._ended(f"exit status {self.process.returncode}")

    def _ended(self, symptom: str) -> DisconnectedError:
        lines = click.unstyle(self.log.read_text(errors="replace")).strip().splitlines()
        errors = [line for line in lines[-10:] if "ERROR" in line or "Error" in line]
        return DisconnectedError(f"The SuperNode stopped: {printable([symptom, *errors][-1])}")


@contextmanager
def running_supernode(arguments: Sequence[str]) -> Iterator[SuperNode]:
    """Yield a stock SuperNode with these arguments, which calls no outside host."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    secret = secrets.token_bytes(32)
    with tempfile.TemporaryDirectory(prefix="fedmeadow-") as scratch:
        home = Path(scratch)
        write_bytes(home / "secret", secret, private=True)
        command = [sys.executable, "-m", "fedmeadow.deployment.superlink.stock_node", *arguments]
        command += [
            "--isolation=process",
            "--host=127.0.0.1",
            f"--port={port}",
            f"--superexec-auth-secret-file={home / 'secret'}",
            f"--max-wait-time={_GIVES_UP_AFTER}",
        ]
        environment = KEEP_MEMORY | offline_environment(home)
        environment["PYTHONPATH"] = os.pathsep.join(str(Path(path).resolve()) for path in sys.path)
        with (home / "log").open("wb") as log:
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, cwd=home
            )
        try:
            yield SuperNode(process, port, secret, home / "log")
        finally:
            try:
                process.communicate(timeout=15)  # closes the pipe
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


@contextmanager
def _beating(runtime: RuntimeHttpClient) -> Iterator[None]:
    """Send a task's heartbeat. Flower's own would interrupt this process when the task is gone."""

    def beat() -> bool:
        with suppress(httpx.HTTPError):
            runtime.SendTaskHeartbeat(calls.SendTaskHeartbeatRequest())
        return True

    sender = HeartbeatSender(beat)
    sender.start()
    try:
        yield
    finally:
        sender.stop()
