//! A Gusli server. Control messages are handled by a task per connection; rings are polled with plain callbacks, and
//! their I/O goes straight to and from the client's memory where the device allows.

mod admission;
mod budget;
mod buffers;
mod connection;
mod counts;
mod data_path;
mod export;
mod fault_guard;
mod listener;
mod mapping;
mod peer;
mod proof;
mod recall;
mod request;
mod rings;
mod server;
mod session;
mod transfer;

pub use export::{ExportConfig, ExportStatus};
pub use fault_guard::install_sigbus_handler;
pub use server::{Error, Server};
pub use session::SessionStatus;
