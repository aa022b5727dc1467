"""``make serve``: quantize a dense model once, serve it on loopback, and say how to ask it."""

import argparse
import json
import re
import shlex
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.errors import QuantdockError

ROOT = Path(__file__).resolve().parent.parent
RECIPE = ROOT / "configs" / "recipes" / "quick.yaml"


def quantized(model: str) -> Checkpoint:
    """The model itself if it is packed already; otherwise our copy of it in ``.models``."""
    name = str(Path(model).resolve()) if Path(model).is_dir() else model
    folder = ROOT / ".models" / (re.sub(r"[^\w.]+", "-", name).strip("-") + "-omniquant")
    if not folder.exists():
        if (source := Checkpoint(model)).layers:
            return source
        command = ["quantdock", "quantize", model, "--recipe", str(RECIPE), "--output", str(folder)]
        if status := subprocess.call(command):
            sys.exit(status)
    return Checkpoint(folder)


def is_healthy(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        direct.open(f"{url}/health", timeout=2).close()
    except OSError:
        return False
    return True


def curl_line(url: str, model: str) -> str:
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    body = json.dumps({"model": model, "messages": messages, "max_tokens": 40, "temperature": 0})
    header = "Content-Type: application/json"
    return shlex.join(["curl", f"{url}/v1/chat/completions", "-H", header, "-d", body])


def serve(model: str, port: int) -> int:
    url = f"http://127.0.0.1:{port}"
    if is_healthy(url):
        raise QuantdockError(f"a server already answers at {url}: stop it, or set another PORT")
    checkpoint = quantized(model)
    assert checkpoint.spec is not None
    command = [
        "vllm",
        "serve",
        str(checkpoint.folder),
        "--quantization",
        checkpoint.spec.method,
    ]
    command += ["--served-model-name", model, "--host", "127.0.0.1", "--port", str(port)]
    print(shlex.join(command), flush=True)
    with subprocess.Popen(command) as server:
        try:
            while server.poll() is None and not is_healthy(url):
                time.sleep(1)
            if server.poll() is None:
                print(
                    f"\nReady. In another terminal, try:\n\n{curl_line(url, model)}\n", flush=True
                )
            return server.wait()
        except KeyboardInterrupt:  # the terminal has told the server too
            return server.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, default=8000)
    try:
        sys.exit(serve(**vars(parser.parse_args())))
    except QuantdockError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
