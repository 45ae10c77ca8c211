//! The structures and constants of the header, and their counterparts in Rust.

use std::time::Duration;

use super::status::status_of;
use crate::options::Options;
use crate::request::{Completion, Request};

// `enum kantele_event_kind`.
const DONE: u32 = 0;
const ABANDONED: u32 = 1;
const RELEASED: u32 = 2;

// The flags of `struct kantele_options`.
const NO_WAIT: u32 = 1;
const NO_FAST_PATHS: u32 = 2;

// `enum kantele_operation`.
pub const READ: u32 = 0;
pub const WRITE: u32 = 1;
pub const FLUSH: u32 = 2;
pub const UNMAP: u32 = 3;

pub type CCallback = unsafe extern "C" fn(*const CEvent);

/// `struct kantele_event`.
#[repr(C)]
pub struct CEvent {
    context: usize,
    status: i32,
    kind: u32,
}

impl CEvent {
    pub fn of_completion(completion: Completion) -> Self {
        Self {
            context: context_of(completion.tag),
            status: status_of(completion.result),
            kind: if completion.request.is_some() { DONE } else { ABANDONED },
        }
    }

    pub fn of_reclaimed(request: Request) -> Self {
        Self {
            context: context_of(request.tag),
            status: 0,
            kind: RELEASED,
        }
    }

    /// What `kantele_run` returns for a request that has ended with this event.
    pub fn status_of_run(&self) -> i32 {
        if self.kind == DONE {
            self.status
        } else {
            -libc::EINPROGRESS
        }
    }
}

/// A request's tag is the application's context pointer.
fn context_of(tag: u64) -> usize {
    tag.try_into().expect("the tag was made of a pointer")
}

/// `struct kantele_options`. Zero chooses a field's default.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct COptions {
    flags: u32,
    open_timeout_ms: u32,
    reconnect_timeout_ms: u32,
    requests_max: u32,
    bytes_max: u64,
    ranges_max: usize,
    pub callback: Option<CCallback>,
}

impl COptions {
    pub fn to_options(self) -> Options {
        let mut options = Options {
            waits_for_room: self.flags & NO_WAIT == 0,
            fast_paths: self.flags & NO_FAST_PATHS == 0,
            ..Options::default()
        };
        if let Some(timeout) = timeout_of(self.open_timeout_ms) {
            options.open_timeout = timeout;
        }
        if let Some(timeout) = timeout_of(self.reconnect_timeout_ms) {
            options.reconnect_timeout = timeout;
        }
        if self.requests_max != 0 {
            options.requests_max = self.requests_max as usize;
        }
        if self.bytes_max != 0 {
            options.bytes_max = self.bytes_max;
        }
        if self.ranges_max != 0 {
            options.ranges_max = self.ranges_max;
        }
        options
    }
}

/// A time-out in milliseconds, where zero means that none was given.
pub fn timeout_of(milliseconds: u32) -> Option<Duration> {
    match milliseconds {
        0 => None,
        _ => Some(Duration::from_millis(milliseconds.into())),
    }
}

/// `struct kantele_range`.
#[repr(C)]
pub struct CRange {
    /// An address inside an allocation.
    pub memory: usize,
    pub bytes: usize,
    pub offset: u64,
}

/// `struct kantele_request`.
#[repr(C)]
pub struct CRequest {
    pub operation: u32,
    pub timeout_ms: u32,
    pub ranges: *const CRange,
    pub range_count: usize,
    pub context: usize,
}
