//! Counting what is outstanding against the limits in the options.
//!
//! Invariants:
//! - What is counted is the sum of the costs that have been taken and not given back.
//! - That sum is within the limits, unless it is the cost of one request.

use crate::options::Options;
use crate::request::Request;

/// How many requests may be outstanding, whatever the options say.
const REQUESTS_MAX: usize = 1 << 16;

/// The size of a request, or of several together.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub bytes: u64,
    ranges: usize,
}

impl Cost {
    #[inline]
    pub fn of(request: &Request) -> Self {
        Self {
            bytes: request.segments.iter().map(|segment| segment.buffer.len() as u64).sum(),
            ranges: request.segments.len(),
        }
    }
}

pub struct Throttle {
    requests: usize,
    requests_max: usize,
    used: Cost,
    limit: Cost,
}

impl Throttle {
    pub fn new(options: &Options) -> Self {
        Self {
            requests: 0,
            requests_max: options.requests_max.min(REQUESTS_MAX),
            used: Cost::default(),
            limit: Cost {
                bytes: options.bytes_max,
                ranges: options.ranges_max,
            },
        }
    }

    /// A throttle with no limits but [`REQUESTS_MAX`].
    pub fn widest() -> Self {
        Self::new(&Options {
            requests_max: usize::MAX,
            bytes_max: u64::MAX,
            ranges_max: usize::MAX,
            ..Options::default()
        })
    }

    /// Whether no request is counted.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.requests == 0
    }

    /// Counts a request if there is room for it, and returns whether there was. A lone request always has room.
    #[inline]
    pub fn try_take(&mut self, cost: Cost) -> bool {
        let used = Cost {
            bytes: self.used.bytes + cost.bytes,
            ranges: self.used.ranges + cost.ranges,
        };
        let fits =
            self.requests < self.requests_max && used.bytes <= self.limit.bytes && used.ranges <= self.limit.ranges;
        if !fits && !self.is_empty() {
            return false;
        }
        self.requests += 1;
        self.used = used;
        true
    }

    /// Stops counting a request.
    #[inline]
    pub fn give_back(&mut self, cost: Cost) {
        self.requests -= 1;
        self.used.bytes -= cost.bytes;
        self.used.ranges -= cost.ranges;
        debug_assert!(!self.is_empty() || (self.used.bytes == 0 && self.used.ranges == 0));
    }
}
