"""Packed layers and models on two ranks of the real TGI."""

import multiprocessing.connection
import os
from pathlib import Path

import pytest
import torch

from tests.models import dequantized_model
from tests.tgi_layers import real, tiny
from tests.tgi_layers.layers import (
    LAYERS,
    inputs,
    open_layer,
    relative_error,
)
from tests.tgi_layers.tiny import TOLERANCE, quantized

pytestmark = [pytest.mark.engine, real.needs_server]
exact_arithmetic = tiny.exact_arithmetic


@pytest.mark.parametrize("case", LAYERS)
def test_the_four_cuts_match_the_whole_layer_on_two_ranks(case, tmp_path):
    real.import_models()
    from text_generation_server.layers import get_linear
    from text_generation_server.utils.dist import FakeGroup
    from text_generation_server.utils.weights import Weights

    from tgi_layers.loading.loader import Loader

    checkpoint, name = open_layer(case, tmp_path)
    dense = checkpoint.weight(name).dequantize()
    x, row_shares = inputs(dense.shape[1]), []
    whole = x @ dense.T
    for rank in 0, 1:
        loader = Loader(checkpoint)
        weights = Weights([], torch.device("cpu"), torch.float32, FakeGroup(rank, 2), loader)
        loader.attach(weights)
        half, quarters = whole.chunk(2, 1)[rank], whole.chunk(4, 1)
        for cut, expected in [
            (weights.get_weights(name), whole),
            (weights.get_weights_col_packed_gate_up(name), torch.cat(quarters[rank::2], 1)),
            (weights.get_multi_weights_col([name, name], 0), torch.cat([half, half], 1)),
        ]:
            assert relative_error(get_linear(cut, None)(x), expected) < 1e-4
        row_shares.append(get_linear(weights.get_weights_row(name), None)(x.chunk(2, 1)[rank]))
    assert relative_error(sum(row_shares), whole) < 1e-4


def generate_on_rank(rank, folders, scratch):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    # TGI asks for oneCCL on a CPU, unless a process group is already there.
    torch.distributed.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=2)
    results = [real.run(real.load(folder, sharded=True)) for folder in folders]
    torch.save(results, Path(scratch, f"rank{rank}"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="joins the ranks through Gloo")
def test_two_shards_match_transformers(tmp_path):
    # With groups of 128, one lies on both ranks. Gloo cannot gather a dense head in TGI's way,
    # and TGI does not split one whose size is odd.
    uneven = {"intermediate_size": 896, "vocab_size": 255}
    wide = uneven | {"hidden_size": 256, "num_key_value_heads": 4, "intermediate_size": 768}
    cases = [
        (
            "llama",
            uneven | {"vocab_size": 256},
            {"bits": 3, "group_size": 128, "act_order": True, "lm_head": True},
        ),
        ("qwen2", uneven, {"target": "awq", "group_size": 128}),
        ("phi3", uneven, {"target": "rotorquant", "group_size": 128}),
        ("llama", wide, {"target": "marlin", "group_size": 128}),
        ("gpt_neox", uneven, {"bits": 2}),
        ("mixtral", uneven, {"bits": 3, "group_size": 128}),
    ]
    folders = [
        quantized(tmp_path / str(i), family, config, **options)
        for i, (family, config, options) in enumerate(cases)
    ]
    context = multiprocessing.get_context("spawn")
    ranks = [context.Process(target=generate_on_rank, args=(i, folders, tmp_path)) for i in (0, 1)]
    for process in ranks:
        process.start()
    multiprocessing.connection.wait([process.sentinel for process in ranks], 900)
    for process in ranks:
        process.join(60)
        process.kill()
    assert [process.exitcode for process in ranks] == [0, 0]
    for folder, generation in zip(
        folders, torch.load(tmp_path / "rank0", weights_only=False), strict=True
    ):
        assert generation.error(dequantized_model(folder)) < TOLERANCE, folder
