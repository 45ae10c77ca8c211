//! Kantele's own route on which a client learns which transports the target has: a signed GET of [`KEY`] in
//! [`BUCKET`] is answered with the headers below.

pub const BUCKET: &str = ".kantele";
pub const KEY: &str = "transports";

/// Lists what the target has beyond S3 and tokens.
pub const FEATURES: &str = "x-kantele-features";
/// The feature of serving batches.
pub const BATCHES: &str = "batches";
/// The feature of taking shared memory by the second version of that socket's protocol.
pub const FENCED_SHM: &str = "shm2";
/// Lists the dialects that the target serves, of `dc`, `rc` and `shim`.
pub const DIALECTS: &str = "x-kantele-rdma-dialects";
/// Lists the MTUs of the devices that serve `dc`, or of all devices if none does.
pub const MTUS: &str = "x-kantele-rdma-mtu";
/// In the answer to HeadBucket: `true` if the bucket is a cache.
pub const CACHE: &str = "x-kantele-cache";
/// Gives the path of the socket that takes shared memory, percent-encoded.
pub const SOCKET: &str = "x-kantele-shm-socket";
