//! The control messages of each connection, which one task handles.
//!
//! The stock client aborts on a refusal, and takes a closed connection badly at any time but the hello. So a hello is
//! refused by closing; a buffer is refused by failing its I/O; and a session is ended only when it cannot go on.
//!
//! `greeting` identifies a client, and checks its hello. `lifetime` then sets a session up, lets `conversation` answer
//! its messages, and drains it. Meanwhile the reactor polls its data path, through `polled`.

mod admission;
mod conversation;
mod directory;
mod ended;
mod greeting;
mod lifetime;
mod polled;
mod services;

pub use directory::{Offer, SessionStatus};
pub use greeting::serve;
pub use services::Services;
