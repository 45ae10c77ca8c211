//! The requests that a client sends, each with what the oracle expects of it.

use std::ops::RangeFrom;

use futures_util::future::{join, join_all};

use super::client::Client;
use super::data;
use super::oracle::{self, Entry, Map, Name};
use super::scheduler::{one_in, one_of};
use crate::commit::GROUP_COMMITS_MAX;
use crate::{Bucket, Change, Description, Error, Precondition, Upload};

/// Bursts have keys of their own, above those of all other requests.
const BURST_KEYS: RangeFrom<char> = '\u{100}'..;

/// A precondition, and the refusal that it must lead to.
#[derive(Default)]
pub struct Gate {
    pub precondition: Option<Precondition>,
    pub refusal: Option<Error>,
}

/// The precondition that the key has the version with this label, or no object.
pub fn has_label(label: Option<u64>) -> Precondition {
    match label {
        Some(label) => Precondition::ModifiedMs(label..=label),
        None => !Precondition::Exists,
    }
}

pub fn describe<'a>(entry: &Entry, attributes: &'a [u8]) -> Description<'a> {
    Description {
        time_ms: entry.label,
        attributes,
    }
}

fn insertion(name: Name, entry: &Entry) -> impl FnOnce(&mut Map) {
    move |map| oracle::set(map, name, Some(entry.clone()))
}

fn end_upload(map: &mut Map, key: char) {
    map.retain(|name, _| match *name {
        Name::Upload(own) | Name::Part(own, _) => own != key,
        Name::Bucket | Name::Object(_) => true,
    });
}

impl Client {
    /// Sends one random request. An error that is returned has yet to be judged.
    pub async fn any_request(&self) -> Result<(), Error> {
        // A snapshot pins all that it holds, so none is kept across an await.
        let bucket = self.store().snapshot().bucket(&self.bucket);
        let Some(bucket) = bucket else {
            return self.create_bucket().await;
        };
        if !self.burst_leftovers().is_empty() {
            return self.delete_burst(&bucket).await;
        }
        let key = fastrand::char('a'..='f');
        match fastrand::u8(..49) {
            0..10 => self.put_object(&bucket, key).await,
            10..16 => self.delete_object(&bucket, key).await,
            16..18 if self.label(key).is_some() => self.describe_object(&bucket, key).await,
            18 => self.delete_bucket(&bucket).await,
            19 => self.store().checkpoint().await,
            20..22 => self.race(&bucket, key).await,
            22..27 => self.unmap().await,
            27 if one_in(2) => self.burst_of_many(&bucket).await,
            28 => self.burst_of_large(&bucket).await,
            29..32 => self.commit_list(&bucket).await,
            32..37 if self.label(key).is_some() => self.rename_or_copy(&bucket, key).await,
            37..39 if self.label(key).is_some() => self.expire(&bucket, key).await,
            _ => self.start_or_continue_upload(&bucket).await,
        }
    }

    /// The label of the object that the key has.
    fn label(&self, key: char) -> Option<u64> {
        let oracle = self.oracle.borrow();
        oracle.certain.get(&Name::Object(key)).map(|entry| entry.label)
    }

    /// Mostly no condition; else one that holds, or one that does not.
    pub fn any_gate(&self, key: char) -> Gate {
        if !one_in(3) {
            return Gate::default();
        }
        let current = self.label(key);
        let wanted = one_of(&[None, current, current, Some(u64::MAX)]);
        let refusal = if wanted == current {
            None
        } else {
            Some(Error::ConditionFailed {
                object_exists: current.is_some(),
            })
        };
        Gate {
            precondition: Some(has_label(wanted)),
            refusal,
        }
    }

    async fn create_bucket(&self) -> Result<(), Error> {
        let entry = self.any_entry();
        let attributes = entry.attributes();
        let request = self.store().create_bucket(&self.bucket, describe(&entry, &attributes));
        self.expect(request, None, insertion(Name::Bucket, &entry)).await
    }

    async fn delete_bucket(&self, bucket: &Bucket) -> Result<(), Error> {
        let is_object = |name: &Name| matches!(name, Name::Object(_));
        let has_objects = self.oracle.borrow().certain.keys().any(is_object);
        let refusal = has_objects.then_some(Error::BucketNotEmpty);
        let request = self.store().delete_bucket(bucket);
        self.expect_removal(request, refusal, Map::clear).await
    }

    async fn put_object(&self, bucket: &Bucket, key: char) -> Result<(), Error> {
        let gate = self.any_gate(key);
        let entry = self.with_any_content(self.any_entry());
        let content = data::write(&self.local, &entry.bytes()).await?;

        let text = key.to_string();
        let attributes = entry.attributes();
        let description = describe(&entry, &attributes);
        let request = self
            .store()
            .put_object(bucket, &text, description, content, gate.precondition);
        self.expect(request, gate.refusal, insertion(Name::Object(key), &entry))
            .await
    }

