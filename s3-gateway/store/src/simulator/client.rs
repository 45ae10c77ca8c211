//! One client: it sends random requests to its own bucket, drops some half-way, and judges every answer.
//!
//! Invariants:
//! - The client has one request on its way at a time, or one race, burst or list.
//! - Every error has a cause that the simulator knows of: a fault, a small host, or too little room.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::task::Poll;

use kantele_runtime::to_usize;

use super::data;
use super::disk::{Disk, total};
use super::ledger::{Ledger, Since};
use super::oracle::{self, Entry, Listing, Map, Oracle, Piece};
use super::scheduler::{one_in, one_of, tick};
use crate::{Content, Error, LocalStore, Store};

/// What all the clients of one process have in common.
pub struct Surroundings {
    pub disks: Vec<Disk>,
    pub ledger: Ledger,
    /// The store's capacity when the process began. A store only grows.
    pub capacity_bytes: u64,
    pub object_bytes_max: usize,
    pub attribute_bytes_max: usize,
    /// How many requests have been refused as `Full`.
    pub full_stores: Cell<u64>,
    /// How many lists of changes have been answered.
    pub lists: Cell<u64>,
    /// How many renames and copies have been sent, and how many expiries.
    pub links: Cell<u64>,
    pub expiries: Cell<u64>,
}

/// A version of an object or a part that a client keeps, to read it after it may have been overwritten or deleted.
struct HeldVersion {
    content: Content,
    entry: Entry,
}

pub struct Client {
    pub local: LocalStore<Disk>,
    pub bucket: String,
    pub oracle: Rc<RefCell<Oracle>>,
    pub surroundings: Rc<Surroundings>,
    /// When the current request began, for the ledger.
    since: Cell<Since>,
    /// What the current request has made. The store may hold it for as long as that lasts, even if it is dropped.
    made: RefCell<Vec<Entry>>,
}

/// Runs a future, but now and then drops it after a few polls, as a client does that hangs up.
async fn impatiently<T>(future: impl Future<Output = T>) -> Option<T> {
    let mut future = Box::pin(future);
    let mut polls_left = if one_in(6) { fastrand::u32(1..5) } else { u32::MAX };
    std::future::poll_fn(|context| {
        polls_left -= 1;
        match future.as_mut().poll(context) {
            Poll::Ready(value) => Poll::Ready(Some(value)),
            Poll::Pending if polls_left == 0 => Poll::Ready(None),
            Poll::Pending => Poll::Pending,
        }
    })
    .await
}

impl Client {
    pub fn new(
        local: LocalStore<Disk>,
        bucket: String,
        oracle: Rc<RefCell<Oracle>>,
        surroundings: Rc<Surroundings>,
    ) -> Self {
        Self {
            local,
            bucket,
            oracle,
            surroundings,
            since: Cell::new(Since::now()),
            made: RefCell::default(),
        }
    }

    /// Sends so many requests. It ends early once the store has halted.
    pub async fn run(self, requests: u32) {
        let mut held = None;
        for _ in 0..requests {
            if one_in(4) {
                let earlier = std::mem::replace(&mut held, self.any_version());
                if let Some(version) = earlier {
                    impatiently(self.check_any_range(&version)).await;
                }
            }

            self.since.set(Since::now());
            let outcome = match impatiently(self.any_request()).await {
                Some(outcome) => outcome,
                None => self.wait_for_dropped_request().await,
            };
            if let Err(error) = outcome {
                self.judge(&error);
                if matches!(error, Error::Halted(_)) {
                    return;
                }
            }
            self.oracle.borrow_mut().settle(&self.listing());
            self.made.borrow_mut().clear();
        }
    }

    pub fn store(&self) -> &Store<Disk> {
        self.local.store()
    }

    fn listing(&self) -> Listing {
        oracle::list(&self.store().snapshot(), &self.bucket)
    }

    /// Requests are answered in order, so an empty one is answered after the one that was dropped.
    async fn wait_for_dropped_request(&self) -> Result<(), Error> {
        self.store().wait_for_queued_commits().await
    }

    /// Fails unless the current request had a reason to meet this error.
    pub fn judge(&self, error: &Error) {
        match error {
            Error::Full => self.judge_full(),
            _ if error.is_host_full() => assert!(self.has_small_host(), "{error}"),
            Error::Io { .. } | Error::Halted(_) => assert!(self.faults_struck() > 0, "{error}"),
            _ => panic!("unexpected: {error}"),
        }
    }

