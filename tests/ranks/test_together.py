"""One pair of real ranks plays every scenario, each under a new recorder."""

import pytest

import trainmon
from tests.ranks.launch import logs, ranks, results
from trainmon.runs.find import find_history

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("two ranks")]

SIGNALS = ["signals:0:5", "signals:5:0", "signals:5:6"]
UNEVEN = {"uneven:7:10:1": (14, 0), "uneven:10:7:1": (14, 1), "uneven:7:10:2": (6, 0)}
EMPTY = ["uneven:0:10:1", "uneven:0:10:2"]
TOKENS = {"tokens:100:100:same": 100, "tokens:100:60:distinct": 160}
EXTENDED = [f"slurm_job_is_extended:folder:{when}" for when in ("before", "meanwhile")]
NAN = [
    f"nan_on_one_rank:folder:{policy}:{who_has_a_loss}"
    for policy in ("warn", "stop", "rollback")
    for who_has_a_loss in ("all", "last")
]
OTHERS = """
    straddling_clocks deadline http steps_turn_slow request_on_every_rank meetings:map
    meetings:stream save_fails_on_one_rank last_save_fails_on_one_rank background_save
    signal_in_evaluation:together signal_in_evaluation:alone straggler
    signal_in_the_loops_own_evaluation
    slow_save_near_the_deadline request_met_by_an_epochs_save uneven_lists_end_with_the_plan
    background_last_save leaving_at_different_steps union closed_group_is_freed
    interrupted_while_joining extension_on_one_rank
"""


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    scenarios = [*SIGNALS, *UNEVEN, *EMPTY, *TOKENS, *EXTENDED, *NAN, *OTHERS.split()]
    with ranks(folder, *scenarios) as processes:
        assert [process.wait(280) for process in processes] == [0, 0], logs(folder)
    return folder


def agreed(played, scenario):
    """Rank 0's result, once it is clear that rank 1 did the same."""
    first, second = results(played, scenario)
    assert first["actions"] == second["actions"]
    for field in ("step", "stop_reason", "run_id", "name"):
        assert first["status"][field] == second["status"][field]
    return first


def test_only_rank_0_keeps_a_history(played, monkeypatch):
    monkeypatch.setenv("TRAINMON_DIR", str(played / "runs"))
    status = agreed(played, "straddling_clocks")["status"]
    assert len(find_history(status["run_id"]).family) == 1
    assert trainmon.history(status["run_id"])["step"].tolist() == list(range(1, status["step"] + 1))


def test_clocks_that_straddle_the_interval(played):
    names = [name for _, name in agreed(played, "straddling_clocks")["actions"]]
    assert names.count("save") in (5, 6)
    assert names.count("evaluate") in (2, 3)


def test_a_new_intent_from_one_ranks_extension_reaches_all(played):
    assert [name for _, name in agreed(played, "extension_on_one_rank")["actions"]] == [
        "probe",
        "save",
    ]


@pytest.mark.parametrize("scenario", SIGNALS)
def test_a_signal_to_any_rank_stops_all(played, scenario):
    result = agreed(played, scenario)
    assert result["actions"] == [[result["status"]["step"], "save"]]
    assert result["status"]["stop_reason"] == "signal"


def test_the_deadline_allows_for_the_lag(played):
    result = agreed(played, "deadline")
    assert (result["status"]["stop_reason"], result["status"]["unsaved_steps"]) == ("time_limit", 0)
    assert 3300 < result["now"] < 3600


@pytest.mark.parametrize("scenario", EXTENDED)
def test_a_slurm_job_that_is_extended_goes_on_and_rank_0_alone_asks(played, scenario):
    status = agreed(played, scenario)["status"]
    assert (status["stop_reason"], status["step"]) == ("completed", 30)
    assert [rank["asked"] for rank in results(played, scenario)] == [True, False]


def test_every_rank_learns_slurms_grace_period(played):
    assert [rank["grace"] for rank in results(played, EXTENDED[1])] == [120, 120]


def test_a_periodic_save_that_uses_up_the_time_is_the_last(played):
    result = agreed(played, "slow_save_near_the_deadline")
    assert (result["status"]["step"], result["status"]["unsaved_steps"]) == (260, 0)
    assert result["now"] < 3600


def test_an_intent_that_is_met_before_it_is_heard_holds_nobody_up(played):
    assert agreed(played, "request_met_by_an_epochs_save")["status"]["step"] == 9


def test_uneven_loaders_agree_that_the_plan_ends_with_an_epoch(played):
    actions = agreed(played, "uneven_lists_end_with_the_plan")["actions"]
    assert actions == [[7, "evaluate"], [7, "save"]]


def test_the_last_save_is_complete_when_the_loop_ends(played):
    assert results(played, "background_last_save") == [0, 0]


def test_ranks_never_save_different_steps(played):
    for saves, error in results(played, "leaving_at_different_steps"):
        assert (saves, "same calls" in error) == ([], True)


