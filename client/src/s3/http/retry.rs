//! Trying a request again.

use std::time::Duration;

use crate::s3::control;
use crate::s3::error::Error;

/// The pauses before the second and the third attempt. There is no fourth.
const PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(400)];

/// Repeats an attempt for as long as its failures are transient, three times in all.
pub fn with_retries<T>(mut attempt: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
    for pause in PAUSES {
        match attempt() {
            Err(error) if error.is_transient() => control::sleep(pause)?,
            result => return result,
        }
    }
    // An attempt that has been cancelled fails as one that got no answer.
    attempt().map_err(|error| control::check().err().unwrap_or(error))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn attempts_with_status(status: u16) -> u32 {
        let mut attempts = 0;
        let result: Result<(), Error> = with_retries(|| {
            attempts += 1;
            Err(Error::Service {
                status,
                code: String::new(),
                message: String::new(),
            })
        });
        assert!(result.unwrap_err().has_status(status));
        attempts
    }

    #[test]
    fn only_a_transient_failure_is_tried_three_times() {
        assert_eq!(attempts_with_status(503), 3);
        assert_eq!(attempts_with_status(501), 1);
        assert_eq!(attempts_with_status(404), 1);
    }
}
