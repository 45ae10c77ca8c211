//! Damaging a valid request. Most damage is done before the request is signed, so that it reaches the operations.

use super::choices::Choices;
use super::draft::{Draft, Effect};
use super::model::Model;
use super::signing::SignedRequest;
use super::values::{self, DATES, NUMBERS};

const METHODS: [&str; 7] = ["GET", "PUT", "POST", "DELETE", "HEAD", "OPTIONS", "PATCH"];

/// The parameters that the gateway reads, and some that it refuses.
const PARAMETERS: &str = "uploadId uploads tagging attributes delete location versions acl prefix delimiter marker \
    start-after continuation-token key-marker version-id-marker upload-id-marker encoding-type fetch-owner list-type \
    max-buckets max-keys max-parts max-uploads part-number-marker partNumber versionId x-id bucket-region \
    response-content-type response-expires versioning policy lifecycle cors encryption object-lock restore unknown \
    x-amz-meta-a x-amz-tagging x-amz-copy-source X-Amz-Expires AWSAccessKeyId";

/// The headers that the gateway reads, and some that it refuses. None of them changes HTTP's framing.
const HEADERS: &str = "range if-range if-match if-none-match if-modified-since if-unmodified-since content-md5 \
    content-type content-encoding cache-control expires date x-amz-meta-a x-amz-meta- x-amz-meta-rdma-token \
    x-amz-tagging x-amz-tagging-directive x-amz-metadata-directive x-amz-copy-source x-amz-copy-source-range \
    x-amz-copy-source-if-match x-amz-copy-source-if-none-match x-amz-copy-source-if-modified-since \
    x-amz-copy-source-if-unmodified-since x-amz-checksum-crc32 x-amz-checksum-crc64nvme x-amz-checksum-sha256 \
    x-amz-checksum-md5 x-amz-checksum-algorithm x-amz-sdk-checksum-algorithm x-amz-checksum-mode x-amz-checksum-type \
    x-amz-trailer x-amz-decoded-content-length x-amz-mp-object-size x-amz-object-attributes x-amz-max-parts \
    x-amz-part-number-marker x-amz-if-match-size x-amz-if-match-last-modified-time x-amz-expected-bucket-owner \
    x-amz-source-expected-bucket-owner x-amz-acl x-amz-storage-class x-amz-grant-read x-amz-server-side-encryption \
    x-amz-bucket-object-lock-enabled x-amz-website-redirect-location x-amz-rdma-token x-amz-rc-rdma-token \
    x-rdma-info x-amz-rdma-agent x-amz-rdma-psn x-amz-rdma-session x-kantele-rdma-check x-scal-rdma x-cuobj-size";

/// Values that mean something in one header or parameter or another.
const KEYWORDS: &str = "* null true url 2 / COPY REPLACE ENABLED COMPOSITE FULL_OBJECT CRC32 CRC64NVME SHA256 STANDARD \
    private owner aws-chunked x-amz-checksum-crc32 AAAAAA== 1B2M2Y8AsgTpgAmY7PhCfg== first/a /first/a?versionId=null \
    bytes=0-0 bytes=-1 bytes=1- bytes=0-18446744073709551615 a=b&c=d ObjectParts,Checksum all ends cuobj %ff%00";

/// Pieces that an XML parser treats specially.
const XML_PIECES: [&str; 8] = [
    "<![CDATA[x]]>",
    "<!DOCTYPE a [<!ENTITY e 'x'>]>",
    "&e;",
    "&#0;",
    "<!-- -->",
    "<Unknown a='b'/>",
    "<Key/>",
    " xmlns:xsi='http://www.w3.org/2001/XMLSchema-instance' xsi:nil='true'",
];

/// Makes one change to a draft.
pub fn damage_draft(choices: &mut Choices, model: &Model, draft: &mut Draft) {
    draft.effect = Effect::Unknown;
    match choices.number(0..=11) {
        0..=2 => {
            let name = pick_word(choices, HEADERS);
            draft.headers.retain(|(sent, _)| sent != name || choices.one_in(4));
            draft.add_header(name, odd_value(choices, model));
        }
        3 | 4 => {
            let name = pick_word(choices, PARAMETERS);
            draft.parameters.retain(|(sent, _)| sent != name);
            draft.add_parameter(name, odd_value(choices, model));
        }
        5 | 6 => damage_a_header(choices, &mut draft.headers),
        7 => damage_a_parameter(choices, model, draft),
        8 => choices.damage(&mut draft.body),
        9 => {
            let position = choices.number(0..=draft.body.len());
            draft.body.splice(position..position, choices.pick(&XML_PIECES).bytes());
        }
        10 => draft.method = choices.pick(&METHODS),
        _ if draft.key.is_empty() => draft.key = values::key(choices),
        _ => draft.key.clear(),
    }
}

/// Makes one change to what has been signed: the framing of chunks, a signature, or something that a signature covers.
pub fn damage_signed(choices: &mut Choices, request: &mut SignedRequest) {
    if choices.one_in(2) {
        damage_a_header(choices, &mut request.headers);
    } else if choices.one_in(4) {
        let cut_bytes = choices.number(0..=200);
        request.body.truncate(request.body.len().saturating_sub(cut_bytes));
    } else {
        choices.damage(&mut request.body);
    }
}

fn pick_word(choices: &mut Choices, words: &'static str) -> &'static str {
    choices.pick(&words.split(' ').collect::<Vec<_>>())
}

fn odd_value(choices: &mut Choices, model: &Model) -> String {
    match choices.number(0..=7) {
        0 | 1 => pick_word(choices, KEYWORDS).into(),
        2 => choices.pick(&NUMBERS).into(),
        3 => choices.pick(&DATES).into(),
        4 => values::key(choices),
        5 if !model.uploads.is_empty() => choices.pick(&model.uploads).id,
        6 => "x".repeat(choices.pick(&[257, 2049, 8193, 23_000, 25_000, 70_000])),
        _ => choices.text(40),
    }
}

fn damage_a_header(choices: &mut Choices, headers: &mut Vec<(String, Vec<u8>)>) {
    if headers.is_empty() {
        return;
    }
    let index = choices.number(0..=headers.len() - 1);
    if choices.one_in(4) {
        headers.remove(index);
    } else {
        let (_, value) = &mut headers[index];
        choices.damage(value);
    }
}

fn damage_a_parameter(choices: &mut Choices, model: &Model, draft: &mut Draft) {
    if draft.parameters.is_empty() {
        return;
    }
    let index = choices.number(0..=draft.parameters.len() - 1);
    if choices.one_in(4) {
        draft.parameters.remove(index);
    } else {
        let (_, value) = &mut draft.parameters[index];
        *value = odd_value(choices, model);
    }
}
