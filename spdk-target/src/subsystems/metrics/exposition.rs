//! Which metrics there are, and where each comes from. `docs/monitoring.md` lists them.

use gusli_server::ExportStatus;
use kantele_runtime::{busy_time, yield_now};
use s3_gateway::{BucketStatus, ClusterStatus, Fullness, ShardState, Stats, StoreStatus, Traffic};

use super::health;
use super::page::{Family, Label, Page};
use crate::logging;
use crate::spdk::AppThread;
use crate::subsystems::front_end::inspect;
use crate::subsystems::gusli::Gusli;
use crate::subsystems::s3::S3;
use crate::subsystems::workers;
use crate::vitals::Vitals;

const GUSLI_OPERATIONS: Family = Family::counter("gusli_operations_total", "Requests that reached the bdev.");
const GUSLI_BYTES: Family = Family::counter("gusli_bytes_total", "Bytes of the requests that succeeded.");
const GUSLI_LATENCY: Family = Family::histogram("gusli_latency_seconds", "From a request's start to its completion.");
const GUSLI_PATH_BYTES: Family =
    Family::counter("gusli_path_bytes_total", "Bytes moved straight, or by way of a copy.");
const GUSLI_ERRORS: Family = Family::counter("gusli_errors_total", "Requests that failed or were refused.");
const GUSLI_SESSIONS: Family = Family::gauge("gusli_sessions", "Connected clients.");

const S3_REQUESTS: Family = Family::counter("s3_requests_total", "Requests.");
const S3_ERRORS: Family = Family::counter("s3_errors_total", "Hang-ups and 4xx answers, or 5xx answers.");
const S3_BYTES: Family = Family::counter("s3_bytes_total", "Bytes of payloads.");
const S3_LATENCY: Family = Family::histogram("s3_latency_seconds", "From a request's head to its response's.");
const S3_TRANSPORT_BYTES: Family = Family::counter("s3_transport_bytes_total", "Bytes of payloads.");
const S3_RDMA_DECLINES: Family = Family::counter("s3_rdma_declines_total", "Tokens that were declined.");
const S3_RDMA_FAILURES: Family = Family::counter("s3_rdma_failures_total", "Transfers by token that failed.");
const S3_ACCESS_LOG_DROPPED: Family = Family::counter(
    "s3_access_log_dropped_total",
    "Lines that the file could not take in time.",
);

const STORE_OPEN: Family = Family::gauge("store_open", "Whether a store is open.");
const STORE_WRITABLE: Family = Family::gauge("store_writable", "Whether the store takes writes.");
const STORE_CAPACITY: Family = Family::gauge("store_capacity_bytes", "The store's size.");
const STORE_FREE: Family = Family::gauge("store_free_bytes", "The store's free space.");
const STORE_EVICTABLE: Family = Family::gauge("store_evictable_bytes", "The room that caches would give up.");
const STORE_NEARLY_FULL: Family = Family::gauge(
    "store_nearly_full",
    "Whether the store or its index is nearly full, or full.",
);
const STORE_FULL: Family = Family::gauge("store_full", "Whether the store or its index is full.");
const STORE_DEGRADED: Family = Family::gauge("store_degraded_bdevs", "Bdevs on a mirror that is short of a leg.");
const STORE_DAMAGED: Family = Family::gauge(
    "store_damaged_objects",
    "Damaged objects that the last scrub has found.",
);
const CHECKPOINT_WAITS: Family =
    Family::counter("store_checkpoint_waits_total", "Writes that waited for a checkpoint.");
const STORE_OBJECTS: Family = Family::gauge("store_objects", "Objects in the store.");
const INDEX_MEMORY: Family = Family::gauge("store_index_memory_bytes", "The RAM that the index takes.");
const INDEX_MEMORY_LIMIT: Family = Family::gauge("store_index_memory_limit_bytes", "The RAM that the index may take.");

const CLUSTER_LEASE: Family = Family::gauge("cluster_has_lease", "Whether this target has a lease from etcd.");
const CLUSTER_TARGETS: Family = Family::gauge("cluster_targets", "The live targets.");
const SHARD_UP: Family = Family::gauge("shard_up", "Whether the shard is served, or being handed over.");
const SHARD_OWNED: Family = Family::gauge("shard_owned", "Whether this target owns the shard.");
const SHARD_FAILS_OVER: Family = Family::gauge("shard_fails_over", "Whether another target could take the shard now.");

