"""Settings that are probably mistakes, but with which a program trained on 0.1.0."""

from trainmon import Recorder


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def test_a_bare_steps_is_every_step_with_a_warning(caplog):
    saves = []
    with Recorder(serve=False, save=saves.append, save_every="steps") as rec:
        for _ in range(3):
            rec.step()
    assert saves == [1, 2, 3]
    assert ["write '500 steps'" in warning for warning in warnings(caplog)] == [True]


def test_false_as_the_port_is_any_free_one():
    with Recorder(port=False) as rec:
        assert int(rec.url.rpartition(":")[2]) not in (0, 18666)


def test_a_url_as_the_run_directory_is_a_local_folder_with_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRAINMON_DIR", "gs://bucket/runs")
    with Recorder("job", serve=False) as rec:
        rec.step()
    folder = tmp_path / "gs:/bucket/runs"
    assert (folder / "runs/job/summary.json").exists()
    assert warnings(caplog) == [f"TRAINMON_DIR can't be a URL, so it is read as {folder}"]
