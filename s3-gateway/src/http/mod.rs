//! HTTP/1.1 by hyper, on our executor.

mod connection;
mod listener;
mod response;
mod socket;
mod strangers;
mod stream;
mod tls;

pub use listener::Listener;
pub use response::{Response, ResponseBody};
pub use strangers::Strangers;
pub use stream::Connection;
pub use tls::TlsError;
