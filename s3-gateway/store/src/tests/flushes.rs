//! Which flushes a group of commits waits for.

use futures_util::future::join_all;

use super::rig::{MIB, PLAIN, Rig, disk};
use crate::commit::GROUP_COMMITS_MAX;
use crate::simulator::data;
use crate::simulator::disk::Fault;
use crate::simulator::scheduler::block_on;
use crate::{Content, Error};

const GROUPS: usize = 3;

/// Enough content for several full groups.
fn contents(rig: &Rig) -> Vec<Content> {
    let write = |number: usize| block_on(data::write(&rig.local, number.to_string().as_bytes())).unwrap();
    (0..GROUPS * GROUP_COMMITS_MAX).map(write).collect()
}

fn commit_at_once(rig: &Rig, contents: Vec<Content>) -> Vec<Result<(), Error>> {
    let bucket = rig.bucket();
    let put = async |(number, content): (usize, Content)| {
        let key = number.to_string();
        rig.store.put_object(&bucket, &key, PLAIN, content, None).await
    };
    block_on(join_all(contents.into_iter().enumerate().map(put)))
}

#[test]
fn groups_that_follow_each_other_take_one_flush_each_and_outlast_a_power_cut() {
    let rig = Rig::new(&[disk("a", 4 * MIB), disk("b", 4 * MIB)]);
    let contents = contents(&rig);
    let flushes = |device: usize| rig.disks[device].state().flushes;
    let before = [flushes(0), flushes(1)];
    let outcomes = commit_at_once(&rig, contents);
    assert!(outcomes.iter().all(Result::is_ok));
    // Only the first group's data has a flush to itself, and the last group's log has no data to share one with.
    assert_eq!(flushes(0) - before[0], GROUPS as u64 + 1);
    assert_eq!(flushes(1) - before[1], GROUPS as u64);

    let rig = rig.cut_power();
    for number in 0..outcomes.len() {
        assert_eq!(rig.get(&number.to_string()).unwrap(), number.to_string().as_bytes());
    }
}

#[test]
fn no_change_is_stored_whose_data_shared_a_flush_that_failed() {
    let rig = Rig::new(&[disk("a", 4 * MIB), disk("b", 4 * MIB)]);
    let contents = contents(&rig);
    // The second flush of that device is the one beside the first group's log.
    rig.disks[1].state().arm(Fault::FailedFlush, 1);
    let outcomes = commit_at_once(&rig, contents);
    assert!(outcomes.iter().all(|outcome| matches!(outcome, Err(Error::Halted(_)))));

    let rig = rig.cut_power();
    assert!(rig.store.status().objects <= GROUP_COMMITS_MAX as u64);
}

#[test]
fn content_of_another_store_names_no_device_to_flush() {
    let other = Rig::new(&[disk("a", 4 * MIB), disk("b", 4 * MIB)]);
    let foreign = contents(&other);
    other.close();

    let rig = Rig::new(&[disk("c", 4 * MIB)]);
    let mut contents = contents(&rig);
    let own_count = contents.len();
    contents.extend(foreign);
    let outcomes = commit_at_once(&rig, contents);
    assert!(outcomes[..own_count].iter().all(Result::is_ok));
    assert!(
        outcomes[own_count..]
            .iter()
            .all(|outcome| *outcome == Err(Error::Closed))
    );
    rig.put("key", b"value").unwrap();
}