def test_one_endpoint_steers_every_rank(played):
    result = agreed(played, "http")
    _, checkpoint, stop = result["replies"]
    assert [reply["state"] for reply in result["replies"]] == ["done"] * 3
    saves = [step for step, name in result["actions"] if name == "save"]
    assert saves == [checkpoint["step"], stop["step"]]
    assert {step % 7 for step, name in result["actions"] if name == "evaluate"} == {0}
    assert results(played, "http")[1]["url"] is None
    assert "is running" not in (played / "log-1").read_text()


def test_a_request_is_prompt_after_steps_turn_slow(played):
    assert 302 <= agreed(played, "steps_turn_slow")["status"]["step"] <= 304


def test_a_request_made_on_every_rank_saves_once(played):
    assert len(agreed(played, "request_on_every_rank")["actions"]) == 2  # with the last save


@pytest.mark.parametrize("scenario", UNEVEN)
def test_uneven_streams_end_together(played, scenario):
    steps, short_rank = UNEVEN[scenario]
    status = agreed(played, scenario)["status"]
    assert (status["step"], status["stop_reason"]) == (steps, "completed")
    assert f"ended first on rank {short_rank}, after 7 batches" in str(status["events"])


def test_no_rank_reads_ahead_of_its_loop(played):
    for result in results(played, "uneven:7:10:1"):
        assert result["drawn"][:7] == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("scenario", EMPTY)
def test_an_empty_stream_is_an_error_on_every_rank(played, scenario):
    assert ["nothing on rank 0" in r["error"] for r in results(played, scenario)] == [True, True]


def test_only_streams_pay_for_an_exchange_with_each_batch(played):
    assert results(played, "meetings:map") == [0, 0]
    assert results(played, "meetings:stream") == [51, 51]


def test_every_rank_learns_the_union_of_names(played):
    assert results(played, "union") == [["from 0", "from 1", "log"]] * 2


def test_a_closed_group_holds_no_callable_and_is_in_no_cycle(played):
    assert results(played, "closed_group_is_freed") == [[True, True]] * 2


def test_ctrl_c_while_joining_leaves_no_thread_or_socket(played):
    assert results(played, "interrupted_while_joining") == [
        [["KeyboardInterrupt"] * 7, []],
        [["KeyboardInterrupt"] * 4, []],
    ]


def test_a_save_that_fails_on_one_rank_fails_on_all(played):
    for result in results(played, "save_fails_on_one_rank"):
        counters = result["status"]["counters"]
        assert (counters["checkpoint_failures"], sum(counters["checkpoints"].values())) == (1, 1)
    assert results(played, "last_save_fails_on_one_rank") == [
        "the save failed on rank 1",
        "division by zero",
    ]


def test_a_background_save_counts_once_every_rank_has_finished(played):
    first, second = results(played, "background_save")
    assert 20 < first == second < 30


@pytest.mark.parametrize("scenario", TOKENS)
def test_tokens_are_summed_over_distinct_data(played, scenario):
    status = agreed(played, scenario)["status"]
    assert status["tokens"] == status["tokens_per_second"] == TOKENS[scenario]
    assert [result["stored"] for result in results(played, scenario)] == [TOKENS[scenario]] * 2


@pytest.mark.parametrize("kind", ["together", "alone"])
def test_a_signal_cuts_an_evaluation_short(played, kind):
    scenario = f"signal_in_evaluation:{kind}"
    first, second = results(played, scenario)
    assert (agreed(played, scenario)["actions"], first["status"]["scalars"]) == ([[3, "save"]], {})
    assert 1 <= first["seen"] < 500
    assert second["seen"] == (first["seen"] if kind == "together" else 0)


def test_no_rank_takes_a_part_of_its_own_evaluation_for_the_whole(played):
    first, second = results(played, "signal_in_the_loops_own_evaluation")
    for rank in (first, second):
        assert (rank["actions"], rank["scores"]) == ([[1, "save"]], [])
        assert rank["status"]["stop_reason"] == "signal"
    assert 3 <= first["seen"] == second["seen"] < 500


def test_a_straggler_is_found_under_ddp(played):
    first, second = (result["status"] for result in results(played, "straggler"))
    assert first["step_p50_seconds"] == pytest.approx(second["step_p50_seconds"], rel=0.25)
    assert first["ranks"]["slowest"]["rank"] == 1
    assert first["ranks"]["slowest"]["lag_seconds"] > 0.08
    assert len(first["ranks"]["each"]) == 2


@pytest.mark.parametrize("scenario", NAN)
def test_a_nan_on_one_rank_counts_for_all(played, scenario):
    result = agreed(played, scenario)
    status = result["status"]
    if "rollback" in scenario:
        assert (status["stop_reason"], result["latest"]) == ("completed", "step-00000080")
        assert result["actions"][0] == 80 + status["redone_steps"] >= 87
        assert not status["findings"]
        return
    assert status["stop_reason"] == ("diverged" if "stop" in scenario else "completed")
    assert (result["latest"], status["last_good_checkpoint"]["step"]) == ("step-00000030", 30)
    for each in results(played, scenario):
        [finding] = each["status"]["findings"]
        assert (finding["kind"], finding["since_step"]) == ("diverged", 33)
