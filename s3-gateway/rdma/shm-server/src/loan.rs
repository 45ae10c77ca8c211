//! Lending a span of a client's memory to a device.
#![expect(unsafe_code)]

use std::ops::Range;
use std::rc::Rc;

use kantele_runtime::{ForeignSpan, Memory};

use crate::client_memory::{ClientMemory, Warmth};

/// Keeps the memory mapped while a span of it is lent, and releases the span's pages afterwards if they are cold.
struct Loan<W: AsRef<ClientMemory>> {
    window: Rc<W>,
    span: Range<usize>,
    warmth: Warmth,
}

impl<W: AsRef<ClientMemory>> Drop for Loan<W> {
    fn drop(&mut self) {
        W::as_ref(&self.window).end_use(self.span.clone(), self.warmth);
    }
}

/// Lends a span of the memory that `window` owns.
pub fn lend<W: AsRef<ClientMemory> + 'static>(window: Rc<W>, span: Range<usize>) -> ForeignSpan {
    let memory = W::as_ref(&window);
    let warmth = memory.begin_write(&span);
    let start = memory.mapping().span(span.start, span.len());
    let bytes = span.len();
    // SAFETY: the loan keeps the mapping, which holds only a client's bytes, and whose guard absorbs a SIGBUS.
    unsafe { ForeignSpan::new(Memory::new(start, bytes), Loan { window, span, warmth }) }
}
