//! The times of the ownership protocol.

use std::time::Duration;

/// The pause between two beats.
pub const BEAT: Duration = Duration::from_millis(if cfg!(test) { 50 } else { 500 });
pub const LEASE_MIN: Duration = BEAT.saturating_mul(4);
pub const LEASE_MAX: Duration = Duration::from_secs(60);
/// An owner counts as silent when its heartbeat has not changed for its lease and this much more.
pub const SILENCE_MARGIN: Duration = BEAT.saturating_mul(2);
/// A slow device gets a lease of this many times what a beat took.
const LEASE_IN_BEATS: u32 = 4;

// A healthy owner renews its lease well before that runs out.
const _: () = assert!(2 * BEAT.as_millis() <= LEASE_MIN.as_millis());
const _: () = assert!(LEASE_MIN.as_millis() <= LEASE_MAX.as_millis());
// A mark holds a lease as 32 bits of milliseconds.
const _: () = assert!(LEASE_MAX.as_millis() <= u32::MAX as u128);

/// The lease to announce after a beat that took so long.
pub fn lease_after(beat_took: Duration) -> Duration {
    (beat_took * LEASE_IN_BEATS).clamp(LEASE_MIN, LEASE_MAX)
}
