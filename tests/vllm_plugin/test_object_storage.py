"""Serving from a real S3 server on loopback. `make test-storage` installs it."""

import shutil
import subprocess
import time

import pytest

from quantdock.bench.server import free_port
from tests import engines, vendor_files
from tests.models import dequantized_model, prompt_logprobs
from tests.vllm_plugin.compare import EXACT, FLOAT32_ERROR, TOKENS, measure
from tests.vllm_plugin.folders import MIXED_LAYERS, quantized, relabelled

pytestmark = [
    pytest.mark.engine,
    pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS: make test-storage"),
]

BUCKET = "models"


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    """The environment that reaches the server, and a function that uploads a folder."""
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    root = tmp_path_factory.mktemp("storage")
    services = ("master", "volume", "filer", "s3")
    ports = {f"{name}.port{kind}": free_port() for name in services for kind in ("", ".grpc")}
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
        "VLLM_CACHE_ROOT": str(root / "cache"),
    }
    command = [
        *(shutil.which("weed"), "server", "-s3", f"-dir={root}", "-master.telemetry=false"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"),
        "-master.volumeSizeLimitMB=64",
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    client = boto3.client(
        "s3",
        "us-east-1",
        endpoint_url=environment["AWS_ENDPOINT_URL"],
        aws_access_key_id="test",
        aws_secret_access_key="test",
    )

    def upload(folder, name):
        for path in folder.iterdir():
            client.put_object(Bucket=BUCKET, Key=f"{name}/{path.name}", Body=path.read_bytes())
        return f"s3://{BUCKET}/{name}"

    with (root / "log").open("w") as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log, cwd=root)
    try:
        deadline = time.monotonic() + 120
        while True:
            try:
                client.create_bucket(Bucket=BUCKET)
                break
            except (BotoCoreError, ClientError):
                assert server.poll() is None and time.monotonic() < deadline, log.name
                time.sleep(0.5)
        yield EXACT | environment, upload
    finally:
        server.kill()
        server.wait()


def test_vllm_serve_reads_a_packed_model_beside_a_stray_file(storage, tmp_path):
    environment, upload = storage
    folder = quantized(tmp_path, bits=3, per_layer=MIXED_LAYERS, lm_head=True, embeddings=True)
    expected = prompt_logprobs(dequantized_model(folder), TOKENS)
    shutil.copy(tmp_path / "dense" / "model.safetensors", folder / "older.safetensors")
    with engines.serve(upload(folder, "llama"), "--dtype", "float32", env=environment) as server:
        assert (server.prompt_logprobs(TOKENS) - expected).abs().max() < FLOAT32_ERROR


def test_zero_points_are_detected_in_experts_that_no_config_describes(storage, tmp_path):
    environment, upload = storage
    folder = quantized(tmp_path, "mixtral", target="gptq_v2")
    uri = upload(relabelled(folder, tmp_path / "bare", None), "mixtral")
    result = measure(uri, env=environment, tensor_parallel_size=2)
    assert result.value.error(dequantized_model(folder)) < FLOAT32_ERROR
    assert "zero points v2 (detected" in result.log


def test_stacks_of_experts_are_read_one_expert_at_a_time(storage, tmp_path):
    environment, upload = storage
    folder = vendor_files.gpt_oss(tmp_path)
    result = measure(upload(folder, "gpt-oss"), env=environment)
    assert result.value.error(dequantized_model(folder)) < FLOAT32_ERROR


def test_a_truncated_object_is_named(storage, tmp_path):
    environment, upload = storage
    weights = quantized(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:1000])
    with pytest.raises(engines.EngineError, match=r"short/model\.safetensors could not be read"):
        measure(upload(weights.parent, "short"), env=environment)
