//! The transfers that one session has with the device: submitting them, and taking in those that are finished or overdue.
//!
//! Invariants:
//! - Each transfer that is submitted ends one step, or one flush, in the ledger.
//! - A request fails at the deadline only when the device can no longer write to the client's memory.
//! - A spare transfer holds no memory.

use std::rc::Rc;

use gusli_wire::Failure;
use kantele_runtime::Channel;

use super::bounce::BounceShare;
use super::ledger::Ledger;
use super::recall::Recalls;
use super::standing::{Broken, Standing};
use super::transfer::{BlockTransfer, Loan, Mailbox, Overdue, Piece, Work};

/// How many transfers a session may have with the device. A flush may come on top of them.
const TRANSFERS_IN_FLIGHT_MAX: usize = 512;

pub struct DeviceQueue<C> {
    channel: C,
    /// The transfers that have been submitted, and not yet taken in.
    in_flight: usize,
    #[expect(clippy::vec_box, reason = "the boxes are what the device is given, and are reused")]
    spare: Vec<Box<BlockTransfer>>,
    mailbox: Rc<Mailbox>,
    recalls: Recalls,
    pub bounce: BounceShare,
}

impl<C: Channel> DeviceQueue<C> {
    pub fn new(channel: C, bounce: BounceShare) -> Self {
        Self {
            channel,
            in_flight: 0,
            spare: Vec::new(),
            mailbox: Rc::default(),
            recalls: Recalls::default(),
            bounce,
        }
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.in_flight < TRANSFERS_IN_FLIGHT_MAX
    }

    /// Whether no transfer is with the device.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.in_flight == 0
    }

    /// Whether client memory has been taken back from the device. No I/O may start until it has been put back.
    #[inline]
    pub fn has_recalls(&self) -> bool {
        !self.recalls.is_empty()
    }

    /// Tells the device of a transfer that comes soon.
    #[inline]
    pub fn expect(&self, device_offset: u64) {
        self.channel.expect(device_offset);
    }

    #[inline(always)]
    pub fn submit(&mut self, work: Work) {
        debug_assert!(self.in_flight <= TRANSFERS_IN_FLIGHT_MAX);
        let mut transfer = self.spare.pop().unwrap_or_default();
        transfer.work = work;
        transfer.mailbox = Some(self.mailbox.clone());
        self.in_flight += 1;
        self.channel.submit(transfer);
    }

    /// Takes in the transfers that have finished, and returns whether there were any.
    pub fn reap(&mut self, ledger: &mut Ledger, standing: &mut Standing) -> bool {
        let first_finished = self.spare.len();
        self.spare.append(&mut self.mailbox.finished.borrow_mut());
        let finished = &mut self.spare[first_finished..];
        self.in_flight -= finished.len();
        for transfer in finished.iter_mut() {
            let outcome = transfer.result.map_err(|_| Failure::DeviceFault);
            match &transfer.work {
                Work::Data(piece) => {
                    if piece.bounce.is_some() {
                        self.bounce.note_released();
                    }
                    let outcome = deliver(piece, outcome, standing);
                    ledger.finish_step(piece.request, outcome);
                }
                Work::Unmap { request, .. } => ledger.finish_step(*request, outcome),
                Work::Flush => ledger.end_flush(outcome),
            }
            transfer.work = Work::default();
        }
        !finished.is_empty()
    }

    /// Whether the device is, or has been, past its deadline, and [`DeviceQueue::fail_overdue`] has work to do.
    #[inline]
    pub fn is_overdue(&self) -> bool {
        !self.mailbox.overdue.borrow().is_empty() || self.has_recalls()
    }

    /// Fails the requests whose transfers are past the deadline, and returns whether there were any.
    #[cold]
    pub fn fail_overdue(&mut self, ledger: &mut Ledger) -> bool {
        let has_device_let_go = self.mailbox.late.get() == 0;
        if has_device_let_go {
            self.recalls.put_back();
        } else if !self.take_memory_back() {
            return false;
        }
        let overdue = self.mailbox.overdue.take();
        self.in_flight -= overdue.len();
        for transfer in &overdue {
            match transfer {
                Overdue::Step { request, loan } => {
                    if matches!(loan, Loan::BounceBuffer) {
                        self.bounce.note_released();
                    }
                    ledger.finish_step(*request, Err(Failure::DeviceFault));
                }
                Overdue::Flush => ledger.end_flush(Err(Failure::DeviceFault)),
            }
        }
        !overdue.is_empty()
    }

    /// Recalls the client memory of the overdue transfers, and returns whether the device has lost its access yet.
    fn take_memory_back(&mut self) -> bool {
        let overdue = self.mailbox.overdue.borrow();
        match self
            .recalls
            .take_back(overdue.iter().filter_map(Overdue::client_memory))
        {
            Ok(is_taken_back) => is_taken_back,
            Err(error) => {
                log::error!("a Gusli client's memory cannot be taken from its bdev: {error}");
                false
            }
        }
    }
}

/// Copies what a bounced read has brought to the client, and returns the outcome of a piece that the device is done with.
#[inline]
fn deliver(piece: &Piece, device_outcome: Result<(), Failure>, standing: &mut Standing) -> Result<(), Failure> {
    let span = &piece.span;
    if let Some(bounce) = &piece.bounce
        && !piece.is_write
        && device_outcome.is_ok()
    {
        span.memory.shm().write(span.offset, &bounce.buffer[..span.bytes]);
    }
    if span.memory.is_poisoned() || (device_outcome.is_err() && span.has_been_lost()) {
        standing.note_broken(Broken::Poisoned);
        return Err(Failure::Permanent);
    }
    device_outcome
}
