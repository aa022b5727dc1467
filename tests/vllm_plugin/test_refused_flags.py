import os
import subprocess
import sys

import pytest

from quantdock.bench.server import free_port
from tests.golden_layers import GOLDEN

pytestmark = [pytest.mark.engine, pytest.mark.slow]


@pytest.mark.parametrize(
    ("flags", "environment", "message"),
    [
        ("--kv-cache-dtype rotorquant4 --block-size 8", {}, "a RotorQuant KV cache does not work"),
        ("--quantization quantdock", {"QUANTDOCK_KERNEL": "typo"}, "unknown kernel 'typo'"),
    ],
    ids=["by the server", "by its worker"],
)
def test_a_refusal_has_no_traceback(flags, environment, message):
    address = "--host", "127.0.0.1", "--port", str(free_port())
    serve = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", GOLDEN / "f957712/gptq"]
    result = subprocess.run(
        [*serve, *address, *flags.split()],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 1 and f"error: {message}" in result.stdout
    assert "Traceback" not in result.stdout
