//! Reads the requests of `tests/harness/history.py` as JSON lines, and prints each key whose history no order explains.
//!
//! Porcupine does the search. This is only the model: a key is a register that holds a value, or nothing.

use std::collections::BTreeMap;
use std::time::Duration;

use porcupine_rs::{CheckResult, Model, Operation, check_operations_timeout};
use serde::Deserialize;

const SEARCH_TIME_MAX: Duration = Duration::from_secs(60);

/// Each upload has a number of its own.
type Value = Option<u64>;

#[derive(Clone, Debug, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum Request {
    Read {
        value: Value,
    },
    /// A PUT, or without a value a DELETE.
    Write {
        value: Value,
        /// The values that the key may have for the write to go ahead. Empty for any.
        allowed: Vec<Value>,
        outcome: Outcome,
    },
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Outcome {
    Done,
    ConditionFailed,
    /// The write may take effect at any later time, or never.
    Unknown,
}

#[derive(Deserialize)]
struct Line {
    key: String,
    began: i64,
    /// Absent if the outcome is unknown.
    ended: Option<i64>,
    #[serde(flatten)]
    request: Request,
}

#[derive(Clone)]
struct Register;

impl Model for Register {
    type State = Value;
    type Op = Request;
    type Metadata = ();

    fn init() -> Value {
        None
    }

    fn step(current: &Value, request: &Request) -> (bool, Value) {
        let (value, allowed, outcome) = match request {
            Request::Read { value } => return (value == current, *current),
            Request::Write {
                value,
                allowed,
                outcome,
            } => (value, allowed, outcome),
        };
        let goes_ahead = allowed.is_empty() || allowed.contains(current);
        let is_explained = match outcome {
            Outcome::Done => goes_ahead,
            Outcome::ConditionFailed => !goes_ahead,
            Outcome::Unknown => true,
        };
        (is_explained, if goes_ahead { *value } else { *current })
    }
}

fn main() -> anyhow::Result<()> {
    let mut histories: BTreeMap<String, Vec<Operation<Register>>> = BTreeMap::new();
    for text in std::io::stdin().lines() {
        let line: Line = serde_json::from_str(&text?)?;
        histories.entry(line.key).or_default().push(Operation {
            client_id: None,
            call_time: line.began,
            return_time: line.ended.unwrap_or(i64::MAX),
            op: line.request,
            metadata: None,
        });
    }
    for (key, history) in histories {
        match check_operations_timeout(&history, SEARCH_TIME_MAX) {
            CheckResult::Ok => {}
            CheckResult::Illegal => println!("{key} is not linearizable"),
            CheckResult::Unknown => println!("{key} could not be checked in time"),
        }
    }
    Ok(())
}
