//! A GET's transfer, by either transport.

use std::rc::Rc;

use super::pace::{Pace, Pacer};
use super::shm::ShmTransfer;
use super::source::ChunkSource;
use super::verbs::VerbsTransfer;

enum Transport {
    Verbs(VerbsTransfer, Pace),
    Shm(ShmTransfer),
}

/// Fills a client's window. Once it has finished or failed, it touches the client's memory no more.
pub struct WindowDownload(Transport);

impl WindowDownload {
    pub(crate) fn by_verbs(mut transfer: VerbsTransfer, bytes: u64, pacer: &Rc<Pacer>) -> Self {
        let pace = pacer.begin(bytes, || transfer.link_bytes_per_second());
        Self(Transport::Verbs(transfer, pace))
    }

    pub(crate) fn by_shm(transfer: ShmTransfer) -> Self {
        Self(Transport::Shm(transfer))
    }

    /// Whether a NIC moves the bytes, so that the processor need not touch them.
    pub fn is_by_verbs(&self) -> bool {
        matches!(self.0, Transport::Verbs(..))
    }

    /// Fills the window from its start, and returns when the client has every byte.
    pub async fn send<S: ChunkSource>(self, source: &mut S) -> Result<(), S::Error> {
        match self.0 {
            Transport::Verbs(transfer, pace) => transfer.send(source, pace).await,
            Transport::Shm(transfer) => transfer.send(source).await,
        }
    }
}
