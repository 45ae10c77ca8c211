//! Asking a group of tasks, on any threads, to stop, and waiting until they have.

use std::pin::pin;

use futures_channel::{mpsc, oneshot};
use futures_util::future::{Either, Shared, select};
use futures_util::{FutureExt, StreamExt};

/// Dropping it asks the holders of its tokens to stop, without waiting for them.
pub struct Stop {
    request: oneshot::Sender<()>,
    holders: mpsc::UnboundedReceiver<()>,
    token: StopToken,
}

#[derive(Clone)]
pub struct StopToken {
    request: Shared<oneshot::Receiver<()>>,
    /// Nothing is sent: the channel ends when the last token goes.
    holder: mpsc::UnboundedSender<()>,
}

impl Default for Stop {
    fn default() -> Self {
        let (request, requested) = oneshot::channel();
        let (holder, holders) = mpsc::unbounded();
        Self {
            request,
            holders,
            token: StopToken {
                request: requested.shared(),
                holder,
            },
        }
    }
}

impl Stop {
    pub fn token(&self) -> StopToken {
        self.token.clone()
    }

    /// Returns when every token has been dropped.
    pub async fn stop(self) {
        let Self {
            request,
            mut holders,
            token: StopToken { holder, .. },
        } = self;
        drop((request, holder));
        holders.next().await;
    }
}

impl StopToken {
    pub async fn stopped(&self) {
        // The request is the sender's end.
        let _ = self.request.clone().await;
    }

    /// Runs the future, or drops it when told to stop.
    pub async fn or_stop<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        match select(self.request.clone(), pin!(future)).await {
            Either::Left(_) => None,
            Either::Right((result, _)) => Some(result),
        }
    }
}
