"""Transformers' tensor parallelism on packed layers, in two real processes."""

import os

import pytest
import torch

import quantdock
from quantdock import QuantdockError
from tests import vendor_files
from tests.conformance.tiny import tiny
from tests.modeling.folders import TOKENS, packed_layers
from tests.models import dequantized_model, prompt_logprobs, quantize_folder, save_dense, tiny_model
from tests.quantize.tiny import quantize

BATCH = torch.tensor([TOKENS])


def embedding_gradient(model):
    embedded = model.get_input_embeddings()(BATCH).detach().requires_grad_()
    model(inputs_embeds=embedded, labels=BATCH).loss.backward()
    return embedded.grad


def one_rank(rank, paths, scratch):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE="2",
        CUDA_VISIBLE_DEVICES="",
    )
    torch.distributed.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=2)
    from transformers import AutoModelForCausalLM

    import quantdock.hf  # noqa: F401

    results = []
    for path in paths:
        model = AutoModelForCausalLM.from_pretrained(path, tp_plan="auto")
        held = sum(slot.weight.numel() for slot in packed_layers(model))
        results.append((held, prompt_logprobs(model, TOKENS), embedding_gradient(model)))
    torch.save(results, scratch / f"{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_each_rank_holds_half_and_the_numbers_are_the_dense_twins(folders, tmp_path):
    experts = save_dense(tiny_model("mixtral"), tmp_path / "dense")
    paths = [*folders.values(), quantize_folder(experts, tmp_path / "experts", lm_head=True)]
    torch.multiprocessing.spawn(one_rank, (paths, tmp_path), nprocs=2)
    for rank in range(2):
        for path, found in zip(paths, torch.load(tmp_path / f"{rank}.pt"), strict=True):
            twin, whole = dequantized_model(path), packed_layers(quantdock.load_model(path))
            assert 2 * found[0] == sum(slot.weight.numel() for slot in whole), path
            expected = prompt_logprobs(twin, TOKENS), embedding_gradient(twin)
            torch.testing.assert_close(found[1:], expected, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_packed_tables_and_experts_that_cannot_be_cut(tmp_path):
    models = {
        "tied": tiny_model(tie_word_embeddings=True),
        "untied": tiny_model(),
        "biased": tiny("GptOssForCausalLM"),
    }
    for name, model in models.items():
        dense = save_dense(model, tmp_path / f"{name}-dense")
        quantize(dense, tmp_path / name, method="rtn", head_bits=4, embedding_bits=4, held_out=0)
    paths = [tmp_path / name for name in models]
    torch.multiprocessing.spawn(one_rank, (paths, tmp_path), nprocs=2)
    for rank in range(2):
        for path, found in zip(paths, torch.load(tmp_path / f"{rank}.pt"), strict=True):
            expected = prompt_logprobs(quantdock.load_model(path, dequantize=True), TOKENS)
            torch.testing.assert_close(found[1], expected, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_layers_that_were_joined_or_split(tmp_path):
    builders = vendor_files.in_unlike_parts, vendor_files.stored_fused, vendor_files.gpt_oss
    paths = [build(tmp_path / build.__name__) for build in builders]
    torch.multiprocessing.spawn(one_rank, (paths, tmp_path), nprocs=2)
    for rank in range(2):
        for path, found in zip(paths, torch.load(tmp_path / f"{rank}.pt"), strict=True):
            twin = dequantized_model(path)
            expected = prompt_logprobs(twin, TOKENS), embedding_gradient(twin)
            torch.testing.assert_close(found[1:], expected, atol=1e-3, rtol=0)


def test_other_kinds_of_parallelism_are_refused_by_name(folders):
    with pytest.raises(QuantdockError, match="pp_size"):
        quantdock.load_model(folders["awq"], distributed_config={"pp_size": 2})
