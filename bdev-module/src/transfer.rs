//! One operation on the device. It owns the client memory that it touches, and its box is used again and again.
#![expect(unsafe_code)]

use std::cell::{OnceCell, RefCell};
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
    Ok(POOL.with(|cell| *cell.get_or_init(|| Box::leak(Box::new(pool)))).clone())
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

/// Completions only queue here, so the data path is never entered from inside a submission.
pub type Finished = Rc<RefCell<Vec<Box<Transfer>>>>;

pub struct Transfer {
    pub work: Work,
    pub result: Result<(), IoError>,
    /// Set while it is in flight.
    pub finished: Option<Finished>,
}

impl Default for Transfer {
    fn default() -> Self {
        Self { work: Work::Flush, result: Ok(()), finished: None }
    }
}

// SAFETY: the memory is in the mapping or the buffer that `work` owns, and nobody can reach `work` while the device
// has the box. If the client shrinks its file, the fault guard keeps the addresses mapped.
unsafe impl Operation for Transfer {
    #[inline]
    fn command(&self) -> Command {
        let Data { span, bounce, is_write, .. } = match &self.work {
            Work::Data(data) => data,
            Work::Unmap { range, .. } => return Command::Unmap { offset: range.device_offset, bytes: range.bytes },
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
        if *is_write { Command::Write { offset, memory } } else { Command::Read { offset, memory } }
    }

    #[inline]
    fn complete(mut self: Box<Self>, result: Result<(), IoError>) {
        self.result = result;
        let finished = self.finished.take().expect("it is set before every submission");
        finished.borrow_mut().push(self);
    }
}
