//! A request before it is framed and signed, with what its success would mean.

use std::rc::Rc;

use super::checksums::Checksum;

/// The bytes of an object or of a part. `None` where the driver cannot know them.
pub type KnownBytes = Option<Rc<[u8]>>;

/// What a request has done, if it is acknowledged.
#[derive(Clone)]
pub enum Effect {
    /// It gives the request's key the object that this key of the same bucket has.
    Rename {
        source_key: String,
    },
    /// It has changed no object's bytes.
    Nothing,
    /// It has sent bytes of its object: in the response's body, or to this offset in the shared window.
    Read {
        window_offset: Option<usize>,
    },
    /// Its object has these bytes.
    Write(KnownBytes),
    /// These keys of its bucket have no object, unless the response reports an error for one.
    Delete(Vec<String>),
    /// It has begun an upload, with this checksum algorithm.
    BeginUpload(Option<&'static str>),
    WritePart {
        upload_id: String,
        number: usize,
        bytes: KnownBytes,
    },
    CompleteUpload {
        upload_id: String,
        bytes: KnownBytes,
    },
    AbortUpload {
        upload_id: String,
    },
    /// It was damaged, so it may have been any operation on its object or bucket.
    Unknown,
}

pub struct Draft {
    pub method: &'static str,
    pub user: &'static str,
    /// Empty for a request to the service.
    pub bucket: &'static str,
    /// Empty for a request to a bucket.
    pub key: String,
    pub parameters: Vec<(String, String)>,
    /// Without the headers of framing and signing. Names are in lower case.
    pub headers: Vec<(String, Vec<u8>)>,
    pub body: Vec<u8>,
    /// The payload's checksum. The framing decides whether it goes in a header or in a trailer.
    pub checksum: Option<Checksum>,
    pub effect: Effect,
}

impl Draft {
    pub fn new(method: &'static str, user: &'static str, bucket: &'static str, key: &str) -> Self {
        Self {
            method,
            user,
            bucket,
            key: key.into(),
            parameters: Vec::new(),
            headers: Vec::new(),
            body: Vec::new(),
            checksum: None,
            effect: Effect::Nothing,
        }
    }

    pub fn add_parameter(&mut self, name: &str, value: impl ToString) {
        self.parameters.push((name.into(), value.to_string()));
    }

    pub fn add_header(&mut self, name: &str, value: impl ToString) {
        self.headers.push((name.into(), value.to_string().into_bytes()));
    }

    pub fn is_damaged(&self) -> bool {
        matches!(self.effect, Effect::Unknown)
    }
}