    async fn delete_object(&self, bucket: &Bucket, key: char) -> Result<(), Error> {
        let gate = self.any_gate(key);
        let text = key.to_string();
        let request = self.store().delete_object(bucket, &text, gate.precondition);
        let removal = |map: &mut Map| oracle::set(map, Name::Object(key), None);
        self.expect_removal(request, gate.refusal, removal).await
    }

    pub async fn describe_object(&self, bucket: &Bucket, key: char) -> Result<(), Error> {
        let name = Name::Object(key);
        let object = self.store().snapshot().object(bucket, &key.to_string()).unwrap();
        let mut entry = self.any_entry();
        entry.pieces = self.oracle.borrow().certain[&name].pieces.clone();

        let attributes = entry.attributes();
        let request = self.store().describe_object(&object, describe(&entry, &attributes));
        self.expect(request, None, insertion(name, &entry)).await
    }

    /// Unmaps free space. The oracle notices if that hits anything that a reader or a later mount needs.
    async fn unmap(&self) -> Result<(), Error> {
        self.local.begin_unmap_round();
        while self.local.unmap_batch().await? {}
        Ok(())
    }

    async fn start_or_continue_upload(&self, bucket: &Bucket) -> Result<(), Error> {
        let key = fastrand::char('a'..='b');
        let is_wanted = |upload: &Upload| upload.key().starts_with(key);
        let upload = self.store().snapshot().uploads(bucket, b"").find(is_wanted);
        let Some(upload) = upload else {
            return self.create_upload(bucket, key).await;
        };
        match fastrand::u8(..8) {
            0 => self.abort_upload(&upload, key).await,
            1..3 => self.complete_upload(&upload, key).await,
            _ => self.put_part(&upload, key).await,
        }
    }

    async fn create_upload(&self, bucket: &Bucket, key: char) -> Result<(), Error> {
        let entry = self.any_entry();
        let text = key.to_string();
        let attributes = entry.attributes();
        let request = self.store().create_upload(bucket, &text, describe(&entry, &attributes));
        self.expect(request, None, insertion(Name::Upload(key), &entry)).await
    }

    async fn abort_upload(&self, upload: &Upload, key: char) -> Result<(), Error> {
        let request = self.store().abort_upload(upload);
        self.expect_removal(request, None, |map| end_upload(map, key)).await
    }

    async fn put_part(&self, upload: &Upload, key: char) -> Result<(), Error> {
        let number = fastrand::u16(1..5);
        let entry = self.with_any_content(self.any_entry());
        let content = data::write(&self.local, &entry.bytes()).await?;

        let attributes = entry.attributes();
        let request = self
            .store()
            .put_part(upload, number, describe(&entry, &attributes), content);
        self.expect(request, None, insertion(Name::Part(key, number), &entry))
            .await
    }

    /// Completes an upload with most of its parts.
    async fn complete_upload(&self, upload: &Upload, key: char) -> Result<(), Error> {
        let gate = self.any_gate(key);
        let parts: Vec<_> = self
            .store()
            .snapshot()
            .parts(upload, 0)
            .filter(|_| !one_in(4))
            .collect();
        let mut entry = self.any_entry();
        for part in &parts {
            let name = Name::Part(key, part.number());
            entry
                .pieces
                .extend_from_slice(&self.oracle.borrow().certain[&name].pieces);
        }

        let attributes = entry.attributes();
        let description = describe(&entry, &attributes);
        let request = self
            .store()
            .complete_upload(upload, &parts, description, gate.precondition);
        let completion = |map: &mut Map| {
            map.insert(Name::Object(key), entry.clone());
            end_upload(map, key);
        };
        self.expect(request, gate.refusal, completion).await
    }

    /// Writes an entry's content and commits it, without telling the oracle.
    async fn upload(
        &self,
        bucket: &Bucket,
        key: char,
        entry: &Entry,
        precondition: Option<Precondition>,
    ) -> Result<(), Error> {
        let content = data::write(&self.local, &entry.bytes()).await?;
        let text = key.to_string();
        let attributes = entry.attributes();
        let description = describe(entry, &attributes);
        self.store()
            .put_object(bucket, &text, description, content, precondition)
            .await
    }

