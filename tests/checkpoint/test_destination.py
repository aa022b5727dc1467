import itertools
import os
import shutil
import signal

import pytest
import torch

from quantdock import CheckpointWarning, QuantdockError
from quantdock.checkpoint.write.destination import Destination, sealed
from quantdock.checkpoint.write.writer import CheckpointWriter
from tests.checkpoint.test_companions import write
from tests.checkpoint.test_convert import contents
from tests.golden_layers import golden_folder

USERS = {
    ".git/HEAD": "ref",
    ".gitattributes": "lfs",
    "notes.md": "mine",
    "model-q4.gguf": "mine",
    "eval/results.json": "mine",
    "LICENSE": "mine",
}
OLD = {
    "config.json": "{}",
    "quantize_config.json": "{}",
    "chat_template.jinja": "old",
    "additional_chat_templates/tools.jinja": "old",
    "model-00001-of-00002.safetensors": "old",
    "model.safetensors.index.json": "old",
    "README.md": sealed("old\n"),
}
NEW = {"config.json": "new", "model.safetensors": "new", "README.md": sealed("new\n")}


def as_bytes(files):
    return {name: text.encode() for name, text in files.items()}


def publish(output, files=NEW, overwrite=True):
    destination = Destination(output, overwrite)
    destination.check()
    destination.open()
    try:
        write(destination.new, files)
        destination.publish()
    finally:
        destination.close()


def test_only_the_old_model_goes(tmp_path):
    output = write(tmp_path / "out", OLD | USERS)
    publish(output)
    assert contents(output) == as_bytes(NEW | USERS)
    assert list(tmp_path.iterdir()) == [output]
    assert not (output / "additional_chat_templates").exists()


def test_an_edited_card_and_another_licence_stay_with_ours_beside_them(tmp_path):
    edited = {"README.md": OLD["README.md"].replace("old", "My model")}
    output = write(tmp_path / "out", OLD | USERS | edited)
    for _ in range(2):
        with pytest.warns(CheckpointWarning, match=r"kept your .*\.quantdock"):
            publish(output, NEW | {"LICENSE": "theirs"})
    beside = {"README.quantdock.md": NEW["README.md"], "LICENSE.quantdock": "theirs"}
    assert contents(output) == as_bytes(NEW | USERS | edited | beside)


def test_a_fresh_clone_needs_no_overwrite(tmp_path):
    publish(write(tmp_path / "out", {".git/HEAD": "ref", ".gitattributes": ""}), overwrite=False)
    assert (tmp_path / "out/.git/HEAD").exists() and (tmp_path / "out/config.json").exists()


def test_freely_named_weights_go_only_if_they_are_the_packed_model(tmp_path):
    output = golden_folder(tmp_path / "out", "gptq_v1_cuda_w4")
    (output / "model.safetensors").rename(output / "gptq_model-4bit-128g.safetensors")
    write(output, {"adapter_model.safetensors": "mine"})
    writer = CheckpointWriter(output, overwrite=True)
    with pytest.warns(CheckpointWarning, match="kept adapter_model"), writer:
        writer.add("weight", torch.ones(1))
        writer.write_config({}, None)
    assert sorted(contents(output)) == [
        "adapter_model.safetensors",
        "config.json",
        "model.safetensors",
    ]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_at_any_move_is_undone_by_the_next_run(tmp_path):
    output = write(tmp_path / "out", OLD | USERS)
    for survived in itertools.count():
        if not (child := os.fork()):
            try:
                moves, move = itertools.count(), shutil.move

                def deadly(*paths, moves=moves, move=move, survived=survived):
                    if next(moves) == survived:
                        os.kill(os.getpid(), signal.SIGKILL)
                    move(*paths)

                shutil.move = deadly
                publish(output)
            finally:
                os._exit(0)
        if not os.waitpid(child, 0)[1]:
            break
        assert (tmp_path / ".out.partial").exists()
        assert (output / "config.json").exists() == (survived == 0)
        Destination(output, overwrite=True).check()
        assert contents(output) == as_bytes(OLD | USERS) and list(tmp_path.iterdir()) == [output]
    assert survived == len(OLD) + len(NEW) and contents(output) == as_bytes(NEW | USERS)


def test_a_live_run_is_not_cleared(tmp_path):
    with CheckpointWriter(tmp_path / "out") as writer:
        writer.write_config({}, None)
        with pytest.raises(QuantdockError, match="another run"):
            CheckpointWriter(tmp_path / "out")
    assert (tmp_path / "out/config.json").exists()


def test_what_the_first_release_left_is_cleared_or_restored(tmp_path):
    write(tmp_path / ".out.0a1b2c3d.partial", NEW)
    write(tmp_path / ".out.0a1b2c3d.replaced", OLD | USERS)
    write(tmp_path / ".other.0a1b2c3d.partial", NEW)
    publish(tmp_path / "out")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".other.0a1b2c3d.partial", "out"]
    assert contents(tmp_path / "out") == as_bytes(NEW | USERS)
