//! Committing a change for each entry of a list, with an outcome for each.

use kantele_runtime::Device;
use kantele_store::{Change, Store};

use super::pacing::pace;
use crate::protocol::error::Result;

/// Commits the well-formed entries as one list, and returns an outcome for each entry.
pub async fn commit_each<D: Device, E>(
    store: &Store<D>,
    entries: &[E],
    change_of: impl Fn(&E) -> Result<Change>,
) -> Vec<Result<()>> {
    let (changes, mut outcomes) = prepare(entries, change_of).await;
    let results = store.commit(changes).await;
    fill_in(&mut outcomes, results).await;
    outcomes
}

/// Returns the changes of the well-formed entries, and an outcome for each entry, which is `Ok` for those.
async fn prepare<E, C>(entries: &[E], change_of: impl Fn(&E) -> Result<C>) -> (Vec<C>, Vec<Result<()>>) {
    let mut outcomes = Vec::with_capacity(entries.len());
    let mut changes = Vec::with_capacity(entries.len());
    for (index, entry) in entries.iter().enumerate() {
        match change_of(entry) {
            Ok(change) => {
                changes.push(change);
                outcomes.push(Ok(()));
            }
            Err(error) => outcomes.push(Err(error)),
        }
        pace(index).await;
    }
    (changes, outcomes)
}

/// Gives the well-formed entries the results of their changes.
async fn fill_in(outcomes: &mut [Result<()>], results: Vec<Result<(), kantele_store::Error>>) {
    let undecided = outcomes.iter_mut().filter(|outcome| outcome.is_ok());
    for (index, (outcome, result)) in undecided.zip(results).enumerate() {
        if let Err(error) = result {
            *outcome = Err(error.into());
        }
        pace(index).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::operations::rules::pacing::{ENTRIES_PER_SLICE, run_observed};

    #[test]
    fn a_batch_goes_through_its_entries_in_slices_before_and_after_the_commit() {
        const KEYS_MAX: usize = 1000;
        let slices = KEYS_MAX / ENTRIES_PER_SLICE;
        let mut yields = 0;
        let (changes, mut outcomes) = run_observed(prepare(&[(); KEYS_MAX], |()| Ok(())), || yields += 1);
        assert_eq!(yields, slices);

        let results = changes.iter().map(|()| Err(kantele_store::Error::Full)).collect();
        run_observed(fill_in(&mut outcomes, results), || yields += 1);
        assert_eq!(yields, 2 * slices);
        assert!(outcomes.iter().all(Result::is_err));
    }
}
