//! The names in the heads of a batch's request and response.
//!
//! What describes the manifest is in the query, since every signature covers that.

/// The parameter whose value is the batch's [`Kind`](crate::Kind).
pub const KIND: &str = "kantele-batch";
/// The parameter with the number of keys.
pub const KEYS: &str = "keys";
/// The parameter with the length of the manifest, which is the start of the request's body.
pub const MANIFEST_BYTES: &str = "manifest-bytes";
/// The parameter with the manifest's SHA-256, in hex.
pub const MANIFEST_SHA256: &str = "manifest-sha256";
/// The response's header with the length of the outcomes, which are the start of its body.
pub const OUTCOME_BYTES: &str = "x-kantele-outcome-bytes";