    /// Sends two writes on the same condition. Only one may win, even if both are in one group.
    async fn race(&self, bucket: &Bucket, key: char) -> Result<(), Error> {
        let label = self.label(key);
        let entries = [(); 2].map(|()| self.with_any_content(self.any_entry()));
        let maps = entries.each_ref().map(|entry| {
            let mut map = self.oracle.borrow().certain.clone();
            map.insert(Name::Object(key), entry.clone());
            map
        });
        self.oracle.borrow_mut().allow(maps.clone());

        let first = self.upload(bucket, key, &entries[0], Some(has_label(label)));
        let second = self.upload(bucket, key, &entries[1], Some(has_label(label)));
        let (winner, loss) = match join(first, second).await {
            (Ok(()), Ok(())) => panic!("both writes met the condition"),
            (Ok(()), Err(loss)) => (0, loss),
            (Err(loss), Ok(())) => (1, loss),
            (Err(one), Err(other)) => return self.judge_all([Err(one), Err(other)]),
        };
        self.oracle.borrow_mut().acknowledge(maps[winner].clone());
        if loss == (Error::ConditionFailed { object_exists: true }) {
            return Ok(());
        }
        Err(loss)
    }

    /// Judges the errors of requests that were on their way together. Returns a halt, if one of them met that.
    fn judge_all(&self, outcomes: impl IntoIterator<Item = Result<(), Error>>) -> Result<(), Error> {
        let mut verdict = Ok(());
        for error in outcomes.into_iter().filter_map(Result::err) {
            self.judge(&error);
            if matches!(error, Error::Halted(_)) {
                verdict = Err(error);
            }
        }
        verdict
    }

    /// Sends more tiny writes at once than a group takes.
    async fn burst_of_many(&self, bucket: &Bucket) -> Result<(), Error> {
        let count = GROUP_COMMITS_MAX + fastrand::usize(..8);
        self.put_burst(bucket, count, 0).await
    }

    /// Sends a few writes at once whose records together are more than a group takes.
    async fn burst_of_large(&self, bucket: &Bucket) -> Result<(), Error> {
        let attribute_bytes_max = self.surroundings.attribute_bytes_max;
        let attribute_bytes = fastrand::usize(attribute_bytes_max / 2..=attribute_bytes_max);
        self.put_burst(bucket, fastrand::usize(3..6), attribute_bytes).await
    }

    async fn put_burst(&self, bucket: &Bucket, count: usize, attribute_bytes: usize) -> Result<(), Error> {
        let puts = BURST_KEYS.take(count).map(async |key| {
            let entry = self.new_entry(attribute_bytes);
            let request = self.upload(bucket, key, &entry, None);
            self.expect_in_burst(key, Some(entry.clone()), request).await
        });
        let outcomes = join_all(puts).await;
        self.judge_all(outcomes)
    }

    /// The keys that an earlier burst has put.
    fn burst_leftovers(&self) -> Vec<char> {
        let burst_key = |name: &Name| match *name {
            Name::Object(key) if BURST_KEYS.contains(&key) => Some(key),
            _ => None,
        };
        self.oracle.borrow().certain.keys().filter_map(burst_key).collect()
    }

    /// Deletes at once all that an earlier burst has put: in one list, or with a request for each key.
    async fn delete_burst(&self, bucket: &Bucket) -> Result<(), Error> {
        let keys = self.burst_leftovers();
        let delete = |key: &char| Change::delete_object(bucket, &key.to_string(), None);
        let changes: Vec<Change> = keys.iter().map(delete).collect();
        let outcomes = if one_in(2) {
            for &key in &keys {
                self.begin_in_burst(key, None);
            }
            let outcomes = self.store().commit(changes).await;
            assert_eq!(outcomes.len(), keys.len());
            for (&key, outcome) in keys.iter().zip(&outcomes) {
                self.end_in_burst(key, outcome);
            }
            outcomes
        } else {
            let deletes = keys.iter().zip(changes).map(|(&key, change)| {
                let request = self.store().commit_one(change);
                self.expect_in_burst(key, None, request)
            });
            join_all(deletes).await
        };
        assert!(!outcomes.contains(&Err(Error::Full)), "a full store refused a removal");
        self.judge_all(outcomes)
    }

    /// Sends one request of a burst, which must leave the key with `entry`, or with nothing.
    async fn expect_in_burst(
        &self,
        key: char,
        entry: Option<Entry>,
        request: impl Future<Output = Result<(), Error>>,
    ) -> Result<(), Error> {
        self.begin_in_burst(key, entry);
        let outcome = request.await;
        self.end_in_burst(key, &outcome);
        outcome
    }

    /// Tells the oracle that the key may come to hold `entry`, or nothing.
    fn begin_in_burst(&self, key: char, entry: Option<Entry>) {
        self.oracle.borrow_mut().undecided.insert(Name::Object(key), entry);
    }

    /// Tells the oracle how the key's request was answered. After a halt, the key stays undecided.
    fn end_in_burst(&self, key: char, outcome: &Result<(), Error>) {
        if matches!(outcome, Err(Error::Halted(_))) {
            return;
        }
        let name = Name::Object(key);
        let mut oracle = self.oracle.borrow_mut();
        let entry = oracle.undecided.remove(&name).expect("the request has begun");
        if outcome.is_ok() {
            oracle::set(&mut oracle.certain, name, entry);
        }
    }
}
