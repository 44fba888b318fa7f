# Scrapes every live run through `trainmon ui`, which needs none of the runs' ports. Use this file or
# prometheus.yml, and not both jobs in one Prometheus, or the dashboards count each save twice.
#
#     trainmon ui --port 18660 &
#     prometheus --config.file deploy/prometheus-ui.yml
global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]

scrape_configs:
  - job_name: trainmon
    static_configs:
      - targets: ["127.0.0.1:18660"]
