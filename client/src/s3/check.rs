//! Telling whether the bytes of a download by RDMA have arrived.

use kantele_rdma::receipt::Scope;

/// How much of a download by RDMA is compared with the digest that a Kantele target makes of what it sent.
///
/// Bytes that differ count as a declined transfer: they are fetched again by HTTP, or the call fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DownloadCheck {
    /// `All` for host memory, and `Ends` for GPU memory that the NIC writes to.
    Auto,
    /// Every byte. GPU memory is copied to the host for that.
    All,
    /// The first and the last 8 KiB of each part, which shows a link that delivers nothing.
    Ends,
    Off,
}

impl DownloadCheck {
    pub(super) fn scope(self, is_on_gpu: bool) -> Option<Scope> {
        match self {
            Self::Auto if is_on_gpu => Some(Scope::Ends),
            Self::Auto | Self::All => Some(Scope::All),
            Self::Ends => Some(Scope::Ends),
            Self::Off => None,
        }
    }
}
