//! Where some bytes are.

/// A span of host memory, or of one GPU's.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Extent {
    pub gpu: Option<usize>,
    /// On the host, with exposed provenance.
    pub start: usize,
    pub bytes: usize,
}

impl Extent {
    pub fn on_host(start: *mut u8, bytes: usize) -> Self {
        Self {
            gpu: None,
            start: start.expose_provenance(),
            bytes,
        }
    }

    pub fn host_start(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.start)
    }

    fn end(self) -> usize {
        self.start.saturating_add(self.bytes)
    }

    pub fn contains(self, other: Self) -> bool {
        self.gpu == other.gpu && self.start <= other.start && other.end() <= self.end()
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.gpu == other.gpu && self.start < other.end() && other.start < self.end()
    }
}
