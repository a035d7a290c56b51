"""DP-SGD works on a machine that has no C compiler."""

import os
import subprocess
import sys
from copy import deepcopy

import pytest
from helpers import assert_close, plain_plan, random_examples, tiny_model

from fedmeadow.common.notices import UNSENT
from fedmeadow.common.privacy.accountant import Gaussian
from fedmeadow.common.training import dp_sgd

SWITCH = "TORCH_DISABLE_NATIVE_JIT"


@pytest.mark.parametrize(("given", "expected"), [({}, "1"), ({SWITCH: "0"}, "0")])
def test_compiled_kernels_are_off_before_pytorch_is_imported(given, expected):
    inherited = {name: value for name, value in os.environ.items() if name != SWITCH}
    code = f"import os, sys, fedmeadow; print(os.getenv('{SWITCH}'), 'torch' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code], env=inherited | given)
    assert printed.decode().split() == [expected, "False"]


def test_a_compiler_that_fails_changes_no_gradient(monkeypatch):
    def without_headers(*_arguments, **_keywords):
        raise subprocess.CalledProcessError(1, "gcc")

    expected = tiny_model()
    model = deepcopy(expected)
    examples = random_examples(6)
    dp_sgd.train_privately(Gaussian(0.0), 1.0, expected, examples, plain_plan())

    monkeypatch.setattr(dp_sgd, "vmap", without_headers)
    UNSENT.take()
    dp_sgd.train_privately(Gaussian(0.0), 1.0, model, examples, plain_plan())
    assert_close(model.arrays(), expected.arrays())
    assert "one by one" in " ".join(UNSENT.take())
