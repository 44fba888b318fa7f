import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import CancelledError, Future
from pathlib import Path
from types import SimpleNamespace

import pytest

from trainmon.runtime.checkpoints import Checkpoints

MARKER = ".trainmon-checkpoint.json"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "new" / "check [points]"


def writing(text, then=None):
    def writer(folder):
        (folder / "weights").write_text(text)
        return then

    return writer


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def latest_text(folder):
    return (Checkpoints(folder).latest() / "weights").read_text()


def test_looking_at_a_missing_folder_finds_and_makes_nothing(folder):
    assert Checkpoints(folder).latest() is None
    assert not folder.parent.exists()


@pytest.mark.parametrize(
    ("keep", "steps"), [(1, [100]), (3, [9, 10, 100]), (None, [0, 9, 10, 100])]
)
def test_the_newest_are_kept(folder, keep, steps):
    checkpoints = Checkpoints(folder, keep)
    for step in (0, 9, 10, 100):
        path = checkpoints.save(step, writing(str(step), then={"some": "metadata"}))
        assert path == checkpoints.latest() == folder / f"step-{step:08d}"
    assert names(folder) == [f"step-{step:08d}" for step in steps]


def test_keeping_nothing_is_refused(folder):
    with pytest.raises(ValueError, match="at least 1"):
        Checkpoints(folder, keep=0)


def test_the_folder_stays_put_when_the_process_changes_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoints = Checkpoints("out")
    monkeypatch.chdir(tmp_path.parent)
    assert checkpoints.save(1, writing("a")).parent == tmp_path / "out"


def test_saving_a_step_again_replaces_it_and_no_other(folder):
    checkpoints = Checkpoints(folder, keep=2)
    checkpoints.save(1, writing("old"))
    for text in "abc":
        checkpoints.save(2, writing(text))
        assert latest_text(folder) == text
        assert len(names(folder)) == 2
    assert "step-00000001" in names(folder)


def test_after_a_rollback_the_latest_is_the_last_saved_whatever_the_clock(
    folder, monkeypatch, caplog
):
    checkpoints = Checkpoints(folder, keep=2)
    for step in (100, 200):
        checkpoints.save(step, writing("before"))
    monkeypatch.setattr("time.time_ns", lambda: 0)
    checkpoints.save(150, writing("after"))
    assert latest_text(folder) == "after"
    assert names(folder) == ["step-00000150", "step-00000200"]
    assert "supersede" in caplog.text


def test_nothing_that_it_did_not_write_is_chosen_or_deleted(folder, tmp_path):
    checkpoints = Checkpoints(folder, keep=1)
    first = checkpoints.save(1, writing("a"))
    shutil.copytree(first, folder / "step-00000001-best")
    (folder / "step-link").symlink_to(first)
    first.symlink_to(first.rename(tmp_path / first.name))
    (folder / "step-00000002").mkdir()
    (folder / "step-00000009").write_text("a file")
    theirs = names(folder)

    assert checkpoints.save(2, writing("b")).name == "step-00000002.2"
    checkpoints.save(3, writing("c"))
    assert names(folder) == sorted([*theirs, "step-00000003"])
    assert (first / "weights").read_text() == "a"
    assert latest_text(folder) == "c"


@pytest.mark.parametrize("damage", [b"", b"[]", b"{}", b"\xff\x00\xfe"])
def test_a_damaged_marker_is_passed_over_with_a_warning(folder, caplog, damage):
    checkpoints = Checkpoints(folder)
    checkpoints.save(1, writing("a"))
    (checkpoints.save(2, writing("b")) / MARKER).write_bytes(damage)
    assert latest_text(folder) == "a"
    assert "damaged" in caplog.text


def test_a_newer_format_is_an_error_rather_than_a_fresh_start(folder):
    (Checkpoints(folder).save(1, writing("a")) / MARKER).write_text(json.dumps({"format": 2}))
    with pytest.raises(RuntimeError, match="newer trainmon"):
        Checkpoints(folder).latest()


