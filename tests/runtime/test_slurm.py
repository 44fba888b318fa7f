"""SlurmJob against a real Slurm, and against stand-ins for a squeue that misbehaves."""

import multiprocessing
import os
import sys
import threading
import time

import psutil
import pytest

from tests.slurm import KILL_WAIT_SECONDS, running_cluster
from tests.support import eventually
from trainmon import Recorder
from trainmon.runtime import slurm
from trainmon.runtime.slurm import SlurmJob, pause_seconds

pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="Slurm needs Unix"),
    pytest.mark.xdist_group("slurm"),
]


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(slurm, "pause_seconds", lambda seconds_left: 0.05)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def test_there_is_no_job_outside_slurm(monkeypatch):
    assert SlurmJob.from_environment() is None
    for blank in ("", " ", '""'):
        monkeypatch.setenv("SLURM_JOB_ID", blank)
        assert SlurmJob.from_environment() is None


def test_variables_may_come_quoted_from_a_containers_env_file(monkeypatch):
    values = {"JOB_ID": 7, "ARRAY_JOB_ID": 7, "ARRAY_TASK_ID": 0, "JOB_END_TIME": 9 * 10**9}
    for name, value in values.items():
        monkeypatch.setenv(f"SLURM_{name}", f'"{value}"')
    job = SlurmJob.from_environment()
    assert (job.id, job.end_timestamp) == ("7_0", 9e9)


@pytest.mark.parametrize(
    ("variable", "end"), [("9000000000", 9e9), ("1700000000", None), ("", None), ("soon", None)]
)
def test_the_end_comes_from_the_environment_unless_it_has_passed(monkeypatch, variable, end):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_END_TIME", variable)
    job = SlurmJob.from_environment()
    assert (job.id, job.end_timestamp, job.grace_seconds) == ("7", end, None)


def test_a_day_long_job_asks_rarely_and_more_often_near_its_end():
    assert [pause_seconds(left) for left in (None, 86400, 1200, 60, -5)] == [600, 600, 300, 30, 30]


@pytest.fixture
def squeue(tmp_path, monkeypatch):
    """Makes a shell script the only squeue. Returns a function that lists its calls' pids."""
    monkeypatch.setenv("PATH", str(tmp_path))
    calls = tmp_path / "calls"
    calls.touch()

    def install(body):
        script = tmp_path / "squeue"
        script.write_text(f"#!/bin/sh\necho $$ >> '{calls}'\n{body}\n")
        script.chmod(0o755)
        return lambda: [int(pid) for pid in calls.read_text().split()]

    return install


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("echo controller is down >&2; exit 1", "controller is down"),
        ("echo tomorrow", "'tomorrow'"),
        ("true", "does not list"),
        pytest.param("/bin/sleep 60", "timed out", marks=pytest.mark.slow),
    ],
)
def test_a_bad_squeue_costs_one_warning(squeue, monkeypatch, caplog, body, complaint):
    if "sleep" in body:
        monkeypatch.setattr(slurm, "ANSWER_SECONDS", 0.3)
    calls, changes = squeue(body), []
    job = SlurmJob("7", end_timestamp=1.8e9)
    with job.watching(lambda: changes.append(job.end_timestamp)):
        eventually(lambda: len(calls()) >= 3)
    [warning] = warnings(caplog)
    assert complaint in warning
    assert (job.end_timestamp, changes) == (1.8e9, [])


def test_slurms_answer_replaces_the_environments_end_before_the_run_begins(squeue, monkeypatch):
    monkeypatch.setattr(slurm, "HOLD_UP_SECONDS", 60)
    squeue("/bin/sleep 0.2; echo 9000000000 7")
    job = SlurmJob("7", end_timestamp=time.time() + 1)
    with job.watching(lambda: None):
        assert job.end_timestamp == 9e9


def test_the_status_names_a_task_of_an_array_as_squeue_does(squeue, monkeypatch):
    squeue("echo NONE 5_1")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with Recorder(serve=False) as rec:
        eventually(lambda: rec.status().job_id != "7")
    assert rec.status().job_id == "5_1"


def test_a_missing_squeue_raises_nothing(squeue, caplog):
    job = SlurmJob("7")
    with job.watching(lambda: None):
        eventually(lambda: warnings(caplog))
    assert job.requeue() is False
    watching, requeueing = warnings(caplog)
    assert "No such file or directory: 'squeue'" in watching
    assert "submit it again" in requeueing


def test_leaving_ends_a_hung_squeue_and_its_children(squeue, caplog):
    calls = squeue("/bin/sleep 600; true")
    with SlurmJob("7").watching(lambda: None):
        [pid] = eventually(calls)
        [child] = eventually(psutil.Process(pid).children)
    eventually(lambda: not psutil.pid_exists(pid), seconds=10)
    eventually(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE, 10)
    eventually(lambda: "trainmon-slurm" not in [thread.name for thread in threading.enumerate()])
    assert warnings(caplog) == []


def test_a_worker_forked_as_squeue_starts_does_not_hold_its_answer_back(squeue, monkeypatch):
    def slow_pipe():
        ends = plain_pipe()
        if threading.current_thread().name == "trainmon-slurm":
            starting.set()
            time.sleep(0.1)
        return ends

    squeue("echo 9000000000 7")
    job, starting, plain_pipe = SlurmJob("7"), threading.Event(), os.pipe
    monkeypatch.setattr(os, "pipe", slow_pipe)
    monkeypatch.setattr(slurm, "HOLD_UP_SECONDS", 60)
    monkeypatch.setattr(slurm, "ANSWER_SECONDS", 600)
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
    with job.watching(lambda: None):
        starting.wait()
        worker.start()
        try:
            assert eventually(lambda: job.end_timestamp, seconds=20) == 9e9
        finally:
            worker.kill()
            worker.join()