    fn judge_full(&self) {
        let needed = self.surroundings.ledger.bytes_needed(self.since.get());
        let capacity = self.surroundings.capacity_bytes;
        assert!(
            needed > capacity,
            "the store is called full, but needs at most {needed} of its {capacity} bytes"
        );
        self.surroundings.full_stores.update(|count| count + 1);
    }

    fn faults_struck(&self) -> u64 {
        total(&self.surroundings.disks, |state| state.faults_struck)
    }

    pub fn has_small_host(&self) -> bool {
        let is_small = |disk: &Disk| disk.state().host_blocks < usize::MAX;
        self.surroundings.disks.iter().any(is_small)
    }

    fn any_version(&self) -> Option<HeldVersion> {
        let (name, found) = fastrand::choice(self.listing())?;
        Some(HeldVersion {
            content: found.content?,
            entry: self.oracle.borrow().certain[&name].clone(),
        })
    }

    async fn check_any_range(&self, version: &HeldVersion) {
        let size = version.content.bytes();
        let start = fastrand::u64(..=size);
        let end = fastrand::u64(start..=size);
        let faults_before = self.faults_struck();
        match data::read(&self.local, &version.content, start..end).await {
            Ok(bytes) => {
                let whole = version.entry.bytes();
                assert!(bytes == whole[to_usize(start)..to_usize(end)], "wrong bytes");
            }
            Err(error) => assert!(self.faults_struck() > faults_before, "{error}"),
        }
    }

    /// A new entry without content.
    pub fn new_entry(&self, attribute_bytes: usize) -> Entry {
        let entry = Entry {
            label: tick(),
            attribute_bytes,
            pieces: Vec::new(),
            _footprint: self.surroundings.ledger.add_entry(attribute_bytes),
        };
        self.made.borrow_mut().push(entry.clone());
        entry
    }

    /// A new entry without content, and with attributes of any size.
    pub fn any_entry(&self) -> Entry {
        let attribute_bytes_max = one_of(&[40, 40, self.surroundings.attribute_bytes_max]);
        self.new_entry(fastrand::usize(..=attribute_bytes_max))
    }

    /// Gives an entry content of any size.
    pub fn with_any_content(&self, mut entry: Entry) -> Entry {
        let bytes_max = one_of(&[0, 100, 9000, 9000, 9000, self.surroundings.object_bytes_max]);
        let bytes = fastrand::usize(..=bytes_max);
        entry.pieces.push(Piece {
            seed: entry.label,
            bytes,
            _footprint: self.surroundings.ledger.add_blob(bytes),
            _copy_footprint: None,
        });
        self.made.borrow_mut().push(entry.clone());
        entry
    }

    /// Gives an entry the room that a copy of its content takes: in the index alone.
    pub fn with_copied_content(&self, mut entry: Entry) -> Entry {
        for piece in &mut entry.pieces {
            piece._copy_footprint = Some(self.surroundings.ledger.add_copy_of_blob(piece.bytes));
        }
        self.made.borrow_mut().push(entry.clone());
        entry
    }

    /// Sends a request that must be refused with `refusal` if there is one, and must otherwise make `change`. An error
    /// that is returned has yet to be judged.
    pub async fn expect<T>(
        &self,
        request: impl Future<Output = Result<T, Error>>,
        refusal: Option<Error>,
        change: impl FnOnce(&mut Map),
    ) -> Result<(), Error> {
        let mut after = self.oracle.borrow().certain.clone();
        if refusal.is_none() {
            change(&mut after);
        }
        self.oracle.borrow_mut().allow([after.clone()]);

        match request.await.err() {
            // The change may or may not be on the disk, so it stays possible.
            Some(halt @ Error::Halted(_)) => Err(halt),
            // A full host fails a whole group, with the requests in it that were to be refused.
            Some(shortage @ (Error::Full | Error::HostFull { .. })) if refusal.is_none() || self.has_small_host() => {
                self.oracle.borrow_mut().possible.clear();
                Err(shortage)
            }
            answer => {
                assert_eq!(answer, refusal);
                self.oracle.borrow_mut().acknowledge(after);
                Ok(())
            }
        }
    }

    /// As [`Client::expect`], for a request that a full store must accept too.
    pub async fn expect_removal(
        &self,
        request: impl Future<Output = Result<(), Error>>,
        refusal: Option<Error>,
        change: impl FnOnce(&mut Map),
    ) -> Result<(), Error> {
        let outcome = self.expect(request, refusal, change).await;
        assert_ne!(outcome, Err(Error::Full), "a full store refused a removal");
        outcome
    }
}
