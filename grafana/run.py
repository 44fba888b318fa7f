"""The Run dashboard: is it healthy, when does it end, and what would a crash cost?"""

from typing import Any

from grafana_foundation_sdk.builders.dashboard import AnnotationQuery, Dashboard, Row
from grafana_foundation_sdk.models.common import BigValueTextMode

from grafana.frame import frame, label_variable
from grafana.panels import (
    BYTES,
    CELSIUS,
    COUNT,
    DATASOURCE,
    DURATION,
    FINISHES_IN_TIME,
    MOMENT,
    NUMBER,
    RATIO,
    SECONDS,
    TEXT,
    WATTS,
    banded,
    chart,
    figure,
    heat_map,
    lanes,
    stacked,
    state,
    words,
)
from grafana.queries import LOSSES, Runs

UID = "trainmon-run"

run = Runs('run="$run"')


def build() -> Dashboard:
    others = run.series("scalar", f'name!~"{LOSSES}"')
    board = (
        frame(UID, "Run", "One training run, across its restarts.")
        .with_variable(label_variable("run", "trainmon_run_info", "run"))
        .with_variable(label_variable("scalar", others, "name", many=True))
        .annotations(annotations())
    )
    for panel in top_row():
        board.with_panel(panel.height(4))
    sections = {
        "Health": health(),
        "Learning": learning(),
        "Scalars": scalars(),
        "Speed": speed(),
        "Time left": time_left(),
        "Saves and evaluations": saves(),
        "Ranks and memory": ranks_and_memory(),
        "GPU": gpu(),
    }
    for title, panels in sections.items():
        board.with_row(Row(title))
        for panel in panels:
            board.with_panel(panel)
    return board


def top_row() -> list[Any]:
    return [
        state(
            "Phase",
            "What the run is doing, or how it ended. Not reporting: it was killed, is frozen, or "
            "left between two scrapes.",
            run.state(),
        ),
        figure(
            "Progress",
            "The share of the plan that is done.",
            RATIO,
            {"Progress": run.last("progress_ratio")},
        ).decimals(1),
        figure(
            "Finishes",
            "When the plan will be met, with the evaluations and saves to come.",
            MOMENT,
            {"Finishes": run.moment("eta_seconds")},
        ),
        figure(
            "Deadline in",
            "Until the time limit or the end of the Slurm job. The run saves before that.",
            DURATION,
            {"Deadline in": run.now("deadline_seconds")},
        ),
        figure(
            "Unsaved work",
            "What a crash would cost: the time that the steps since the last complete save took.",
            DURATION,
            {"Unsaved work": run.last("unsaved_seconds")},
        ),
        figure(
            "Goodput",
            "The share of the time since the first start that went into steps that were kept.",
            RATIO,
            {"Goodput": run.last("goodput_ratio")},
        ).decimals(1),
    ]


def health() -> list[Any]:
    diverged = 'kind="diverged"'
    is_open = f"and on (run) {run.last('finding', only=diverged)} == 1"
    return [
        lanes(
            "Findings",
            "When each kind of finding was open. `trainmon status` gives its evidence.",
            "{{kind}}",
            run.now("finding", "kind"),
        )
        .span(16)
        .height(5),
        figure(
            "Divergence",
            "The step at which the run diverged, and that of the checkpoint to go on from.",
            COUNT,
            {
                "Diverged at step": f"{run.last('finding_since_step', only=diverged)} {is_open}",
                "Go on from step": f"{run.last('last_good_checkpoint_step')} {is_open}",
            },
        )
        .text_mode(BigValueTextMode.VALUE_AND_NAME)
        .span(8)
        .height(5),
    ]


def learning() -> list[Any]:
    losses = run.newest(run.series("scalar", f'name=~"{LOSSES}"'), "name")
    return [
        chart(
            "Loss",
            "Every scalar with loss in its name, as it stood at each scrape.",
            NUMBER,
            {"{{name}}": losses},
        ).span(16),
        chart(
            "Step",
            "Optimizer steps since the first start. A drop is work that has to be done again.",
            COUNT,
            {"Done": run.now("global_step"), "Saved": run.now("last_checkpoint_step")},
        ),
    ]


def scalars() -> list[Any]:
    chosen = run.newest(run.series("scalar", 'name=~"$scalar"', f'name!~"{LOSSES}"'), "name")
    panel = chart("$scalar", "A scalar, as it stood at each scrape.", NUMBER, {"{{name}}": chosen})
    return [panel.repeat("scalar").repeat_direction("h").max_per_row(4).span(24).height(6)]


def speed() -> list[Any]:
    return [
        chart(
            "Step time",
            "Over the moving window, without evaluations and saves.",
            SECONDS,
            {"{{stat}}": run.now("window_step_seconds", "stat")},
        ).min(0),
        heat_map(
            "Every step's time",
            "Steps a second, by how long they took. A second band is a pause that keeps coming.",
            SECONDS,
            run.rate("step_duration_seconds_bucket", "le"),
        ),
        stacked(
            chart(
                "Where the time goes",
                "The share of the wall time that rank 0 spends in each phase.",
                RATIO,
                {"{{phase}}": run.rate("phase_seconds_total", "phase")},
            )
        )
        .min(0)
        .max(1),
        *(
            chart(
                f"{things.capitalize()} a second",
                "Of all ranks: while stepping, and with evaluations and saves counted in.",
                "short",
                {
                    "While stepping": run.now(f"{things}_per_second"),
                    "Overall": run.rate(f"{things}_total"),
                },
            )
            .min(0)
            .no_value(f"Needs step({things}=...)")
            for things in ("tokens", "samples")
        ),
        chart(
            "MFU",
            "Model FLOPs per second and device, over the device's peak.",
            RATIO,
            {"MFU": run.now("mfu_ratio")},
        )
        .min(0)
        .no_value("Needs the model's FLOPs and the device's peak"),
    ]


