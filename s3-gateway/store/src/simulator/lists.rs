//! Lists of changes. Each change must see those before it, and a crash may keep only the first ones.

use super::client::Client;
use super::data;
use super::oracle::{self, Entry, Map, Name, Possibility};
use super::requests::{describe, has_label};
use super::scheduler::{one_in, one_of};
use crate::{Bucket, Change, Error};

/// The version that a change requires its key to have.
#[derive(Clone, Copy)]
enum Wanted {
    Anything,
    /// The object with this label, or no object.
    Label(Option<u64>),
}

/// One change of a list, as the oracle sees it.
struct Step {
    key: char,
    /// What the key is to hold. `None` in a delete.
    entry: Option<Entry>,
    wanted: Wanted,
}

fn label_in(map: &Map, key: char) -> Option<u64> {
    map.get(&Name::Object(key)).map(|entry| entry.label)
}

impl Step {
    /// Makes the change in a map, or fails as the store must.
    fn apply(&self, map: &mut Map) -> Result<(), Error> {
        let current = label_in(map, self.key);
        if let Wanted::Label(wanted) = self.wanted
            && wanted != current
        {
            return Err(Error::ConditionFailed {
                object_exists: current.is_some(),
            });
        }
        oracle::set(map, Name::Object(self.key), self.entry.clone());
        Ok(())
    }
}

impl Client {
    /// Commits a short list of puts and deletes to a few keys, many of them on a condition.
    pub async fn commit_list(&self, bucket: &Bucket) -> Result<(), Error> {
        let steps = self.any_steps();
        let mut changes = Vec::new();
        for step in &steps {
            changes.push(self.change_for(bucket, step).await?);
        }
        let mut map = self.oracle.borrow().certain.clone();
        self.oracle.borrow_mut().possible = self.possible_after(&map, &steps, 0);

        let outcomes = self.store().commit(changes).await;
        assert_eq!(outcomes.len(), steps.len());
        self.surroundings.lists.update(|count| count + 1);
        for (index, (step, outcome)) in steps.iter().zip(outcomes).enumerate() {
            match outcome {
                // The changes before this one have been acknowledged. It and the rest may or may not be on the disk.
                Err(halt @ Error::Halted(_)) => {
                    let mut oracle = self.oracle.borrow_mut();
                    oracle.possible = self.possible_after(&map, &steps, index);
                    oracle.certain = map;
                    return Err(halt);
                }
                Err(shortage @ (Error::Full | Error::HostFull { .. })) if self.may_lack_room(step) => {
                    self.judge(&shortage);
                }
                outcome => assert_eq!(outcome, step.apply(&mut map)),
            }
        }
        self.oracle.borrow_mut().acknowledge(map);
        Ok(())
    }

    fn any_steps(&self) -> Vec<Step> {
        let before = self.oracle.borrow().certain.clone();
        let mut planned = before.clone();
        let mut steps = Vec::new();
        for _ in 0..fastrand::usize(2..=4) {
            let key = fastrand::char('a'..='c');
            let entry = if one_in(3) {
                None
            } else {
                Some(self.with_any_content(self.any_entry()))
            };
            // What the key had before the list is wrong once an earlier step has changed it.
            let wanted = one_of(&[
                Wanted::Anything,
                Wanted::Label(label_in(&planned, key)),
                Wanted::Label(label_in(&before, key)),
            ]);
            let step = Step { key, entry, wanted };
            // A step that is refused changes nothing.
            let _ = step.apply(&mut planned);
            steps.push(step);
        }
        steps
    }

    /// Writes the step's content, if it has any, and returns the step as a change.
    async fn change_for(&self, bucket: &Bucket, step: &Step) -> Result<Change, Error> {
        let key = step.key.to_string();
        let precondition = match step.wanted {
            Wanted::Anything => None,
            Wanted::Label(label) => Some(has_label(label)),
        };
        let Some(entry) = &step.entry else {
            return Ok(Change::delete_object(bucket, &key, precondition));
        };
        let content = data::write(&self.local, &entry.bytes()).await?;
        let attributes = entry.attributes();
        Change::put_object(bucket, &key, describe(entry, &attributes), content, precondition)
    }

    /// A full store refuses only puts, but a full host fails a whole group.
    fn may_lack_room(&self, step: &Step) -> bool {
        step.entry.is_some() || self.has_small_host()
    }

    /// All that a bucket may hold which held `start` when so many steps had been decided: any number of further steps
    /// have been made in their order, but for those that found no room.
    fn possible_after(&self, start: &Map, steps: &[Step], decided: usize) -> Vec<Possibility> {
        let mut possible = vec![Possibility {
            map: start.clone(),
            changes_decided: decided,
        }];
        let Some(step) = steps.get(decided) else {
            return possible;
        };
        if self.may_lack_room(step) {
            possible.extend(self.possible_after(start, steps, decided + 1));
        }
        let mut after = start.clone();
        // A step that is refused changes nothing.
        let _ = step.apply(&mut after);
        possible.extend(self.possible_after(&after, steps, decided + 1));
        possible
    }
}
