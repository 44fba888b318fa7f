"""What is sent, as Google's parser reads it."""

import math
import struct
from dataclasses import replace

from tests.pushing.support import STALE, decode, values
from tests.server.fake_run import FULL, NEW
from trainmon.pushing.sampler import Sampler
from trainmon.server.catalogue import METRICS

START = 10**12  # FULL's time, in milliseconds


def sampled(*changes, status=FULL):
    sampler = Sampler()
    return decode(b"".join(sampler.sample(replace(status, **each)) for each in changes))


def times(samples):
    return [s.milliseconds - START for s in samples if s.labels["__name__"] == "trainmon_epoch"]


def test_the_whole_catalogue_is_sent():
    names = {sample.labels["__name__"] for sample in sampled({})}
    assert [m.name for m in METRICS if not {m.name, f"{m.name}_count"} & names] == []


def test_labels_are_sorted_and_never_empty_whatever_the_names():
    scalars = {"": 1.0, "Ü\n" * 200: 2.0, "\udcff": 3.0}
    samples = sampled({"name": "r\udcff", "host": "h\udcff", "scalars": scalars}, status=NEW)
    for labels, _, _ in samples:
        assert list(labels) == sorted(labels)
        assert all(labels.values())
        assert (labels["job"], labels["run"]) == ("trainmon", r"r\udcff")
        assert labels["instance"].startswith(r"h\udcff/")
    found = {s.labels.get("name"): s.value for s in samples if "scalar" in s.labels["__name__"]}
    assert found == {None: 1, "Ü\n" * 200: 2, r"\udcff": 3}


def test_a_series_that_goes_is_marked_stale_once_and_may_return():
    samples = sampled(*({"eta_seconds": eta} for eta in (9, None, None, 7)))
    assert values(samples, "eta_seconds") == [9, STALE, 7]


def test_no_nan_of_the_run_passes_for_the_stale_marker():
    [lookalike] = struct.unpack("d", struct.pack("Q", 0x7FF0000000000002))
    [loss] = values(sampled({"scalars": {"loss": lookalike}}), "scalar")
    assert math.isnan(loss)


def test_every_final_value_stands_for_one_interval_and_is_then_marked_stale():
    samples = sampled({"phase": "ended"})
    final, markers = samples[: len(samples) // 2], samples[len(samples) // 2 :]
    assert values(final, "phase", trainmon_phase="ended") == [1]
    assert markers == [(labels, STALE, START + 5000) for labels, _, _ in final]
    assert times(samples) == [0, 5000]


def test_times_go_forward_while_the_clock_steps_back_and_then_follow_it_again():
    moments = ({"timestamp_seconds": 1e9 + seconds} for seconds in (0, 0, -7, -2, 3))
    samples = sampled(*moments)
    assert times(samples) == [0, 1, 2, 3, 3000]
    assert len(set(values(samples, "start_timestamp_seconds"))) == 1
