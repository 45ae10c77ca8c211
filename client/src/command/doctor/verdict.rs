//! The word that begins each line of `doctor`.

use std::fmt::Display;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Ok,
    /// Something optional is not there.
    Absent,
    /// Something is there, and may get in the way.
    Warning,
    /// A round trip that should work does not. The command will exit with 1.
    Failed,
}

impl Verdict {
    /// Prints a finding with this verdict.
    pub fn say(self, finding: impl Display) {
        let word = match self {
            Self::Ok => "ok",
            Self::Absent => "absent",
            Self::Warning => "warning",
            Self::Failed => "FAILED",
        };
        println!("{word:<7} {finding}");
    }
}
