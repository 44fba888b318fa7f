"""A script under `trainmon run` is the process that `python` would have made of it."""

import json
import re
import shlex
import signal
import sys

import pytest

import trainmon
from tests.launcher.support import (
    SCRIPTS,
    TRAINMON,
    execute,
    run_names,
    status_of,
    unwatched,
    watched,
    watching,
)
from tests.support import ROOT, eventually

pytestmark = pytest.mark.slow
TRAIN = SCRIPTS / "train.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
TORCHRUN += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
SELF_PORTRAIT = """
import signal, sys
print(sys.argv, sys.orig_argv, sys.path, sys.flags, sys.stdout.line_buffering, sys.stdout.errors)
print({name: getattr(value, "name", value) for name, value in sorted(globals().items())})
print(signal.getsignal(signal.SIGTERM), sys.stdout.write_through)
print([name for name in ("torch", "numpy", "typer", "logging") if name in sys.modules])
"""


def test_the_manuals_example(tmp_path):
    page = (ROOT / "docs" / "run.md").read_text()
    script, commands = re.findall(r"```(?:python|sh)\n(.*?)```", page, re.DOTALL)
    (tmp_path / "train.py").write_text(script)
    for command in commands.splitlines():
        done = execute(sys.executable, "-m", *shlex.split(command), cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    assert "2000/2000" in done.stdout


@pytest.mark.parametrize("start", [["pack/tool.py"], ["./pack/tool.py"], ["-m", "pack.tool"]])
@pytest.mark.parametrize("flags", [[], ["-u", "-O"]])
def test_the_script_sees_what_python_shows_it(tmp_path, start, flags):
    (tmp_path / "pack").mkdir()
    (tmp_path / "pack" / "tool.py").write_text(SELF_PORTRAIT)
    arguments = [*start, "--help", "--name", "two words", "--", "-m", "", "$HOME *"]
    plain = unwatched(*flags, *arguments, cwd=tmp_path)
    ours = execute(sys.executable, *flags, "-m", "trainmon", "run", *arguments, cwd=tmp_path)
    assert (ours.returncode, ours.stdout, ours.stderr) == (0, plain.stdout, "")


def test_the_environments_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mark = 'theirs'")
    (tmp_path / "tool.py").write_text("import sitecustomize; print(sitecustomize.mark)")
    assert watched(tmp_path / "tool.py", PYTHONPATH=f"{tmp_path}:{ROOT}").stdout == "theirs\n"


@pytest.mark.parametrize("options", [["--workers", 2], ["--compile"]])
def test_stdout_weights_and_random_state_are_those_of_python(options):
    plain, ours = unwatched(TRAIN, *options), watched("--total-steps", "30", TRAIN, *options)
    assert (ours.returncode, ours.stdout) == (0, plain.stdout), ours.stderr
    assert "epoch 2" in ours.stdout
    assert "trainmon: train completed" in ours.stderr
    assert "warning" not in ours.stderr.lower()
    status, history = status_of("train"), trainmon.history("train")
    assert (status["step"], status["total_steps"], status["epoch"]) == (30, 30, 3)
    assert (history["loss"] > 0).all()


def test_the_hooks_cause_no_recompiles():
    count = "print(torch._dynamo.utils.counters['frames']['total'])"
    frames = [
        watched(TRAIN, "--compile", "--epochs", epochs, "--then", count).stdout.split()[-1]
        for epochs in (1, 3)
    ]
    assert frames[0] == frames[1] != "0"


@pytest.mark.parametrize(
    ("statement", "code", "reason", "error"),
    [
        ("sys.exit()", 0, "completed", None),
        ("raise SystemExit(3)", 3, "error", "SystemExit: 3"),
        ("1 / 0", 1, "error", "ZeroDivisionError: division by zero"),
        ("raise KeyboardInterrupt", -signal.SIGINT, "error", "KeyboardInterrupt: "),
    ],
)
def test_the_run_ends_as_the_script_does(statement, code, reason, error):
    assert watched(TRAIN, "--then", statement).returncode == code
    assert (status_of("train")["stop_reason"], status_of("train")["error"]) == (reason, error)


def test_a_command_that_the_script_starts_is_watched_too(tmp_path):
    command = [sys.executable, str(TRAIN), "--then", "1 / 0"]
    (tmp_path / "sweep.py").write_text(f"import subprocess; subprocess.run({command})")
    assert watched(tmp_path / "sweep.py").returncode == 0
    assert run_names() == ["train"]
    assert status_of("train")["error"] == "ZeroDivisionError: division by zero"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_signals_do_what_they_did(number):
    with watching(TRAIN, "--epochs", 0) as job:
        eventually(lambda: status_of("train").get("step"))
        job.send_signal(number)
        assert job.wait(60) == -number


def test_a_live_run_answers_what_it_can_and_refuses_the_rest():
    with watching("--name", "live", "--total-steps", "1M", TRAIN, "--epochs", 0) as job:
        eventually(lambda: status_of("live").get("eta_seconds"))
        for command in (["checkpoint"], ["evaluate"], ["stop"], ["schedule", "--save-every", "1m"]):
            refused = execute(*TRAINMON, *command)
            assert refused.returncode == 1
            assert "with trainmon.Recorder(state=" in refused.stderr
        assert execute(*TRAINMON, "schedule", "--log-every", "1h").returncode == 0
        assert "train.py" in execute(*TRAINMON, "stacks").stdout
        profile = json.loads(execute(*TRAINMON, "profile", "--json").stdout)["profile"]
        assert profile["steps"] == 5
        assert execute(*TRAINMON, "stop", "--no-save").returncode == 0
        assert job.wait(60) == 0
    assert status_of("live")["stop_reason"] == "requested"


@pytest.mark.parametrize("option", [["--save-every", "1m"], ["--resume"]])
def test_an_option_that_needs_saves_is_refused_at_the_first_step(option):
    done = watched(*option, TRAIN)
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.splitlines()[-1].startswith(f"{option[0]}: `trainmon run` can't save")


def test_a_script_with_its_own_recorder_is_left_alone():
    done = watched("--total-steps", 2, SCRIPTS / "own_recorder.py")
    assert "the options of `trainmon run` are ignored" in done.stderr
    status = status_of("own_recorder")
    assert (done.returncode, status["step"], status["scalars"]) == (0, 5, {"own": 1})
    assert run_names() == ["own_recorder"]


def test_under_torchrun():
    plain = execute(*TORCHRUN, TRAIN)
    ours = execute(*TORCHRUN, "-m", "trainmon", "run", TRAIN)
    assert ours.returncode == 0, ours.stderr
    weights = [re.findall(r"epoch .*]]", done.stdout) for done in (plain, ours)]
    assert weights[0] == weights[1] != []
    assert "trainmon: error" not in ours.stderr
    status = status_of("train")
    assert (status["step"], status["world_size"], status["samples"]) == (30, 2, 240)


def test_all_ranks_profile_and_stop_together():
    with watching(TRAIN, "--epochs", 0, launcher=[*TORCHRUN, "-m", "trainmon"]) as job:
        eventually(lambda: status_of("train").get("step"), seconds=120)
        assert "on rank 1" in execute(*TRAINMON, "profile", "--rank", 1).stdout
        assert execute(*TRAINMON, "stop", "--no-save").returncode == 0
        assert job.wait(60) == 0, job.stderr.read()


@pytest.mark.parametrize(("ahead", "steps"), [(0, 20), (1, 1)])
def test_ranks_whose_steps_drift_apart_leave_a_request_to_rank_0(ahead, steps):
    launcher = [*TORCHRUN, "-m", "trainmon"]
    with watching(SCRIPTS / "uneven.py", ahead, steps, launcher=launcher):
        eventually(lambda: status_of("uneven").get("step", 0) > 30, seconds=120)
        before = status_of("uneven")
        profile = execute(*TRAINMON, "profile")
        assert profile.returncode == 0, profile.stderr
        eventually(lambda: status_of("uneven")["world_size"] == 1)
        after = status_of("uneven")
        eventually(lambda: status_of("uneven")["step"] > after["step"] + 30)
    assert (before["world_size"], after["samples"] > before["samples"]) == (2, True)
    assert any("watching rank 0 alone" in event["text"] for event in after["events"])


@pytest.mark.parametrize(
    ("alone", "steps", "ranks"), [("weight.backward()", 30, 2), ("optimizer.step()", 31, 1)]
)
def test_spawned_ranks_are_one_run_and_never_wait_for_good(tmp_path, alone, steps, ranks):
    first = "weight = torch.ones((), requires_grad=True); optimizer = torch.optim.SGD([weight])\n"
    first += f"rank or {alone}; dist.barrier()"
    done = watched(TRAIN, "--spawn", tmp_path / "store", "--first", first)
    assert done.returncode == 0, done.stderr
    assert ("watching rank 0 alone" in done.stderr) == (ranks == 1)
    status = status_of("train")
    assert (status["step"], status["world_size"], run_names()) == (steps, ranks, ["train"])


def test_files_beside_the_script_do_not_stand_in_for_trainmons_libraries(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN.read_text())
    for name in ("psutil", "pydantic"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(2)")
    assert watched(tmp_path / "train.py").returncode == 0
    assert status_of("train")["step"] == 30


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["trian.py"], "there is no script 'trian.py'"),
        (["python3", TRAIN], "leave out 'python3'"),
        (["sh", "train.sh"], "-m trainmon run train.py"),
        ([SCRIPTS], "is a folder"),
        (["--total-steps", "many", TRAIN], "--total-steps: "),
        (["--time-limit", "soon", TRAIN], "--time-limit: "),
    ],
)
def test_mistakes_are_named_before_the_script_starts(arguments, words):
    done = watched(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert words in " ".join(done.stderr.replace("│", "").split())
