"""Each target of the table is taken away in turn from the real TGI, which then starts models."""

import inspect
import os
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest

from quantdock.errors import QuantdockError
from quantdock.hosting.patching import locate, probe
from tests.models import dequantized_model, quantize_folder, save_dense, tiny_model
from tests.tgi_layers import real
from tests.tgi_layers.layers import edit_tensors
from tgi_layers import features
from tgi_layers.features import FEATURES
from tgi_layers.methods import METHOD_VARIABLE
from tgi_layers.shard import patches

pytestmark = [pytest.mark.engine, real.needs_server]

TOLERANCE = 0.02  # float16; one wrong layer costs these models about 0.5
LOADING = {features.LOADING}
TABLE = patches.WITH_COMMAND_LINE + patches.WITH_MODELS
TABLE += patches.WHILE_TGI_LOADS + patches.WHILE_WE_LOAD
# A model type, how it is packed, and the features without which it must be refused.
MODELS = {
    "dense": ("llama", None, set()),
    "TGI's own": ("llama", {}, {features.ACCOUNTING}),
    "3-bit": ("llama", {"bits": 3}, LOADING),
    "marked": ("llama", {}, LOADING | {features.LENIENT_CONFIG}),
    "head": ("llama", {"lm_head": True, "embeddings": True}, LOADING | {features.PACKED_HEADS}),
    "mixed": ("llama", {"per_layer": {"k_proj": None}}, LOADING | {features.MIXED_LAYERS}),
    "experts": ("mixtral", {"bits": 3}, LOADING | {features.PACKED_EXPERTS}),
    "router": (
        "mixtral",
        {"per_layer": {r"\.gate$": {}}},
        LOADING | {features.PACKED_EXPERTS, features.PACKED_ROUTERS},
    ),
    "on Transformers": (
        "qwen3",
        {"bits": 3},
        LOADING | {features.TRANSFORMERS_MODELS, features.TRANSFORMERS_ATTENTION},
    ),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {}
    for name, (model_type, options, _) in MODELS.items():
        scratch = tmp_path_factory.mktemp("model")
        folder = save_dense(tiny_model(model_type), scratch / "dense")
        if options is not None:
            folder = quantize_folder(folder, scratch / "packed", **options)
        found[name] = folder, dequantized_model(folder)
    config = found["marked"][0] / "config.json"
    config.write_text(config.read_text(), "utf-8-sig")
    return found


def asked_by_us():
    module = sys._getframe(2).f_globals["__name__"]
    return module.partition(".")[0] in ("quantdock", "tgi_layers")


@contextmanager
def moved(target):
    """As after a renaming in TGI: its own code still finds the attribute, and ours does not."""
    owner, name = locate(target)
    if inspect.isclass(owner):
        value = inspect.getattr_static(owner, name)

        class Hidden:
            def __get__(self, instance, kind):
                if asked_by_us():
                    raise AttributeError(name)
                return value.__get__(instance, kind)

        with mock.patch.object(owner, name, Hidden()):
            yield
        return

    class Hiding(type(owner)):
        def __getattribute__(self, asked):
            if asked == name and asked_by_us():
                raise AttributeError(name)
            return super().__getattribute__(asked)

    kind, owner.__class__ = type(owner), Hiding
    try:
        yield
    finally:
        owner.__class__ = kind


@pytest.fixture
def unpatched():
    """TGI as it is just before our hook sees it. Gives its command line."""
    models = real.import_models()
    from text_generation_server import cli

    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(FEATURES.lost, clear=True))
        stack.enter_context(mock.patch.dict(os.environ, real.ENVIRONMENT | real.EXACT))
        stack.enter_context(mock.patch.dict(cli.serve.__annotations__))
        stack.enter_context(mock.patch.object(cli, "logger"))  # it would keep pytest's stdout
        command = next(c for c in cli.app.registered_commands if c.callback is cli.serve)
        for owner, name in (command, "callback"), (cli, "serve"), (models, "get_model"):
            stack.enter_context(mock.patch.object(owner, name, getattr(owner, name).__wrapped__))
        yield cli


def serve(cli, folder):
    """The shard's command, up to its socket. Gives a generation, or the message of a refusal."""
    models, results = real.import_models(), []

    def without_socket(model_id, adapters, revision, sharded, quantize, *_):
        patches.patch_models(models)
        results.append(real.run(real.load(model_id, quantize), new_tokens=2))

    with mock.patch("text_generation_server.server.serve", without_socket):
        try:
            cli.app(["serve", str(folder)], standalone_mode=False)
        except SystemExit as refusal:
            return str(refusal)
    return results[0]


def test_every_probe_passes():
    real.import_models()
    assert {probe(row.target, row.parameters) for row in TABLE} == {None}


@pytest.mark.parametrize("target", sorted({row.target for row in TABLE}))
def test_without_one_target_every_model_is_right_or_refused_by_name(target, folders, unpatched):
    lost = {feature for row in TABLE if row.target == target for feature in row.features}
    with moved(target):
        patches.patch_command_line(unpatched)
        for name, (folder, reference) in folders.items():
            result, needed = serve(unpatched, folder), lost & MODELS[name][2]
            if needed:
                assert any(f"{feature} is off" in str(result) for feature in needed), name
                assert target in result and "supports TGI 3.3.1 to 3.3.7" in result
            else:
                assert isinstance(result, real.Generation), (name, result)
                assert result.error(reference) < TOLERANCE, name
    assert set(FEATURES.lost) == lost


def test_the_wrappers_method_arrives_without_the_command_line(folders, unpatched, monkeypatch):
    monkeypatch.setenv(METHOD_VARIABLE, "rotorquant")
    with moved("text_generation_server.cli:serve"):
        patches.patch_command_line(unpatched)
        with pytest.raises(ValueError, match="not rotorquant: pass --quantize omniquant"):
            serve(unpatched, folders["TGI's own"][0])


def test_loading_leaves_tgi_as_it_was_even_when_it_fails(folders, tmp_path):
    real.import_models()

    def targets():
        return [inspect.getattr_static(*locate(row.target)) for row in TABLE]

    before = targets()
    folder = quantize_folder(folders["dense"][0], tmp_path / "packed", bits=3)
    edit_tensors(folder, lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(QuantdockError, match=r"model\.norm\.weight"):
        real.load(folder)
    assert targets() == before
