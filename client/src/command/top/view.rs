//! Turning two samples into lines of text: the store's state, and tables of rates.

use indicatif::HumanBytes;
use serde_json::Value;

use super::sample::Sample;

const COLUMN_WIDTH_MIN: usize = 9;
/// The view has only the largest buckets, so that the tables below them stay on the screen.
const BUCKETS_SHOWN_MAX: usize = 10;

/// A column of a table: its heading, and the field of the RPC result that it shows.
type Column = (&'static str, &'static str);

const OPERATION_RATES: [Column; 5] = [
    ("REQUESTS/S", "requests"),
    ("IN-MB/S", "received_bytes"),
    ("OUT-MB/S", "sent_bytes"),
    ("4XX/S", "client_errors"),
    ("5XX/S", "server_errors"),
];
const TRANSPORT_RATES: [Column; 2] = [("IN-MB/S", "received_bytes"), ("OUT-MB/S", "sent_bytes")];
const CACHE_RATES: [Column; 3] = [("HITS/S", "hits"), ("MISSES/S", "misses"), ("EVICTED/S", "evictions")];
const EXPORT_RATES: [Column; 6] = [
    ("READS/S", "reads"),
    ("WRITES/S", "writes"),
    ("READ-MB/S", "read_bytes"),
    ("WRITE-MB/S", "written_bytes"),
    ("COPY-MB/S", "bounced_bytes"),
    ("ERRORS/S", "errors"),
];
const SESSION_FACTS: [Column; 6] = [
    ("SESSION", "id"),
    ("EXPORT", "export"),
    ("CLIENT", "client"),
    ("PID", "pid"),
    ("UID", "uid"),
    ("BUFFERS", "buffers"),
];

#[derive(Default)]
pub struct Line {
    pub text: String,
    /// The id of the Gusli session that the line shows, if it shows one.
    pub session: Option<u64>,
}

struct Row {
    cells: Vec<String>,
    session: Option<u64>,
}

/// Rows that all have the same number of cells. The first row has the headings.
struct Table(Vec<Row>);

impl Table {
    fn new(headings: Vec<&str>) -> Self {
        let cells = headings.into_iter().map(String::from).collect();
        Self(vec![Row { cells, session: None }])
    }

    fn add(&mut self, cells: Vec<String>, session: Option<u64>) {
        assert_eq!(cells.len(), self.0[0].cells.len());
        self.0.push(Row { cells, session });
    }

    /// An empty line, and then the rows with their columns aligned.
    fn into_lines(self) -> Vec<Line> {
        let mut widths = vec![COLUMN_WIDTH_MIN; self.0[0].cells.len()];
        for row in &self.0 {
            for (width, cell) in widths.iter_mut().zip(&row.cells) {
                *width = cell.chars().count().max(*width);
            }
        }
        let mut lines = vec![Line::default()];
        for row in self.0 {
            let mut text = String::new();
            for (width, cell) in widths.iter().zip(&row.cells) {
                text += &format!("{cell:width$}  ");
            }
            lines.push(Line {
                text: text.trim_end().into(),
                session: row.session,
            });
        }
        lines
    }
}

/// The headings of a table: those of the columns that name a row, and then those of `columns`.
fn headings<'a>(naming: &[&'a str], columns: &[Column]) -> Vec<&'a str> {
    let mut all = naming.to_vec();
    all.extend(columns.iter().map(|(heading, _)| heading));
    all
}

/// A value as text. Names are other people's text, and must not drive the terminal.
fn harmless_text(value: &Value) -> String {
    match value.as_str() {
        Some(text) => text.replace(char::is_control, "\u{fffd}"),
        None => value.to_string(),
    }
}

fn size_text(value: &Value) -> String {
    HumanBytes(value.as_u64().unwrap_or(0)).to_string()
}

fn store_text(store: &Value) -> String {
    let objects = &store["objects"];
    let free = size_text(&store["free_bytes"]);
    let capacity = size_text(&store["capacity_bytes"]);
    let warning = match store["fullness"].as_str() {
        _ if store["writable"] != true => ", NOT WRITABLE",
        Some("full") => ", FULL",
        Some("nearly_full") => ", NEARLY FULL",
        _ => "",
    };
    let cached = match store["evictable_bytes"].as_u64() {
        Some(1..) => format!(", {} in caches", size_text(&store["evictable_bytes"])),
        _ => String::new(),
    };
    format!("{objects} objects, {free} free of {capacity}{cached}{warning}")
}

fn plain_line(text: String) -> Line {
    Line { text, session: None }
}

fn store_line(sample: &Sample) -> Line {
    let state = sample.store.as_ref().map_or_else(String::clone, store_text);
    plain_line(format!("Store: {state}"))
}

