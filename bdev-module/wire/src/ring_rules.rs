//! What holds for both kinds of ring.

/// The entries of one ring.
pub const SLOTS: u16 = 512;
/// The requests that a session may have in flight. A stock ring leaves one slot free, to tell full from empty.
pub const IN_FLIGHT_MAX: u16 = SLOTS - 1;

/// The other side has left a ring in a state that its rules do not allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the ring is corrupt: {0}")]
pub struct Corrupt(pub(crate) &'static str);
