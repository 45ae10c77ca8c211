//! Trying a change again that was made for a version which another request has replaced meanwhile.

use crate::protocol::error::{Code, Result};

/// How often a change is tried while other requests change the same object or bucket in between.
const ATTEMPTS_MAX: usize = 8;

/// Makes an attempt again for as long as it fails because another request has changed the same thing meanwhile.
pub async fn retry<T>(attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    for _ in 1..ATTEMPTS_MAX {
        match attempt().await {
            Err(error) if error.code == Code::OperationAborted => {}
            outcome => return outcome,
        }
    }
    attempt().await
}
