//! One operation on the device. It owns the client memory that it touches, and its box is used again and again.
#![expect(unsafe_code)]

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;

use gusli_wire::Range;
use kantele_runtime::{Buffer, BufferPool, Command, Device, IoError, Memory, Operation, OutOfMemory};

use crate::request::Span;

pub const BOUNCE_BUFFER_BYTES: usize = 64 << 10;
const BOUNCE_BUFFERS: usize = 256;

/// This thread's buffers for devices that cannot reach client memory. They are allocated when first needed.
pub fn bounce_pool<D: Device>() -> Result<BufferPool, OutOfMemory> {
    thread_local! {
        // Never freed: when a thread ends, the allocator that the memory came from may be gone.
        static POOL: OnceCell<&'static BufferPool> = const { OnceCell::new() };
    }
    if let Some(pool) = POOL.with(|pool| pool.get().copied()) {
        return Ok(pool.clone());
    }
    let pool = BufferPool::new(D::allocate(BOUNCE_BUFFERS * BOUNCE_BUFFER_BYTES)?, BOUNCE_BUFFER_BYTES);
    Ok(POOL
        .with(|cell| *cell.get_or_init(|| Box::leak(Box::new(pool))))
        .clone())
}

pub struct Data {
    pub span: Span,
    pub bounce: Option<Buffer>,
    pub is_write: bool,
    /// The request that this is a piece of.
    pub request: usize,
}

#[derive(Default)]
pub enum Work {
    Data(Data),
    Unmap {
        range: Range,
        request: usize,
    },
    #[default]
    Flush,
}

/// A transfer that is past the device's deadline.
pub enum Overdue {
    Step {
        request: usize,
        is_bounced: bool,
        /// The client's memory that the device still has.
        direct: Option<Span>,
    },
    Flush,
}

impl Overdue {
    pub fn direct(&self) -> Option<&Span> {
        match self {
            Self::Step { direct, .. } => direct.as_ref(),
            Self::Flush => None,
        }
    }
}

/// News of transfers only queues here, so the data path is never entered from inside a submission.
#[derive(Default)]
pub struct Mailbox {
    #[expect(clippy::vec_box, reason = "the boxes are what the device is given, and are reused")]
    pub finished: RefCell<Vec<Box<Transfer>>>,
    pub overdue: RefCell<Vec<Overdue>>,
    /// The transfers that have been reported as overdue, and that the device still has.
    pub late: Cell<usize>,
}

pub struct Transfer {
    pub work: Work,
    pub result: Result<(), IoError>,
    /// Set while it is in flight.
    pub mailbox: Option<Rc<Mailbox>>,
    lateness: Cell<Lateness>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Lateness {
    OnTime,
    /// Its request has failed already.
    Reported,
    /// Its request must wait, since the client would reuse memory that the kernel can still write to.
    Pinned,
}

impl Default for Transfer {
    fn default() -> Self {
        Self {
            work: Work::Flush,
            result: Ok(()),
            mailbox: None,
            lateness: Cell::new(Lateness::OnTime),
        }
    }
}

// SAFETY: the memory is in the mapping or the buffer that `work` owns, and nobody can reach `work` while the device
// has the box. If the client shrinks its file, the fault guard keeps the addresses mapped.
unsafe impl Operation for Transfer {
    #[inline]
    fn command(&self) -> Command {
        let Data {
            span, bounce, is_write, ..
        } = match &self.work {
            Work::Data(data) => data,
            Work::Unmap { range, .. } => {
                return Command::Unmap {
                    offset: range.device_offset,
                    bytes: range.bytes,
                };
            }
            Work::Flush => return Command::Flush,
        };
        let start = match bounce {
            Some(buffer) => {
                assert!(span.bytes <= buffer.bytes());
                buffer.start()
            }
            None => span.memory.memory().span(span.offset, span.bytes),
        };
        // SAFETY: as above.
        let (offset, memory) = (span.device_offset, unsafe { Memory::new(start, span.bytes) });
        if *is_write {
            Command::Write { offset, memory }
        } else {
            Command::Read { offset, memory }
        }
    }

    #[inline]
    fn complete(mut self: Box<Self>, result: Result<(), IoError>) {
        self.result = result;
        let mailbox = self.mailbox.take().expect("it is set before every submission");
        let lateness = self.lateness.replace(Lateness::OnTime);
        if lateness != Lateness::OnTime {
            mailbox.late.update(|count| count - 1);
        }
        if lateness != Lateness::Reported {
            mailbox.finished.borrow_mut().push(self);
        }
    }

    fn give_up(&self) {
        let mailbox = self.mailbox.as_ref().expect("it is in flight");
        mailbox.late.update(|count| count + 1);
        let overdue = match &self.work {
            Work::Data(Data {
                bounce: Some(buffer),
                request,
                ..
            }) => {
                buffer.strand();
                Overdue::Step {
                    request: *request,
                    is_bounced: true,
                    direct: None,
                }
            }
            Work::Data(Data {
                span, is_write: false, ..
            }) if span.memory.kernel_pins => {
                return self.lateness.set(Lateness::Pinned);
            }
            Work::Data(Data { span, request, .. }) => {
                let direct = (!span.memory.kernel_pins).then(|| span.clone());
                Overdue::Step {
                    request: *request,
                    is_bounced: false,
                    direct,
                }
            }
            Work::Unmap { request, .. } => Overdue::Step {
                request: *request,
                is_bounced: false,
                direct: None,
            },
            Work::Flush => Overdue::Flush,
        };
        self.lateness.set(Lateness::Reported);
        mailbox.overdue.borrow_mut().push(overdue);
    }

    fn has_lost_memory(&self) -> bool {
        let Work::Data(Data { span, .. }) = &self.work else {
            return false;
        };
        span.has_been_lost()
    }
}
