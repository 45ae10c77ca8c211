//! One turn of one session: take a batch of submissions, feed the device, and post a batch of completions.
//!
//! Invariants:
//! - Every submission that has been taken is in the feeder or in the ledger, until its completion is posted.
//! - There are at most [`IN_FLIGHT_MAX`] of those. That bounds every queue of the data path.
//! - Counts are published before the completions that they count.

use std::time::Instant;

use gusli_wire::IN_FLIGHT_MAX;
use kantele_runtime::{Device, Durability};

use super::bounce::BounceShare;
use super::device_queue::DeviceQueue;
use super::feeder::Feeder;
use super::ledger::Ledger;
use super::plan::ExportLimits;
use super::rings::SessionRings;
use super::rota::RotaSeat;
use super::standing::{Broken, Standing};
use super::transfer::Work;
use crate::counts::SessionCounts;
use crate::export::Export;
use crate::peer::ProcessId;
use crate::shm::ClientBuffers;

/// SPDK hands a thread this many deferred completions in one turn. A turn that brings as many has more behind it.
const BURST_MIN: usize = 8;
/// Completions of a burst are posted once there are this many. Each post takes cache lines from the client's core.
const GATHERED_MAX: usize = 32;

/// Everything between one session's rings and its device.
pub struct DataPath<D: Device> {
    /// `None` until the client has registered its rings.
    pub rings: Option<SessionRings>,
    pub buffers: ClientBuffers,
    standing: Standing,
    /// How many requests are between the two rings.
    outstanding: usize,
    seat: RotaSeat,
    feeder: Feeder,
    ledger: Ledger,
    device: DeviceQueue<D::Channel>,
}

impl<D: Device> DataPath<D> {
    /// The data path of a new session of process `pid`, on the calling thread.
    pub fn new(export: &Export<D>, channel: D::Channel, pid: ProcessId, published_counts: SessionCounts) -> Self {
        let info = export.device.info();
        let limits = ExportLimits {
            block_bytes: info.block_bytes.into(),
            device_bytes: info.bytes(),
            read_only: export.config.read_only,
        };
        let writes_through = !export.config.write_back && info.durability != Durability::Volatile;
        Self {
            rings: None,
            buffers: ClientBuffers::default(),
            standing: Standing::default(),
            outstanding: 0,
            seat: RotaSeat::new(pid),
            feeder: Feeder::new(limits, info.memory_alignment),
            ledger: Ledger::new(writes_through, published_counts),
            device: DeviceQueue::new(channel, BounceShare::new(pid, D::allocate)),
        }
    }

    /// What the client has done that ends its session, if anything.
    pub fn broken(&self) -> Option<Broken> {
        self.standing.broken
    }

    /// Whether the session is neither broken nor draining.
    #[inline]
    pub fn takes_requests(&self) -> bool {
        self.standing.takes_requests()
    }

    /// Takes nothing more from the ring, and cancels whatever has not gone to the device.
    pub fn begin_draining(&mut self) {
        self.standing.is_draining = true;
    }

    /// Whether the device is done with this session.
    pub fn is_idle(&self) -> bool {
        self.outstanding == self.ledger.completed.len()
    }

    /// Does the session's share of a turn, and returns whether there was work.
    /// `ring_doorbell` wakes a client that may be asleep.
    pub fn poll(&mut self, now: Instant, ring_doorbell: impl Fn()) -> bool {
        let has_taken = self.take_submissions(now);
        if self.outstanding == 0 {
            return false;
        }
        self.ledger.set_time(now);

        let unposted = self.ledger.completed.len();
        let mut has_reaped = self.device.reap(&mut self.ledger, &mut self.standing);
        if self.device.is_overdue() {
            has_reaped |= self.device.fail_overdue(&mut self.ledger);
        }
        if self.expects_more_of_burst(unposted) {
            return true;
        }
        if has_reaped || unposted > 0 {
            // These go first, so that the client refills the ring while the device is fed.
            self.ledger.publish_counts();
            self.post_completions(now, &ring_doorbell);
        }

        let is_deferred = self.takes_turns() && !self.seat.may_feed(now);
        let has_fed = !is_deferred && self.feed();
        // A device in memory copies while it is fed, and may have finished already.
        let has_reaped_again = self.device.reap(&mut self.ledger, &mut self.standing);
        if self.ledger.needs_flush() {
            self.ledger.begin_flush();
            self.device.submit(Work::Flush);
        }
        if has_fed || has_reaped_again {
            self.ledger.publish_counts();
        }
        let has_posted = self.post_completions(now, &ring_doorbell);

        debug_assert_eq!(
            self.outstanding,
            self.feeder.waiting.len() + self.ledger.request_count()
        );
        // Being deferred counts as work, so that the thread does not go to sleep.
        has_taken || has_reaped || is_deferred || has_fed || has_reaped_again || has_posted
    }

    /// Whether the completions should wait one turn for others. `unposted` is how many there were before this turn.
    #[inline]
    fn expects_more_of_burst(&self, unposted: usize) -> bool {
        let gathered = self.ledger.completed.len();
        let is_burst = gathered - unposted >= BURST_MIN && !self.device.is_empty();
        // Feeding the device would make the wait a long one.
        is_burst && gathered < GATHERED_MAX && !self.feeder.has_work()
    }

    /// Copies new submissions from the ring to the feeder, and returns whether there were any.
    #[inline]
    fn take_submissions(&mut self, now: Instant) -> bool {
        let Some(rings) = &mut self.rings else {
            return false;
        };
        if !self.standing.takes_requests() {
            return false;
        }
        let room = usize::from(IN_FLIGHT_MAX) - self.outstanding;
        let waiting_before = self.feeder.waiting.len();
        if let Err(broken) = rings.take(&mut self.feeder.waiting, room, now) {
            self.standing.note_broken(broken);
        }
        let taken = self.feeder.waiting.len() - waiting_before;
        debug_assert!(taken <= room);
        self.outstanding += taken;
        taken > 0
    }

    /// Whether the session has work, and must share this turn with other sessions of its process.
    #[inline]
    fn takes_turns(&self) -> bool {
        // A session that other processes wait behind is never deferred. Each process has one such session at most.
        self.seat.is_crowded() && self.feeder.has_work() && !self.device.bounce.stands_for_process()
    }

    /// Starts the session's share of this turn, and returns whether it started anything.
    #[inline]
    fn feed(&mut self) -> bool {
        let takes_turns = self.takes_turns();
        let has_fed = self
            .feeder
            .feed(&self.buffers, &mut self.device, &mut self.ledger, &mut self.standing);
        if takes_turns && has_fed {
            self.seat.note_fed();
        }
        has_fed
    }

    /// Moves completions from the ledger to the ring, and returns whether any got there.
    #[inline]
    fn post_completions(&mut self, now: Instant, ring_doorbell: &impl Fn()) -> bool {
        let completed_before = self.ledger.completed.len();
        if completed_before == 0 || !self.standing.can_post() {
            return false;
        }
        let rings = self.rings.as_mut().expect("the requests came from a ring");
        match rings.post(&mut self.ledger.completed, now) {
            Ok(needs_doorbell) if needs_doorbell => ring_doorbell(),
            Ok(_) => {}
            Err(broken) => self.standing.note_broken(broken),
        }
        let posted = completed_before - self.ledger.completed.len();
        self.outstanding -= posted;
        posted > 0
    }
}
