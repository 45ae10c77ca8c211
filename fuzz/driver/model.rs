//! What the gateway has acknowledged, as far as the driver can tell.
//!
//! Invariants:
//! - What the model says of an object is true of the store. Where the driver is in doubt, the model says nothing.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::checksums::Checksum;
use super::draft::{Draft, Effect, KnownBytes};
use super::response::Response;

/// A bucket and a key.
pub type Name = (&'static str, String);

#[derive(Clone)]
pub enum Object {
    Present { bytes: Rc<[u8]>, etag: String },
    Absent,
}

#[derive(Clone)]
pub struct Part {
    pub bytes: KnownBytes,
    pub etag: String,
    pub checksum: Option<Checksum>,
}

#[derive(Clone)]
pub struct Upload {
    pub name: Name,
    pub id: String,
    pub algorithm: Option<&'static str>,
    pub parts: BTreeMap<usize, Part>,
    /// Whether it has been completed or aborted. Requests still name it now and then.
    pub has_ended: bool,
}

#[derive(Default)]
pub struct Model {
    pub objects: BTreeMap<Name, Object>,
    pub uploads: Vec<Upload>,
}

impl Model {
    pub fn bytes_of(&self, name: &Name) -> KnownBytes {
        match self.objects.get(name)? {
            Object::Present { bytes, .. } => Some(bytes.clone()),
            Object::Absent => None,
        }
    }

    /// The names of the objects that are known to exist.
    pub fn present(&self) -> Vec<Name> {
        let names = self.objects.keys();
        names.filter(|name| self.bytes_of(name).is_some()).cloned().collect()
    }

    /// Notes what a request that has succeeded has done.
    pub fn acknowledge(&mut self, draft: &Draft, response: &Response) {
        let name = (draft.bucket, draft.key.clone());
        match draft.effect.clone() {
            Effect::Nothing | Effect::Read { .. } => {}
            Effect::Write(bytes) => self.write(name, bytes, response),
            Effect::Delete(keys) => self.delete(draft.bucket, keys, response),
            Effect::Rename { source_key } => {
                let moved = self.objects.insert((draft.bucket, source_key), Object::Absent);
                match moved {
                    Some(object) => self.objects.insert(name, object),
                    None => self.objects.remove(&name),
                };
            }
            Effect::BeginUpload(algorithm) => self.uploads.push(Upload {
                name,
                id: response.element("UploadId").expect("an upload has an id").into(),
                algorithm,
                parts: BTreeMap::new(),
                has_ended: false,
            }),
            Effect::WritePart {
                upload_id,
                number,
                bytes,
            } => {
                let part = Part {
                    bytes,
                    etag: etag_in(response),
                    checksum: draft.checksum.clone(),
                };
                self.upload(&upload_id).parts.insert(number, part);
            }
            Effect::CompleteUpload { upload_id, bytes } => {
                // A completion may be repeated, and then changes nothing.
                let is_repeat = std::mem::replace(&mut self.upload(&upload_id).has_ended, true);
                if !is_repeat {
                    self.write(name, bytes, response);
                }
            }
            Effect::AbortUpload { upload_id } => self.upload(&upload_id).has_ended = true,
            Effect::Unknown => self.doubt(draft),
        }
    }

    /// Forgets whatever a request may have changed.
    pub fn doubt(&mut self, draft: &Draft) {
        if matches!(draft.method, "GET" | "HEAD") {
            return;
        }
        let is_rename = draft.parameters.iter().any(|(name, _)| name == "renameObject");
        let touches_any_key = draft.key.is_empty() || is_rename;
        let is_touched = |(bucket, key): &Name| *bucket == draft.bucket && (touches_any_key || *key == draft.key);
        self.objects.retain(|name, _| !is_touched(name));
        for upload in self.uploads.iter_mut().filter(|upload| is_touched(&upload.name)) {
            for part in upload.parts.values_mut() {
                part.bytes = None;
            }
        }
    }

    fn write(&mut self, name: Name, bytes: KnownBytes, response: &Response) {
        let etag = etag_in(response);
        match bytes {
            Some(bytes) => self.objects.insert(name, Object::Present { bytes, etag }),
            None => self.objects.remove(&name),
        };
    }

    fn delete(&mut self, bucket: &'static str, keys: Vec<String>, response: &Response) {
        let has_errors = response.element("Error").is_some();
        for key in keys {
            if has_errors {
                self.objects.remove(&(bucket, key));
            } else {
                self.objects.insert((bucket, key), Object::Absent);
            }
        }
    }

    fn upload(&mut self, id: &str) -> &mut Upload {
        let found = self.uploads.iter_mut().find(|upload| upload.id == id);
        found.expect("only an upload that was begun can be used")
    }
}

/// The ETag that a write's response gives, in a header or in its document, with its quotes.
fn etag_in(response: &Response) -> String {
    let etag = response.header("etag").or(response.element("ETag"));
    etag.expect("a write is answered with an ETag").replace("&quot;", "\"")
}
