//! The parts that the requests of several operations have in common: names, conditions, payloads and tokens.

use std::collections::BTreeMap;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::checksums::{self, ALGORITHMS, Checksum};
use super::choices::Choices;
use super::draft::Draft;
use super::model::{Model, Name, Object, Upload};
use super::values::{self, DATES, NUMBERS, escaped_for_xml};
use super::window::{WINDOW_BYTES, Window};

/// Tokens that the gateway has no device or no grant for, each with its header. They name only loopback addresses.
const UNUSABLE_TOKENS: [(&str, &str); 6] = [
    (
        "x-amz-rdma-token",
        "0000000000001000:00100000:00000001:0000:000011:1:00000000000000000000ffff7f000001",
    ),
    (
        "x-rdma-info",
        "0000000000001000:00100000:00000001:0000:000011:1:00000000000000000000ffff7f000001",
    ),
    (
        "x-amz-rc-rdma-token",
        "00000000000000000000ffff7f000001:0000:00000001:0000000000001000:0000000000100000",
    ),
    (
        "x-amz-rdma-token",
        "rc:00000000000000000000000000000001:0000000000001000:00100000:00000001",
    ),
    (
        "x-amz-rdma-token",
        "shm:00000000000000000000000000000001:0000000000000000:0000000000001000",
    ),
    ("x-amz-rdma-token", "unknown-scheme"),
];

/// What a draft is made from.
pub struct Drafter<'a, 'input> {
    pub choices: &'a mut Choices<'input>,
    pub model: &'a Model,
    pub window: &'a Window,
    /// How many full parts the input has had.
    pub full_parts: &'a mut usize,
}

impl Drafter<'_, '_> {
    pub fn on_bucket(&mut self, method: &'static str) -> Draft {
        let user = values::user(self.choices);
        Draft::new(method, user, values::bucket(self.choices), "")
    }

    pub fn on_name(&mut self, method: &'static str, (bucket, key): &Name) -> Draft {
        Draft::new(method, values::user(self.choices), bucket, key)
    }

    /// A request for an object that most likely exists.
    pub fn on_object(&mut self, method: &'static str) -> Draft {
        let name = self.name_of_object();
        self.on_name(method, &name)
    }

    /// A request for an upload that is most likely under way.
    pub fn on_upload(&mut self, method: &'static str) -> (Draft, Upload) {
        let includes_ended = self.choices.one_in(8);
        let uploads = self.model.uploads.iter();
        let candidates: Vec<_> = uploads.filter(|upload| includes_ended || !upload.has_ended).collect();
        let upload = if candidates.is_empty() {
            Upload {
                name: self.any_name(),
                id: "f".repeat(16),
                algorithm: None,
                parts: BTreeMap::new(),
                has_ended: true,
            }
        } else {
            self.choices.pick(&candidates).clone()
        };
        let mut draft = self.on_name(method, &upload.name);
        draft.add_parameter("uploadId", &upload.id);
        (draft, upload)
    }

    pub fn any_name(&mut self) -> Name {
        (values::bucket(self.choices), values::key(self.choices))
    }

    pub fn name_of_object(&mut self) -> Name {
        let present = self.model.present();
        if present.is_empty() || self.choices.one_in(8) {
            self.any_name()
        } else {
            self.choices.pick(&present)
        }
    }

    pub fn sometimes_header(&mut self, draft: &mut Draft, name: &str, values: &[&str]) {
        if self.choices.one_in(4) {
            draft.add_header(name, self.choices.pick(values));
        }
    }

    pub fn sometimes_parameter(&mut self, draft: &mut Draft, name: &str, values: &[&str]) {
        if self.choices.one_in(3) {
            draft.add_parameter(name, self.choices.pick(values));
        }
    }

    fn sometimes_key_fragment(&mut self, draft: &mut Draft, parameter: &str) {
        if self.choices.one_in(3) {
            draft.add_parameter(parameter, values::key_fragment(self.choices));
        }
    }

    /// Adds the headers that are stored with a new object.
    pub fn describe(&mut self, draft: &mut Draft) {
        self.sometimes_header(draft, "content-type", &["text/plain", "a/b;  c=\"d\""]);
        self.sometimes_header(draft, "x-amz-meta-a", &["b", "", "Väinö"]);
        self.sometimes_header(draft, "x-amz-tagging", &["a=b", "a=&%C3%A9=%3C+%3E", "a=1&a=2"]);
    }

    /// Sometimes adds conditions on the object with this name. The names of their headers start with `prefix`.
    pub fn add_conditions(&mut self, draft: &mut Draft, prefix: &str, name: &Name) {
        if !self.choices.one_in(4) {
            return;
        }
        let current = match self.model.objects.get(name) {
            Some(Object::Present { etag, .. }) => etag.as_str(),
            _ => "*",
        };
        let etags = [current, "*", "\"other\"", &format!("\"other\", W/{current}")];
        self.sometimes_header(draft, &format!("{prefix}if-match"), &etags);
        self.sometimes_header(draft, &format!("{prefix}if-none-match"), &etags);
        self.sometimes_header(draft, &format!("{prefix}if-modified-since"), &DATES);
        self.sometimes_header(draft, &format!("{prefix}if-unmodified-since"), &DATES);
        self.sometimes_header(draft, &format!("{prefix}if-range"), &[current, DATES[0]]);
    }

