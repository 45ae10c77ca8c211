//! One operation on the device, and the mailbox to which the device's callbacks report.
//!
//! Invariants:
//! - A transfer owns the client memory and the bounce buffer that it touches, for as long as the device has it.
//! - Each transfer is reported once, as finished or as overdue.
//! - The callbacks only queue their news, so the data path is never entered from inside a submission.
#![expect(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use gusli_wire::Range;
use kantele_runtime::{Command, IoError, Memory, Operation};

use super::bounce::BounceBuffer;
use super::ledger::RequestKey;
use super::span::Span;

/// As much of a read or a write as one transfer moves.
pub struct Piece {
    pub span: Span,
    /// The buffer that the device uses, if it cannot use the client's memory.
    pub bounce: Option<BounceBuffer>,
    pub is_write: bool,
    pub request: RequestKey,
}

impl Piece {
    #[inline]
    fn command(&self) -> Command {
        let span = &self.span;
        let start = match &self.bounce {
            Some(BounceBuffer { buffer, .. }) => {
                assert!(span.bytes <= buffer.bytes());
                buffer.start()
            }
            None => span.memory.shm().span(span.offset, span.bytes),
        };
        // SAFETY: see `impl Operation for BlockTransfer`.
        let memory = unsafe { Memory::new(start, span.bytes) };
        let offset = span.device_offset;
        if self.is_write {
            Command::Write { offset, memory }
        } else {
            Command::Read { offset, memory }
        }
    }

    /// What the session is told when this piece is past the deadline. It is told nothing of a read that the kernel can
    /// still carry out, since the client would reuse that memory.
    fn give_up(&self) -> Option<Overdue> {
        let loan = match &self.bounce {
            Some(bounce) => {
                bounce.strand();
                Loan::BounceBuffer
            }
            None if !self.span.memory.kernel_pins => Loan::ClientMemory(self.span.clone()),
            None if self.is_write => Loan::Nothing,
            None => return None,
        };
        let request = self.request;
        Some(Overdue::Step { request, loan })
    }
}

/// What a transfer does.
#[derive(Default)]
pub enum Work {
    Data(Piece),
    Unmap {
        range: Range,
        request: RequestKey,
    },
    /// This is also the work of a spare transfer, since it holds nothing.
    #[default]
    Flush,
}

/// A transfer that is past the device's deadline.
pub enum Overdue {
    Step { request: RequestKey, loan: Loan },
    Flush,
}

/// What the session has to write off, or take back, when a device keeps a transfer.
pub enum Loan {
    Nothing,
    BounceBuffer,
    ClientMemory(Span),
}

impl Overdue {
    /// The client's memory that must be taken back before the request fails.
    pub fn client_memory(&self) -> Option<&Span> {
        match self {
            Self::Step {
                loan: Loan::ClientMemory(span),
                ..
            } => Some(span),
            _ => None,
        }
    }
}

/// News of a session's transfers, until its next poll.
#[derive(Default)]
pub struct Mailbox {
    #[expect(clippy::vec_box, reason = "the boxes are what the device is given, and are reused")]
    pub finished: RefCell<Vec<Box<BlockTransfer>>>,
    pub overdue: RefCell<Vec<Overdue>>,
    /// How many transfers are past the deadline, and still with the device.
    pub late: Cell<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Lateness {
    OnTime,
    /// The transfer has been reported as overdue, and its request fails without it.
    Reported,
    /// The transfer is late, but its request must wait for it: the kernel can still write to the client's memory.
    Pinned,
}

/// One operation on the device. Its box is used again and again.
pub struct BlockTransfer {
    pub work: Work,
    pub result: Result<(), IoError>,
    /// Set while the transfer is in flight.
    pub mailbox: Option<Rc<Mailbox>>,
    lateness: Cell<Lateness>,
}

impl Default for BlockTransfer {
    fn default() -> Self {
        Self {
            work: Work::default(),
            result: Ok(()),
            mailbox: None,
            lateness: Cell::new(Lateness::OnTime),
        }
    }
}

// SAFETY: the memory is in the mapping or the buffer that `work` owns, and nobody can reach `work` while the device
// has the box. If the client shrinks its file, the fault guard keeps the addresses mapped.
unsafe impl Operation for BlockTransfer {
    #[inline]
    fn command(&self) -> Command {
        match &self.work {
            Work::Data(piece) => piece.command(),
            Work::Unmap { range, .. } => Command::Unmap {
                offset: range.device_offset,
                bytes: range.bytes,
            },
            Work::Flush => Command::Flush,
        }
    }

    #[inline(always)]
    fn complete(mut self: Box<Self>, result: Result<(), IoError>) {
        self.result = result;
        let mailbox = self.mailbox.take().expect("the transfer is in flight");
        let lateness = self.lateness.replace(Lateness::OnTime);
        if lateness != Lateness::OnTime {
            mailbox.late.update(|count| count - 1);
        }
        // A transfer that has been reported is dropped here, with its memory.
        if lateness != Lateness::Reported {
            mailbox.finished.borrow_mut().push(self);
        }
    }

    fn give_up(&self) {
        debug_assert!(self.lateness.get() == Lateness::OnTime);
        let mailbox = self.mailbox.as_ref().expect("the transfer is in flight");
        mailbox.late.update(|count| count + 1);
        let overdue = match self.work {
            Work::Data(ref piece) => piece.give_up(),
            Work::Unmap { request, .. } => Some(Overdue::Step {
                request,
                loan: Loan::Nothing,
            }),
            Work::Flush => Some(Overdue::Flush),
        };
        match overdue {
            Some(overdue) => {
                self.lateness.set(Lateness::Reported);
                mailbox.overdue.borrow_mut().push(overdue);
            }
            None => self.lateness.set(Lateness::Pinned),
        }
    }

    fn has_lost_memory(&self) -> bool {
        match &self.work {
            Work::Data(piece) => piece.span.has_been_lost(),
            Work::Unmap { .. } | Work::Flush => false,
        }
    }
}
