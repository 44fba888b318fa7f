# Scrapes every live run in the run directory. Prometheus expands no variables here and reads
# relative paths from where this file is, so copy it into the run directory:
#
#     cp deploy/prometheus.yml ~/.local/state/trainmon/     # or "$TRAINMON_DIR"
#     prometheus --config.file ~/.local/state/trainmon/prometheus.yml
global:
  scrape_interval: 5s

scrape_configs:
  - job_name: trainmon
    file_sd_configs:
      - files: [targets/*.json]
        # A network file system sends no change events, and nor does a folder made later.
        refresh_interval: 5s
