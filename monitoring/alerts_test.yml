# For each rule, an instance that must fire and some that must stay quiet. A sample is a minute.
# Each check lists every alert that fires, so an alert that fires where it should not fails it too.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a target that stays down, and not a restart or another job
    interval: 1m
    input_series:
      - series: up{job="kantele", instance="down"}
        values: 1 0x9
      - series: up{job="kantele", instance="restarted"}
        values: 1 1 0 0 1x6
      - series: up{job="other", instance="down"}
        values: 0x10
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 2m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 3m
        exp_samples:
          - labels: ALERTS{alertname="KanteleDown", alertstate="firing", severity="critical", job="kantele", instance="down"}
            value: 1

  - name: an unhealthy target, and a read-only store, which gives one alert and not two
    interval: 1m
    input_series:
      - series: kantele_healthy{instance="sick"}
        values: 1 0x9
      - series: kantele_healthy{instance="hiccup"}
        values: 1 1 1 0 1x6
      - series: kantele_healthy{instance="read-only"}
        values: 1 0x9
      - series: kantele_store_writable{instance="read-only"}
        values: 1 0x9
      - series: kantele_store_writable{instance="hiccup"}
        values: 1 1 1 0 1x6
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 1m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 3m
        exp_samples:
          - labels: ALERTS{alertname="KanteleUnhealthy", alertstate="firing", severity="critical", instance="sick"}
            value: 1
          - labels: ALERTS{alertname="KanteleStoreReadOnly", alertstate="firing", severity="critical", instance="read-only"}
            value: 1

  - name: one error of a bdev, and not old errors or the reset of their counter
    interval: 1m
    input_series:
      - series: kantele_bdev_errors_total{instance="a", bdev="failing"}
        values: 0x4 1x20
      - series: kantele_bdev_errors_total{instance="a", bdev="mended"}
        values: 7x4 0x20
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 4m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 5m
        exp_samples:
          - labels: ALERTS{alertname="KanteleBdevErrors", alertstate="firing", severity="warning", instance="a", bdev="failing"}
            value: 1
      - expr: ALERTS{alertstate="firing"}
        eval_time: 20m
        exp_samples: []

  - name: a core that is 95% busy, and not one at 85%
    interval: 1m
    input_series:
      - series: kantele_reactor_busy_seconds_total{instance="a", core="0"}
        values: 0+57x40
      - series: kantele_reactor_busy_seconds_total{instance="a", core="1"}
        values: 0+51x40
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 25m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 40m
        exp_samples:
          - labels: ALERTS{alertname="KanteleReactorSaturated", alertstate="firing", severity="warning", instance="a", core="0"}
            value: 1
    alert_rule_test:
      - alertname: KanteleReactorSaturated
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, core: "0"}
            exp_annotations:
              summary: Core 0 at a is 95% busy
              description: >-
                Requests queue for this core. If the others are as busy, give the target more cores with -m.
                Otherwise have the busiest client, which `kantele-client top` shows, use more connections.

  - name: a mirror that stays short of a leg, and a scrub that has found damage
    interval: 1m
    input_series:
      - series: kantele_store_degraded_bdevs{instance="degraded"}
        values: 0 1x9
      - series: kantele_store_degraded_bdevs{instance="rebuilt"}
        values: 0 1x3 0x5
      - series: kantele_store_damaged_objects{instance="damaged"}
        values: 0x5 2x4
      - series: kantele_store_damaged_objects{instance="rebuilt"}
        values: 0x10
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 4m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 7m
        exp_samples:
          - labels: ALERTS{alertname="KanteleMirrorDegraded", alertstate="firing", severity="warning", instance="degraded"}
            value: 1
          - labels: ALERTS{alertname="KanteleObjectsDamaged", alertstate="firing", severity="warning", instance="damaged"}
            value: 1

  - name: a full store and a nearly full one give one alert each
    interval: 1m
    input_series:
      - series: kantele_store_nearly_full{instance="full"}
        values: 1x15
      - series: kantele_store_full{instance="full"}
        values: 1x15
      - series: kantele_store_nearly_full{instance="tight"}
        values: 1x15
      - series: kantele_store_full{instance="tight"}
        values: 0x15
      - series: kantele_store_nearly_full{instance="roomy"}
        values: 0x15
      - series: kantele_store_full{instance="roomy"}
        values: 0x15
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 0m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 10m
        exp_samples:
          - labels: ALERTS{alertname="KanteleStoreFull", alertstate="firing", severity="critical", instance="full"}
            value: 1
          - labels: ALERTS{alertname="KanteleStoreNearlyFull", alertstate="firing", severity="warning", instance="tight"}
            value: 1

  - name: a store that fills within a day, and not a slow one, a new one or one whose cache grows
    interval: 1m
    input_series:
      - series: kantele_store_capacity_bytes{instance="filling"}
        values: 10000x120
      - series: kantele_store_free_bytes{instance="filling"}
        values: 4000-5x120
      - series: kantele_store_evictable_bytes{instance="filling"}
        values: 0x120
      - series: kantele_store_capacity_bytes{instance="slow"}
        values: 10000x120
      - series: kantele_store_free_bytes{instance="slow"}
        values: 4000-1x120
      - series: kantele_store_evictable_bytes{instance="slow"}
        values: 0x120
      - series: kantele_store_capacity_bytes{instance="new"}
        values: 10000x120
      - series: kantele_store_free_bytes{instance="new"}
        values: 9000-10x120
      - series: kantele_store_evictable_bytes{instance="new"}
        values: 0x120
      - series: kantele_store_capacity_bytes{instance="caching"}
        values: 10000x120
      - series: kantele_store_free_bytes{instance="caching"}
        values: 4000-5x120
      - series: kantele_store_evictable_bytes{instance="caching"}
        values: 0+5x120
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 55m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 2h
        exp_samples:
          - labels: ALERTS{alertname="KanteleStoreFillingUp", alertstate="firing", severity="warning", instance="filling"}
            value: 1

  - name: a bucket near its quota, and not a cache or a bucket with room or with no quota
    interval: 1m
    input_series:
      - series: kantele_bucket_bytes{instance="a", bucket="tight"}
        values: 95x15
      - series: kantele_bucket_quota_bytes{instance="a", bucket="tight"}
        values: 100x15
      - series: kantele_bucket_bytes{instance="a", bucket="roomy"}
        values: 85x15
      - series: kantele_bucket_quota_bytes{instance="a", bucket="roomy"}
        values: 100x15
      - series: kantele_bucket_bytes{instance="a", bucket="cache"}
        values: 100x15
      - series: kantele_bucket_quota_bytes{instance="a", bucket="cache"}
        values: 100x15
      - series: kantele_cache_hits_total{instance="a", bucket="cache"}
        values: 0x15
      - series: kantele_bucket_bytes{instance="a", bucket="unlimited"}
        values: 1000x15
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 9m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 10m
        exp_samples:
          - labels: ALERTS{alertname="KanteleBucketNearQuota", alertstate="firing", severity="warning", instance="a", bucket="tight"}
            value: 1

  - name: 2% of server errors, and not 0.5%, clients' errors or an idle target
    interval: 1m
    input_series:
      - series: kantele_s3_requests_total{instance="failing", operation="GetObject"}
        values: 0+1000x20
      - series: kantele_s3_errors_total{instance="failing", operation="GetObject", side="server"}
        values: 0+20x20
      - series: kantele_s3_requests_total{instance="fine", operation="GetObject"}
        values: 0+1000x20
      - series: kantele_s3_errors_total{instance="fine", operation="GetObject", side="server"}
        values: 0+5x20
      - series: kantele_s3_errors_total{instance="fine", operation="GetObject", side="client"}
        values: 0+500x20
      - series: kantele_s3_requests_total{instance="idle", operation="GetObject"}
        values: 9x20
      - series: kantele_s3_errors_total{instance="idle", operation="GetObject", side="server"}
        values: 9x20
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 9m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 15m
        exp_samples:
          - labels: ALERTS{alertname="KanteleS3ServerErrors", alertstate="firing", severity="critical", instance="failing"}
            value: 1

  - name: 2% of slow reads, and not 0.5% or slow uploads
    interval: 1m
    input_series:
      - series: kantele_s3_latency_seconds_bucket{instance="slow", operation="GetObject", le="0.5"}
        values: 0+980x20
      - series: kantele_s3_latency_seconds_bucket{instance="slow", operation="GetObject", le="4"}
        values: 0+1000x20
      - series: kantele_s3_latency_seconds_bucket{instance="slow", operation="GetObject", le="+Inf"}
        values: 0+1000x20
      - series: kantele_s3_latency_seconds_bucket{instance="fine", operation="GetObject", le="0.5"}
        values: 0+995x20
      - series: kantele_s3_latency_seconds_bucket{instance="fine", operation="GetObject", le="4"}
        values: 0+1000x20
      - series: kantele_s3_latency_seconds_bucket{instance="fine", operation="GetObject", le="+Inf"}
        values: 0+1000x20
      - series: kantele_s3_latency_seconds_bucket{instance="fine", operation="PutObject", le="0.5"}
        values: 0+0x20
      - series: kantele_s3_latency_seconds_bucket{instance="fine", operation="PutObject", le="4"}
        values: 0+1000x20
      - series: kantele_s3_latency_seconds_bucket{instance="fine", operation="PutObject", le="+Inf"}
        values: 0+1000x20
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 14m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 20m
        exp_samples:
          - labels: ALERTS{alertname="KanteleS3ReadsSlow", alertstate="firing", severity="warning", instance="slow"}
            value: 1

  - name: transfers that keep failing, and not one client that died
    interval: 1m
    input_series:
      - series: kantele_s3_rdma_failures_total{instance="failing"}
        values: 0+1x20
      - series: kantele_s3_rdma_failures_total{instance="once"}
        values: 0x12 30x7
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 9m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 15m
        exp_samples:
          - labels: ALERTS{alertname="KanteleTransfersFailing", alertstate="firing", severity="warning", instance="failing"}
            value: 1

  - name: tokens that keep being declined, and not small windows or one burst
    interval: 1m
    input_series:
      - series: kantele_s3_rdma_declines_total{instance="a", reason="no_device"}
        values: 0+1x20
      - series: kantele_s3_rdma_declines_total{instance="a", reason="small_window"}
        values: 0+100x20
      - series: kantele_s3_rdma_declines_total{instance="a", reason="no_session"}
        values: 0x17 30x2
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 14m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 20m
        exp_samples:
          - labels: ALERTS{alertname="KanteleTokensDeclined", alertstate="firing", severity="warning", instance="a", reason="no_device"}
            value: 1

  - name: an access log that loses lines, and not one that once did
    interval: 1m
    input_series:
      - series: kantele_s3_access_log_dropped_total{instance="losing"}
        values: 0x4 9x20
      - series: kantele_s3_access_log_dropped_total{instance="mended"}
        values: 9x25
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 4m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 5m
        exp_samples:
          - labels: ALERTS{alertname="KanteleAccessLogDropping", alertstate="firing", severity="warning", instance="losing"}
            value: 1
      - expr: ALERTS{alertstate="firing"}
        eval_time: 20m
        exp_samples: []

  - name: an export whose requests keep failing, and not one burst
    interval: 1m
    input_series:
      - series: kantele_gusli_errors_total{instance="a", export="11"}
        values: 0+1x20
      - series: kantele_gusli_errors_total{instance="a", export="12"}
        values: 0x12 30x7
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 9m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 15m
        exp_samples:
          - labels: ALERTS{alertname="KanteleExportErrors", alertstate="firing", severity="warning", instance="a", export="11"}
            value: 1

  - name: 2% of an export's writes are slow, and only 0.5% of its reads
    interval: 1m
    input_series:
      - series: kantele_gusli_latency_seconds_bucket{instance="a", export="11", operation="write", le="0.125"}
        values: 0+980x20
      - series: kantele_gusli_latency_seconds_bucket{instance="a", export="11", operation="write", le="1"}
        values: 0+1000x20
      - series: kantele_gusli_latency_seconds_bucket{instance="a", export="11", operation="write", le="+Inf"}
        values: 0+1000x20
      - series: kantele_gusli_latency_seconds_bucket{instance="a", export="11", operation="read", le="0.125"}
        values: 0+995x20
      - series: kantele_gusli_latency_seconds_bucket{instance="a", export="11", operation="read", le="1"}
        values: 0+1000x20
      - series: kantele_gusli_latency_seconds_bucket{instance="a", export="11", operation="read", le="+Inf"}
        values: 0+1000x20
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 14m
        exp_samples: []
      - expr: ALERTS{alertstate="firing"}
        eval_time: 20m
        exp_samples:
          - labels: ALERTS{alertname="KanteleExportSlow", alertstate="firing", severity="warning", instance="a", export="11", operation="write"}
            value: 1

  - name: a cluster's shard that stays down and not a failover, and a quota that its targets fill together
    interval: 1m
    input_series:
      - series: kantele_shard_up{instance="first", shard="down"}
        values: 1 0x19
      - series: kantele_shard_up{instance="second", shard="down"}
        values: 1 0x19
      - series: kantele_shard_up{instance="first", shard="failed-over"}
        values: 1x14 0 1x4
      - series: kantele_cluster_targets{instance="first"}
        values: 2x20
      - series: kantele_cluster_targets{instance="second"}
        values: 2x20
      - series: kantele_bucket_bytes{instance="first", bucket="full"}
        values: 50x20
      - series: kantele_bucket_bytes{instance="second", bucket="full"}
        values: 45x20
      - series: kantele_bucket_quota_bytes{instance="first", bucket="full"}
        values: 100x20
      - series: kantele_bucket_quota_bytes{instance="second", bucket="full"}
        values: 100x20
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 15m
        exp_samples:
          - labels: ALERTS{alertname="KanteleShardDown", alertstate="firing", severity="critical", shard="down"}
            value: 1
          - labels: ALERTS{alertname="KanteleBucketNearQuota", alertstate="firing", severity="warning", bucket="full"}
            value: 1