def test_a_writer_that_writes_elsewhere_prunes_nothing(folder):
    checkpoints = Checkpoints(folder, keep=1)
    checkpoints.save(1, writing("a"))
    with pytest.raises(ValueError, match="put nothing"):
        checkpoints.save(2, lambda folder: None)
    assert names(folder) == ["step-00000001"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_all_is_flushed_before_the_rename_and_the_rename_before_pruning(folder, monkeypatch):
    checkpoints = Checkpoints(folder, keep=1)
    checkpoints.save(1, writing("a"))
    events, rename = [], Path.rename
    monkeypatch.setattr(os, "fsync", lambda fd: events.append(Path(f"/dev/fd/{fd}").resolve().name))
    monkeypatch.setattr(Path, "rename", lambda a, b: events.append(f"mv {a.name}") or rename(a, b))

    def writer(folder):
        (folder / "shards").mkdir()
        writing("b")(folder / "shards")

    checkpoints.save(2, writer)
    assert set(events[:4]) == {"shards", "weights", MARKER, "contents"}
    assert events[4:] == ["mv contents", folder.name, "mv step-00000001", folder.name]


def test_a_disk_that_reports_being_full_only_at_fsync_publishes_nothing(folder, monkeypatch):
    checkpoints = Checkpoints(folder, keep=1)
    checkpoints.save(1, writing("a"))

    def fsync(descriptor):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="quota"):
        checkpoints.save(2, writing("b"))
    assert names(folder) == ["step-00000001"]


