"""A real one-node Slurm on loopback."""

import getpass
import os
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support import eventually, free_port, missing, program

KILL_WAIT_SECONDS = 25
# The ways of tracking a job's processes that this machine can run. Slurm's default, `cgroup`,
# signals only a step's own children, and `linuxproc` signals every process. With version 2 of
# cgroups, slurmd would need systemd.
FREEZER = Path("/sys/fs/cgroup/freezer")
TRACKINGS = ["cgroup", "linuxproc"] if os.access(FREEZER / "tasks", os.W_OK) else ["linuxproc"]

CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/{tracking}
FirstJobId={first_job}
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
KillWait={kill_wait}
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
NodeName={host} NodeAddr=127.0.0.1 CPUs=64
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Cluster:
    def __init__(self, folder):
        self.config = folder / "slurm.conf"

    def run(self, *command, cwd=None, env=None):
        environment = os.environ | {"SLURM_CONF": str(self.config), "SLURM_TIME_FORMAT": "%s"}
        done = subprocess.run(
            command,
            cwd=cwd,
            env=environment | (env or {}),
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def submit(self, *arguments, cwd, env=None):
        return self.run("sbatch", "--parsable", *map(str, arguments), cwd=cwd, env=env)

    def field(self, job_id, name):
        """One of the fields of `squeue --Format`, also for a job that has ended."""
        return self.run("squeue", "-h", "--states=all", f"--jobs={job_id}", f"--Format={name}:99")

    def wait_for(self, job_id, *states, seconds=120):
        """Returns the first of `states` that the job is seen in."""
        deadline = time.monotonic() + seconds
        while (state := self.field(job_id, "State")) not in states:
            assert time.monotonic() < deadline, f"still {state} after {seconds} s"
            time.sleep(0.3)
        return state

    def clear(self):
        self.run("scancel", "--me")
        eventually(lambda: not self.run("squeue", "--noheader"))

    def release(self, job_id):
        """Lifts the pause that Slurm puts on a requeued job."""
        self.run("scontrol", "update", f"JobId={job_id}", "StartTime=now")


@contextmanager
def daemon(name, *arguments, folder):
    with (folder / f"{name}.log").open("w") as log:
        process = subprocess.Popen(
            [program(name), *arguments],
            env=os.environ | {"SLURM_CONF": str(folder / "slurm.conf")},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    try:
        yield
    finally:
        process.kill()
        process.wait()


@contextmanager
def running_cluster(tracking=TRACKINGS[0]):
    if os.name != "posix" or os.geteuid() != 0:
        missing("root, to run slurmd")
    with ExitStack() as stack:
        # munged wants every folder above its socket open to all, which pytest's are not.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        folder.chmod(0o755)
        (folder / "state").mkdir()
        (folder / "spool").mkdir()
        key = folder / "munge.key"
        key.touch(0o600)
        key.write_bytes(os.urandom(128))
        cluster, port = Cluster(folder), free_port()
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n" * (tracking == "cgroup"))
        cluster.config.write_text(
            CONFIG.format(
                folder=folder,
                host=socket.gethostname().partition(".")[0],
                user=getpass.getuser(),
                controller_port=port,
                first_job=1000 * port,  # clusters that run at once must not share a job's cgroup
                tracking=tracking,
                node_port=free_port(),
                kill_wait=KILL_WAIT_SECONDS,
            )
        )
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
        munge = ["--foreground", "--origin=127.0.0.1", f"--socket={folder}/munge.socket", *files]
        stack.enter_context(daemon("munged", *munge, folder=folder))
        eventually((folder / "munge.socket").exists)
        stack.enter_context(daemon("slurmctld", "-D", folder=folder))
        stack.enter_context(daemon("slurmd", "-D", folder=folder))
        eventually(lambda: cluster.run("sinfo", "--noheader", "--format=%T") == "idle")
        try:
            yield cluster
        finally:
            cluster.clear()
