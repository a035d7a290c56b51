"""A bare SuperNode starts a process for every message, so the ClientApp must load quickly."""

import subprocess
import sys


def test_the_client_app_loads_without_pytorch():
    code = "import sys, fedmeadow.client.app; print('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "False"
