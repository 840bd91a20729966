# Run with: promtool test rules alerts-test.yaml
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'containerd_shim_rust_task_stuck{instance="a"}', values: 1x60}
      - {series: 'containerd_shim_rust_leftovers{instance="a"}', values: 1x60}
      - {series: 'containerd_shim_rust_hostpath_refusals_total{instance="a"}', values: 0+1x60}
      - {series: 'containerd_shim_rust_abandoned_processes_total{instance="a"}', values: 0 0 1x58}
      - {series: 'containerd_shim_rust_recoveries_total{instance="a"}', values: 0+1x60}
      - {series: 'node_textfile_mtime_seconds{instance="a",file="containerd-shim-rust.prom"}', values: 0x60}
      # Each of these passes by itself.
      - {series: 'containerd_shim_rust_task_stuck{instance="b"}', values: 1 1 stale}
      - {series: 'containerd_shim_rust_leftovers{instance="b"}', values: 1 1 0x58}
      - {series: 'containerd_shim_rust_hostpath_refusals_total{instance="b"}', values: 0 1x59}
      - {series: 'containerd_shim_rust_recoveries_total{instance="b"}', values: 0 1x59}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 50m
        exp_samples:
          - {labels: '{instance="a"}', value: 6}
