//! Asking a group of tasks, on any threads, to stop, and waiting until they have.
//!
//! Nothing is ever sent on the two channels: each says what it has to say by closing.

use std::pin::pin;

use futures_channel::{mpsc, oneshot};
use futures_util::future::{Either, Shared, select};
use futures_util::{FutureExt, StreamExt};

/// The right to stop a group of tasks. Dropping it asks them to stop, without waiting for them.
pub struct Stop {
    /// Dropping this sender is the request to stop.
    request: oneshot::Sender<()>,
    /// This channel ends when the last token has been dropped.
    holders: mpsc::UnboundedReceiver<()>,
    token: StopToken,
}

/// A task's membership of the group. [`Stop::stop`] waits for as long as any token lives.
#[derive(Clone)]
pub struct StopToken {
    request: Shared<oneshot::Receiver<()>>,
    _holder: mpsc::UnboundedSender<()>,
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
                _holder: holder,
            },
        }
    }
}

impl Stop {
    pub fn token(&self) -> StopToken {
        self.token.clone()
    }

    /// Asks the tasks to stop, and returns when every token has been dropped.
    pub async fn stop(mut self) {
        drop(self.token);
        drop(self.request);
        self.holders.next().await;
    }
}

impl StopToken {
    /// Returns when the group has been asked to stop.
    pub async fn stopped(&self) {
        let _closed = self.request.clone().await;
    }

    /// Runs a future to its end, or drops it and gives `None` when the group is asked to stop.
    pub async fn or_stop<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        match select(self.request.clone(), pin!(future)).await {
            Either::Left(_) => None,
            Either::Right((result, _)) => Some(result),
        }
    }
}
