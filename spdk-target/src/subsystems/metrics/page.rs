//! Prometheus's text format.
//!
//! Invariants:
//! - The samples of a family stand together under one heading, in whatever order they were added.

use std::collections::BTreeMap;
use std::fmt::Display;

use kantele_runtime::Latencies;

/// The name of a label, and its value.
pub type Label<'a> = (&'a str, &'a str);

/// The series that share a name, and differ in their labels.
#[derive(Clone, Copy)]
pub struct Family {
    /// Without the `kantele_` that each name starts with.
    name: &'static str,
    kind: &'static str,
    help: &'static str,
}

impl Family {
    pub const fn counter(name: &'static str, help: &'static str) -> Self {
        let kind = "counter";
        Self { name, kind, help }
    }

    pub const fn gauge(name: &'static str, help: &'static str) -> Self {
        let kind = "gauge";
        Self { name, kind, help }
    }

    pub const fn histogram(name: &'static str, help: &'static str) -> Self {
        let kind = "histogram";
        Self { name, kind, help }
    }

    fn heading(self) -> String {
        let Self { name, kind, help } = self;
        format!("# HELP kantele_{name} {help}\n# TYPE kantele_{name} {kind}\n")
    }
}

/// One answer to a scraper.
#[derive(Default)]
pub struct Page {
    /// Each family's heading and samples, by the family's name.
    families: BTreeMap<&'static str, String>,
}

impl Page {
    /// Adds the value of a counter or a gauge.
    pub fn add(&mut self, family: Family, labels: &[Label<'_>], value: impl Display) {
        self.add_sample(family, "", labels, value);
    }

    /// Adds the buckets, the sum and the count of a histogram.
    pub fn add_histogram(&mut self, family: Family, labels: &[Label<'_>], latencies: &Latencies) {
        for (bound, count) in latencies.cumulative() {
            let bound = if bound.is_finite() {
                bound.to_string()
            } else {
                "+Inf".into()
            };
            let mut labels = labels.to_vec();
            labels.push(("le", &bound));
            self.add_sample(family, "_bucket", &labels, count);
        }
        self.add_sample(family, "_sum", labels, latencies.total_seconds());
        self.add_sample(family, "_count", labels, latencies.count());
    }

    fn add_sample(&mut self, family: Family, suffix: &str, labels: &[Label<'_>], value: impl Display) {
        let name = family.name;
        let labels = format_labels(labels);
        let lines = self.families.entry(name).or_insert_with(|| family.heading());
        lines.push_str(&format!("kantele_{name}{suffix}{labels} {value}\n"));
    }

    pub fn into_text(self) -> String {
        self.families.into_values().collect()
    }
}

/// Gives `{name="value",...}`, or nothing if there are no labels.
fn format_labels(labels: &[Label<'_>]) -> String {
    if labels.is_empty() {
        return String::new();
    }
    let mut pairs = Vec::new();
    for (name, value) in labels {
        let escaped = value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        pairs.push(format!("{name}=\"{escaped}\""));
    }
    format!("{{{}}}", pairs.join(","))
}
