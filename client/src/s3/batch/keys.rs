//! The calls that move no values: lookups and deletes.

use kantele_batch::{Done, Entry, Kind};

use super::request::{BatchRequest, Item};
use super::rounds::{BatchCall, Plan, Results, Way, alone};
use crate::s3::error::Error;

fn entry_of(key: &str) -> Entry<'_> {
    Entry {
        key: key.as_bytes(),
        ..Entry::default()
    }
}

/// Returns for each key its object's size, or `None` if it is missing. `plain` does that for one key.
fn run(
    call: &BatchCall<'_>,
    kind: Kind,
    keys: &[&str],
    plain: impl Fn(&str) -> Result<Option<u64>, Error> + Sync,
) -> Results<Option<u64>> {
    let mut plan = Plan::new(call, keys.len())?;
    for key in keys {
        plan.add(&entry_of(key), std::iter::empty())?;
    }
    plan.finish().run(call, keys.to_vec(), |way, keys| {
        if way == Way::Plain {
            return alone(plain(keys[0]));
        }
        let items = keys.iter().map(|key| Item::new(entry_of(key), std::iter::empty()));
        let items = items.collect();
        let outcomes = BatchRequest { call, kind, items }.call_with_bodies()?;
        let size_of = |outcome: Result<Option<Done<'_>>, Error>| Ok(outcome?.map(|done| done.object_bytes));
        Ok(outcomes.decode()?.into_iter().map(size_of).collect())
    })
}

pub fn lookup_many(call: &BatchCall<'_>, keys: &[&str]) -> Results<Option<u64>> {
    run(call, Kind::Lookup, keys, |key| match call.object(key)?.head() {
        Ok(report) => Ok(Some(report.object_bytes)),
        Err(error) if error.is_missing_key() => Ok(None),
        Err(error) => Err(error),
    })
}

pub fn delete_many(call: &BatchCall<'_>, keys: &[&str]) -> Results<()> {
    let results = run(call, Kind::Delete, keys, |key| {
        call.object(key)?.delete().map(|()| None)
    })?;
    Ok(results.into_iter().map(|result| result.map(drop)).collect())
}
