//! Random requests to one bucket, each checked against the oracle. Some are dropped half-way.

use std::cell::RefCell;
use std::rc::Rc;
use std::task::Poll;

use futures_util::future::join;
use kantele_runtime::to_usize;

use super::data;
use super::disk::{Disk, total};
use super::oracle::{self, Entry, Map, Name, Oracle};
use super::scheduler::{one_in, tick};
use crate::{Bucket, Condition, Content, Description, Error, LocalStore, Object, Store, Upload};

pub struct Client {
    pub local: LocalStore<Disk>,
    pub disks: Vec<Disk>,
    pub bucket: String,
    pub oracle: Rc<RefCell<Oracle>>,
    pub object_bytes_max: usize,
    pub attribute_bytes_max: usize,
}

/// Drops the future after a few polls, now and then.
async fn impatiently<T>(future: impl Future<Output = T>) -> Option<T> {
    let (mut future, mut polls_left) = (Box::pin(future), if one_in(6) { fastrand::u32(1..5) } else { u32::MAX });
    std::future::poll_fn(|context| {
        polls_left -= 1;
        match future.as_mut().poll(context) {
            Poll::Pending if polls_left == 0 => Poll::Ready(None),
            poll => poll.map(Some),
        }
    })
    .await
}

fn has_label(label: Option<u64>) -> Condition {
    Some(Box::new(move |object| object.map(Object::modified_ms) == label))
}

fn end_upload(map: &mut Map, key: char) {
    map.retain(|name, _| !matches!(*name, Name::Upload(own) | Name::Part(own, _) if own == key));
}

impl Client {
    /// Ends early once the store has halted.
    pub async fn run(self, requests: u32) {
        let mut held = None;
        for _ in 0..requests {
            if one_in(4) {
                // The version that was picked last time may have been overwritten or deleted since.
                if let Some((content, entry)) = std::mem::replace(&mut held, self.any_content()) {
                    impatiently(self.check_range(&content, &entry)).await;
                }
            }
            let outcome = match impatiently(self.request()).await {
                Some(outcome) => outcome,
                None => self.wait_for_dropped_request().await,
            };
            match outcome {
                Ok(()) | Err(Error::Full) => {}
                Err(Error::HostFull { .. }) => assert!(self.has_small_host()),
                Err(halt @ Error::Halted(_)) if halt.is_host_full() => return assert!(self.has_small_host()),
                Err(Error::Io { .. }) => assert!(self.has_met_fault()),
                Err(Error::Halted(_)) => return assert!(self.has_met_fault()),
                Err(error) => panic!("unexpected: {error}"),
            }
            self.oracle
                .borrow_mut()
                .settle(&oracle::list(&self.store().snapshot(), &self.bucket));
        }
    }

    fn store(&self) -> &Store<Disk> {
        self.local.store()
    }

    fn has_met_fault(&self) -> bool {
        total(&self.disks, |state| state.faults_struck) > 0
    }

    fn has_small_host(&self) -> bool {
        self.disks.iter().any(|disk| disk.state().host_blocks < usize::MAX)
    }

    /// The oracle notices if it hits anything that a reader or a later mount needs.
    async fn unmap(&self) -> Result<(), Error> {
        self.local.begin_unmap_round();
        while self.local.unmap_batch().await? {}
        Ok(())
    }

    fn any_content(&self) -> Option<(Content, Entry)> {
        let (name, found) = fastrand::choice(oracle::list(&self.store().snapshot(), &self.bucket))?;
        Some((found.content?, self.oracle.borrow().certain[&name].clone()))
    }

    async fn check_range(&self, content: &Content, entry: &Entry) {
        let start = fastrand::u64(..=content.bytes());
        let range = start..fastrand::u64(start..=content.bytes());
        let faults_before = total(&self.disks, |state| state.faults_struck);
        match data::read(&self.local, content, range.clone()).await {
            Ok(bytes) => assert!(
                bytes == entry.bytes()[to_usize(range.start)..to_usize(range.end)],
                "wrong bytes"
            ),
            Err(error) => assert!(
                total(&self.disks, |state| state.faults_struck) > faults_before,
                "{error}"
            ),
        }
    }

