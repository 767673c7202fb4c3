# For Prometheus's rule_files. The job of every moesplit target must start with "moesplit".
groups:
  - name: moesplit
    rules:
      - alert: MoesplitServiceDown
        expr: up{job=~"moesplit.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} does not answer"}
      - alert: MoesplitRequestsFailing
        expr: >
          sum by (instance) (rate(moesplit_http_generations_total{status=~"5..|429"}[5m]))
          / sum by (instance) (rate(moesplit_http_generations_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} refuses or fails over 5% of its requests"}
      - alert: MoesplitNodeDown
        expr: moesplit_node_up == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The expert node {{ $labels.node }} takes no work"}
      - alert: MoesplitFleetLacksMemory
        expr: moesplit_fleet_missing_bytes > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The nodes lack {{ $value | humanize1024 }}B, and read experts from disk"}
      - alert: MoesplitLongQueue
        expr: histogram_quantile(0.95, sum by (instance, le) (rate(moesplit_queue_seconds_bucket[10m]))) > 30
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One request in twenty waits over 30 s to start"}
