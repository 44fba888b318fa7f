"""Mounts that can't rename a folder, as some bucket mounts."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import Future
from pathlib import Path

import pytest

from trainmon.runtime.checkpoints import Checkpoints, folder_of

MARKER = ".trainmon-checkpoint.json"


@pytest.fixture(autouse=True)
def real_rename(monkeypatch):
    def refuse(source, target):
        raise OSError(errno.ENOSYS, "Function not implemented")

    real = Path.rename
    monkeypatch.setattr(Path, "rename", refuse)
    return real


def writing(text, then=None):
    def writer(path):
        (path / "shards").mkdir()
        for name in ("weights", "shards/0"):
            (path / name).write_text(text)
        return then

    return writer


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_it_saves_and_prunes_by_the_marker_alone(tmp_path, caplog):
    checkpoints = Checkpoints(tmp_path, keep=1, best="min loss")
    for step, loss in ((1, 2), (2, 1), (3, 2), (3, 2)):
        path = checkpoints.save(step, writing(str(step)), scalars={"loss": loss})
        assert (checkpoints.latest(), names(path)) == (path, [MARKER, "shards", "weights"])
    assert names(tmp_path) == ["step-00000002", "step-00000003.2"]
    assert caplog.text == ""


def test_a_mount_that_renames_only_small_folders_gets_a_copy(tmp_path, monkeypatch, real_rename):
    def rename_if_small(source, target):
        if len(names(source)) > 2:
            raise OSError(errno.EMFILE, "Too many open files")
        return real_rename(source, target)

    monkeypatch.setattr(Path, "rename", rename_if_small)
    checkpoints = Checkpoints(tmp_path, keep=1)
    for step in (1, 2):
        checkpoints.save(step, writing(str(step)))
    assert names(tmp_path) == ["step-00000002"]
    assert (checkpoints.latest() / "shards/0").read_text() == "2"


def test_a_save_in_progress_is_neither_chosen_nor_swept(tmp_path):
    checkpoints, upload = Checkpoints(tmp_path), Future()
    published = checkpoints.save(1, writing("slow", then=upload))
    assert checkpoints.latest() is None
    checkpoints.save(2, writing("quick"))
    upload.set_result(None)
    assert (published.result(0) / "weights").read_text() == "slow"


@pytest.mark.parametrize("writer", [lambda path: None, lambda path: writing("b")(path) or int("x")])
def test_a_failed_save_leaves_nothing(tmp_path, writer):
    checkpoints = Checkpoints(tmp_path, keep=1)
    checkpoints.save(1, writing("a"))
    with pytest.raises(ValueError, match=r"put nothing|invalid literal"):
        checkpoints.save(2, writer)
    assert names(tmp_path) == ["step-00000001"]


def test_what_the_user_made_or_copied_is_never_deleted(tmp_path):
    def copy_it_half_done(path):
        writing("a")(path)
        shutil.copytree(path, tmp_path / "step-00000007")

    checkpoints = Checkpoints(tmp_path, keep=1)
    shutil.copytree(checkpoints.save(1, copy_it_half_done), tmp_path / "step-00000008")
    for name in ("step-00000002", "step-00000009"):
        (tmp_path / name).mkdir()
    (tmp_path / "step-00000002/notes").touch()
    theirs = names(tmp_path)[1:]
    for step in (2, 3):
        checkpoints.save(step, writing("b"))
    assert names(tmp_path) == sorted([*theirs, "step-00000003"])


def test_a_damaged_checkpoint_is_set_apart_by_its_marker(tmp_path):
    checkpoints = Checkpoints(tmp_path, keep=1)
    path, folder = checkpoints.save(1, writing("a")), folder_of(checkpoints)
    assert folder.mark_damaged(folder.latest()) == path
    assert checkpoints.latest() is None
    assert "damaged" in (path / MARKER).read_text()
    checkpoints.save(2, writing("b"))
    assert (path / "weights").read_text() == "a"


KILLED_AT_THE_NTH_FILE_OPERATION = """
import errno, itertools, os, signal, sys
from trainmon.runtime.checkpoints import Checkpoints

def writer(folder):
    (folder / "shards").mkdir()
    for name in ("weights", "shards/0"):
        (folder / name).write_text("b")

def die_at(victim, count=itertools.count()):
    def hook(event, arguments):
        if event == "os.rename":
            raise OSError(errno.ENOSYS, "Function not implemented")
        if event in ("open", "os.mkdir", "os.remove", "os.rmdir") and next(count) == victim:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)

for victim, folder in enumerate(sys.argv[1:]):
    if os.fork() == 0:
        die_at(victim)
        Checkpoints(folder, keep=1).save(2, writer)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_sigkill_at_any_point_leaves_a_whole_checkpoint_and_no_files_for_long(tmp_path):
    folders = [tmp_path / str(number) for number in range(55)]
    for folder in folders:
        Checkpoints(folder).save(1, writing("a"))
    command = [sys.executable, "-c", KILLED_AT_THE_NTH_FILE_OPERATION, *folders]
    codes = [int(code) for code in subprocess.check_output(command).split()]
    assert (codes[0], codes[-1]) == (-signal.SIGKILL, 0)  # so every point in between was tried

    survivors = set()
    for folder in folders:
        checkpoints = Checkpoints(folder, keep=1)
        for entry in folder_of(checkpoints).newest_first():
            texts = [(entry.path / name).read_text() for name in ("weights", "shards/0")]
            survivors.add((entry.step, *texts))
        assert checkpoints.latest()
        retried = checkpoints.save(3, writing("c"))
        assert [path for path in folder.iterdir() if names(path)] == [retried]
    assert survivors == {(1, "a", "a"), (2, "b", "b")}


def test_a_marker_that_a_kill_cut_short_is_swept_without_a_warning(tmp_path, caplog):
    half = tmp_path / "step-00000001"
    half.mkdir()
    for name in (MARKER, "weights", f".trainmon-partial-{half.name}"):
        (half / name).touch()
    checkpoints = Checkpoints(tmp_path)
    assert checkpoints.latest() is None
    checkpoints.save(2, writing("a"))
    assert (names(tmp_path), caplog.text) == (["step-00000002"], "")
