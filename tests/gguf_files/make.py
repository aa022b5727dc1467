"""Makes the files with llama.cpp's converter and programs: `make gguf` runs this."""

import argparse
import json
import runpy
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import sentencepiece
import torch
from safetensors.torch import load_file, save_file
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.gguf_files.models import MIXES, MODELS, PIECES, ROOT, SHAPE, TEXTS, file_of

PROSE = Path(__file__).parents[2] / "LICENSE"
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|user|>\n{{ m.content }}<|end|> \n{% endfor %}"
    "<think> so"
)
CHAT = "<s><|user|>\nHi there<|end|> \n<think> so"
MARKERS = ["<|user|>", "<|end|>", "<|endoftext|>", "[gMASK]", "<|observation|>"]
# Real vocabularies in llama.cpp's source. The patterns that have none are tried on Llama 3's.
VOCABULARIES = "llama-spm", "phi-3", "llama-bpe", "qwen2", "qwen35", "deepseek-llm", "gpt-2"
REAL_CHAT = (
    "<s>[INST] Hi [/INST] <|user|>\n Hi<|end|>\n<|im_start|>user\nHi<|im_end|>\n<think>\n"
    "<|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|> <|endoftext|> x"
    "<\uff5cend\u2581of\u2581sentence\uff5c>"
)


def run(program, *arguments):
    done = subprocess.run([PROGRAMS / program, *map(str, arguments)], capture_output=True)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def convert(folder, output, *flags):
    sys.argv = ["convert", str(folder), "--outfile", str(output), *flags]
    runpy.run_path(str(SOURCE / "convert_hf_to_gguf.py"), run_name="__main__")


def save_model(model, folder):
    """Every layer keeps its input's size, so each one matters to the output."""
    config = AutoConfig.for_model(
        model.model_type, **json.loads(json.dumps(SHAPE | model.settings))
    )
    torch.manual_seed(0)
    built = AutoModelForCausalLM.from_config(config).float()
    for name, parameter in [*built.named_parameters(), *built.state_dict().items()]:
        if parameter.ndim > 1 and "bias" not in name:
            is_turned = model.model_type == "gpt_oss" and parameter.ndim == 3
            parameter.data.normal_(0, parameter.shape[-1 - is_turned] ** -0.5)
        else:
            parameter.data += 0.1 * torch.randn(parameter.shape)
    built.save_pretrained(folder)
    if model.model_type == "glm4_moe":  # with a block for multi-token prediction, as published
        tensors = load_file(folder / "model.safetensors")
        last = {n.replace("layers.1.", "layers.2."): t for n, t in tensors.items() if "rs.1." in n}
        last["model.layers.2.eh_proj.weight"] = torch.randn(256, 512)
        save_file(tensors | {n: t.clone() for n, t in last.items()}, folder / "model.safetensors")


def save_tokenizer(model, folder):
    settings = {"chat_template": TEMPLATE, "bos_token": "<s>", "eos_token": "</s>"}
    if model.tokenizer != PIECES:
        trained = ByteLevelBPETokenizer()
        trained.train([str(PROSE)], 600, special_tokens=["<unk>", "<s>", "</s>", *MARKERS])
        trained.add_tokens(["<think>"])
        PreTrainedTokenizerFast(tokenizer_object=trained, **settings).save_pretrained(folder)
        return
    is_gemma = model.model_type.startswith("gemma")
    spaces = ["\n", "\n\n", *("\u2581" * n for n in range(2, 32))] * is_gemma
    with open(folder / "tokenizer.model", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            input=PROSE,
            model_writer=file,
            model_type="bpe",
            vocab_size=SHAPE["vocab_size"],
            byte_fallback=True,
            user_defined_symbols=[*MARKERS, "<think>", *spaces],
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=not is_gemma,
            minloglevel=2,
        )
    added = enumerate([*MARKERS, "<think>", *spaces], 3)
    decoder = {i: {"content": text, "special": text in MARKERS} for i, text in added}
    settings |= {"tokenizer_class": "LlamaTokenizer", "added_tokens_decoder": decoder}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def make_model(name, model):
    shutil.rmtree(folder := ROOT / name, ignore_errors=True)
    save_model(model, folder)
    save_tokenizer(model, folder)
    # The converter knows a pattern by the hash of a real tokenizer's output.
    import_module("conversion.base").TextModel.get_vocab_base_pre = lambda *_: model.tokenizer
    convert(folder, file_of(name, "F32"), "--outtype=f32", f"--model-name={name}", *model.flags)
    # llama.cpp tells DeepSeek-V2-Lite, which has no such rank, by its number of layers.
    lite = ["--override-kv", "deepseek2.attention.q_lora_rank=int:0"] * (name == "deepseek-v2")
    for mix in "Q8_0", "Q4_K_M", *["MXFP4_MOE"] * (name == "gpt-oss"):
        run("llama-quantize", *lite, file_of(name, "F32"), file_of(name, mix), mix, 1)


