import itertools
import json
import os
import shutil
import signal
import tempfile
import warnings
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from quantdock import CheckpointWarning, QuantdockError
from quantdock.checkpoint.read.reader import Checkpoint
from quantdock.checkpoint.write.convert import convert
from quantdock.checkpoint.write.destination import Destination
from quantdock.checkpoint.write.writer import CheckpointWriter
from tests.checkpoint.test_convert import contents
from tests.checkpoint.test_model_files import write
from tests.golden_layers import GOLDEN

SOURCE = GOLDEN / "f957712" / "gptq"
RECORD = ".quantdock-files.json"
USERS = {
    ".git/HEAD": "ref",
    ".gitattributes": "lfs",
    "notes.md": "mine",
    "model-q4.gguf": "mine",
    "model.pt": "mine",
    "pytorch_model.bin": "mine",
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
    "README.md": "old",
}
NEW = {"config.json": "new", "model.safetensors": "new", "README.md": "new"}


def texts(folder):
    return {name: data.decode() for name, data in contents(folder).items() if name != RECORD}


def publish(output, files=NEW, overwrite=True):
    destination = Destination(output, overwrite)
    destination.check()
    destination.open()
    try:
        write(destination.new, files)
        destination.publish()
    finally:
        destination.close()
    return output


@pytest.fixture
def output(tmp_path):
    return write(publish(tmp_path / "out", OLD), USERS)


def test_only_the_old_model_goes(output):
    assert texts(publish(output)) == NEW | USERS
    assert list(output.parent.iterdir()) == [output]
    assert not (output / "additional_chat_templates").exists()


LIKELY = [
    *(OLD | USERS | NEW),
    *("tokenizer.json", "vocab.txt", "merges.txt", "generation_config.json", "spiece.model"),
    *("consolidated.pt", "mine.safetensors", "README.quantdock.md", "1_Pooling/config.json"),
    *(RECORD, "config.json/inside", "README.md/inside", "../.out.partial/new/mine"),
]
NAMES = st.sampled_from(LIKELY) | st.text("ab.-_ é*\n", min_size=1).filter(lambda n: n.strip("."))


@given(names=st.lists(NAMES, min_size=1, max_size=3, unique=True), is_old_output=st.booleans())
@example(names=["config.json", "model.pt", "vocab.txt"], is_old_output=False)
@example(names=["model.pt", "pytorch_model.bin"], is_old_output=True)
@example(names=["chat_template.jinja"], is_old_output=True)
@example(names=["../.out.partial/new/mine"], is_old_output=True)
def test_any_file_survives_overwrite_or_the_run_is_refused(tmp_path_factory, names, is_old_output):
    output = tmp_path_factory.mktemp("any") / "out"
    convert(Checkpoint(SOURCE), "gptq_v2", output) if is_old_output else output.mkdir()
    mine = []
    for path in (Path(os.path.normpath(output / name)) for name in names):
        if not (path.is_dir() or path.parent.is_file()):
            mine.append(write(path.parent, {path.name: {"mine": 1}}) / path.name)
    before, started = contents(output.parent), []
    try:
        with warnings.catch_warnings(action="ignore"):
            progress = lambda names, _: started.append(True) or names  # noqa: E731
            convert(Checkpoint(SOURCE), "dense", output, overwrite=True, progress=progress)
    except QuantdockError:
        assert not started and contents(output.parent) == before
    else:
        assert Checkpoint(output).spec is None
    assert all(path.is_file() and path.read_text() == '{"mine": 1}' for path in mine)


@pytest.mark.parametrize("command", ["convert --to dense", "quantize --method rtn"])
@pytest.mark.parametrize("name", ["chat_template.jinja", "vocab.txt", "adapter_model.safetensors"])
def test_what_would_be_lost_or_loaded_is_named(cli, output, command, name):
    before = contents(write(output, {name: "edited"}))
    source = SOURCE
    if command.startswith("quantize"):
        convert(Checkpoint(SOURCE), "dense", source := output.parent / "dense")
    code, _, error = cli(*command.split(), source, "-o", output, "--overwrite")
    assert code == 1 and f"holds {name}, which" in error and contents(output) == before