def time_left() -> list[Any]:
    etas = {"Earliest": "eta_low_seconds", "Expected": "eta_seconds", "Latest": "eta_high_seconds"}
    eta = chart(
        "ETA",
        "The expected time left. The truth should lie inside the band four times in five.",
        SECONDS,
        {legend: run.now(metric) for legend, metric in etas.items()},
    )
    return [
        banded(eta, "Earliest", "Latest").min(0).span(14),
        figure(
            "Finishes between",
            "The ETA and its 80% interval, as times of day.",
            MOMENT,
            {legend: run.moment(metric) for legend, metric in etas.items()},
        ).span(6),
        figure(
            "Finishes in this job",
            "Yes if even the late end of the ETA's interval lies before the deadline.",
            NUMBER,
            {"In time": run.now("finishes_before_deadline")},
        ).mappings(words(FINISHES_IN_TIME)),
    ]


def saves() -> list[Any]:
    return [
        chart(
            "Unsaved work over time",
            "It should fall to zero each time it reaches the save interval.",
            SECONDS,
            {
                "Unsaved": run.now("unsaved_seconds"),
                "Save interval": run.now("save_interval_seconds"),
            },
        ).min(0),
        chart(
            "Save and evaluation time",
            "How long the latest of each took.",
            SECONDS,
            {
                "Save": run.now("last_checkpoint_duration_seconds"),
                "Evaluation": run.now("last_evaluation_duration_seconds"),
            },
        ).min(0),
        figure(
            "Failed saves",
            "Within the dashboard's time range.",
            COUNT,
            {"Failed saves": run.increase("checkpoint_failures_total")},
        ),
        figure(
            "Restarts",
            "Resumes since the first start, and the steps that they had to do again.",
            COUNT,
            {"Restarts": run.last("restarts"), "Steps redone": run.last("redone_steps")},
        ),
    ]


def ranks_and_memory() -> list[Any]:
    return [
        chart(
            "Slowest rank",
            "How long the median rank waits for the slowest one, per step.",
            SECONDS,
            {"Lag": run.now("slowest_rank_lag_seconds")},
        )
        .min(0)
        .no_value("Needs several ranks"),
        figure(
            "Slowest now",
            "The rank that lags most, and its host.",
            TEXT,
            {"Rank {{rank}} on {{host}}": run.now("slowest_rank_info", "rank", "host")},
        ).text_mode(BigValueTextMode.NAME),
        chart(
            "Wait for data",
            "Per step: the least, the median and the most over the ranks.",
            SECONDS,
            {"{{stat}}": run.now("data_wait_seconds", "stat")},
        )
        .min(0)
        .no_value("Needs several ranks")
        .span(12),
        chart(
            "Host memory",
            "Resident memory of rank 0, without its loader's workers.",
            BYTES,
            {"Resident": run.now("host_memory_bytes")},
        )
        .min(0)
        .span(12),
        chart(
            "GPU memory",
            "On rank 0: what its tensors occupy, and what its allocator holds.",
            BYTES,
            {
                "Allocated": run.now("device_allocated_bytes"),
                "Reserved": run.now("device_reserved_bytes"),
            },
        )
        .min(0)
        .no_value("Needs CUDA")
        .span(12),
    ]


def gpu() -> list[Any]:
    charts = [
        chart(
            "GPU time",
            "On rank 0: the share with a kernel running, and the share idle while a batch is due.",
            RATIO,
            {
                "In use": run.now("device_utilization_ratio"),
                "Starved of data": run.now("device_starved_ratio"),
            },
        ).max(1),
        chart(
            "GPU power",
            "What rank 0's card draws.",
            WATTS,
            {"Power": run.now("device_power_watts")},
        ),
        chart(
            "GPU temperature",
            "Of the chip on rank 0's card.",
            CELSIUS,
            {"Temperature": run.now("device_temperature_celsius")},
        ),
        chart(
            "GPU clock",
            "The clock rate of rank 0's card, over its highest.",
            RATIO,
            {"Clock": run.now("device_clock_ratio")},
        ),
        stacked(
            chart(
                "GPU throttling",
                "1 for each reason that holds the clock down. A busy card often has sw_power_cap.",
                COUNT,
                {"{{reason}}": run.now("device_throttled", "reason")},
            )
        ),
        chart(
            "GPU allocator retries",
            "How often a second rank 0's allocator empties its cache, which waits for the GPU.",
            NUMBER,
            {"Retries": run.rate("device_allocator_retries_total")},
        ),
    ]
    return [panel.min(0).no_value("Needs CUDA") for panel in charts]


def annotations() -> list[AnnotationQuery]:
    def marks(name: str, color: str, title: str, expression: str) -> AnnotationQuery:
        return (
            AnnotationQuery()
            .name(name)
            .datasource(DATASOURCE)
            .icon_color(color)
            .title_format(title)
            .expr(expression)
            .step("5s")  # Grafana merges marks that are closer than this, by default a minute
        )

    saved = run.now("last_checkpoint_timestamp_seconds")
    restarted = (
        f"{run.now('run_info', 'host')} * on (run) group_left {run.now('start_timestamp_seconds')}"
        f" and on (run) {run.now('restarts')} > 0"
    )
    firing = f'max by (run, alertname) (ALERTS{{{run.matcher}, alertstate="firing"}})'
    return [
        marks("Checkpoints", "green", "Saved", f"1000 * {saved}").use_value_for_time(True),
        marks(
            "Restarts", "orange", "Resumed on {{host}}", f"1000 * {restarted}"
        ).use_value_for_time(True),
        marks("Alerts", "red", "{{alertname}}", firing),
    ]
