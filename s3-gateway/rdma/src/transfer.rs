//! Moving one request's payload between pool buffers and a client's window, by either transport.

use std::ops::Range;

use futures_util::Stream;
use kantele_runtime::Buffer;

use crate::{Error, shared, verbs_transfer};

/// Once it has finished or failed, it touches the client's memory no more.
pub enum Transfer {
    Verbs(verbs_transfer::Transfer),
    Shared(shared::Transfer),
}

impl Transfer {
    /// Fills the window from its start, and returns when the client has every byte.
    pub async fn write<E: From<Error>>(
        self,
        chunks: impl Stream<Item = Result<(Buffer, Range<usize>), E>>,
    ) -> Result<(), E> {
        match self {
            Self::Verbs(transfer) => transfer.write(chunks).await,
            Self::Shared(transfer) => transfer.write(chunks).await,
        }
    }

    /// The next buffer of the window, and how much of it is filled: all, except at the end.
    /// After an error, the transfer is only good for dropping.
    pub async fn read(&mut self) -> Result<Option<(Buffer, usize)>, Error> {
        match self {
            Self::Verbs(transfer) => transfer.read().await,
            Self::Shared(transfer) => transfer.read().await,
        }
    }

    /// Keeps the connection for the next request if nothing is in flight on it, and else waits for its destruction.
    pub async fn finish(self) {
        if let Self::Verbs(transfer) = self {
            transfer.finish().await;
        }
    }
}
