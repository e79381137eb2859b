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
      query: label_values(crail_files, namespace)
      refresh: 2
    - name: cluster
      type: query
      datasource: *source
      query: label_values(crail_files{namespace="$namespace"}, crail_dev_cluster)
      refresh: 2
panels:
  - title: Fill of each DataNode
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 0, w: 12, h: 8}
    fieldConfig: {defaults: {unit: percentunit}}
    targets:
      - refId: A
        expr: crail_used_bytes{namespace="$namespace", crail_dev_cluster="$cluster"} / crail_capacity_bytes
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
  - title: Latency of calls, 99th percentile
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 16, w: 12, h: 8}
    fieldConfig: {defaults: {unit: s}}
    targets:
      - refId: A
        expr: histogram_quantile(0.99, sum by (call, le) (rate(crail_rpc_seconds_bucket{namespace="$namespace", crail_dev_cluster="$cluster"}[$__rate_interval])))
        legendFormat: "{{call}}"
  - title: Blocks short of copies
    type: timeseries
    datasource: *source
    gridPos: {x: 12, "y": 16, w: 12, h: 8}
    fieldConfig: {defaults: {unit: short}}
    targets:
      - refId: A
        expr: crail_blocks_under_replicated{namespace="$namespace", crail_dev_cluster="$cluster"}
        legendFormat: "too few"
      - refId: B
        expr: crail_blocks_missing{namespace="$namespace", crail_dev_cluster="$cluster"}
        legendFormat: "none"
  - title: DataNodes
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 24, w: 12, h: 8}
    fieldConfig: {defaults: {unit: short}}
    targets:
      - refId: A
        expr: crail_datanodes{namespace="$namespace", crail_dev_cluster="$cluster"}
        legendFormat: "{{state}}"
  - title: NameNode
    type: timeseries
    datasource: *source
    gridPos: {x: 12, "y": 24, w: 12, h: 8}
    fieldConfig: {defaults: {unit: bytes}}
    targets:
      - refId: A
        expr: crail_namenode_memory_bytes{namespace="$namespace", crail_dev_cluster="$cluster"}
        legendFormat: "memory"
      - refId: B
        expr: crail_namenode_memory_limit_bytes{namespace="$namespace", crail_dev_cluster="$cluster"}
        legendFormat: "budget"
      - refId: C
        expr: crail_journal_bytes{namespace="$namespace", crail_dev_cluster="$cluster"}
        legendFormat: "journal"
  - title: Members that fit on no node
    type: timeseries
    datasource: *source
    gridPos: {x: 0, "y": 32, w: 12, h: 8}
    fieldConfig: {defaults: {unit: short}}
    targets:
      - refId: A
        expr: crail_operator_unplaced_members{resource_namespace="$namespace"}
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
