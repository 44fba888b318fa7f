# Made from deploy/alerts.yml by `make deploy/kubernetes/rules.yaml`.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: trainmon
spec:
  # Only "critical" is meant to page. docs/runbook.md says what to do about each alert.
  groups:
    - name: trainmon
      rules:
        # After a restart, the series of the old process can outlive it by minutes. Every alert joins
        # with one of these two, so that it speaks of the process that started last.
        - record: trainmon:newest
          expr: topk by (run) (1, last_over_time(trainmon_start_timestamp_seconds[1h]))

        # last_over_time(...[1m]), here and below, keeps a failed scrape from resetting a long `for`.
        - record: trainmon:live
          expr: |
            trainmon:newest
            and on (run, instance) last_over_time(trainmon_phase{trainmon_phase="ended"}[1m]) == 0

        # In the best unit that the run reports. By run_id, because a name can be used again.
        - record: trainmon:throughput
          expr: |
            max by (run, run_id) (
              trainmon_run_info * on (run, instance) group_left max by (run, instance) (
                (
                  trainmon_tokens_per_second
                  or trainmon_samples_per_second
                  or on (run, instance) 1 / trainmon_window_step_seconds{stat="mean"}
                )
                and on (run, instance) trainmon:live
              )
            )

        - alert: TrainmonRunStalled
          expr: |
            max by (run, trainmon_phase) (
              trainmon_phase == 1
              and on (run, instance) trainmon_stalled == 1
              and on (run, instance) trainmon:live
            )
          for: 15s
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.run }} makes no progress in the phase {{ $labels.trainmon_phase }}"
            runbook: docs/runbook.md#trainmonrunstalled

        # A preempted run may exit before any scrape has seen why. But it takes its target along,
        # while a killed run leaves one that is down. Kubernetes drops the target either way, so
        # there the last phase alone decides, and the PodMonitor scrapes too often to miss it.
        # A stop reason would not do: it comes before the last save, which a kill may cut short.
        # The ui and push set the label `pod` too, as they have no target that goes down.
        - alert: TrainmonRunVanished
          expr: |
            count by (run) (
              (
                trainmon:newest{pod!=""}
                or (
                  trainmon:newest
                  and topk by (job, instance) (1, last_over_time(trainmon_start_timestamp_seconds[1h]))
                  and on (job, instance) up == 0
                )
              )
              unless on (run, instance) trainmon_start_timestamp_seconds
              unless on (run, instance) last_over_time(trainmon_phase{trainmon_phase="ended"}[1h]) == 1
            )
          for: 3m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.run }} stopped answering without having ended"
            runbook: docs/runbook.md#trainmonrunvanished

        # A divergence is left to TrainmonRunDiverged, as long as its finding is open.
        - alert: TrainmonRunFailed
          expr: |
            max by (run, trainmon_stop_reason) (
              (
                last_over_time(trainmon_stop_reason{trainmon_stop_reason=~"error|stalled"}[1h]) == 1
                or last_over_time(trainmon_stop_reason{trainmon_stop_reason="diverged"}[1h]) == 1
                unless on (run, instance) last_over_time(trainmon_finding{kind="diverged"}[1h]) == 1
              )
              and on (run, instance) trainmon:newest
            )
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.run }} failed: {{ $labels.trainmon_stop_reason }}"
            runbook: docs/runbook.md#trainmonrunfailed

        # Also for a run that has ended so, whatever its stop reason. The wait lets a rollback mend it,
        # and is shorter than that of TrainmonLossNotFinite, which alertmanager.yml then holds back.
        - alert: TrainmonRunDiverged
          expr: |
            max by (run) (
              last_over_time(trainmon_finding_since_step{kind="diverged"}[1h])
              and on (run, instance) last_over_time(trainmon_finding{kind="diverged"}[1h]) == 1
              and on (run, instance) trainmon:newest
            )
          for: 30s
          labels: {severity: critical}
          annotations:
            summary: '{{ $labels.run }} diverged at step {{ $value | printf "%.0f" }}'
            runbook: docs/runbook.md#trainmonrundiverged

        # Zero times NaN or an infinity is NaN. Losses only: under mixed precision, a gradient norm
        # is infinite now and then by design.
        - alert: TrainmonLossNotFinite
          expr: |
            count by (run, name) (
              0 * trainmon_scalar{name=~"(?i).*loss.*"} != 0
              and on (run, instance) trainmon:live
            )
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.name }} of {{ $labels.run }} is not finite"
            runbook: docs/runbook.md#trainmonlossnotfinite

        # A failed save is retried at least every five minutes, so the window always holds one. The
        # finding tells that the latest save failed, without waiting for the good ones to leave it.
        - alert: TrainmonSavesFailing
          expr: |
            max by (run) (
              increase(trainmon_checkpoint_failures_total[10m]) > 0
              unless on (run, instance) (
                increase(trainmon_checkpoints_total[10m]) > 0
                unless on (run, instance) last_over_time(trainmon_finding{kind="save_failing"}[1m]) == 1
              )
              and on (run, instance) trainmon:live
            )
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "{{ $labels.run }} can't save"
            runbook: docs/runbook.md#trainmonsavesfailing

        - alert: TrainmonCheckpointOverdue
          expr: |
            max by (run) (
              last_over_time(trainmon_unsaved_seconds[1m])
              > 2 * last_over_time(trainmon_save_interval_seconds[1m]) + 60
              and on (run, instance) trainmon:live
            )
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "A crash would cost {{ $labels.run }} {{ $value | humanizeDuration }} of work"
            runbook: docs/runbook.md#trainmoncheckpointoverdue

        - alert: TrainmonThroughputDropped
          expr: |
            max by (run) (
              last_over_time(trainmon:throughput[1m])
              / quantile_over_time(0.5, trainmon:throughput[3h] offset 20m) < 0.7
              and on (run) trainmon:live
            )
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.run }} is at {{ $value | humanizePercentage }} of its usual speed"
            runbook: docs/runbook.md#trainmonthroughputdropped

        # The finding knows whether a GPU was busy meanwhile. A run of an older release has none.
        - alert: TrainmonStarvedOfData
          expr: |
            max by (run) (
              sum by (run, instance) (rate(trainmon_phase_seconds_total{phase="data"}[5m]))
              / sum by (run, instance) (rate(trainmon_phase_seconds_total{phase=~"data|compute"}[5m]))
              > 0.3
              and on (run, instance) trainmon:live
              unless on (run, instance) last_over_time(trainmon_finding{kind="input_bound"}[1m]) == 0
            )
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.run }} waits for data {{ $value | humanizePercentage }} of each step"
            runbook: docs/runbook.md#trainmonstarvedofdata

        - alert: TrainmonStraggler
          expr: |
            max by (run, rank, host) (
              last_over_time(trainmon_slowest_rank_info[1m])
              and on (run, instance) (
                last_over_time(trainmon_slowest_rank_lag_seconds[1m])
                > on (run, instance) group_left
                0.2 * max by (run, instance) (last_over_time(trainmon_window_step_seconds{stat="mean"}[1m]))
              )
              and on (run, instance) trainmon:live
            )
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "Rank {{ $labels.rank }} on {{ $labels.host }} holds up {{ $labels.run }}"
            runbook: docs/runbook.md#trainmonstraggler

        - alert: TrainmonWillMissDeadline
          expr: |
            max by (run) (
              last_over_time(trainmon_finishes_before_deadline[1m]) == 0
              and on (run, instance) trainmon:live
            )
          for: 15m
          labels: {severity: info}
          annotations:
            summary: "{{ $labels.run }} may not finish before its deadline"
            runbook: docs/runbook.md#trainmonwillmissdeadline