    /// Requests are answered in order.
    async fn wait_for_dropped_request(&self) -> Result<(), Error> {
        self.store().commit(|_| Ok(Vec::new())).await
    }

    fn new_entry(&self, with_content: bool) -> Entry {
        let label = tick();
        let bytes = fastrand::usize(..=[0, 100, 9000, 9000, 9000, self.object_bytes_max][fastrand::usize(..6)]);
        let attribute_bytes = fastrand::usize(..=if one_in(3) { self.attribute_bytes_max } else { 40 });
        Entry {
            label,
            attribute_bytes,
            pieces: with_content.then_some((label, bytes)).into_iter().collect(),
        }
    }

    /// The request must be refused with `refusal` if there is one, and must otherwise make `change`.
    async fn expect<T>(
        &self,
        request: impl Future<Output = Result<T, Error>>,
        refusal: Option<Error>,
        change: impl FnOnce(&mut Map),
    ) -> Result<(), Error> {
        let mut after = self.oracle.borrow().certain.clone();
        if refusal.is_none() {
            change(&mut after);
        }
        self.oracle.borrow_mut().possible = vec![after.clone()];
        let outcome = request.await.map(drop);
        let mut oracle = self.oracle.borrow_mut();
        match outcome {
            Err(Error::Halted(_)) => return outcome,
            Err(Error::Full | Error::HostFull { .. }) if refusal.is_none() || self.has_small_host() => {
                oracle.possible.clear();
                return outcome;
            }
            _ => assert_eq!(outcome.err(), refusal),
        }
        *oracle = Oracle {
            certain: after,
            possible: Vec::new(),
        };
        Ok(())
    }

    /// As `expect`, for a request that a full store must accept too.
    async fn expect_removal(
        &self,
        request: impl Future<Output = Result<(), Error>>,
        refusal: Option<Error>,
        change: impl FnOnce(&mut Map),
    ) -> Result<(), Error> {
        self.expect(request, refusal, change)
            .await
            .inspect_err(|error| assert_ne!(*error, Error::Full))
    }

    fn label(&self, name: Name) -> Option<u64> {
        self.oracle.borrow().certain.get(&name).map(|entry| entry.label)
    }

    fn any_condition(&self, key: char) -> (Condition, Option<Error>) {
        let current = self.label(Name::Object(key));
        let wanted = [None, current, current, Some(u64::MAX)][fastrand::usize(..4)];
        let refusal = (wanted != current).then_some(Error::ConditionFailed {
            object_exists: current.is_some(),
        });
        if one_in(3) {
            (has_label(wanted), refusal)
        } else {
            (None, None)
        }
    }

    async fn request(&self) -> Result<(), Error> {
        let (store, key) = (self.store(), fastrand::char('a'..='f'));
        let (text, name) = (key.to_string(), Name::Object(key));
        let entry = self.new_entry(false);
        let attributes = entry.attributes();
        let description = Description {
            time_ms: entry.label,
            attributes: &attributes,
        };
        let Some(bucket) = ({ store.snapshot().bucket(&self.bucket) }) else {
            let request = store.create_bucket(&self.bucket, description);
            return self
                .expect(request, None, |map| drop(map.insert(Name::Bucket, entry)))
                .await;
        };
        let object = store.snapshot().object(&bucket, &text);
        let (condition, refusal) = self.any_condition(key);
        match (fastrand::u8(..37), object) {
            (0..10, _) => {
                let entry = Entry {
                    pieces: self.new_entry(true).pieces,
                    ..entry
                };
                let content = data::write(&self.local, &entry.bytes()).await?;
                let request = store.put_object(&bucket, &text, description, content, condition);
                self.expect(request, refusal, |map| drop(map.insert(name, entry))).await
            }
            (10..16, _) => {
                let request = store.delete_object(&bucket, &text, condition);
                self.expect_removal(request, refusal, |map| drop(map.remove(&name)))
                    .await
            }
            (16..18, Some(object)) => {
                let relabel = |map: &mut Map| {
                    drop(map.insert(
                        name,
                        Entry {
                            pieces: map[&name].pieces.clone(),
                            ..entry
                        },
                    ))
                };
                self.expect(store.describe_object(&object, description), None, relabel)
                    .await
            }
            (18, _) => {
                let occupied = self
                    .oracle
                    .borrow()
                    .certain
                    .keys()
                    .any(|name| matches!(name, Name::Object(_)));
                self.expect_removal(
                    store.delete_bucket(&bucket),
                    occupied.then_some(Error::BucketNotEmpty),
                    Map::clear,
                )
                .await
            }
            (19, _) => store.checkpoint().await,
            (32.., _) => self.unmap().await,
            (20..22, _) => self.race(&bucket, key).await,
            _ => {
                let key = fastrand::char('a'..='b');
                let upload = store
                    .snapshot()
                    .uploads(&bucket, b"")
                    .find(|upload| upload.key().starts_with(key));
                if let Some(upload) = upload {
                    return self.continue_upload(&upload, key, entry.clone(), description).await;
                }
                let text = key.to_string();
                let request = store.create_upload(&bucket, &text, description);
                self.expect(request, None, |map| drop(map.insert(Name::Upload(key), entry)))
                    .await
            }
        }
    }

