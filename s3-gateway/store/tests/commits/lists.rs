//! Lists of changes, preconditions, and how callers share the committer.

use std::cell::Cell;
use std::rc::Rc;

use kantele_runtime::{spawn, yield_now};
use kantele_store::Precondition::{self, All, Any, AttributesStartWith, Bytes, Exists, ModifiedMs};
use kantele_store::{Change, Description, Error};

use crate::rig::{PLAIN, Rig};

/// A change that stores an empty object if the precondition holds.
fn put_if(rig: &Rig, key: &str, precondition: Precondition) -> Change {
    let content = rig.contents(1, 0).remove(0);
    Change::put_object(&rig.bucket(), key, PLAIN, content, Some(precondition)).unwrap()
}

#[test]
fn each_change_of_a_list_sees_those_before_it_and_has_its_own_outcome() {
    let rig = Rig::new(32);
    let mut changes = Vec::new();
    let mut expected = Vec::new();
    // The list takes several groups.
    for _ in 0..50 {
        changes.push(put_if(&rig, "key", Exists));
        expected.push(Err(Error::ConditionFailed { object_exists: false }));
        changes.push(put_if(&rig, "key", !Exists));
        expected.push(Ok(()));
        changes.push(put_if(&rig, "key", !Exists));
        expected.push(Err(Error::ConditionFailed { object_exists: true }));
        changes.push(Change::delete_bucket(&rig.bucket()));
        expected.push(Err(Error::BucketNotEmpty));
        changes.push(Change::delete_object(&rig.bucket(), "key", Some(Exists)));
        expected.push(Ok(()));
    }
    assert_eq!(rig.commit(changes), expected);
    assert_eq!(rig.commit(Vec::new()), []);
    assert!(rig.reopen().object("key").is_none());
}

#[test]
fn a_list_keeps_its_order_through_a_full_store() {
    let rig = Rig::new(16);
    let attributes = vec![1; 400_000];
    let mut changes: Vec<_> = (0..20)
        .map(|number| rig.put(&number.to_string(), &attributes))
        .collect();
    changes.push(Change::delete_object(&rig.bucket(), "0", Some(Exists)));
    changes.push(Change::delete_object(&rig.bucket(), "1", Some(Exists)));
    changes.push(put_if(&rig, "0", !Exists));
    let outcomes = rig.commit(changes);

    let stored = outcomes.iter().take_while(|outcome| outcome.is_ok()).count();
    assert!((2..20).contains(&stored), "{outcomes:?}");
    assert!(outcomes[stored..20].iter().all(|outcome| *outcome == Err(Error::Full)));
    assert_eq!(outcomes[20..], [Ok(()), Ok(()), Ok(())]);
    assert_eq!(rig.reopen().store.status().objects, stored as u64 - 1);
}

#[test]
fn every_change_of_a_list_fails_in_a_closed_store() {
    let rig = Rig::new(16);
    let changes = (0..100).map(|number| rig.put(&number.to_string(), b"")).collect();
    rig.store.close();
    assert_eq!(rig.commit(changes), vec![Err(Error::Closed); 100]);
}

#[test]
fn a_long_list_takes_turns_with_other_callers() {
    let rig = Rig::new(32);
    let changes = (0..5000).map(|number| rig.put(&number.to_string(), b"")).collect();
    let single = rig.put("single", b"");
    let list = rig.start(async |store| store.commit(changes).await);
    rig.commit_one(single).unwrap();
    assert!(rig.store.status().objects < 200);
    assert_eq!(rig.finish(list), vec![Ok(()); 5000]);
}

#[test]
fn many_lists_together_keep_another_caller_waiting_for_few_groups() {
    let rig = Rig::new(64);
    let list = |list| {
        (0..64)
            .map(|number| rig.put(&format!("{list} {number}"), b""))
            .collect()
    };
    let lists: Vec<Vec<Change>> = (0..256).map(list).collect();
    let single = rig.put("single", b"");
    let start = |changes| rig.start(async |store| store.commit(changes).await);
    let lists: Vec<_> = lists.into_iter().map(start).collect();
    rig.commit_one(single).unwrap();
    let stored = rig.store.status().objects;
    assert!(stored < 4000, "it waited for {stored} changes");
    for list in lists {
        assert_eq!(rig.finish(list), vec![Ok(()); 64]);
    }
}

/// Does some work beside many tasks that are always ready, and returns how often each of them ran meanwhile.
fn rounds_of_busy_tasks(work: impl FnOnce()) -> usize {
    const BUSY_TASKS: usize = 20_000;
    let polls = Rc::new(Cell::new(0));
    let keep_busy = |polls: Rc<Cell<usize>>| async move {
        loop {
            polls.update(|count| count + 1);
            yield_now().await;
        }
    };
    let _busy: Vec<_> = (0..BUSY_TASKS).map(|_| spawn(keep_busy(polls.clone()))).collect();
    work();
    polls.get() / BUSY_TASKS
}

#[test]
fn the_committer_does_not_queue_behind_other_tasks() {
    let rig = Rig::new(32);
    let upload = rig.upload("key", 5000, 0);
    let abort = rig.start(async move |store| store.abort_upload(&upload).await);
    let rounds = rounds_of_busy_tasks(|| rig.finish(abort).unwrap());
    // The abort takes some 40 slices. As an ordinary task, the committer would wait a round of all tasks for each.
    assert!(rounds < 40, "it took {rounds} rounds");
}

#[test]
fn a_checkpoint_does_not_queue_behind_other_tasks() {
    let rig = Rig::new(32);
    rig.upload("key", 10_000, 0);
    rig.checkpoint();
    let rounds = rounds_of_busy_tasks(|| rig.checkpoint());
    // The checkpoint takes some 160 slices.
    assert!(rounds < 80, "it took {rounds} rounds");
}

#[test]
fn preconditions_say_what_their_names_do() {
    let rig = Rig::new(16);
    let description = Description {
        time_ms: 1500,
        attributes: b"tag and more",
    };
    let content = rig.contents(1, 7).remove(0);
    rig.commit_one(Change::put_object(&rig.bucket(), "key", description, content, None).unwrap())
        .unwrap();
    let object = rig.object("key").unwrap();

    // Each is given with whether it holds for that object, and for none.
    let cases = [
        (Exists, true, false),
        (Bytes(7), true, false),
        (Bytes(0), false, false),
        (ModifiedMs(1000..=1500), true, false),
        (ModifiedMs(0..=1499), false, false),
        (AttributesStartWith(b"tag".into()), true, false),
        (AttributesStartWith(b"more".into()), false, false),
        (!Bytes(7), false, true),
        (All(vec![]), true, true),
        (All(vec![Exists, Bytes(0)]), false, false),
        (Any(vec![]), false, false),
        (Any(vec![!Exists, Bytes(7)]), true, true),
    ];
    for (precondition, with_object, without) in cases {
        assert_eq!(precondition.holds(Some(&object)), with_object, "{precondition:?}");
        assert_eq!(precondition.holds(None), without, "{precondition:?}");
    }
}
