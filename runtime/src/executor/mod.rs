//! One executor for each thread. Its host calls [`Executor::turn`] again and again, and no turn takes long.
//!
//! From the ground up:
//! 1. `run_queue`, `inbox`, `timer_queue`, `epoll` and `pollers` each keep one kind of work.
//! 2. `local` holds one of each, and is found through the current thread.
//! 3. `task` and `remote` add work, and `turn` does it. Without work, a turn shows `courtesy`.
//!
//! The futures for timers and sockets are built on `local`, in the crate's `timer` and `readiness`.

mod courtesy;
pub(crate) mod epoll;
mod inbox;
pub(crate) mod local;
mod pollers;
mod remote;
mod run_queue;
mod task;
#[cfg(test)]
mod tests;
pub(crate) mod timer_queue;
mod turn;

pub use async_task::Task;
pub use epoll::Direction;
pub use local::{PollerGuard, busy_time, register_poller};
pub use pollers::Poller;
pub use remote::Remote;
pub use task::{spawn, spawn_ahead, yield_now};
pub use turn::Executor;
