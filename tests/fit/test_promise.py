"""The command that `plan` prints, in real vLLM: every user at the end of the context at once."""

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
    ("kind", "cache_bits", "load"),
    [
        ("windows", 16, Load(8, 3072)),
        ("windows", 3, Load(3, 1024)),
        ("hybrid", 16, Load(3, 1024)),
        ("hybrid", 2, Load(3, 1024)),
        ("latent", 16, Load(3, 512)),
    ],
)
def test_it_holds_its_users(tmp_path, kind, cache_bits, load):
    source = open_source(str(saved(TINY[kind], tmp_path)))
    machine = describe("8GB", not torch.cuda.is_available(), None, None)
    ways = (way for way in fitting_ways(source, machine, load) if way.rounding == Rounding(4))
    way = next(way for way in ways if way.parts.setup.cache_bits == cache_bits)
    flags = server_flags(source, way, None, False)
    with engines.serve(tmp_path, *flags, "--skip-tokenizer-init") as server:
        assert most_at_once(server, load) == load.users
        assert metric(server, "num_preemptions_total") == 0
