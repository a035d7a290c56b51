"""The tests marked `gpu`, on a stand-in for a card, and the rules that the stand-in keeps."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

TESTS = Path(__file__).parent


@pytest.mark.processes
@pytest.mark.skipif(torch.cuda.is_available(), reason="they run on the card itself")
@pytest.mark.skipif(not (sys.platform == "linux" and torch.version.cuda), reason="no CUDA build")
@pytest.mark.parametrize(
    "share", ["not exhaustive", pytest.param("exhaustive", marks=pytest.mark.exhaustive)]
)
def test_the_gpu_tests_pass_on_the_stand_in(share):
    # Collecting all files would take longer than the tests.
    files = [file for file in sorted(TESTS.rglob("test_*.py")) if "mark.gpu" in file.read_text()]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--stand-in-card"]
    command += ["-m", f"gpu and not processes and {share}", *files]
    child = subprocess.run(command, cwd=TESTS.parent, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout + child.stderr
    assert " passed" in child.stdout


@pytest.mark.gpu
def test_a_tensor_on_the_card_mixes_with_none_on_the_host():
    on_card = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="cuda:0 and cpu"):
        on_card + torch.ones(2)
    with pytest.raises(TypeError, match="cuda:0"):
        on_card.numpy()


@pytest.mark.gpu
def test_a_graph_from_a_side_stream_computes_only_when_replayed(counting):
    total = torch.zeros(2, device="cuda")
    step = torch.ones(2).pin_memory().to("cuda", non_blocking=True)
    on_host = torch.empty(2, pin_memory=True)
    graph = torch.cuda.CUDAGraph()
    side = torch.cuda.Stream()
    with counting() as counts:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            graph.capture_begin()
            total += step
            graph.capture_end()
            graph.replay()
            graph.replay()
            step.record_stream(side)
        torch.cuda.current_stream().wait_event(side.record_event())
        on_host.copy_(total, non_blocking=True)
        side.synchronize()
    assert on_host.tolist() == [2, 2]
    assert (counts.captures, counts.replays) == (1, 2)
    assert (counts.calls, counts.waits.total()) == ({"copy_": 1}, 1)
