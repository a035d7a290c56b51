"""A real SuperNode beside a site, before a mock of a SuperLink."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from flwr.proto.fleet_pb2 import ActivateNodeResponse

from fedmeadow.deployment.connection import DisconnectedError
from fedmeadow.deployment.superlink import supernode

pytestmark = pytest.mark.processes


class AdmitsAndFails(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        admits = self.path.endswith(("/register-node", "/activate-node"))
        body = ActivateNodeResponse(node_id=7).SerializeToString() * admits
        self.send_response(200 if admits else 503)
        self.send_header("content-type", "application/protobuf")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def test_a_supernode_that_gives_up_on_its_link_ends_the_connection(monkeypatch):
    monkeypatch.setattr(supernode, "_GIVES_UP_AFTER", 1)
    with ThreadingHTTPServer(("127.0.0.1", 0), AdmitsAndFails) as link:
        threading.Thread(target=link.serve_forever, daemon=True).start()
        arguments = ["--insecure", f"--superlink=127.0.0.1:{link.server_port}"]
        with supernode.running_supernode(arguments) as node:
            with pytest.raises(DisconnectedError, match="The SuperNode stopped"):
                list(zip(range(400), node.serve(None), strict=False))
            assert "SuperNode ID: 7" in node.log.read_text()
        link.shutdown()
