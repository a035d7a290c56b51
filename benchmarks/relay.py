"""A hospital's network as a TCP relay. It counts, and can be slow, stall, cut, or be a proxy."""

import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Self

_LARGE = 50_000  # bytes one way with no answer: part of a model, as opposed to a poll


class Relay(AbstractContextManager["Relay"]):
    """A relay to `target`, whose faults are set through its attributes."""

    rate = 0.0  # bytes a second, for each connection; 0 for no limit
    idle_seconds = 0.0  # after which a silent connection is cut; 0 for never
    stalls_uploads = False
    downloads_to_break = 0  # each is cut, and then every connection for a second
    proxy_status = 0  # with which it answers CONNECT; 0 if it is no proxy

    def __init__(self, target: str, enter: Callable[[], None] = lambda: None) -> None:
        """`enter` moves a thread to the machine on whose loopback the relay listens."""
        host, _, port = target.rpartition(":")
        self._target = (host, int(port))
        self._enter = enter
        self._ready = threading.Event()
        self._over = threading.Event()
        self._broken_until = 0.0
        self.asked_for: list[str] = []  # as a proxy
        self.bytes_up = 0  # from the sites
        self.bytes_down = 0
        self._counting = threading.Lock()

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, daemon=True).start()
        self._ready.wait()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()

    def _accept(self) -> None:
        self._enter()
        with socket.create_server(("127.0.0.1", 0)) as door:
            self.address = f"127.0.0.1:{door.getsockname()[1]}"
            self._ready.set()
            while not self._over.is_set():
                if select.select([door], [], [], 0.1)[0]:
                    threading.Thread(
                        target=self._serve, args=door.accept()[:1], daemon=True
                    ).start()

    def _serve(self, site: socket.socket) -> None:
        with suppress(OSError), site:
            if self.proxy_status:
                asked = site.recv(4096).split()[1].decode()
                self.asked_for.append(asked)
                allowed = asked == "{}:{}".format(*self._target)
                site.sendall(b"HTTP/1.1 %d Proxy\r\n\r\n" % (self.proxy_status if allowed else 403))
                if not allowed or self.proxy_status != 200:
                    return
            with socket.create_connection(self._target) as server:
                self._pass(site, server)

    def _pass(self, site: socket.socket, server: socket.socket) -> None:
        last = site
        streak = 0
        heard = time.monotonic()
        while not self._over.is_set() and time.monotonic() > self._broken_until:
            if self.idle_seconds and time.monotonic() - heard > self.idle_seconds:
                return
            stalled = self.stalls_uploads and last is site and streak > _LARGE
            readable, _, _ = select.select([] if stalled else [site, server], [], [], 0.1)
            for source in readable:
                data = source.recv(1 << 14)
                if not data:
                    return
                streak = streak + len(data) if source is last else len(data)
                last = source
                heard = time.monotonic()
                if self.downloads_to_break and source is server and streak > _LARGE:
                    self.downloads_to_break -= 1
                    self._broken_until = time.monotonic() + 1
                    return
                time.sleep(len(data) / self.rate if self.rate else 0)
                self._count(len(data), is_up=source is site)
                (server if source is site else site).sendall(data)

    def _count(self, size: int, is_up: bool) -> None:
        with self._counting:
            if is_up:
                self.bytes_up += size
            else:
                self.bytes_down += size
