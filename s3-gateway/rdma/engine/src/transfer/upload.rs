//! A PUT's transfer, by either transport.

use kantele_runtime::{Buffer, BufferPool};

use super::shm::ShmTransfer;
use super::verbs::VerbsTransfer;
use crate::error::Error;

enum Transport {
    Verbs(VerbsTransfer),
    Shm(ShmTransfer),
}

/// Fetches a client's window. Once it has finished or failed, it touches the client's memory no more.
pub struct WindowUpload {
    transport: Transport,
    buffers: BufferPool,
}

impl WindowUpload {
    pub(crate) fn by_verbs(transfer: VerbsTransfer, buffers: BufferPool) -> Self {
        let transport = Transport::Verbs(transfer);
        Self { transport, buffers }
    }

    pub(crate) fn by_shm(transfer: ShmTransfer, buffers: BufferPool) -> Self {
        let transport = Transport::Shm(transfer);
        Self { transport, buffers }
    }

    /// The next buffer of the window, and how many of its bytes are filled: all, except at the window's end.
    /// After an error, the upload is only good for dropping or finishing.
    pub async fn read(&mut self) -> Result<Option<(Buffer, usize)>, Error> {
        match &mut self.transport {
            Transport::Verbs(transfer) => transfer.fetch(&self.buffers).await,
            Transport::Shm(transfer) => transfer.fetch(&self.buffers).await,
        }
    }

    /// Ends the upload, whether or not all has been read. Call this before answering the client.
    pub async fn finish(self) {
        if let Transport::Verbs(transfer) = self.transport {
            transfer.finish().await;
        }
    }
}
