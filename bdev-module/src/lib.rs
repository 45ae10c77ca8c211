//! A Gusli server. A task for each connection handles the control messages. Rings are polled with plain callbacks, and
//! their I/O goes straight to and from the client's memory where the device allows.
//!
//! The parts, from the top. Each uses only those below it.
//!
//! | Part | Job |
//! |---|---|
//! | `server` | Creates and deletes exports, and deals connections out to the workers |
//! | `session` | Control messages: the hello, registrations and the close |
//! | `data_path` | Requests, from the submission ring to the device and back to the completion ring |
//! | `socket` | Listening, whole messages, and finding out who a client is |
//! | `shm` | Client memory: proving whose it is, mapping it, and surviving its loss |
//! | `export`, `counts`, `budget`, `peer` | What is served, how much has been, what a process may hold, and who a client is |
//!
//! To follow a read, start at `DataPath::poll` in `data_path/poll.rs`.

mod budget;
mod counts;
mod data_path;
mod export;
mod peer;
mod server;
mod session;
mod shm;
mod socket;

pub use export::{ExportConfig, ExportStatus};
pub use gusli_wire::install_sigbus_handler;
pub use server::{Error, Server};
pub use session::SessionStatus;