def make_mixes():
    source, importance = file_of("llama", "F32"), ROOT / "importance.gguf"
    run("llama-imatrix", "-m", source, "-f", PROSE, "-o", importance, "-c", 128, "-t", 1)
    for mix in MIXES:
        run("llama-quantize", "--imatrix", importance, source, file_of("llama", mix), mix, 1)
    flags = "--split-max-tensors", 20, "--no-tensor-first-split"
    run("llama-gguf-split", *flags, file_of("llama", "Q4_K_M"), ROOT / "split")


def make_vocabularies():
    """Gives the files that hold only a vocabulary."""
    import gguf

    from quantdock.checkpoint.store.gguf.header import read_contents
    from quantdock.checkpoint.store.gguf.tokenizer import SPLITTINGS

    for name in VOCABULARIES:
        shutil.copy(SOURCE / f"models/ggml-vocab-{name}.gguf", ROOT / f"vocabulary-{name}.gguf")
    metadata = read_contents(ROOT / "vocabulary-llama-bpe.gguf").metadata
    for pattern in SPLITTINGS.keys() - set(VOCABULARIES):
        writer = gguf.GGUFWriter(ROOT / f"vocabulary-{pattern}.gguf", "llama")
        for key, value in (metadata | {"tokenizer.ggml.pre": pattern}).items():
            if key.startswith("tokenizer.") and not key.endswith("scores"):
                add = {str: writer.add_string, int: writer.add_uint32, bool: writer.add_bool}
                value = value.tolist() if hasattr(value, "tolist") else value
                add.get(type(value), writer.add_array)(key, value)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
    return sorted(ROOT.glob("vocabulary-*.gguf"))


def tokens_of(path, texts):
    """One text that holds them all, as the program is slow to start."""
    text = "".join(texts)
    (prompt := ROOT / "prompt.txt").write_bytes(text.encode())
    printed = run("llama-tokenize", "-m", path, "-f", prompt, "--ids", "--no-escape")
    return text, json.loads(printed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source")
    parser.add_argument("programs", type=Path, help="the folder that holds llama-quantize")
    parser.add_argument("names", nargs="*", help="only these models, or mixes, or tokens")
    options = parser.parse_args()
    SOURCE, PROGRAMS = options.source, options.programs
    sys.path[:0] = str(SOURCE), str(SOURCE / "gguf-py")
    names = options.names or [*MODELS, "mixes", "tokens"]
    for name in filter(MODELS.__contains__, names):
        make_model(name, MODELS[name])
    if "mixes" in names:
        make_mixes()
    if "tokens" in names:
        cases = (SOURCE / "models/ggml-vocab-llama-bpe.gguf.inp").read_text()
        long = [*TEXTS.values(), REAL_CHAT, cases, PROSE.read_text()]
        tokens = {path.name: tokens_of(path, long) for path in make_vocabularies()}
        tokens |= {file_of(n).name: tokens_of(file_of(n), [*TEXTS.values(), CHAT]) for n in MODELS}
        (ROOT / "tokens.json").write_text(json.dumps(tokens))