    pub fn add_own_conditions(&mut self, draft: &mut Draft) {
        let name = (draft.bucket, draft.key.clone());
        self.add_conditions(draft, "", &name);
    }

    /// An offset that is most likely inside an object of this size, or just past its end.
    pub fn offset_in(&mut self, size: usize) -> usize {
        match self.choices.number(0..=3) {
            0 => 0,
            1 => size.saturating_sub(1),
            2 => size,
            _ => self.choices.number(0..=size),
        }
    }

    fn add_digests(&mut self, draft: &mut Draft, data: &[u8], required: Option<&'static str>) {
        if self.choices.one_in(4) {
            draft.add_header("content-md5", checksums::content_md5(data));
        }
        if self.choices.one_in(2) {
            let algorithm = required.unwrap_or_else(|| self.choices.pick(&ALGORITHMS));
            draft.checksum = Some(Checksum::of(algorithm, data));
        }
    }

    /// Sends a payload in the body, or by a token.
    pub fn add_payload(&mut self, draft: &mut Draft, payload: &[u8], algorithm: Option<&'static str>) {
        self.add_digests(draft, payload, algorithm);
        let fits_window = payload.len() <= WINDOW_BYTES / 2;
        if !fits_window || !self.choices.one_in(4) {
            draft.body = payload.to_vec();
        } else if let Some(offset) = self.add_token(draft, payload.len()) {
            self.window.write(offset, payload);
        }
    }

    /// Adds a token for a window of `bytes` bytes. Returns the window's offset, if it starts in the shared memory.
    pub fn add_token(&mut self, draft: &mut Draft, bytes: usize) -> Option<usize> {
        if self.choices.one_in(4) {
            let (header, token) = self.choices.pick(&UNUSABLE_TOKENS);
            draft.add_header(header, token);
            return None;
        }
        let offset = self.choices.pick(&[0, 1, 4096, WINDOW_BYTES / 2, WINDOW_BYTES + 1]);
        let header = self.choices.pick(&["x-amz-rdma-token", "x-rdma-info"]);
        draft.add_header(header, self.window.token(offset, bytes));
        (offset < WINDOW_BYTES).then_some(offset)
    }

    /// Makes the draft a copy, and returns its source.
    pub fn add_copy_source(&mut self, draft: &mut Draft) -> Name {
        let source = self.name_of_object();
        let (bucket, key) = &source;
        let key = utf8_percent_encode(key, NON_ALPHANUMERIC);
        let version = self.choices.pick(&["", "?versionId=null"]);
        draft.add_header("x-amz-copy-source", format!("/{bucket}/{key}{version}"));
        self.add_conditions(draft, "x-amz-copy-source-", &source);
        source
    }

    pub fn add_part_number(&mut self, draft: &mut Draft) -> usize {
        let number = self.choices.pick(&[1, 2, 3, 10_000]);
        draft.add_parameter("partNumber", number);
        number
    }

    /// Sends an XML document, which is now and then so long that another thread parses it.
    pub fn add_document(&mut self, draft: &mut Draft, root: &str, contents: &str) {
        let padding = " ".repeat(if self.choices.one_in(16) { 20_000 } else { 0 });
        let document = format!("<{root}>{contents}{padding}</{root}>").into_bytes();
        self.add_digests(draft, &document, None);
        draft.body = document;
    }

    pub fn tags(&mut self) -> String {
        let mut tags = String::new();
        for index in 0..self.choices.pick(&[1, 0, 2, 10, 11, 51]) {
            let value = escaped_for_xml(self.choices.pick(&["v", "", " <é&> "]));
            tags += &format!("<Tag><Key>k{index}</Key><Value>{value}</Value></Tag>");
        }
        tags
    }

    pub fn with_tag_set(&mut self, mut draft: Draft) -> Draft {
        let tag_set = format!("<TagSet>{}</TagSet>", self.tags());
        self.add_document(&mut draft, "Tagging", &tag_set);
        with("tagging", draft)
    }

    /// A listing of a bucket. The two names are those of its parameters for the page's size and start.
    pub fn listing(&mut self, limit: &str, marker: &str) -> Draft {
        let mut draft = self.on_bucket("GET");
        self.sometimes_parameter(&mut draft, limit, &NUMBERS);
        self.sometimes_key_fragment(&mut draft, marker);
        self.sometimes_key_fragment(&mut draft, "prefix");
        self.sometimes_parameter(&mut draft, "delimiter", &["/", "", "a", "é", "\u{10ffff}"]);
        self.sometimes_parameter(&mut draft, "encoding-type", &["url"]);
        draft
    }
}

pub fn with(subresource: &str, mut draft: Draft) -> Draft {
    draft.add_parameter(subresource, "");
    draft
}
