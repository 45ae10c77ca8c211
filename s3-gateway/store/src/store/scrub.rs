//! Reading every object to find damage before a client does.
//!
//! Invariants:
//! - A scrub pins one object at a time. It keeps no snapshot across an await, and goes on from the name it had reached.

use std::sync::Mutex;

use kantele_runtime::{Device, yield_now};

use super::local::LocalStore;
use crate::error::Error;
use crate::index::{Bucket, Object};

/// Further damaged objects are counted, but not named.
const DAMAGE_LISTED_MAX: usize = 1000;

/// An object that could not be read whole.
#[derive(Clone, Debug)]
pub struct Damage {
    pub bucket: String,
    pub key: String,
    pub cause: Error,
}

/// What a scrub has found so far.
#[derive(Clone, Debug, Default)]
pub struct ScrubReport {
    /// The objects that the store had when the scrub began.
    pub objects_total: u64,
    pub objects_checked: u64,
    pub bytes_checked: u64,
    pub objects_damaged: u64,
    pub damage: Vec<Damage>,
}

impl ScrubReport {
    fn note_damage(&mut self, bucket: &str, key: &str, cause: Error) {
        self.objects_damaged += 1;
        if self.damage.len() < DAMAGE_LISTED_MAX {
            log::error!("object {key:?} in bucket {bucket:?} is damaged: {cause}");
            self.damage.push(Damage {
                bucket: bucket.into(),
                key: key.into(),
                cause,
            });
        }
    }
}

/// The first name that sorts after this one.
fn successor(name: &str) -> String {
    format!("{name}\0")
}

impl<D: Device> LocalStore<D> {
    /// Reads every object, and updates the report as it goes. A scrub is stopped by dropping it.
    pub async fn scrub(&self, report: &Mutex<ScrubReport>) -> Result<(), Error> {
        *report.lock().unwrap() = ScrubReport {
            objects_total: self.store().status().objects,
            ..ScrubReport::default()
        };
        let first_bucket_from = |name: &str| self.store().snapshot().buckets(name).next();
        let mut from = String::new();
        while let Some(bucket) = first_bucket_from(&from) {
            from = successor(bucket.name());
            self.scrub_bucket(&bucket, report).await?;
            yield_now().await;
        }
        Ok(())
    }

    async fn scrub_bucket(&self, bucket: &Bucket, report: &Mutex<ScrubReport>) -> Result<(), Error> {
        let first_object_from = |key: &str| self.store().snapshot().objects(bucket, key.as_bytes()).next();
        let mut from = String::new();
        while let Some(object) = first_object_from(&from) {
            from = successor(object.key());
            match self.read_whole(&object, report).await {
                Ok(()) => {}
                Err(Error::Closed) => return Err(Error::Closed),
                Err(cause) => report.lock().unwrap().note_damage(bucket.name(), object.key(), cause),
            }
            report.lock().unwrap().objects_checked += 1;
            yield_now().await;
        }
        Ok(())
    }

    async fn read_whole(&self, object: &Object, report: &Mutex<ScrubReport>) -> Result<(), Error> {
        let mut reader = self.object_reader(object.clone(), 0..object.content.bytes());
        while let Some(chunk) = reader.next().await? {
            report.lock().unwrap().bytes_checked += chunk.len() as u64;
            drop(chunk);
            yield_now().await;
        }
        Ok(())
    }
}
