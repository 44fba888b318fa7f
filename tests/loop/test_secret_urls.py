"""The URLs of `push` and `notify`, where a script's own exceptions quote them."""

import pytest

from tests.support import free_port
from trainmon.pushing import output


def test_they_reach_no_log_status_or_file(recorder, run_dir, caplog, monkeypatch):
    monkeypatch.setattr(output, "END_SECONDS", 0.0)
    url = f"http://ada:hunter2@127.0.0.1:{free_port()}/api/v1/write"

    def fail(step):
        raise OSError(f"no upload with {url}")

    def train():
        with rec:
            rec.request_checkpoint()
            rec.request_evaluation()
            rec.step()
            fail(1)

    rec = recorder(push=url, save=fail, evaluate=fail)
    with pytest.raises(OSError, match="hunter2"):
        train()
    stored = b"".join(path.read_bytes() for path in run_dir.rglob("*.json*")).decode()
    for text in (caplog.text, repr(rec.status()), stored):
        assert text.count("no upload with ***") >= 3
        assert "hunter2" not in text


@pytest.mark.parametrize(
    "setting",
    [{"notify": "json://127.0.0.1:99999/x"}, {"push": "http://127.0.0.1:9/a,http://127.0.0.1:9/b"}],
)
def test_one_that_could_never_work_is_refused_at_the_start(recorder, setting):
    with pytest.raises(ValueError, match=r"a port from 1 to 65535|one URL is needed"):
        recorder(**setting)
