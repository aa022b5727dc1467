"""The command that `plan` prints, in real vLLM: every user at the end of the context at once."""

import math
from dataclasses import replace

import pytest
import torch

from benchmarks.load import metric
from benchmarks.plan import most_at_once
from quantdock.bench.serving import server_flags
from quantdock.fit.machine import Load, describe
from quantdock.fit.source import open_source
from quantdock.fit.ways import Rounding, fitting_ways
from tests import engines
from tests.fit.configs import saved
from tests.fit.tiny import TINY

pytestmark = [pytest.mark.engine, pytest.mark.slow]


@pytest.mark.parametrize(
    ("kind", "cache_bits", "load", "ranks"),
    [
        ("windows", 16, Load(8, 3072), (1, 1)),
        ("windows", 3, Load(3, 1024), (1, 1)),
        ("hybrid", 16, Load(3, 1024), (1, 1)),
        ("hybrid", 2, Load(3, 1024), (1, 1)),
        ("latent", 16, Load(3, 512), (1, 1)),
        ("windows", 16, Load(8, 3072), (1, 2)),
        ("hybrid", 16, Load(3, 1024), (2, 1)),
    ],
)
def test_it_holds_its_users(tmp_path, kind, cache_bits, load, ranks):
    source = open_source(str(saved(TINY[kind], tmp_path)))
    machine = describe("8GB", not torch.cuda.is_available(), None, None)
    machine = replace(machine, count=math.prod(ranks))
    if 0 < torch.cuda.device_count() < machine.count:
        pytest.skip("it needs two GPUs")
    ways = (way for way in fitting_ways(source, machine, load) if way.rounding == Rounding(4))
    way = next(way for way in ways if way.parts.setup[1:] == (cache_bits, *ranks))
    flags = server_flags(source, way)
    with engines.serve(tmp_path, *flags, "--skip-tokenizer-init") as server:
        assert most_at_once(server, load) == load.users
        assert metric(server, "num_preemptions_total") == 0
