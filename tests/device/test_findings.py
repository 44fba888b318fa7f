import pytest

from tests.device.simulation import Loader


def found(recorder, clock, gpu, waits, work):
    with recorder() as rec:
        for index in rec.batches(Loader(clock, 600, waits)):
            gpu.launch(work(index))
            rec.step()
            if index % 10 == 9:
                gpu.drain()  # as for a log line
        return {finding.kind: finding.message for finding in rec.status().findings}


@pytest.mark.parametrize("seconds", [0.1, 5])
def test_a_host_that_waits_while_the_gpu_works_is_not_input_bound(recorder, clock, gpu, seconds):
    assert found(recorder, clock, gpu, lambda index: 0.8 * seconds, lambda index: seconds) == {}


@pytest.mark.parametrize("seconds", [0.1, 5])
def test_a_gpu_that_starves_is_input_bound_by_its_own_time(recorder, clock, gpu, seconds):
    findings = found(recorder, clock, gpu, lambda index: 3 * seconds, lambda index: seconds)
    share = int(findings["input_bound"].split(", ")[1].split("%")[0])
    assert 64 <= share <= 72  # the host waits for 97%


def test_a_gpu_that_slows_is_not_blamed_on_the_data(recorder, clock, gpu):
    findings = found(recorder, clock, gpu, lambda index: 0.8, lambda index: 1 + (index > 300))
    assert list(findings) == ["slowed"]
    assert "mostly in the phase 'compute'" in findings["slowed"]
