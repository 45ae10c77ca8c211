//! Running the parts of one call side by side.
//!
//! Invariants:
//! - At most `in_flight` parts run at once, each on a thread of its own. The caller's thread is one of them.
//! - Parts begin in their order, and none begins after a part has failed.
//! - Every part has ended when the call returns.

use std::sync::Mutex;

use crate::s3::error::Error;
use crate::s3::threads::Helpers;

/// Runs `work` on each part. Returns the results in the parts' order, or the error of the first part that has one.
pub fn run_parts<P, T: Send>(
    helpers: &Helpers,
    parts: impl ExactSizeIterator<Item = P> + Send,
    in_flight: usize,
    work: impl Fn(P) -> Result<T, Error> + Sync,
) -> Result<Vec<T>, Error> {
    assert!(in_flight > 0);
    let part_count = parts.len();
    // The parts that have not begun. A failure makes this `None`.
    let waiting = Mutex::new(Some(parts.enumerate()));
    let finished = Mutex::new(Vec::new());

    let next_part = || waiting.lock().unwrap().as_mut()?.next();
    let work_through_parts = || {
        while let Some((index, part)) = next_part() {
            let result = work(part);
            if result.is_err() {
                *waiting.lock().unwrap() = None;
            }
            finished.lock().unwrap().push((index, result));
        }
    };
    helpers.run_with(part_count.min(in_flight).saturating_sub(1), &work_through_parts);

    let mut finished = finished.into_inner().unwrap();
    finished.sort_by_key(|(index, _)| *index);
    let mut results = Vec::with_capacity(finished.len());
    for (_, result) in finished {
        results.push(result?);
    }
    assert_eq!(results.len(), part_count);
    Ok(results)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn as_many_parts_run_at_once_as_are_allowed_and_no_more() {
        const IN_FLIGHT: usize = 4;
        let all_have_begun = Barrier::new(IN_FLIGHT);
        let threads = Mutex::new(HashSet::new());
        let results = run_parts(&Helpers::default(), 0..10 * IN_FLIGHT, IN_FLIGHT, |part| {
            threads.lock().unwrap().insert(std::thread::current().id());
            all_have_begun.wait();
            Ok(part)
        });
        assert_eq!(results.unwrap(), Vec::from_iter(0..10 * IN_FLIGHT));
        assert_eq!(threads.into_inner().unwrap().len(), IN_FLIGHT);
    }

    #[test]
    fn no_part_begins_after_a_failure() {
        let begun = Mutex::new(Vec::new());
        let result = run_parts(&Helpers::default(), 0..10, 1, |part| {
            begun.lock().unwrap().push(part);
            if part == 2 { Err(Error::BadRange) } else { Ok(()) }
        });
        assert!(matches!(result, Err(Error::BadRange)));
        assert_eq!(begun.into_inner().unwrap(), [0, 1, 2]);
    }
}