@pytest.fixture(scope="module")
def shared_cluster():
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", str(shared_cluster.config))
    return shared_cluster


@pytest.fixture
def start(cluster, tmp_path):
    """Starts jobs that outlive SIGTERM, as a job does while it saves."""
    script = tmp_path / "job.sh"
    script.write_text(
        "#!/bin/sh\ntrap '' TERM\ntouch started-$SLURM_JOB_ID\n"
        "until [ -e finish ]; do sleep 0.1; done\n"
    )

    def start(*options):
        job_id = cluster.submit(*options, script, cwd=tmp_path)
        eventually((tmp_path / f"started-{job_id}").exists)
        return job_id

    yield start
    (tmp_path / "finish").touch()
    cluster.clear()


@pytest.mark.slow
def test_the_end_follows_a_changed_limit(cluster, start, monkeypatch, caplog):
    before = time.time()
    job = SlurmJob(start("--time=10"))
    ends = []
    with monkeypatch.context() as shell:
        shell.setenv("SQUEUE_PARTITION", "urgent")
        shell.setenv("SQUEUE_FORMAT2", "JobID")
        shell.setenv("SLURM_TIME_FORMAT", "relative")
        with job.watching(lambda: ends.append(job.end_timestamp)):
            eventually(lambda: len(ends) == 2)  # the end, then the grace period
            for count, limit in enumerate(["5", "UNLIMITED"], start=3):
                cluster.run("scontrol", "update", f"JobId={job.id}", f"TimeLimit={limit}")
                eventually(lambda count=count: len(ends) == count)
    end = ends[0]
    assert before - 1 <= end - 600 <= time.time()
    assert ends == [end, end, end - 300, None]
    assert job.grace_seconds == KILL_WAIT_SECONDS
    assert warnings(caplog) == []


@pytest.mark.slow
def test_a_running_job_is_requeued_once(cluster, start):
    job = SlurmJob(start())
    assert [job.requeue(), job.requeue()] == [True, False]
    assert cluster.field(job.id, "RestartCnt") == "1"


@pytest.mark.slow
def test_a_cancelled_job_is_not_requeued(cluster, start):
    job = SlurmJob(start())
    cluster.run("scancel", job.id)
    assert job.requeue() is False
    assert cluster.field(job.id, "RestartCnt") == "0"


@pytest.mark.slow
def test_a_job_that_preemption_cancelled_is_requeued(cluster, start, tmp_path):
    job = SlurmJob(start())
    cluster.submit("--partition=urgent", "--exclusive", "--wrap=true", cwd=tmp_path)
    cluster.wait_for(job.id, "COMPLETING")
    assert job.requeue() is True
    assert cluster.field(job.id, "RestartCnt") == "1"


@pytest.mark.slow
def test_a_job_that_forbids_requeueing_costs_a_warning(start, caplog):
    assert SlurmJob(start("--no-requeue")).requeue() is False
    [warning] = warnings(caplog)
    assert "disabled" in warning


@pytest.mark.slow
def test_the_task_that_shares_its_id_with_the_array_requeues_itself_alone(
    cluster, start, monkeypatch
):
    array = start("--array=0-1")
    monkeypatch.setenv("SLURM_JOB_ID", array)
    monkeypatch.setenv("SLURM_ARRAY_JOB_ID", array)
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "1")
    assert SlurmJob.from_environment().requeue() is True
    assert [cluster.field(f"{array}_{task}", "RestartCnt") for task in (0, 1)] == ["0", "1"]


@pytest.mark.slow
def test_a_job_submitted_by_a_task_of_an_array_is_not_taken_for_that_task(
    cluster, start, monkeypatch, tmp_path
):
    def as_seen_by(name):
        eventually((tmp_path / name).exists)
        with monkeypatch.context() as inside:
            for line in (tmp_path / name).read_text().splitlines():
                inside.setenv(*line.split("=", 1))
            job = SlurmJob.from_environment()
        with job.watching(lambda: None):
            eventually(lambda: job.grace_seconds)
        return job

    (tmp_path / "chain.sh").write_text(
        "#!/bin/sh\nenv | grep ^SLURM_ > $1.$$; mv $1.$$ $1$SLURM_ARRAY_TASK_ID\n"
        "[ $1$SLURM_ARRAY_TASK_ID = task0 ] && SLURM_JOB_END_TIME=9000000000 "
        "sbatch --time=50 chain.sh child\nexec sleep 600\n"
    )
    array = cluster.submit("--array=0-1", "--time=10", "chain.sh", "task", cwd=tmp_path)
    task, child = as_seen_by("task0"), as_seen_by("child0")
    assert (task.label, child.label) == (f"{array}_0", child.id)
    assert child.id.isdecimal()
    ends = [float(cluster.field(job, "EndTime")) for job in (f"{array}_0", child.id)]
    assert [task.end_timestamp, child.end_timestamp] == ends
    assert child.requeue() is True
    assert [cluster.field(job, "RestartCnt") for job in (f"{array}_0", child.id)] == ["0", "1"]


def test_a_job_that_ran_out_of_time_is_requeued(squeue, tmp_path):
    # What Slurm 22.05 answers at a timeout, which takes a real job up to 90 s to reach.
    squeue("echo 'COMPLETING      1798198372      N/A      TimeLimit      '")
    (tmp_path / "scontrol").write_text(f"#!/bin/sh\necho \"$@\" > '{tmp_path}/asked'\n")
    (tmp_path / "scontrol").chmod(0o755)
    assert SlurmJob("7").requeue() is True
    assert (tmp_path / "asked").read_text() == "requeue 7\n"
