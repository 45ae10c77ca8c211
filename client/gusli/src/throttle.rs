//! Counting what is in flight.

use crate::{Options, Request};

/// A token has this many slots.
pub const REQUESTS_MAX: usize = 1 << 16;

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
    pub requests: usize,
    used: Cost,
    requests_max: usize,
    limit: Cost,
}

impl Throttle {
    pub fn new(options: &Options) -> Self {
        let limit = Cost {
            bytes: options.bytes_max,
            ranges: options.ranges_max,
        };
        Self {
            requests: 0,
            used: Cost::default(),
            requests_max: options.requests_max.min(REQUESTS_MAX),
            limit,
        }
    }

    #[inline]
    pub fn try_take(&mut self, cost: Cost) -> bool {
        let used = Cost {
            bytes: self.used.bytes + cost.bytes,
            ranges: self.used.ranges + cost.ranges,
        };
        let fits =
            self.requests < self.requests_max && used.bytes <= self.limit.bytes && used.ranges <= self.limit.ranges;
        let is_taken = fits || self.requests == 0;
        if is_taken {
            (self.requests, self.used) = (self.requests + 1, used);
        }
        is_taken
    }

    #[inline]
    pub fn give_back(&mut self, cost: Cost) {
        self.requests -= 1;
        self.used = Cost {
            bytes: self.used.bytes - cost.bytes,
            ranges: self.used.ranges - cost.ranges,
        };
    }
}
