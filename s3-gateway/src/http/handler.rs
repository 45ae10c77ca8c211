//! What the HTTP layer needs from the program that answers its requests.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use kantele_runtime::{BufferPool, Remote};

use super::connection::Connection;
use super::response::Response;
use super::strangers::Strangers;
use crate::budget::Budget;

/// What all listeners and connections of one server share, on any thread.
pub trait Server: Send + Sync + 'static {
    type Handler: Handler;

    /// The threads that connections are dealt out to. There is at least one.
    fn workers(&self) -> &[Remote];

    fn budget(&self) -> &Arc<Budget>;

    fn strangers(&self) -> &Strangers;

    /// Makes the handler for a new connection, on its worker. Returns `None` if that worker has stopped serving.
    fn handler(self: Arc<Self>) -> Option<Self::Handler>;
}

/// A request is to get no answer: its connection is closed.
#[derive(Debug, thiserror::Error)]
#[error("the request gets no answer")]
pub struct HangUp;

/// Answers the requests of one connection, one at a time.
pub trait Handler {
    /// The pool whose buffers response bodies are in. When it is short, slow readers give their buffers up.
    fn pool(&self) -> &BufferPool;

    /// How long the connection may make no progress.
    fn idle_timeout(&self) -> Duration;

    /// Answers one request. The future is dropped if the client hangs up.
    async fn respond(&self, connection: &Rc<Connection>, request: http::Request<Incoming>) -> Result<Response, HangUp>;
}