/// The buckets that have metrics, in the order of their names. `s3_get_buckets` lists all.
const BUCKETS_MAX: usize = 10_000;
const BUCKET_OBJECTS: Family = Family::gauge("bucket_objects", "Objects in the bucket.");
const BUCKET_BYTES: Family = Family::gauge("bucket_bytes", "Bytes of the bucket's objects and parts.");
const BUCKET_QUOTA: Family = Family::gauge("bucket_quota_bytes", "The bucket's quota, if it has one.");
const CACHE_HITS: Family = Family::counter("cache_hits_total", "Lookups and reads that found their object.");
const CACHE_MISSES: Family = Family::counter(
    "cache_misses_total",
    "Lookups and reads that found none, or a damaged one.",
);
const CACHE_EVICTIONS: Family = Family::counter("cache_evictions_total", "Objects that were evicted.");

const HEALTHY: Family = Family::gauge("healthy", "Whether /health passes.");
const BDEV_ERRORS: Family = Family::counter(
    "bdev_errors_total",
    "Operations that failed, and deadlines that passed.",
);
const LOG_LINES_DROPPED: Family = Family::counter("log_lines_dropped_total", "Repeats, and lines that nobody read.");
const REACTOR_BUSY: Family = Family::counter("reactor_busy_seconds_total", "Time in turns that found work.");

/// The text of `/metrics`. It yields after each export, S3 operation and bucket, so that it holds up no I/O.
pub async fn gather(app: AppThread) -> anyhow::Result<String> {
    let mut page = Page::default();
    add_gusli(&mut page).await?;
    add_s3(&mut page).await?;
    add_process(&mut page, app).await;
    Ok(page.into_text())
}

async fn add_gusli(page: &mut Page) -> anyhow::Result<()> {
    let exports = inspect(async |gusli: &Gusli| gusli.server.exports()).await?;
    let sessions = inspect(async |gusli: &Gusli| gusli.server.sessions()).await?;
    for export in &exports {
        let own_sessions = sessions.iter().filter(|session| session.export == export.config.id);
        add_export(page, export, own_sessions.count());
        yield_now().await;
    }
    Ok(())
}

fn add_export(page: &mut Page, status: &ExportStatus, sessions: usize) {
    let export = ("export", status.config.id.as_str());
    let counts = &status.counts;

    let reads = [export, ("operation", "read")];
    page.add(GUSLI_OPERATIONS, &reads, counts.reads);
    page.add(GUSLI_BYTES, &reads, counts.read_bytes);
    page.add_histogram(GUSLI_LATENCY, &reads, &counts.read_latencies);

    let writes = [export, ("operation", "write")];
    page.add(GUSLI_OPERATIONS, &writes, counts.writes);
    page.add(GUSLI_BYTES, &writes, counts.written_bytes);
    page.add_histogram(GUSLI_LATENCY, &writes, &counts.write_latencies);

    page.add(GUSLI_PATH_BYTES, &[export, ("path", "direct")], counts.direct_bytes);
    page.add(GUSLI_PATH_BYTES, &[export, ("path", "bounced")], counts.bounced_bytes);
    page.add(GUSLI_ERRORS, &[export], counts.errors);
    page.add(GUSLI_SESSIONS, &[export], sessions);
}

async fn add_s3(page: &mut Page) -> anyhow::Result<()> {
    let stats = inspect(async |s3: &S3| s3.gateway.stats().await).await?;
    add_operations(page, &stats).await;
    add_transports(page, &stats);
    page.add(S3_ACCESS_LOG_DROPPED, &[], stats.access_log_lines_dropped);
    match inspect(async |s3: &S3| s3.gateway.cluster_status()).await? {
        Ok(cluster) => add_cluster(page, &cluster).await?,
        Err(_) => add_store(page, None).await?,
    }
    let buckets = inspect(async |s3: &S3| s3.gateway.buckets_here(BUCKETS_MAX).await).await?;
    for bucket in buckets.unwrap_or_default() {
        add_bucket(page, &bucket);
        yield_now().await;
    }
    Ok(())
}

async fn add_operations(page: &mut Page, stats: &Stats) {
    for (name, counts) in &stats.operations {
        let operation = ("operation", *name);
        page.add(S3_REQUESTS, &[operation], counts.requests);
        page.add(S3_ERRORS, &[operation, ("side", "client")], counts.client_errors);
        page.add(S3_ERRORS, &[operation, ("side", "server")], counts.server_errors);
        add_traffic(page, S3_BYTES, operation, &counts.traffic);
        page.add_histogram(S3_LATENCY, &[operation], &counts.latencies);
        yield_now().await;
    }
}

