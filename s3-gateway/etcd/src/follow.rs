//! Following the keys under a prefix: one read of all, and then a watch. After any failure it begins anew.
//!
//! Invariants:
//! - The updates since the last whole one add up to the keys as they were at one revision.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use etcd_client::{Client, EventType, GetOptions, KeyValue, WatchOptions, WatchStream};
use futures_util::future::{Either, select};
use tokio::time::sleep;

use crate::error::{Error, cause_of};
use crate::members::Members;
use crate::numbers::{LeaseId, Revision};

/// How long one member may take to send all keys.
const READ_PATIENCE: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// The limit on all keys and values under the prefix together.
const MESSAGE_BYTES_MAX: usize = 256 << 20;

/// The value of a key.
pub struct Entry {
    pub value: Vec<u8>,
    pub written: Revision,
    pub lease: LeaseId,
}

pub struct Update {
    /// Whether this has all keys, so that earlier updates no longer count.
    pub is_whole: bool,
    pub revision: Revision,
    /// Keys without the prefix, in the order of their changes. `None` stands for a deletion.
    pub changes: Vec<(String, Option<Entry>)>,
}

/// Its methods run on the helper thread.
pub trait Follower: Send + 'static {
    /// Takes an update, or says what is wrong with it. In that case, the next one is whole.
    fn apply(&mut self, update: Update) -> Result<(), String>;

    /// Is told why no updates come for now.
    fn note_failure(&mut self, failure: Error);
}

pub async fn follow(members: Arc<Members>, prefix: String, mut follower: impl Follower) {
    loop {
        if let Err(failure) = follow_one_member(&members, &prefix, &mut follower).await {
            follower.note_failure(failure);
            sleep(RETRY_PAUSE).await;
        }
    }
}

/// Returns when calls have turned to another member.
async fn follow_one_member(members: &Members, prefix: &str, follower: &mut impl Follower) -> Result<(), Error> {
    let (turn, (whole, mut stream)) = members.call(READ_PATIENCE, |client| begin(client, prefix)).await?;
    follower.apply(whole).map_err(Error)?;
    let mut given_up = pin!(members.until_given_up(turn));
    loop {
        let Either::Left((next, _)) = select(pin!(next_update(&mut stream, prefix)), &mut given_up).await else {
            return Ok(());
        };
        let update = next.inspect_err(|_| members.give_up(turn))?;
        follower.apply(update).map_err(Error)?;
    }
}

async fn begin(client: Client, prefix: &str) -> Result<(Update, WatchStream), etcd_client::Error> {
    let mut keys = client.kv_client().max_decoding_message_size(MESSAGE_BYTES_MAX);
    let answer = keys.get(prefix, Some(GetOptions::new().with_prefix())).await?;
    let revision = answer.header().map_or(0, etcd_client::ResponseHeader::revision);
    let changes = answer.kvs().iter().map(|pair| change_of(pair, prefix, EventType::Put));
    let whole = Update {
        is_whole: true,
        revision,
        changes: changes.collect(),
    };

    let from_there_on = WatchOptions::new().with_prefix().with_start_revision(revision + 1);
    let mut watches = client.watch_client().max_decoding_message_size(MESSAGE_BYTES_MAX);
    Ok((whole, watches.watch(prefix, Some(from_there_on)).await?))
}

async fn next_update(stream: &mut WatchStream, prefix: &str) -> Result<Update, Error> {
    loop {
        let message = stream.message().await.map_err(|error| Error(cause_of(&error)))?;
        let Some(message) = message.filter(|message| !message.canceled()) else {
            return Err(Error("etcd has ended the watch".into()));
        };
        let mut update = Update {
            is_whole: false,
            revision: 0,
            changes: Vec::new(),
        };
        for event in message.events() {
            let Some(pair) = event.kv() else { continue };
            // The message's own revision may be ahead of its events.
            update.revision = pair.mod_revision();
            update.changes.push(change_of(pair, prefix, event.event_type()));
        }
        if !update.changes.is_empty() {
            return Ok(update);
        }
    }
}

fn change_of(pair: &KeyValue, prefix: &str, kind: EventType) -> (String, Option<Entry>) {
    let key = pair.key().strip_prefix(prefix.as_bytes()).unwrap_or_default();
    let entry = (kind == EventType::Put).then(|| Entry {
        value: pair.value().to_vec(),
        written: pair.mod_revision(),
        lease: LeaseId(pair.lease()),
    });
    (String::from_utf8_lossy(key).into(), entry)
}
