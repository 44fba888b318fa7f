import json

import pytest

from benchmarks import eta

# A slow first step, then 1 s steps with a 30 s evaluation every 100.
TRACE = {
    "total_steps": 400,
    "eval_every_steps": 100,
    "events": [
        ["train", 1, 101],
        ["train", 99, 99],
        ["eval", 0, 30],
        *[["train", 100, 100], ["eval", 0, 30]] * 3,
    ],
}


def test_each_estimator_follows_its_formula():
    run = eta.Run(TRACE)
    halfway = {name: list(estimator(run))[2] for name, estimator in eta.PEERS.items()}
    assert halfway == pytest.approx(
        {"mean": 360, "tqdm": 200, "Burn": 259 / 199 * 201, "Composer": 200 + 30 * 400 / 199}
    )
    assert dict(eta.statuses(run, {2}))[2].eta_seconds == pytest.approx(260)
    assert dict(run.questions()) == {1: 390, 2: 260, 3: 130}


def test_a_folder_of_traces_is_scored(tmp_path, capsys):
    (tmp_path / "steady.json").write_text(json.dumps(TRACE))
    overall = eta.main([str(tmp_path)])
    assert overall.errors["trainmon"] == pytest.approx(eta.LEAST_ERROR)
    assert overall.coverage == 1
    assert "steady" in capsys.readouterr().out


@pytest.mark.parametrize("text", ["", "{}", json.dumps(TRACE | {"total_steps": 500})])
def test_a_damaged_trace_is_named(tmp_path, capsys, text):
    (tmp_path / "broken.json").write_text(text)
    with pytest.raises(SystemExit):
        eta.main([str(tmp_path)])
    assert "broken.json is not a trace" in capsys.readouterr().err


@pytest.mark.slow
def test_trainmon_beats_every_peer_on_synthetic_runs():
    overall = eta.main(["--seeds", "1"])
    assert overall.errors.pop("trainmon") < 0.9 * min(overall.errors.values())
    assert overall.coverage >= 0.7
    assert overall.width < 0.2
