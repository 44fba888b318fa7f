# Prometheus, Alertmanager and Grafana for the runs on this machine. `python deploy/stack.py up -d`
# starts them, and docs/prometheus.md has the details.
name: trainmon

x-service: &service
  # Runs listen on the host's loopback, which no bridge network can reach. So the containers share
  # the host's network, and each of them has to be told to listen on loopback only.
  network_mode: host
  restart: unless-stopped
  security_opt:
    - no-new-privileges:true
    - label:disable # or SELinux denies the mounts below

services:
  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=90d
      - --web.listen-address=127.0.0.1:9090
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
      # Only targets/, which any user may read. The tokens lie beside it.
      - type: bind
        source: ${TRAINMON_DIR:-${XDG_STATE_HOME:-~/.local/state}/trainmon}/targets
        target: /etc/prometheus/targets
        read_only: true
        bind:
          create_host_path: false # Docker would make it root's, and no run could write to it

  alertmanager:
    <<: *service
    image: prom/alertmanager:v0.28.1
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --web.listen-address=127.0.0.1:9093
      - --cluster.listen-address= # or it gossips on every interface
    volumes:
      - ./alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro
      - alertmanager:/alertmanager

  grafana:
    <<: *service
    image: grafana/grafana:12.3.3
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fleet.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      # Anyone on the machine may look, as at the runs themselves. Nobody can sign in as admin.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
    volumes:
      - ../grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ../grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana

volumes:
  prometheus:
  alertmanager:
  grafana:
