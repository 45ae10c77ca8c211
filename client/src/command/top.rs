//! `top`: a live view of a target, through its RPC socket.

use std::io::{BufReader, IsTerminal, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use crossterm::style::Stylize;
use crossterm::{cursor, execute, queue, terminal};
use indicatif::HumanBytes;
use serde::Deserialize;
use serde_json::{Value, json};

const RPC_TIMEOUT: Duration = Duration::from_secs(30);
const KEYS: &str = "up, down: choose a session   k: end it   q: quit";

#[derive(clap::Args)]
pub struct Arguments {
    /// The target's RPC socket
    #[arg(short = 's', long, default_value = "/var/tmp/spdk.sock", value_name = "PATH")]
    rpc_socket: PathBuf,
    /// Seconds between two samples
    #[arg(long, value_parser = crate::options::seconds, default_value = "1", value_name = "SECONDS")]
    interval: Duration,
    /// Print one view and exit, as it does when the output is not a terminal
    #[arg(long)]
    once: bool,
}

impl Arguments {
    fn call(&self, method: &str, params: Value) -> anyhow::Result<Value> {
        let unreachable = || format!("cannot reach the target at {:?}", self.rpc_socket);
        let mut socket = UnixStream::connect(&self.rpc_socket).with_context(unreachable)?;
        socket.set_read_timeout(Some(RPC_TIMEOUT))?;
        socket.write_all(
            json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
                .to_string()
                .as_bytes(),
        )?;
        let response = Value::deserialize(&mut serde_json::Deserializer::from_reader(BufReader::new(socket)));
        let mut response = response.with_context(unreachable)?;
        match response["error"]["message"].as_str() {
            Some(message) => bail!("{message}"),
            None => Ok(response["result"].take()),
        }
    }

    fn sample(&self) -> anyhow::Result<Sample> {
        let list = |method| anyhow::Ok(serde_json::from_value(self.call(method, json!({}))?)?);
        let (exports, sessions) = (list("gusli_get_exports")?, list("gusli_get_sessions")?);
        let (s3, store) = (
            self.call("s3_get_stats", json!({}))?,
            self.call("s3_get_store", json!({})),
        );
        Ok(Sample {
            time: Instant::now(),
            exports,
            sessions,
            s3,
            store: store.map_err(|error| error.to_string()),
        })
    }
}

struct Sample {
    time: Instant,
    exports: Vec<Value>,
    sessions: Vec<Value>,
    s3: Value,
    store: Result<Value, String>,
}

/// Names are others' text, and must not drive the terminal.
fn text(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), |text| text.replace(char::is_control, "\u{fffd}"))
}

fn bytes(value: &Value) -> String {
    HumanBytes(value.as_u64().unwrap_or(0)).to_string()
}

/// A line, and the session that it shows.
type Line = (String, Option<u64>);

fn table(lines: &mut Vec<Line>, head: &str, rows: impl Iterator<Item = (Vec<String>, Option<u64>)>) {
    let rows: Vec<_> = std::iter::once((head.split(' ').map(String::from).collect(), None))
        .chain(rows)
        .collect();
    let width = |column: usize| {
        rows.iter()
            .map(|(cells, _)| cells[column].chars().count())
            .max()
            .unwrap_or(0)
            .max(9)
    };
    let widths: Vec<_> = (0..rows[0].0.len()).map(width).collect();
    lines.push(Line::default());
    for (cells, session) in rows {
        let line: String = cells
            .iter()
            .zip(&widths)
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect();
        lines.push((line.trim_end().into(), session));
    }
}

fn view(before: &Sample, now: &Sample) -> Vec<Line> {
    let seconds = (now.time - before.time).as_secs_f64().max(1e-3);
    let rates = |old: &Value, new: &Value, fields: &[&str]| -> Vec<String> {
        let rate = |field: &&str| match (new[field].as_f64().unwrap_or(0.0) - old[field].as_f64().unwrap_or(0.0))
            .max(0.0)
            / seconds
        {
            rate if field.ends_with("bytes") => format!("{:.1}", rate / 1e6),
            rate => format!("{rate:.0}"),
        };
        fields.iter().map(rate).collect()
    };
    let store = now.store.as_ref().map_or_else(
        |cause| cause.clone(),
        |store| {
            let state = if store["writable"] == true {
                ""
            } else {
                ", NOT WRITABLE"
            };
            format!(
                "{} objects, {} free of {}{state}",
                store["objects"],
                bytes(&store["free_bytes"]),
                bytes(&store["capacity_bytes"])
            )
        },
    );
    let mut lines = vec![(format!("Store: {store}"), None)];
    let s3_rows = |group: &'static str, fields: &'static [&str]| {
        let entries = now.s3[group].as_object().into_iter().flatten();
        entries.map(move |(name, new)| {
            (
                [vec![name.clone()], rates(&before.s3[group][name], new, fields)].concat(),
                None,
            )
        })
    };
    let fields = &[
        "requests",
        "received_bytes",
        "sent_bytes",
        "client_errors",
        "server_errors",
    ];
    table(
        &mut lines,
        "S3 REQUESTS/S IN-MB/S OUT-MB/S 4XX/S 5XX/S",
        s3_rows("operations", fields),
    );
    table(
        &mut lines,
        "TRANSPORT IN-MB/S OUT-MB/S",
        s3_rows("transports", &["received_bytes", "sent_bytes"]),
    );
    let exports = now.exports.iter().map(|new| {
        let old = before.exports.iter().find(|old| old["id"] == new["id"]).unwrap_or(new);
        let fields = [
            "reads",
            "writes",
            "read_bytes",
            "written_bytes",
            "bounced_bytes",
            "errors",
        ];
        (
            [
                vec![text(&new["id"]), text(&new["bdev_name"])],
                rates(old, new, &fields),
            ]
            .concat(),
            None,
        )
    });
    table(
        &mut lines,
        "EXPORT BDEV READS/S WRITES/S READ-MB/S WRITE-MB/S COPY-MB/S ERRORS/S",
        exports,
    );
    let sessions = now.sessions.iter().map(|session| {
        let cells = ["id", "export", "client", "pid", "uid", "buffers"].map(|field| text(&session[field]));
        (
            cells.into_iter().chain([bytes(&session["buffer_bytes"])]).collect(),
            session["id"].as_u64(),
        )
    });
    table(&mut lines, "SESSION EXPORT CLIENT PID UID BUFFERS MEMORY", sessions);
    lines
}

fn draw(lines: &[Line], chosen: Option<u64>, status: &str) -> std::io::Result<()> {
    let ((columns, rows), mut output) = (terminal::size()?, std::io::stdout().lock());
    let (room, position) = (
        usize::from(rows).saturating_sub(1),
        lines
            .iter()
            .position(|(_, session)| session.is_some() && *session == chosen),
    );
    let clipped = |line: &str| line.chars().take(columns.into()).collect::<String>();
    queue!(output, terminal::Clear(terminal::ClearType::All))?;
    for (row, (line, session)) in (0..).zip(
        lines
            .iter()
            .skip(position.map_or(0, |index| (index + 1).saturating_sub(room)))
            .take(room),
    ) {
        let line = if session.is_some() && *session == chosen {
            clipped(line).reverse()
        } else {
            clipped(line).stylize()
        };
        queue!(
            output,
            cursor::MoveTo(0, row),
            crossterm::style::PrintStyledContent(line)
        )?;
    }
    execute!(
        output,
        cursor::MoveTo(0, rows.saturating_sub(1)),
        crossterm::style::PrintStyledContent(clipped(status).bold())
    )
}

fn interact(arguments: &Arguments, mut now: Sample) -> anyhow::Result<()> {
    let (mut lines, mut chosen, mut status, mut is_asking) = (view(&now, &now), None, KEYS.to_owned(), false);
    loop {
        draw(&lines, chosen, &status)?;
        if !event::poll(
            arguments
                .interval
                .max(Duration::from_millis(50))
                .saturating_sub(now.time.elapsed()),
        )? {
            let before = std::mem::replace(&mut now, arguments.sample()?);
            lines = view(&before, &now);
            continue;
        }
        let Event::Key(key) = event::read()? else { continue };
        let sessions = lines.iter().filter_map(|(_, session)| *session);
        status = KEYS.into();
        match (key.code, chosen, std::mem::take(&mut is_asking)) {
            (KeyCode::Char('q'), ..) => return Ok(()),
            (KeyCode::Char('c'), ..) if key.modifiers.contains(KeyModifiers::CONTROL) => return Ok(()),
            (KeyCode::Down, ..) => chosen = sessions.filter(|id| Some(*id) > chosen).min().or(chosen),
            (KeyCode::Up, ..) => {
                chosen = sessions
                    .filter(|id| chosen.is_none_or(|chosen| *id < chosen))
                    .max()
                    .or(chosen)
            }
            (KeyCode::Char('k'), Some(id), _) => (status, is_asking) = (format!("End session {id}? y: yes"), true),
            (KeyCode::Char('y'), Some(id), true) => {
                let ended = arguments.call("gusli_end_session", json!({"id": id}));
                status = ended.map_or_else(|error| error.to_string(), |_| format!("Session {id} has ended"));
            }
            _ => {}
        }
    }
}

pub fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let (first, mut output) = (arguments.sample()?, std::io::stdout());
    if arguments.once || !output.is_terminal() {
        std::thread::sleep(arguments.interval);
        return Ok(view(&first, &arguments.sample()?)
            .iter()
            .try_for_each(|(line, _)| writeln!(output, "{line}"))?);
    }
    terminal::enable_raw_mode()?;
    execute!(output, terminal::EnterAlternateScreen, cursor::Hide)?;
    let outcome = interact(arguments, first);
    execute!(output, cursor::Show, terminal::LeaveAlternateScreen)?;
    terminal::disable_raw_mode()?;
    outcome
}
