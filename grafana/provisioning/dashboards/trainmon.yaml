apiVersion: 1
providers:
  - name: trainmon
    type: file
    options:
      path: /etc/grafana/dashboards