fn add_transports(page: &mut Page, stats: &Stats) {
    for (name, traffic) in &stats.transports {
        add_traffic(page, S3_TRANSPORT_BYTES, ("transport", name), traffic);
    }
    for (reason, count) in &stats.rdma_declines {
        page.add(S3_RDMA_DECLINES, &[("reason", reason)], count);
    }
    page.add(S3_RDMA_FAILURES, &[], stats.rdma_failures);
}

fn add_traffic(page: &mut Page, family: Family, label: Label<'_>, traffic: &Traffic) {
    page.add(family, &[label, ("direction", "received")], traffic.received_bytes);
    page.add(family, &[label, ("direction", "sent")], traffic.sent_bytes);
}

async fn add_cluster(page: &mut Page, cluster: &ClusterStatus) -> anyhow::Result<()> {
    page.add(CLUSTER_LEASE, &[], u8::from(cluster.has_lease));
    page.add(CLUSTER_TARGETS, &[], cluster.targets.len());
    for shard in &cluster.shards {
        let labels = [("shard", shard.name.as_str())];
        let is_up = matches!(shard.state, ShardState::Serving | ShardState::Moving);
        page.add(SHARD_UP, &labels, u8::from(is_up));
        page.add(
            SHARD_OWNED,
            &labels,
            u8::from(shard.owner.as_ref() == Some(&cluster.address)),
        );
        page.add(SHARD_FAILS_OVER, &labels, u8::from(shard.fails_over));
        if shard.is_open_here {
            add_store(page, Some(&shard.name)).await?;
        }
    }
    Ok(())
}

/// Adds the store of a shard, or the one of a target that is in no cluster.
async fn add_store(page: &mut Page, shard: Option<&str>) -> anyhow::Result<()> {
    let labels = Vec::from_iter(shard.map(|name| ("shard", name)));
    let store = inspect(async |s3: &S3| s3.gateway.store_status(shard).ok()).await?;
    page.add(STORE_OPEN, &labels, u8::from(store.is_some()));
    if let Some(store) = &store {
        add_store_status(page, &labels, store);
    }
    if let Ok(scrub) = inspect(async |s3: &S3| s3.gateway.scrub_status(shard)).await? {
        page.add(STORE_DAMAGED, &labels, scrub.objects_damaged);
    }
    Ok(())
}

fn add_store_status(page: &mut Page, labels: &[Label<'_>], store: &StoreStatus) {
    page.add(STORE_WRITABLE, labels, u8::from(store.writable));
    page.add(STORE_CAPACITY, labels, store.capacity_bytes);
    page.add(STORE_FREE, labels, store.free_bytes);
    page.add(STORE_EVICTABLE, labels, store.evictable_bytes);
    page.add(
        STORE_NEARLY_FULL,
        labels,
        u8::from(store.fullness >= Fullness::NearlyFull),
    );
    page.add(STORE_FULL, labels, u8::from(store.fullness == Fullness::Full));
    page.add(STORE_DEGRADED, labels, store.degraded_bdevs);
    page.add(CHECKPOINT_WAITS, labels, store.checkpoint_waits);
    page.add(STORE_OBJECTS, labels, store.objects);
    page.add(INDEX_MEMORY, labels, store.index_memory_bytes);
    page.add(
        INDEX_MEMORY_LIMIT,
        labels,
        store.index_memory_mib.saturating_mul(1 << 20),
    );
}

fn add_bucket(page: &mut Page, bucket: &BucketStatus) {
    let labels = [("bucket", bucket.name.as_str())];
    page.add(BUCKET_OBJECTS, &labels, bucket.objects);
    page.add(BUCKET_BYTES, &labels, bucket.bytes);
    if bucket.quota_bytes > 0 {
        page.add(BUCKET_QUOTA, &labels, bucket.quota_bytes);
    }
    if let Some(counts) = &bucket.counts {
        page.add(CACHE_HITS, &labels, counts.hits);
        page.add(CACHE_MISSES, &labels, counts.misses);
        page.add(CACHE_EVICTIONS, &labels, counts.evictions);
    }
}

/// Adds what belongs to no front end: the health, the bdevs, the log and the reactors.
async fn add_process(page: &mut Page, app: AppThread) {
    page.add(HEALTHY, &[], u8::from(health::check().await.is_ok()));
    for vitals in Vitals::all() {
        page.add(BDEV_ERRORS, &[("bdev", &vitals.name)], vitals.errors());
    }
    page.add(LOG_LINES_DROPPED, &[], logging::dropped_lines());
    for (core, worker) in workers::all(app) {
        let busy = worker.run(async || busy_time()).await;
        page.add(REACTOR_BUSY, &[("core", &core.to_string())], busy.as_secs_f64());
    }
}
