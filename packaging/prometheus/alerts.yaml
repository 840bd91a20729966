# Alerts on what `rust-shimctl metrics` prints. docs/monitoring.md says how to collect that.
groups:
  - name: containerd-shim-rust
    rules:
      - alert: ShimTaskStuck
        expr: containerd_shim_rust_task_stuck > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A task of the pod {{ $labels.task_pod }} is stuck on {{ $labels.instance }}."
          description: Run `rust-shimctl ps` on the node. It says why.
      - alert: ShimLeftovers
        expr: containerd_shim_rust_leftovers > 0 or containerd_shim_rust_unreadable_records > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "A teardown is unfinished, or a record is damaged, on {{ $labels.instance }}."
          description: Run `rust-shimctl ps` on the node, and then `rust-shimctl sweep`.
      - alert: ShimHostPathRefusals
        expr: increase(containerd_shim_rust_hostpath_refusals_total[15m]) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "Pods keep being refused for a hostPath on {{ $labels.instance }}."
          description: The pod's events name the path. Create it, or correct its type.
      - alert: ShimAbandonedProcesses
        expr: increase(containerd_shim_rust_abandoned_processes_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A process that SIGKILL could not end was left behind on {{ $labels.instance }}."
          description: A mount or a disk hangs. containerd's log says what the process waits for.
      - alert: ShimRecoveries
        expr: increase(containerd_shim_rust_recoveries_total[1h]) > 3
        labels: {severity: warning}
        annotations:
          summary: "Shim processes keep dying on {{ $labels.instance }}."
          description: No container was harmed. Look for "has recovered" in containerd's log.
      - alert: ShimMetricsStale
        expr: time() - node_textfile_mtime_seconds{file=~".*containerd-shim-rust.prom"} > 600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The shim's metrics are no longer written on {{ $labels.instance }}."
          description: Run `rust-shimctl metrics` on the node, and look at the job that writes its output.
