//! The names of the HTTP headers that carry tokens, and the answers to them.

/// Carries a token of cuObject, of the shim, or of shared memory.
pub const HEADER: &str = "x-amz-rdma-token";
/// Carries a token of hipobj-rc-v3, whose server dials the client.
pub const DIAL_HEADER: &str = "x-amz-rc-rdma-token";
/// Answers [`HEADER`] with a status. 501 declines the token.
pub const REPLY: &str = "x-amz-rdma-reply";
/// Answers [`DIAL_HEADER`] with a status and a count of bytes.
pub const DIAL_REPLY: &str = "x-amz-rc-rdma-reply";
/// Gives the count of bytes beside [`REPLY`].
pub const BYTES_MOVED: &str = "x-amz-rdma-bytes-transferred";
/// Says why a token was declined. This header is Kantele's own.
pub const DECLINE_REASON: &str = "x-kantele-rdma-declined";
