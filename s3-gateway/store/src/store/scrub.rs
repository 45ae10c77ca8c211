//! Reading every object to find damage before a client does.

use std::sync::Mutex;

use kantele_runtime::{Device, yield_now};

use crate::{Bucket, Error, LocalStore, Object};

/// More are counted, but not named.
const DAMAGE_LISTED_MAX: usize = 1000;

#[derive(Clone, Debug)]
pub struct Damage {
    pub bucket: String,
    pub key: String,
    pub cause: Error,
}

#[derive(Clone, Debug, Default)]
pub struct ScrubReport {
    /// At the start.
    pub objects_total: u64,
    pub objects_checked: u64,
    pub bytes_checked: u64,
    pub objects_damaged: u64,
    pub damage: Vec<Damage>,
}

impl<D: Device> LocalStore<D> {
    /// Updates the report as it goes. It pins one object at a time, and is stopped by dropping it.
    pub async fn scrub(&self, report: &Mutex<ScrubReport>) -> Result<(), Error> {
        let store = self.store();
        *report.lock().unwrap() = ScrubReport {
            objects_total: store.status().objects,
            ..ScrubReport::default()
        };
        let next_bucket = |from: &str| store.snapshot().buckets(from).next();
        let next_object = |bucket: &Bucket, from: &str| store.snapshot().objects(bucket, from.as_bytes()).next();

        let mut bucket_from = String::new();
        while let Some(bucket) = next_bucket(&bucket_from) {
            let mut key_from = String::new();
            while let Some(object) = next_object(&bucket, &key_from) {
                key_from = format!("{}\0", object.key());
                self.scrub_object(&bucket, object, report).await?;
                yield_now().await;
            }
            bucket_from = format!("{}\0", bucket.name());
            yield_now().await;
        }
        Ok(())
    }

    async fn scrub_object(&self, bucket: &Bucket, object: Object, report: &Mutex<ScrubReport>) -> Result<(), Error> {
        let mut reader = self.reader(object.content.clone(), 0..object.content.bytes());
        let failure = loop {
            match reader.next().await {
                Ok(Some(chunk)) => report.lock().unwrap().bytes_checked += chunk.len() as u64,
                Ok(None) => break None,
                Err(Error::Closed) => return Err(Error::Closed),
                Err(cause) => break Some(cause),
            }
            yield_now().await;
        };
        let mut report = report.lock().unwrap();
        report.objects_checked += 1;
        if let Some(cause) = failure {
            report.objects_damaged += 1;
            if report.damage.len() < DAMAGE_LISTED_MAX {
                log::error!(
                    "object {:?} in bucket {:?} is damaged: {cause}",
                    object.key(),
                    bucket.name()
                );
                report.damage.push(Damage {
                    bucket: bucket.name().into(),
                    key: object.key().into(),
                    cause,
                });
            }
        }
        Ok(())
    }
}