@pytest.fixture
def small_disk(tmp_path):
    command = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path]
    if sys.platform != "linux" or subprocess.run(command, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield tmp_path
    subprocess.run(["umount", tmp_path], check=True)


def test_a_full_disk_loses_nothing_and_blocks_no_retry(small_disk):
    checkpoints = Checkpoints(small_disk, keep=1)
    checkpoints.save(1, writing("a" * 400_000))
    with pytest.raises(OSError, match="No space"):
        checkpoints.save(2, writing("b" * 800_000))
    assert latest_text(small_disk) == "a" * 400_000
    checkpoints.save(2, writing("c" * 400_000))
    assert names(small_disk) == ["step-00000002"]


KILLED_AT_THE_NTH_FILE_OPERATION = """
import itertools, os, signal, sys
from trainmon.runtime.checkpoints import Checkpoints

def writer(folder):
    for name in ("weights", "optimizer"):
        (folder / name).write_text("b")

def die_at(victim, count=itertools.count()):
    def hook(event, arguments):
        if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"):
            if next(count) == victim:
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
@pytest.mark.skipif(sys.platform == "win32", reason="forks")
def test_sigkill_at_any_point_of_a_save_leaves_a_whole_checkpoint(tmp_path):
    def writer(folder):
        for name in ("weights", "optimizer"):
            (folder / name).write_text("a")

    folders = [tmp_path / str(number) for number in range(45)]
    for folder in folders:
        Checkpoints(folder).save(1, writer)
    command = [sys.executable, "-c", KILLED_AT_THE_NTH_FILE_OPERATION, *folders]
    codes = [int(code) for code in subprocess.check_output(command).split()]
    assert (codes[0], codes[-1]) == (-signal.SIGKILL, 0)  # so every point in between was tried

    survivors = set()
    for folder in folders:
        for path in folder.glob("step-*"):
            assert names(path) == [MARKER, "optimizer", "weights"]
        checkpoints = Checkpoints(folder, keep=1)
        survivors.add((checkpoints.latest().name, latest_text(folder)))
        retried = checkpoints.save(2, writer)
        assert names(folder) == [retried.name]
    assert survivors == {("step-00000001", "a"), ("step-00000002", "b")}


@pytest.mark.slow
def test_a_save_swept_away_by_another_job_is_not_published(folder):
    other_job = (
        "import sys; from trainmon.runtime.checkpoints import Checkpoints;"
        "Checkpoints(sys.argv[1]).save(1, lambda path: (path / 'weights').write_text('theirs'))"
    )

    def writer(path):
        writing("first half")(path)
        subprocess.run([sys.executable, "-c", other_job, folder], check=True)
        path.mkdir(parents=True)
        (path / "optimizer").write_text("second half")

    with pytest.raises(RuntimeError, match="another process"):
        Checkpoints(folder).save(2, writer)
    assert latest_text(folder) == "theirs"


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: SimpleNamespace(upload_completion=f)])
def test_nothing_is_published_or_pruned_while_the_future_is_open(folder, wrap):
    checkpoints, upload = Checkpoints(folder, keep=1), Future()
    first = checkpoints.save(1, writing("a"))
    published = checkpoints.save(2, writing("b", then=wrap(upload)))
    assert not published.done()
    assert checkpoints.latest() == first

    upload.set_result("metadata")
    assert published.result(0) == checkpoints.latest() == folder / "step-00000002"
    assert names(folder) == ["step-00000002"]


@pytest.mark.parametrize("error", [OSError("upload failed"), BaseException(), CancelledError()])
def test_a_failed_future_fails_the_save(folder, error):
    checkpoints, upload = Checkpoints(folder, keep=1), Future()
    checkpoints.save(1, writing("a"))
    published = checkpoints.save(2, writing("b", then=upload))
    upload.cancel() if isinstance(error, CancelledError) else upload.set_exception(error)
    assert type(published.exception(0)) is type(error)
    assert names(folder) == ["step-00000001"]


def test_a_background_save_that_is_overtaken_survives_and_is_not_the_latest(folder):
    upload = Future()
    published = Checkpoints(folder).save(1, writing("slow", then=upload))
    Checkpoints(folder).save(2, writing("quick"))
    upload.set_result(None)
    assert (published.result(0) / "weights").read_text() == "slow"
    assert latest_text(folder) == "quick"


def test_a_torch_future_holds_the_checkpoint_back(folder):
    import torch

    checkpoints, upload = Checkpoints(folder), torch.futures.Future()
    published = checkpoints.save(1, writing("a", then=upload))
    assert checkpoints.latest() is None
    upload.set_result(None)
    assert published.result(0) == checkpoints.latest() == folder / "step-00000001"


def test_a_future_that_gives_no_outcome_is_refused(folder):
    with pytest.raises(TypeError, match=r"concurrent\.futures\.Future"):
        Checkpoints(folder).save(1, writing("a", then=SimpleNamespace(add_done_callback=print)))
    assert names(folder) == []


def test_a_rank_that_has_destroyed_its_process_group_publishes_no_part(tmp_path, monkeypatch):
    import torch.distributed  # noqa: F401

    monkeypatch.setenv("WORLD_SIZE", "2")
    checkpoints = Checkpoints(tmp_path)
    with pytest.raises(RuntimeError, match="no process group"):
        checkpoints.save(1, lambda folder: (folder / "part").touch())
    assert checkpoints.latest() is None


@pytest.mark.parametrize(
    "url", ["s3://bucket/run", " GS://b", "file:///out", "simplecache::s3://b", Path("az://b/run")]
)
def test_a_url_is_no_folder(url):
    with pytest.raises(ValueError, match="a folder is needed"):
        Checkpoints(url)


@pytest.mark.parametrize("name", ["run-12:30:00/out", "./s3:/out", "C:/out", "lr:0.1"])
def test_a_folder_may_have_a_colon(name):
    assert Checkpoints(name).folder == Path(name).absolute()


@pytest.mark.parametrize("keep", [True, False])
def test_keep_is_no_switch(folder, keep):
    with pytest.raises(ValueError, match="None to keep all"):
        Checkpoints(folder, keep=keep)