def test_a_source_of_links_into_the_output_is_refused(cli, tmp_path):
    convert(Checkpoint(SOURCE), "gptq_v2", output := tmp_path / "out")
    (source := tmp_path / "links").mkdir()
    for path in output.iterdir():
        (source / path.name).symlink_to(path)
    before = contents(output)
    code, _, error = cli("convert", source, "--to", "dense", "-o", output, "--overwrite")
    assert code == 1 and "is a link into" in error and contents(output) == before


def test_a_record_cannot_name_files_outside_its_folder(tmp_path):
    other, output = publish(tmp_path / "other"), tmp_path / "out"
    ((key, digests),) = json.loads((other / RECORD).read_text()).items()
    names = ["../other/README.md", str(other / "README.md"), "link/README.md"]
    write(output, {RECORD: {key: dict.fromkeys(names, digests["README.md"])}})
    (output / "link").symlink_to(other)
    publish(output)
    assert texts(other) == NEW


def test_an_edited_card_and_another_licence_stay_with_ours_beside_them(output):
    write(output, edited := {"README.md": "My model"})
    for _ in range(2):
        with pytest.warns(CheckpointWarning, match=r"kept your .*\.quantdock"):
            publish(output, NEW | {"LICENSE": "theirs"})
    beside = {"README.quantdock.md": NEW["README.md"], "LICENSE.quantdock": "theirs"}
    assert texts(output) == NEW | USERS | edited | beside


def test_a_licence_that_equals_ours_stays_the_users(output):
    publish(output, NEW | {"LICENSE": USERS["LICENSE"]})
    assert texts(publish(output)) == NEW | USERS


def test_a_fresh_clone_needs_no_overwrite(tmp_path):
    clone = {".git/HEAD": "ref", ".gitattributes": ""}
    assert texts(publish(write(tmp_path / "out", clone), overwrite=False)) == NEW | clone


def in_child(work):
    """Its exit status."""
    if not (child := os.fork()):
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1]


def killed_at_move(number, output):
    def work():
        moves, move = itertools.count(), shutil.move

        def deadly(*paths):
            if next(moves) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            move(*paths)

        shutil.move = deadly
        publish(output)

    return in_child(work)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_at_any_move_is_undone_by_the_next_run(output):
    for survived in itertools.count():
        if not killed_at_move(survived, output):
            break
        assert (output / "config.json").exists() == (survived == 0)
        Destination(output, overwrite=True).check()
        assert texts(output) == OLD | USERS and list(output.parent.iterdir()) == [output]
    assert survived == len(OLD) + len(NEW) + 2 and texts(output) == NEW | USERS


@pytest.mark.filterwarnings("ignore:.*fork")
def test_undoing_spares_what_was_written_after_the_kill(output):
    killed_at_move(len(OLD) + len(NEW) + 1, output)
    before = contents(write(output, {"README.md": "Written since"}))["README.md"]
    with pytest.raises(QuantdockError, match=r"README\.md there changed since"):
        Destination(output, overwrite=True).check()
    assert contents(output)["README.md"] == before


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("locked", [".", "out"])
def test_a_read_only_output_is_found_at_once(locked):
    def work():
        if os.getuid() == 0:  # who may write anywhere
            os.setuid(65534)
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:
            (output := Path(folder, "out")).mkdir()
            Path(folder, locked).chmod(0o555)
            with pytest.raises(QuantdockError, match=r"cannot write to .*Permission denied"):
                Destination(output).check()

    assert in_child(work) == 0


def test_a_disk_with_too_little_room_is_found_at_once(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(QuantdockError, match=r"it needs .* make room"):
        convert(Checkpoint(SOURCE), "dense", tmp_path / "out", progress=pytest.fail)
    assert not list(tmp_path.iterdir())


def test_a_live_run_is_not_cleared(tmp_path):
    with CheckpointWriter(tmp_path / "out") as writer:
        writer.write_config({}, None)
        with pytest.raises(QuantdockError, match="another run"):
            CheckpointWriter(tmp_path / "out")
    assert (tmp_path / "out/config.json").exists()
