//! The requests that name one version of an object: renames, copies that share its extents, and expiry.

use super::client::Client;
use super::oracle::{self, Map, Name};
use super::requests::describe;
use super::scheduler::one_in;
use crate::{Bucket, Change, Error, Object};

impl Client {
    /// The version that a key has. Now and then it is outdated before this returns, and must then be refused.
    async fn any_version_of(&self, bucket: &Bucket, key: char) -> Result<(Object, Option<Error>), Error> {
        let object = self.store().snapshot().object(bucket, &key.to_string()).unwrap();
        if !one_in(6) {
            return Ok((object, None));
        }
        self.describe_object(bucket, key).await?;
        Ok((object, Some(Error::Changed)))
    }

    pub async fn rename_or_copy(&self, bucket: &Bucket, source_key: char) -> Result<(), Error> {
        let (source, outdated) = self.any_version_of(bucket, source_key).await?;
        let key = fastrand::char('a'..='f');
        let gate = self.any_gate(key);
        let is_copy = one_in(2);
        let mut entry = self.any_entry();
        entry.pieces = self.oracle.borrow().certain[&Name::Object(source_key)].pieces.clone();
        if is_copy {
            entry = self.with_copied_content(entry);
        }

        let attributes = entry.attributes();
        let link = if is_copy {
            Change::copy_object
        } else {
            Change::rename_object
        };
        let change = link(
            &source,
            bucket,
            &key.to_string(),
            describe(&entry, &attributes),
            gate.precondition,
        )?;
        let effect = |map: &mut Map| {
            if !is_copy {
                map.remove(&Name::Object(source_key));
            }
            map.insert(Name::Object(key), entry.clone());
        };
        self.surroundings.links.update(|count| count + 1);
        self.expect(self.store().commit_one(change), outdated.or(gate.refusal), effect)
            .await
    }

    pub async fn expire(&self, bucket: &Bucket, key: char) -> Result<(), Error> {
        let (object, outdated) = self.any_version_of(bucket, key).await?;
        let change = Change::expire_object(&object, &self.store().snapshot().settings(bucket));
        let removal = |map: &mut Map| oracle::set(map, Name::Object(key), None);
        self.surroundings.expiries.update(|count| count + 1);
        self.expect_removal(self.store().commit_one(change), outdated, removal)
            .await
    }
}
