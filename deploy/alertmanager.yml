# As shipped, alerts show at http://127.0.0.1:9093 and go nowhere else. To be told of them, give
# a receiver a webhook_configs, slack_configs, email_configs or pagerduty_configs:
#
#     - name: page
#       webhook_configs:
#         - url: https://example.com/hook
route:
  receiver: notify
  group_by: [run, alertname]
  group_wait: 5s
  group_interval: 30s
  repeat_interval: 12h
  routes:
    - matchers: [severity = critical]
      receiver: page

receivers:
  - name: page
  - name: notify

inhibit_rules:
  # While a run is in real trouble, its warnings are only symptoms.
  - source_matchers: [severity = critical]
    target_matchers: [severity != critical]
    equal: [run]
  # One divergence is one page.
  - source_matchers: [alertname = TrainmonRunDiverged]
    target_matchers: [alertname = TrainmonLossNotFinite]
    equal: [run]
