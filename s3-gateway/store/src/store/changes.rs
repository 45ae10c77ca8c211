//! Committing changes. Each is decided by the committer, against an index that includes the changes before it, and
//! returns once it is durable. A change whose future is dropped may still happen.

use std::sync::atomic::Ordering;

use kantele_runtime::Device;
use smallvec::smallvec;

use super::handle::Store;
use super::room::Waits;
use crate::commit::{Change, Description, GROUP_COMMITS_MAX, Outcomes, Precondition, Queued, QueuedChanges};
use crate::error::Error;
use crate::format::{Features, SettingsFields};
use crate::index::{Bucket, Object, Part, Settings, Upload};
use crate::space::Content;

impl<D: Device> Store<D> {
    /// Commits a list of changes, and returns the outcome of each.
    ///
    /// The changes are decided in their order, and each sees those before it. They share flushes, but are no
    /// transaction: one may fail alone, other callers' changes may come between them, and a crash may keep only the
    /// first ones.
    pub async fn commit(&self, changes: Vec<Change>) -> Vec<Result<(), Error>> {
        let queues = &self.shared.queues;
        let mut outcomes = Vec::with_capacity(changes.len());
        let mut changes = changes.into_iter().peekable();
        // No more than a group's worth is queued at a time, so a long list does not crowd out other callers.
        while let Some(first) = changes.next() {
            let mut round: QueuedChanges = smallvec![Queued::new(first, queues.place().await)];
            while round.len() < GROUP_COMMITS_MAX
                && changes.peek().is_some()
                && let Some(place) = queues.spare_place()
                && let Some(change) = changes.next()
            {
                round.push(Queued::new(change, place));
            }
            outcomes.extend(self.submit(round).await);
        }
        outcomes
    }

    /// Commits one change.
    pub async fn commit_one(&self, change: Change) -> Result<(), Error> {
        let queued = Queued::new(change, self.shared.queues.place().await);
        let mut outcomes = self.submit(smallvec![queued]).await;
        outcomes.pop().expect("each change has an outcome")
    }

    /// Submits changes again and again, until each has an outcome.
    async fn submit(&self, mut changes: QueuedChanges) -> Outcomes {
        let change_count = changes.len();
        let mut outcomes = Outcomes::new();
        // These are the waits of the first change that has no outcome yet.
        let mut waits = Waits::default();
        while !changes.is_empty() {
            let mut answer = match self.shared.queues.submit(changes, &self.shared.space).await {
                Ok(answer) => answer,
                Err(closed) => {
                    outcomes.resize(change_count, Err(closed));
                    break;
                }
            };
            changes = answer.changes;
            changes.drain(..answer.outcomes.len());
            if !answer.outcomes.is_empty() {
                outcomes.append(&mut answer.outcomes);
                waits = Waits::default();
            }
            if let Some(shortage) = answer.shortage
                && let Err(error) = self.wait_out(shortage, &mut waits).await
            {
                changes.remove(0);
                outcomes.push(Err(error));
                waits = Waits::default();
            }
        }
        debug_assert_eq!(outcomes.len(), change_count);
        outcomes
    }

    /// Returns once the changes that are queued now have been answered. Fails if the store refuses writes by then.
    #[cfg(test)]
    pub(crate) async fn wait_for_queued_commits(&self) -> Result<(), Error> {
        self.shared
            .queues
            .submit(QueuedChanges::new(), &self.shared.space)
            .await?;
        self.shared.health.require_writable()
    }

    /// Returns once the store's format has these features, durably.
    pub async fn require_features(&self, features: Features) -> Result<(), Error> {
        if Features::from_bits_retain(self.shared.features.load(Ordering::Relaxed)).contains(features) {
            return Ok(());
        }
        self.commit_one(Change::UseFeatures { features }).await
    }

    /// Makes a bucket. Fails with [`Error::BucketExists`] if one has this name.
    pub async fn create_bucket(&self, name: &str, description: Description<'_>) -> Result<Bucket, Error> {
        let empty = Content::empty(&self.shared.space);
        let (change, bucket) = Change::create_bucket(name, self.shared.new_id(), description, empty)?;
        self.commit_one(change).await?;
        Ok(bucket)
    }

    /// Replaces a bucket's attributes. Fails with [`Error::Changed`] if they are no longer those of `bucket`.
    pub async fn describe_bucket(&self, bucket: &Bucket, attributes: &[u8]) -> Result<(), Error> {
        self.commit_one(Change::describe_bucket(bucket, attributes)?).await
    }

    /// Replaces a bucket's settings. Fails with [`Error::Changed`] if they are no longer `old`.
    pub async fn configure_bucket(
        &self,
        bucket: &Bucket,
        old: &Settings,
        new: SettingsFields<'_>,
    ) -> Result<(), Error> {
        let empty = Content::empty(&self.shared.space);
        self.commit_one(Change::configure_bucket(bucket, old, new, empty)?)
            .await
    }

    /// Deletes a bucket that has no objects. Its unfinished uploads go with it.
    pub async fn delete_bucket(&self, bucket: &Bucket) -> Result<(), Error> {
        self.commit_one(Change::delete_bucket(bucket)).await
    }

    /// Stores an object. `content` comes fresh from a [`Writer`](crate::Writer), and is stored under one key only.
    pub async fn put_object(
        &self,
        bucket: &Bucket,
        key: &str,
        description: Description<'_>,
        content: Content,
        precondition: Option<Precondition>,
    ) -> Result<(), Error> {
        let change = Change::put_object(bucket, key, description, content, precondition)?;
        self.commit_one(change).await
    }

    /// Gives an object a new description and keeps its content. Fails with [`Error::Changed`] if `object` is no longer
    /// the current version.
    pub async fn describe_object(&self, object: &Object, description: Description<'_>) -> Result<(), Error> {
        self.commit_one(Change::describe_object(object, description)?).await
    }

    /// Deletes an object. It succeeds also if there is no such object.
    pub async fn delete_object(
        &self,
        bucket: &Bucket,
        key: &str,
        precondition: Option<Precondition>,
    ) -> Result<(), Error> {
        self.commit_one(Change::delete_object(bucket, key, precondition)).await
    }

    /// Begins a multipart upload.
    pub async fn create_upload(
        &self,
        bucket: &Bucket,
        key: &str,
        description: Description<'_>,
    ) -> Result<Upload, Error> {
        let empty = Content::empty(&self.shared.space);
        let (change, upload) = Change::create_upload(bucket, key, self.shared.new_id(), description, empty)?;
        self.commit_one(change).await?;
        Ok(upload)
    }

    /// Stores a part of an upload. `content` is as for [`Store::put_object`].
    pub async fn put_part(
        &self,
        upload: &Upload,
        number: u16,
        description: Description<'_>,
        content: Content,
    ) -> Result<(), Error> {
        let change = Change::put_part(upload, number, description, content)?;
        self.commit_one(change).await
    }

    /// Joins parts, given in ascending order, into the object, and ends the upload. No data is copied.
    /// Fails with [`Error::Changed`] if one of the parts has been uploaded again.
    pub async fn complete_upload(
        &self,
        upload: &Upload,
        parts: &[Part],
        description: Description<'_>,
        precondition: Option<Precondition>,
    ) -> Result<(), Error> {
        let change = Change::complete_upload(upload, parts, description, precondition).await?;
        self.commit_one(change).await
    }

    /// Ends an upload, and deletes its parts.
    pub async fn abort_upload(&self, upload: &Upload) -> Result<(), Error> {
        self.commit_one(Change::abort_upload(upload)).await
    }
}
