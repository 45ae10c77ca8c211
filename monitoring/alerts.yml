# Prometheus's alert rules for Kantele. `promtool test rules alerts_test.yml` tests them.
# critical: clients are failing now. warning: look at it today.
groups:
  - name: kantele-target
    rules:
      - alert: KanteleDown
        expr: up{job="kantele"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Kantele at {{ $labels.instance }} does not answer scrapes"
          description: >-
            See whether the process runs, and read the end of its log. Scrapes also fail while a management call,
            such as the opening of a store, takes long.

      - alert: KanteleUnhealthy
        expr: kantele_healthy == 0 unless ignoring (shard) kantele_store_writable == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Kantele at {{ $labels.instance }} fails its health check"
          description: >-
            Its /health gives the reasons: a bdev that hangs or keeps failing, S3 with no store, or no lease from etcd.
            Follow docs/device-failures.md or docs/cluster.md.

      - alert: KanteleShardDown
        expr: min without (instance) (kantele_shard_up) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No target serves the shard {{ $labels.shard }}"
          description: >-
            Start its owner, or read its warnings in s3_get_shards on a target that could take it. See docs/cluster.md.

      - alert: KanteleBdevErrors
        expr: increase(kantele_bdev_errors_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The bdev {{ $labels.bdev }} at {{ $labels.instance }} has failed or missed its deadline"
          description: >-
            The log has each error. Check the drive, or the shelf and the network to it. If a store is on the bdev,
            check its objects with s3_start_scrub.

      - alert: KanteleReactorSaturated
        expr: rate(kantele_reactor_busy_seconds_total[5m]) > 0.9
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Core {{ $labels.core }} at {{ $labels.instance }} is {{ $value | humanizePercentage }} busy"
          description: >-
            Requests queue for this core. If the others are as busy, give the target more cores with -m.
            Otherwise have the busiest client, which `kantele-client top` shows, use more connections.

  - name: kantele-store
    rules:
      - alert: KanteleStoreReadOnly
        expr: kantele_store_writable == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The store at {{ $labels.instance }} takes no writes"
          description: >-
            The warnings of s3_get_store say why. After a bdev's failure the store resumes once the bdev works
            (docs/device-failures.md). After a takeover, send clients to the new owner (docs/failover.md).

      - alert: KanteleMirrorDegraded
        expr: kantele_store_degraded_bdevs > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A mirror under the store at {{ $labels.instance }} is short of a leg"
          description: >-
            One more failure can lose data. The warnings of s3_get_store name the mirror. Unless it is being rebuilt,
            replace the leg as docs/mirrors.md says.

      - alert: KanteleObjectsDamaged
        expr: kantele_store_damaged_objects > 0
        labels: {severity: warning}
        annotations:
          summary: "A scrub at {{ $labels.instance }} has found {{ $value }} damaged objects"
          description: >-
            s3_get_scrub names them. Upload them again or delete them, and check the drives. The next scrub ends this alert.

      - alert: KanteleStoreFull
        expr: kantele_store_full == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The store at {{ $labels.instance }} is full"
          description: >-
            Uploads get 507. The warnings of s3_get_store say whether space or the index has run out.
            Delete objects, add a bdev with s3_grow_store, or raise index_memory_mib.

      - alert: KanteleStoreNearlyFull
        expr: kantele_store_nearly_full == 1 unless kantele_store_full == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The store at {{ $labels.instance }} is over 90% full"
          description: >-
            The warnings of s3_get_store say whether space or the index is short.
            Delete objects, add a bdev with s3_grow_store, or raise index_memory_mib.

      # What caches hold counts as room. A store that is over half empty may just be getting its first data.
      - alert: KanteleStoreFillingUp
        expr: >-
          predict_linear(kantele_store_free_bytes[6h], 86400)
            + predict_linear(kantele_store_evictable_bytes[6h], 86400) < 0
          and (kantele_store_free_bytes + kantele_store_evictable_bytes) / kantele_store_capacity_bytes < 0.5
          unless kantele_store_nearly_full == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "The store at {{ $labels.instance }} will be full within a day at this rate"
          description: >-
            s3_get_buckets shows which bucket grows. Give it a quota or a lifecycle rule (docs/buckets.md),
            or add a bdev with s3_grow_store.

      # Only caches count hits, and a cache is meant to sit at its quota. In a cluster, a target counts its own shards.
      - alert: KanteleBucketNearQuota
        expr: >-
          (kantele_bucket_bytes / kantele_bucket_quota_bytes > 0.9 unless kantele_cache_hits_total)
            unless ignoring (bucket) kantele_cluster_targets
          or (
            sum without (instance) (kantele_bucket_bytes and ignoring (bucket) kantele_cluster_targets)
              / max without (instance) (kantele_bucket_quota_bytes and ignoring (bucket) kantele_cluster_targets) > 0.9
              unless ignoring (instance) kantele_cache_hits_total
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The bucket {{ $labels.bucket }} at {{ or $labels.instance $labels.job }} has used
            {{ $value | humanizePercentage }} of its quota
          description: At the quota, uploads get 403. Delete objects, or raise the quota with s3_set_bucket.

  - name: kantele-s3
    rules:
      - alert: KanteleS3ServerErrors
        expr: >-
          sum without (operation, side) (rate(kantele_s3_errors_total{side="server"}[5m]))
            / sum without (operation) (rate(kantele_s3_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the S3 requests at {{ $labels.instance }} get a 5xx answer"
          description: >-
            The access log has each request's error. 507 is a full store, 503 a sick bdev or too much load,
            and 500 an I/O error or a damaged object, which the target's log names.

      # The latency of an upload includes its body, so it says little about the target.
      - alert: KanteleS3ReadsSlow
        expr: >-
          histogram_quantile(0.99,
            sum without (operation) (rate(kantele_s3_latency_seconds_bucket{operation=~"GetObject|HeadObject"}[5m]))
          ) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "1% of the S3 reads at {{ $labels.instance }} wait over {{ $value | humanizeDuration }}"
          description: >-
            Look at the reactors' load and at bdev_get_iostat. A GET by RDMA or shared memory counts its whole
            transfer, so raise this threshold if clients read gigabytes in one request.

      - alert: KanteleTransfersFailing
        expr: rate(kantele_s3_rdma_failures_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Transfers by RDMA or shared memory keep failing at {{ $labels.instance }}"
          description: >-
            s3_get_stats shows the state of each RDMA device (docs/rdma-devices.md). Check the fabric,
            and run `kantele-client doctor` on a client's machine.

      # `small_window` is about one object's size, and says nothing of the set-up.
      - alert: KanteleTokensDeclined
        expr: rate(kantele_s3_rdma_declines_total{reason!="small_window"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Kantele at {{ $labels.instance }} keeps declining RDMA or shared memory: {{ $labels.reason }}"
          description: >-
            Those clients fall back to HTTP, or fail. docs/rdma.md explains each reason, and `declined` in the
            access log finds the clients.

      - alert: KanteleAccessLogDropping
        expr: increase(kantele_s3_access_log_dropped_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The access log at {{ $labels.instance }} is losing lines"
          description: Its file system is full or too slow. Make room, or move the log with s3_set_options.

  - name: kantele-gusli
    rules:
      - alert: KanteleExportErrors
        expr: rate(kantele_gusli_errors_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests to the export {{ $labels.export }} at {{ $labels.instance }} keep failing"
          description: >-
            If its bdev has no errors, a client is at fault: a range outside the device, a write to a read-only
            export, or a buffer that cannot be proved (docs/gusli.md). gusli_get_sessions lists the clients.

      - alert: KanteleExportSlow
        expr: histogram_quantile(0.99, rate(kantele_gusli_latency_seconds_bucket[5m])) > 0.25
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            1% of the {{ $labels.operation }}s of the export {{ $labels.export }} at {{ $labels.instance }}
            take over {{ $value | humanizeDuration }}
          description: >-
            Look at the reactors' load and at bdev_get_iostat. Writes wait for a flush unless the export has
            write_back.
