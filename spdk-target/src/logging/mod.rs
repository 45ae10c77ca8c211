//! Where the lines of the log go, and which of them are left out.

mod output;
mod repeats;
mod syslog;

pub use output::{admits, dropped_lines, start, to_stderr, to_syslog};