    async fn continue_upload(
        &self,
        upload: &Upload,
        key: char,
        entry: Entry,
        description: Description<'_>,
    ) -> Result<(), Error> {
        let store = self.store();
        match fastrand::u8(..8) {
            0 => {
                self.expect_removal(store.abort_upload(upload), None, |map| end_upload(map, key))
                    .await
            }
            1..3 => {
                let parts: Vec<_> = store.snapshot().parts(upload, 0).filter(|_| !one_in(4)).collect();
                let (condition, refusal) = self.any_condition(key);
                self.expect(
                    store.complete_upload(upload, &parts, description, condition),
                    refusal,
                    |map| {
                        let pieces = parts
                            .iter()
                            .map(|part| map[&Name::Part(key, part.number())].pieces[0])
                            .collect();
                        map.insert(Name::Object(key), Entry { pieces, ..entry });
                        end_upload(map, key);
                    },
                )
                .await
            }
            _ => {
                let (entry, number) = (
                    Entry {
                        pieces: self.new_entry(true).pieces,
                        ..entry
                    },
                    fastrand::u16(1..5),
                );
                let request = store.put_part(
                    upload,
                    number,
                    description,
                    data::write(&self.local, &entry.bytes()).await?,
                );
                self.expect(request, None, |map| drop(map.insert(Name::Part(key, number), entry)))
                    .await
            }
        }
    }

    /// Two writes on the same condition, of which one wins even if both are in one group.
    async fn race(&self, bucket: &Bucket, key: char) -> Result<(), Error> {
        let (name, before) = (Name::Object(key), self.oracle.borrow().certain.clone());
        let (label, entries) = (self.label(name), [self.new_entry(true), self.new_entry(true)]);
        let maps = entries
            .clone()
            .map(|entry| before.clone().into_iter().chain([(name, entry)]).collect::<Map>());
        self.oracle.borrow_mut().possible = maps.to_vec();
        let put = async |entry: &Entry| {
            let content = data::write(&self.local, &entry.bytes()).await?;
            let description = Description {
                time_ms: entry.label,
                attributes: &entry.attributes(),
            };
            self.store()
                .put_object(bucket, &key.to_string(), description, content, has_label(label))
                .await
        };
        let winner = match join(put(&entries[0]), put(&entries[1])).await {
            (Ok(()), Ok(())) => panic!("both writes met the condition"),
            (Ok(()), _) => 0,
            (_, Ok(())) => 1,
            (Err(error @ Error::Halted(_)), _) | (_, Err(error @ Error::Halted(_))) => return Err(error),
            (Err(error), Err(_)) => return Err(error),
        };
        *self.oracle.borrow_mut() = Oracle {
            certain: maps[winner].clone(),
            possible: Vec::new(),
        };
        Ok(())
    }
}
