"""Run ExLlamaV3's own converter, and compare us with ExLlamaV3 on its folders. It needs a GPU.

python -m tests.published.convert_exl3 OUTPUT NAME...   tiny models, with `exllama.safetensors`
python -m tests.published.convert_exl3 OUTPUT FOLDER    a real model, at 2.5 bits
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

import quantdock
from quantdock.checkpoint.config.names import usual_name
from quantdock.checkpoint.read.reader import Checkpoint
from tests.models import save_dense, tiny_model

SIZES = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 72, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
TOKENS = torch.randint(3, 72, (1, 160), generator=torch.Generator().manual_seed(0))
KEPT = 16  # the last positions, whose logits are saved
WIDTHS = {"*": 1.5, "*.q_proj": 3.5, "*.down_proj": 2.5}
TINY = {  # the family, its config, the converter's options
    "converted": ("gemma2", {"query_pre_attn_scalar": 64, "sliding_window": 256}, "-hb 2.5 -eb 3"),
    "dense_head": ("llama", {"hidden_size": 96}, "-hb 16 -eb 8"),
    "in_parts": ("phi3", {"intermediate_size": 256}, "-hb 6"),
}


def original(name):
    family, config, _ = TINY[name]
    return tiny_model(family, **SIZES | config).half()


def trim_every_down_projection():
    """Or ExLlamaV3 1.7.4 cannot run a Llama whose width it pads, such as SmolLM2-135M."""
    from exllamav3.modules import Linear

    create = Linear.__init__

    def create_trimmed(self, *args, **kwargs):
        create(self, *args, **kwargs)
        self.trim_padded_out |= self.key.endswith("down_proj")

    Linear.__init__ = create_trimmed


def convert(source, output, options, rows, scratch):
    from exllamav3.conversion import convert_model

    save_file({"input_ids": rows}, calibration := scratch / "rows.safetensors")
    paths = f"-i {source} -o {output} -w {scratch / 'work'} -cd {calibration}"
    line = f"{paths} -cr {rows.shape[0]} -cc {rows.shape[1]} {options}"
    arguments, state, is_valid, error = convert_model.prepare(
        convert_model.parser.parse_args(line.split())
    )
    assert is_valid, error
    convert_model.main(arguments, state)


def error(ours, theirs):
    return float((ours.float() - theirs.float()).norm() / theirs.float().norm())


@torch.inference_mode()
def compare(folder, tokens):
    """Prints how far we are from ExLlamaV3, and gives its logits."""
    from exllamav3 import Config, Model

    theirs, checkpoint = Model.from_config(Config.from_directory(str(folder))), Checkpoint(folder)
    theirs.load(device="cuda:0")
    modules, worst = {module.key: module for module in theirs}, {}
    for name in checkpoint.layers:
        weight, module = checkpoint.weight(name, "cuda"), modules[usual_name(name)]
        if name == module.key:
            kind, dense = weight.layout.width, module.inner.get_weight_tensor().T
        else:
            kind, dense = "embedding", module.embedding(torch.arange(weight.out_features))
        dense = dense[: weight.out_features, : weight.in_features].cuda()
        worst[kind] = max(worst.get(kind, 0), error(weight.dequantize(), dense))
    print(f"RESULT {folder.name}: {checkpoint.describe()}; worst errors of weights: {worst}")
    logits = theirs.forward(tokens, {"attn_mode": "flash_attn_nc"})[0].float().cpu()
    logits = logits[:, : checkpoint.config["vocab_size"]]
    save_file({"logits": logits[-KEPT:].half()}, folder / "exllama.safetensors")
    for device, dtype in ("cpu", torch.float32), ("cuda", torch.float16):
        model = quantdock.load_model(folder, dtype=dtype, attn_implementation="eager").to(device)
        ours = model(tokens.to(device)).logits[0].float().cpu()
        wanted = logits.log_softmax(-1)
        divergence = (wanted.exp() * (wanted - ours.log_softmax(-1))).sum(-1).mean()
        print(f"RESULT on {device}: error of logits {error(ours, logits):.1e}, KL {divergence:.1e}")
    return logits


def tiny(name, output, scratch):
    source = save_dense(original(name), scratch / "dense")
    (recipe := scratch / "recipe.json").write_text(json.dumps({"tensors": WIDTHS}))
    rows = torch.randint(3, 72, (8, 256), generator=torch.Generator().manual_seed(1))
    convert(source, output / name, f"-b 2 -rcp {recipe} {TINY[name][2]}", rows, scratch)
    compare(output / name, TOKENS)


def real(source, output, scratch):
    from transformers import AutoTokenizer

    text = "".join(path.read_text() for path in sorted(Path("docs").glob("*.md")))
    rows = torch.tensor(AutoTokenizer.from_pretrained(source)(text).input_ids[: 17 * 512])
    rows = rows.view(17, 512)
    convert(source, output / source.name, "-b 2.5 -hb 3.5 -eb 4", rows[1:].clone(), scratch)
    logits = compare(output / source.name, rows[:1])
    loss = torch.nn.functional.cross_entropy(logits[:-1], rows[0, 1:])
    print(f"RESULT ExLlamaV3's perplexity on that row: {loss.exp():.1f}")


if __name__ == "__main__":
    trim_every_down_projection()
    for each in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as folder:
            if each in TINY:
                tiny(each, Path(sys.argv[1]), Path(folder))
            else:
                real(Path(each), Path(sys.argv[1]), Path(folder))
