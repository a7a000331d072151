# Sample Prometheus rules. Every conductor gives the figures of the whole cloud, so these take the max.
groups:
  - name: accelsvc
    rules:
      - alert: AcceleratorHostDown
        expr: max(accelsvc_hosts{state="down"}) > 0
        for: 5m
        annotations:
          summary: An agent is silent. See `openstack accelerator host list`.
      - alert: AcceleratorHostProblem
        expr: max(accelsvc_hosts_with_problems) > 0
        for: 15m
        annotations:
          summary: A host has a problem. See `openstack accelerator host list`.
      - alert: AcceleratorDeviceLost
        expr: max(accelsvc_devices{health=~"unhealthy|missing"}) > 0
        for: 10m
        annotations:
          summary: A device is unhealthy or missing. See `openstack accelerator device explain`.
      - alert: AcceleratorPlacementBehind
        expr: max(accelsvc_reconcile_lag_seconds) > 60 or max(accelsvc_hosts_out_of_sync) > 0
        for: 5m
        annotations:
          summary: Placement does not show what is stored. Run `accelsvc-manage audit`.
      - alert: AcceleratorBindsFailing
        expr: max(increase(accelsvc_bind_failures_total[15m])) > 3
        annotations:
          summary: Servers are failing to get their accelerators. The API's log has the reasons.
      - alert: AcceleratorBindsSlow
        expr: histogram_quantile(0.95, max by (le) (rate(accelsvc_bind_seconds_bucket[15m]))) > 1
        for: 15m
        annotations:
          summary: Binds are waiting, for the database or for a host to clean a place.
      - alert: AcceleratorDatabaseContended
        expr: max by (cause) (rate(accelsvc_db_retries_total[15m])) > 1
        for: 15m
        annotations:
          summary: "Queries keep being run again after a {{ $labels.cause }}. On Galera, send writes to one node."
      - alert: AcceleratorsRunningOut
        expr: >
          max by (model, type, resource_class) (accelsvc_places{state="free"})
          < 0.05 * max by (model, type, resource_class) (accelsvc_places{state="bound"})
        for: 30m
        annotations:
          summary: "{{ $labels.model }} {{ $labels.type }} is nearly used up."
      - alert: AcceleratorMetricsAbsent
        expr: absent(accelsvc_hosts)
        for: 5m
        annotations:
          summary: No conductor serves metrics, or the database is down.
