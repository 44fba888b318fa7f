# Scrapes every live run in the run directory. Prometheus expands no variables here and reads
# relative paths from where this file is, so copy it and the rules into the run directory:
#
#     cp deploy/prometheus.yml deploy/alerts.yml ~/.local/state/trainmon/     # or "$TRAINMON_DIR"
#     prometheus --config.file ~/.local/state/trainmon/prometheus.yml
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
    file_sd_configs:
      - files: [targets/*.json]
        # A network file system sends no change events, and nor does a folder made later.
        refresh_interval: 5s
