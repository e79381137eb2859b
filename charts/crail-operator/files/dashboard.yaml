# A Grafana dashboard; the chart turns it into JSON.
title: Crail
uid: crail
schemaVersion: 39
time: {from: now-1h, to: now}
refresh: 30s
templating:
  list:
    - {name: source, type: datasource, query: prometheus}
    - name: namespace
      type: query
      datasource: &source {type: prometheus, uid: "${source}"}
      query: label_values(up{crail_dev_cluster!=""}, namespace)
      refresh: 2
    - name: cluster
      type: query
      datasource: *source
      query: label_values(up{namespace="$namespace"}, crail_dev_cluster)
      refresh: 2
panels:
  - title: Fill of each DataNode
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 0, w: 12, h: 8}
    fieldConfig: {defaults: {unit: percentunit}}
    targets:
      - refId: A
        expr: max by (member) (crail_used_bytes{namespace="$namespace", crail_dev_cluster="$cluster"} / crail_capacity_bytes)
        legendFormat: "{{member}}"
  - title: Block bytes by transport
    type: timeseries
    datasource: *source
    gridPos: {x: 12, "y": 0, w: 12, h: 8}
    fieldConfig: {defaults: {unit: Bps}}
    targets:
      - refId: A
        expr: sum by (transport, direction) (rate(crail_block_bytes_total{namespace="$namespace", crail_dev_cluster="$cluster"}[$__rate_interval]))
        legendFormat: "{{transport}} {{direction}}"
  - title: Calls
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 8, w: 12, h: 8}
    fieldConfig: {defaults: {unit: ops}}
    targets:
      - refId: A
        expr: sum by (call) (rate(crail_rpc_calls_total{namespace="$namespace", crail_dev_cluster="$cluster"}[$__rate_interval]))
        legendFormat: "{{call}}"
  - title: Calls that failed
    type: timeseries
    datasource: *source
    gridPos: {x: 12, "y": 8, w: 12, h: 8}
    fieldConfig: {defaults: {unit: ops}}
    targets:
      - refId: A
        expr: sum by (call) (rate(crail_rpc_errors_total{namespace="$namespace", crail_dev_cluster="$cluster"}[$__rate_interval]))
        legendFormat: "{{call}}"
  - title: Latency of calls that do not wait by design, 99th percentile
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 16, w: 12, h: 8}
    fieldConfig: {defaults: {unit: s}}
    targets:
      - refId: A
        expr: histogram_quantile(0.99, sum by (call, le) (rate(crail_rpc_seconds_bucket{namespace="$namespace", crail_dev_cluster="$cluster", call!~"heartbeat|fetch|fetch_ranges|take_jobs|load|persist"}[$__rate_interval])))
        legendFormat: "{{call}}"
  - title: Blocks short of copies
    type: timeseries
    datasource: *source
    gridPos: {x: 12, "y": 16, w: 12, h: 8}
    fieldConfig: {defaults: {unit: short}}
    targets:
      - refId: A
        expr: max(crail_blocks_under_replicated{namespace="$namespace", crail_dev_cluster="$cluster"})
        legendFormat: "too few"
      - refId: B
        expr: max(crail_blocks_missing{namespace="$namespace", crail_dev_cluster="$cluster"})
        legendFormat: "none"
  - title: DataNodes
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 24, w: 12, h: 8}
    fieldConfig: {defaults: {unit: short}}
    targets:
      - refId: A
        expr: max by (state) (crail_datanodes{namespace="$namespace", crail_dev_cluster="$cluster"})
        legendFormat: "{{state}}"
  - title: NameNode
    type: timeseries
    datasource: *source
    gridPos: {x: 12, "y": 24, w: 12, h: 8}
    fieldConfig: {defaults: {unit: bytes}}
    targets:
      - refId: A
        expr: max(crail_namenode_memory_bytes{namespace="$namespace", crail_dev_cluster="$cluster"})
        legendFormat: "memory"
      - refId: B
        expr: max(crail_namenode_memory_limit_bytes{namespace="$namespace", crail_dev_cluster="$cluster"})
        legendFormat: "budget"
      - refId: C
        expr: max(crail_journal_bytes{namespace="$namespace", crail_dev_cluster="$cluster"})
        legendFormat: "journal"
  - title: Members that fit on no node
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 32, w: 12, h: 8}
    fieldConfig: {defaults: {unit: short}}
    targets:
      - refId: A
        expr: max by (kind, resource) (crail_operator_unplaced_members{resource_namespace="$namespace"})
        legendFormat: "{{kind}} {{resource}}"
  - title: Operator rounds and errors
    type: timeseries
    datasource: *source
    gridPos: {x: 12, "y": 32, w: 12, h: 8}
    fieldConfig: {defaults: {unit: ops}}
    targets:
      - refId: A
        expr: sum(rate(crail_operator_round_seconds_count[$__rate_interval]))
        legendFormat: "rounds"
      - refId: B
        expr: sum(rate(crail_operator_errors_total[$__rate_interval]))
        legendFormat: "errors"
  - title: Hits, misses and evictions
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 40, w: 12, h: 8}
    fieldConfig: {defaults: {unit: ops}}
    targets:
      - refId: A
        expr: sum by (backing) (rate(crail_backing_hits_total{namespace="$namespace", crail_dev_cluster="$cluster"}[$__rate_interval]))
        legendFormat: "{{backing}} hits"
      - refId: B
        expr: sum by (backing) (rate(crail_backing_misses_total{namespace="$namespace", crail_dev_cluster="$cluster"}[$__rate_interval]))
        legendFormat: "{{backing}} misses"
      - refId: C
        expr: sum by (backing) (rate(crail_backing_evictions_total{namespace="$namespace", crail_dev_cluster="$cluster"}[$__rate_interval]))
        legendFormat: "{{backing}} evictions"
      - refId: D
        expr: sum(rate(crail_evictions_total{namespace="$namespace", crail_dev_cluster="$cluster"}[$__rate_interval]))
        legendFormat: "evictions from evictable directories"
  - title: Backed directories
    type: timeseries
    datasource: *source
    gridPos: {x: 12, "y": 40, w: 12, h: 8}
    fieldConfig: {defaults: {unit: bytes}}
    targets:
      - refId: A
        expr: max by (backing) (crail_backing_size_bytes{namespace="$namespace", crail_dev_cluster="$cluster"})
        legendFormat: "{{backing}} size"
      - refId: B
        expr: max by (backing) (crail_backing_resident_bytes{namespace="$namespace", crail_dev_cluster="$cluster"})
        legendFormat: "{{backing}} resident"
      - refId: C
        expr: max by (backing) (crail_backing_dirty_bytes{namespace="$namespace", crail_dev_cluster="$cluster"})
        legendFormat: "{{backing}} dirty"
  - title: Fetched from buckets
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 48, w: 12, h: 8}
    fieldConfig: {defaults: {unit: Bps}}
    targets:
      - refId: A
        expr: sum by (backing) (rate(crail_backing_fetched_bytes_total{namespace="$namespace", crail_dev_cluster="$cluster"}[$__rate_interval]))
        legendFormat: "{{backing}}"
  - title: Age of the oldest dirty file
    type: timeseries
    datasource: *source
    gridPos: {x: 12, "y": 48, w: 12, h: 8}
    fieldConfig: {defaults: {unit: s}}
    targets:
      - refId: A
        expr: max by (backing) (crail_backing_dirty_age_seconds{namespace="$namespace", crail_dev_cluster="$cluster"})
        legendFormat: "{{backing}}"
