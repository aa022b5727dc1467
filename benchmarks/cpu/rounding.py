"""What rounding the activations costs: the fast CPU kernel against the exact one, on real text.

python -m benchmarks.cpu.rounding QUANTIZED_MODEL TEXT_FILE
"""

import argparse
import os
from pathlib import Path

from quantdock.checkpoint.store.files import locate, read_text
from quantdock.kernels import KERNEL_VARIABLE
from quantdock.modeling import evaluation, load_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=32)
    arguments = parser.parse_args()
    folder, text = locate(arguments.model), read_text(arguments.text)
    tokenizer = evaluation.load_tokenizer(folder)
    windows = evaluation.text_windows(tokenizer, text, 512, arguments.windows, arguments.text)
    models = []
    for kernel in "cpu", "cpu-exact":
        os.environ[KERNEL_VARIABLE] = kernel
        models.append(evaluation.logits_of(load_model(folder, dtype="float32")))
    quality = evaluation.measure(windows, *models)
    fast, exact = quality.perplexity, quality.baseline_perplexity
    assert exact is not None
    print(f"perplexity: fast {fast:.3f}, exact {exact:.3f}, cost {fast / exact - 1:+.2%}")
    print(f"KL divergence {quality.kl_divergence:.5f}, same top token {quality.top1_agreement:.1%}")


if __name__ == "__main__":
    main()
