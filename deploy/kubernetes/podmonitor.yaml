apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: trainmon
spec:
  selector:
    matchLabels:
      trainmon: run
  podMetricsEndpoints:
    - port: trainmon
      # A preempted run waits at most 6 s for a last scrape. If Prometheus missed it, the
      # preemption would look like a crash, and page.
      interval: 5s
      relabelings:
        # The queries tell a run's processes apart by `instance`, and pod addresses are reused.
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_name], targetLabel: instance}