/// A line on the cluster, and a table of its shards.
fn cluster_lines(sample: &Sample, cluster: &Value) -> Vec<Line> {
    let name = harmless_text(&cluster["cluster"]);
    let address = harmless_text(&cluster["address"]);
    let targets = cluster["targets"].as_array().map_or(0, Vec::len);
    let warning = if cluster["has_lease"] == true {
        ""
    } else {
        ", NO LEASE FROM ETCD"
    };
    let mut lines = vec![plain_line(format!(
        "Cluster: {name}, as {address}, live targets: {targets}{warning}"
    ))];

    let mut table = Table::new(vec!["SHARD", "STATE", "OWNER", "FAILOVER", "STORE HERE"]);
    for shard in cluster["shards"].as_array().into_iter().flatten() {
        let name = harmless_text(&shard["name"]);
        let store = sample.shard_stores.get(&name).map_or("-".into(), store_text);
        let owner = if shard["owner"].is_null() {
            "-".into()
        } else {
            harmless_text(&shard["owner"])
        };
        let failover = if shard["fails_over"] == true { "yes" } else { "no" };
        table.add(
            vec![name, harmless_text(&shard["state"]), owner, failover.into(), store],
            None,
        );
    }
    lines.extend(table.into_lines());
    lines
}

/// The time between two samples.
struct Interval<'a> {
    before: &'a Sample,
    now: &'a Sample,
}

impl Interval<'_> {
    /// How fast each column's count has grown from `old` to `new`: in MB/s for bytes, and else in events a second.
    fn rates(&self, old: &Value, new: &Value, columns: &[Column]) -> Vec<String> {
        let seconds = (self.now.time - self.before.time).as_secs_f64().max(1e-3);
        let mut cells = Vec::new();
        for (_, field) in columns {
            let old_count = old[field].as_f64().unwrap_or(0.0);
            let new_count = new[field].as_f64().unwrap_or(0.0);
            let rate = (new_count - old_count).max(0.0) / seconds;
            if field.ends_with("bytes") {
                cells.push(format!("{:.1}", rate / 1e6));
            } else {
                cells.push(format!("{rate:.0}"));
            }
        }
        cells
    }

    /// A row for each entry in one group of the S3 statistics.
    fn s3_table(&self, heading: &str, group: &str, columns: &[Column]) -> Table {
        let mut table = Table::new(headings(&[heading], columns));
        let Some(entries) = self.now.s3_stats[group].as_object() else {
            return table;
        };
        for (name, new) in entries {
            let old = &self.before.s3_stats[group][name];
            let mut cells = vec![name.clone()];
            cells.extend(self.rates(old, new, columns));
            table.add(cells, None);
        }
        table
    }

    fn bucket_table(&self) -> Table {
        let mut table = Table::new(headings(&["BUCKET", "OBJECTS", "SIZE", "QUOTA"], &CACHE_RATES));
        let mut by_size: Vec<&Value> = self.now.buckets.iter().collect();
        by_size.sort_by_key(|bucket| std::cmp::Reverse(bucket["bytes"].as_u64()));
        for new in by_size.into_iter().take(BUCKETS_SHOWN_MAX) {
            let quota = if new["quota_bytes"] == 0 {
                "-".into()
            } else {
                size_text(&new["quota_bytes"])
            };
            let is_partial = new["uncounted_shards"]
                .as_array()
                .is_some_and(|shards| !shards.is_empty());
            let and_more = if is_partial { "+" } else { "" };
            let mut cells = vec![
                harmless_text(&new["name"]),
                format!("{}{and_more}", new["objects"]),
                size_text(&new["bytes"]) + and_more,
                quota,
            ];
            if new["cache"] == true {
                let earlier = self.before.buckets.iter().find(|old| old["name"] == new["name"]);
                cells.extend(self.rates(earlier.unwrap_or(new), new, &CACHE_RATES));
            } else {
                cells.extend(CACHE_RATES.map(|_| "-".into()));
            }
            table.add(cells, None);
        }
        table
    }

    fn export_table(&self) -> Table {
        let mut table = Table::new(headings(&["EXPORT", "BDEV"], &EXPORT_RATES));
        for new in &self.now.exports {
            // An export that is in only one sample shows rates of zero.
            let earlier = self.before.exports.iter().find(|old| old["id"] == new["id"]);
            let mut cells = vec![harmless_text(&new["id"]), harmless_text(&new["bdev_name"])];
            cells.extend(self.rates(earlier.unwrap_or(new), new, &EXPORT_RATES));
            table.add(cells, None);
        }
        table
    }
}

fn session_table(sample: &Sample) -> Table {
    let mut all_headings = headings(&[], &SESSION_FACTS);
    all_headings.push("MEMORY");
    let mut table = Table::new(all_headings);
    for session in &sample.sessions {
        let mut cells = Vec::from(SESSION_FACTS.map(|(_, field)| harmless_text(&session[field])));
        cells.push(size_text(&session["buffer_bytes"]));
        table.add(cells, session["id"].as_u64());
    }
    table
}

/// The target's state at `now`, with its rates since `before`.
pub fn view(before: &Sample, now: &Sample) -> Vec<Line> {
    let interval = Interval { before, now };
    let tables = [
        interval.s3_table("S3", "operations", &OPERATION_RATES),
        interval.s3_table("TRANSPORT", "transports", &TRANSPORT_RATES),
        interval.bucket_table(),
        interval.export_table(),
        session_table(now),
    ];
    let mut lines = match &now.cluster {
        Some(cluster) => cluster_lines(now, cluster),
        None => vec![store_line(now)],
    };
    for table in tables {
        lines.extend(table.into_lines());
    }
    lines
}
