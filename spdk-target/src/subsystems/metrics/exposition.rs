//! The metrics, in Prometheus's text format. `docs/monitoring.md` lists them.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};

use gusli_server::ExportStatus;
use kantele_runtime::{Latencies, yield_now};
use s3_gateway::{Stats, StoreStatus, Traffic};

use crate::log_output;
use crate::spdk::AppThread;
use crate::subsystems::gusli::Gusli;
use crate::subsystems::s3::S3;
use crate::subsystems::{inspect, workers};
use crate::vitals::Vitals;

type Labels<'a> = &'a [(&'a str, &'a str)];

/// Each family's lines, by its name.
#[derive(Default)]
struct Page(BTreeMap<&'static str, String>);

impl Page {
    fn sample(&mut self, family: &'static str, help: &str, suffix: &str, labels: Labels<'_>, value: impl Display) {
        let kind = match suffix {
            "" if family.ends_with("_total") => "counter",
            "" => "gauge",
            _ => "histogram",
        };
        let lines = self
            .0
            .entry(family)
            .or_insert_with(|| format!("# HELP kantele_{family} {help}\n# TYPE kantele_{family} {kind}\n"));
        let escaped = |text: &str| text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        let labels: Vec<_> = labels
            .iter()
            .map(|(name, text)| format!("{name}=\"{}\"", escaped(text)))
            .collect();
        let labels = if labels.is_empty() {
            String::new()
        } else {
            format!("{{{}}}", labels.join(","))
        };
        writeln!(lines, "kantele_{family}{suffix}{labels} {value}").expect("a string takes anything");
    }

    fn add(&mut self, family: &'static str, help: &str, labels: Labels<'_>, value: impl Display) {
        self.sample(family, help, "", labels, value);
    }

    fn histogram(&mut self, family: &'static str, help: &str, labels: Labels<'_>, latencies: &Latencies) {
        for (bound, count) in latencies.cumulative() {
            let text = if bound.is_finite() {
                bound.to_string()
            } else {
                "+Inf".into()
            };
            self.sample(family, help, "_bucket", &[labels, &[("le", &text)]].concat(), count);
        }
        self.sample(family, help, "_sum", labels, latencies.total_seconds());
        self.sample(
            family,
            help,
            "_count",
            labels,
            latencies.cumulative().last().map_or(0, |(_, count)| count),
        );
    }

    fn traffic(&mut self, family: &'static str, help: &str, label: (&str, &str), traffic: Traffic) {
        self.add(
            family,
            help,
            &[label, ("direction", "received")],
            traffic.received_bytes,
        );
        self.add(family, help, &[label, ("direction", "sent")], traffic.sent_bytes);
    }

    fn export(&mut self, ExportStatus { config, counts, .. }: &ExportStatus, sessions: usize) {
        let export = ("export", config.id.as_str());
        for (operation, count, bytes, latencies) in [
            ("read", counts.reads, counts.read_bytes, &counts.read_latencies),
            ("write", counts.writes, counts.written_bytes, &counts.write_latencies),
        ] {
            let labels = [export, ("operation", operation)];
            self.add(
                "gusli_operations_total",
                "Requests that reached the bdev.",
                &labels,
                count,
            );
            self.add(
                "gusli_bytes_total",
                "Bytes of the requests that succeeded.",
                &labels,
                bytes,
            );
            self.histogram(
                "gusli_latency_seconds",
                "From a request's start to its completion.",
                &labels,
                latencies,
            );
        }
        for (path, bytes) in [("direct", counts.direct_bytes), ("bounced", counts.bounced_bytes)] {
            self.add(
                "gusli_path_bytes_total",
                "Bytes moved straight, or by way of a copy.",
                &[export, ("path", path)],
                bytes,
            );
        }
        self.add(
            "gusli_errors_total",
            "Requests that failed or were refused.",
            &[export],
            counts.errors,
        );
        self.add("gusli_sessions", "Connected clients.", &[export], sessions);
    }

    async fn requests(&mut self, stats: Stats) {
        for (name, operation) in &stats.operations {
            let label = ("operation", *name);
            self.add("s3_requests_total", "Requests.", &[label], operation.requests);
            for (side, count) in [("client", operation.client_errors), ("server", operation.server_errors)] {
                self.add(
                    "s3_errors_total",
                    "Hang-ups and 4xx answers, or 5xx answers.",
                    &[label, ("side", side)],
                    count,
                );
            }
            self.traffic("s3_bytes_total", "Bytes of payloads.", label, operation.traffic);
            self.histogram(
                "s3_latency_seconds",
                "From a request's head to its response's.",
                &[label],
                &operation.latencies,
            );
            yield_now().await;
        }
        for (name, traffic) in stats.transports {
            self.traffic(
                "s3_transport_bytes_total",
                "Bytes of payloads.",
                ("transport", name),
                traffic,
            );
        }
        for (reason, count) in &stats.rdma_declines {
            self.add(
                "s3_rdma_declines_total",
                "Tokens that were declined.",
                &[("reason", reason)],
                count,
            );
        }
        self.add(
            "s3_rdma_failures_total",
            "Transfers by token that failed.",
            &[],
            stats.rdma_failures,
        );
        self.add(
            "s3_access_log_dropped_total",
            "Lines that the file could not take in time.",
            &[],
            stats.access_log_lines_dropped,
        );
    }

    fn store(&mut self, store: Option<StoreStatus>) {
        self.add("store_open", "Whether a store is open.", &[], u8::from(store.is_some()));
        let Some(store) = store else { return };
        self.add(
            "store_writable",
            "Whether the store takes writes.",
            &[],
            u8::from(store.writable),
        );
        self.add("store_capacity_bytes", "The store's size.", &[], store.capacity_bytes);
        self.add("store_free_bytes", "The store's free space.", &[], store.free_bytes);
        self.add("store_objects", "Objects in the store.", &[], store.objects);
    }
}

pub async fn gather(app: AppThread) -> anyhow::Result<String> {
    let mut page = Page::default();
    let (exports, sessions) = inspect(async |gusli: &Gusli| (gusli.server.exports(), gusli.server.sessions())).await?;
    for export in &exports {
        page.export(
            export,
            sessions
                .iter()
                .filter(|session| session.export == export.config.id)
                .count(),
        );
        yield_now().await;
    }
    let (stats, store) = inspect(async |s3: &S3| (s3.gateway.stats().await, s3.gateway.store_status().ok())).await?;
    page.requests(stats).await;
    page.store(store);
    for vitals in Vitals::all() {
        let bdev = [("bdev", vitals.name.as_str())];
        page.add(
            "bdev_errors_total",
            "Operations that failed, and deadlines that passed.",
            &bdev,
            vitals.errors(),
        );
    }
    page.add(
        "log_lines_dropped_total",
        "Repeats, and lines that nobody read.",
        &[],
        log_output::dropped_lines(),
    );
    for (core, worker) in workers::all(app) {
        let busy = worker.run(async || kantele_runtime::busy_time()).await.as_secs_f64();
        page.add(
            "reactor_busy_seconds_total",
            "Time in turns that found work.",
            &[("core", &core.to_string())],
            busy,
        );
    }
    Ok(page.0.into_values().collect())
}
