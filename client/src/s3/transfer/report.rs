//! What a call tells its caller.

/// The outcome of a call about one object.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The number of bytes that the call has moved.
    pub bytes: u64,
    /// The size of the whole object.
    pub object_bytes: u64,
    /// The object's ETag, in its quotes.
    pub etag: String,
    /// Why some of the payload went by HTTP, though another transport was chosen.
    pub fallback: Option<String>,
    /// Of a download: the bytes that went by RDMA, and for whose arrival there is only the server's word.
    /// See [`DownloadCheck`](crate::s3::DownloadCheck).
    pub unchecked_bytes: u64,
}

impl Report {
    /// Adds the report of a later part of the same download. The first reason for a fallback is kept.
    pub(super) fn add_part(&mut self, part: Self) {
        self.bytes += part.bytes;
        self.unchecked_bytes += part.unchecked_bytes;
        if self.fallback.is_none() {
            self.fallback = part.fallback;
        }
    }
}
