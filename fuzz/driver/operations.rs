//! Drafting a valid request for each operation. Valid requests may still be refused, for a condition or a lack of access.

use std::rc::Rc;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::checksums::{ALGORITHMS, Checksum};
use super::choices::Choices;
use super::draft::{Draft, Effect};
use super::drafter::{Drafter, with};
use super::values::{self, DATES, FULL_PART_BYTES, NUMBERS, OWNER, REGION, escaped_for_xml};
use super::window::WINDOW_BYTES;

/// Full parts are slow, so one input gets only enough of them to fill the store.
const FULL_PARTS_MAX: usize = 6;

#[derive(Clone, Copy)]
pub struct Operation {
    pub name: &'static str,
    /// How often the operation is chosen, relative to the others.
    weight: usize,
    pub draft: fn(&mut Drafter) -> Draft,
}

const fn operation(name: &'static str, weight: usize, draft: fn(&mut Drafter) -> Draft) -> Operation {
    Operation { name, weight, draft }
}

/// Every operation that the gateway serves. A new one gets a line here.
pub const OPERATIONS: &[Operation] = &[
    operation("PutObject", 12, put_object),
    operation("GetObject", 10, get_object),
    operation("HeadObject", 2, head_object),
    operation("CopyObject", 4, copy_object),
    operation("RenameObject", 4, rename_object),
    operation("DeleteObject", 2, delete_object),
    operation("DeleteObjects", 2, delete_objects),
    operation("GetObjectAttributes", 3, get_object_attributes),
    operation("GetObjectTagging", 1, |drafter| {
        with("tagging", drafter.on_object("GET"))
    }),
    operation("PutObjectTagging", 2, put_object_tagging),
    operation("DeleteObjectTagging", 1, |drafter| {
        with("tagging", drafter.on_object("DELETE"))
    }),
    operation("GetObjectAcl", 1, |drafter| with("acl", drafter.on_object("GET"))),
    operation("PutObjectAcl", 1, |drafter| with_private_acl(drafter.on_object("PUT"))),
    operation("CreateMultipartUpload", 4, create_upload),
    operation("UploadPart", 10, upload_part),
    operation("UploadPartCopy", 3, upload_part_copy),
    operation("CompleteMultipartUpload", 4, complete_upload),
    operation("AbortMultipartUpload", 1, abort_upload),
    operation("ListParts", 2, list_parts),
    operation("ListMultipartUploads", 2, list_uploads),
    operation("ListObjects", 2, list_objects),
    operation("ListObjectsV2", 2, list_objects_v2),
    operation("ListObjectVersions", 1, list_versions),
    operation("ListBuckets", 1, list_buckets),
    operation("CreateBucket", 3, create_bucket),
    operation("HeadBucket", 1, |drafter| drafter.on_bucket("HEAD")),
    operation("DeleteBucket", 1, |drafter| drafter.on_bucket("DELETE")),
    operation("GetBucketLocation", 1, |drafter| {
        with("location", drafter.on_bucket("GET"))
    }),
    operation("GetBucketVersioning", 1, |drafter| {
        with("versioning", drafter.on_bucket("GET"))
    }),
    operation("GetBucketTagging", 1, |drafter| {
        with("tagging", drafter.on_bucket("GET"))
    }),
    operation("PutBucketTagging", 1, put_bucket_tagging),
    operation("DeleteBucketTagging", 1, |drafter| {
        with("tagging", drafter.on_bucket("DELETE"))
    }),
    operation("GetBucketLifecycle", 3, |drafter| {
        with("lifecycle", drafter.on_bucket("GET"))
    }),
    operation("PutBucketLifecycle", 3, put_bucket_lifecycle),
    operation("DeleteBucketLifecycle", 1, |drafter| {
        with("lifecycle", drafter.on_bucket("DELETE"))
    }),
    operation("GetBucketAcl", 1, |drafter| with("acl", drafter.on_bucket("GET"))),
    operation("PutBucketAcl", 1, |drafter| with_private_acl(drafter.on_bucket("PUT"))),
    operation("DescribeTransports", 1, |_| {
        Draft::new("GET", OWNER, ".kantele", "transports")
    }),
    operation("PairQueues", 1, pair_queues),
];

impl Operation {
    pub fn choose(choices: &mut Choices) -> Self {
        let weighted = OPERATIONS
            .iter()
            .flat_map(|operation| std::iter::repeat_n(*operation, operation.weight));
        choices.pick(&weighted.collect::<Vec<_>>())
    }
}

fn with_private_acl(mut draft: Draft) -> Draft {
    let grant = format!("<Grant><Grantee><ID>{OWNER}</ID></Grantee><Permission>FULL_CONTROL</Permission></Grant>");
    draft.body =
        format!("<AccessControlPolicy><AccessControlList>{grant}</AccessControlList></AccessControlPolicy>").into();
    with("acl", draft)
}

fn put_object(drafter: &mut Drafter) -> Draft {
    let name = drafter.any_name();
    let mut draft = drafter.on_name("PUT", &name);
    drafter.describe(&mut draft);
    drafter.add_own_conditions(&mut draft);
    let payload = values::payload(drafter.choices);
    drafter.add_payload(&mut draft, &payload, None);
    draft.effect = Effect::Write(Some(payload.into()));
    draft
}

fn head_object(drafter: &mut Drafter) -> Draft {
    let name = drafter.name_of_object();
    let mut draft = drafter.on_name("HEAD", &name);
    drafter.add_own_conditions(&mut draft);
    drafter.sometimes_header(&mut draft, "x-amz-checksum-mode", &["ENABLED"]);
    drafter.sometimes_parameter(&mut draft, "response-content-type", &["a/b", "é"]);
    let size = drafter.model.bytes_of(&name).map_or(0, |bytes| bytes.len());
    let first = drafter.offset_in(size);
    let last = drafter.offset_in(size);
    match drafter.choices.number(0..=7) {
        ..4 => {}
        4 => draft.add_header("range", format!("bytes={first}-{last}")),
        5 => draft.add_header("range", format!("bytes={first}-")),
        6 => draft.add_header("range", format!("bytes=-{last}")),
        _ => draft.add_parameter("partNumber", drafter.choices.number(1..=3)),
    }
    draft
}

fn get_object(drafter: &mut Drafter) -> Draft {
    let mut draft = head_object(drafter);
    draft.method = "GET";
    let mut window_offset = None;
    if drafter.choices.one_in(3) {
        let window_bytes = drafter.choices.pick(&[WINDOW_BYTES / 2, 0, 1, 4096]);
        window_offset = drafter.add_token(&mut draft, window_bytes);
        drafter.sometimes_header(&mut draft, "x-kantele-rdma-check", &["all", "ends"]);
    }
    draft.effect = Effect::Read { window_offset };
    draft
}

fn copy_object(drafter: &mut Drafter) -> Draft {
    let name = if drafter.choices.one_in(2) {
        drafter.name_of_object()
    } else {
        drafter.any_name()
    };
    let mut draft = drafter.on_name("PUT", &name);
    let source = drafter.add_copy_source(&mut draft);
    drafter.describe(&mut draft);
    drafter.add_own_conditions(&mut draft);
    drafter.sometimes_header(&mut draft, "x-amz-metadata-directive", &["REPLACE", "COPY"]);
    drafter.sometimes_header(&mut draft, "x-amz-tagging-directive", &["REPLACE", "COPY"]);
    drafter.sometimes_header(&mut draft, "x-amz-checksum-algorithm", &ALGORITHMS);
    draft.effect = Effect::Write(drafter.model.bytes_of(&source));
    draft
}

fn rename_object(drafter: &mut Drafter) -> Draft {
    let source = drafter.name_of_object();
    let (bucket, source_key) = &source;
    let name = (*bucket, values::key(drafter.choices));
    let mut draft = drafter.on_name("PUT", &name);
    let path = format!("{bucket}/{}", utf8_percent_encode(source_key, NON_ALPHANUMERIC));
    draft.add_header("x-amz-rename-source", path);
    drafter.add_conditions(&mut draft, "x-amz-rename-source-", &source);
    drafter.add_own_conditions(&mut draft);
    draft.effect = Effect::Rename { source_key: source.1 };
    with("renameObject", draft)
}

/// No rule here is due while the driver runs, or objects would go behind the model's back.
fn put_bucket_lifecycle(drafter: &mut Drafter) -> Draft {
    let mut draft = drafter.on_bucket("PUT");
    let mut rules = String::new();
    for _ in 0..drafter.choices.number(1..=3) {
        let prefix = format!(
            "<Prefix>{}</Prefix>",
            escaped_for_xml(&values::key_fragment(drafter.choices))
        );
        let and = format!("{prefix}<ObjectSizeLessThan>9</ObjectSizeLessThan><Tag><Key>a</Key><Value>b</Value></Tag>");
        let filter = drafter
            .choices
            .pick(&["<Filter/>".into(), format!("<Filter><And>{and}</And></Filter>"), prefix]);
        let id = drafter.choices.pick(&["", "<ID>&quot;é&#10;</ID>"]);
        let action = drafter.choices.pick(&[
            "<Expiration><Days>2147483647</Days></Expiration>",
            "<Expiration><Date>9998-01-01T00:00:00Z</Date></Expiration>",
            "<AbortIncompleteMultipartUpload><DaysAfterInitiation>1</DaysAfterInitiation></AbortIncompleteMultipartUpload>",
        ]);
        rules += &format!("<Rule>{id}{filter}<Status>Enabled</Status>{action}</Rule>");
    }
    drafter.add_document(&mut draft, "LifecycleConfiguration", &rules);
    with("lifecycle", draft)
}

fn delete_object(drafter: &mut Drafter) -> Draft {
    let mut draft = drafter.on_object("DELETE");
    drafter.add_own_conditions(&mut draft);
    drafter.sometimes_header(&mut draft, "x-amz-if-match-size", &["5", "0"]);
    drafter.sometimes_header(&mut draft, "x-amz-if-match-last-modified-time", &DATES);
    draft.effect = Effect::Delete(vec![draft.key.clone()]);
    draft
}

fn delete_objects(drafter: &mut Drafter) -> Draft {
    let conditions = [
        "",
        "<VersionId>null</VersionId>",
        "<Size>5</Size>",
        "<ETag>other</ETag>",
        "<LastModifiedTime>1994-11-06T08:49:37Z</LastModifiedTime>",
    ];
    let mut draft = drafter.on_bucket("POST");
    let mut contents = format!("<Quiet>{}</Quiet>", drafter.choices.one_in(2));
    let mut keys = Vec::new();
    for _ in 0..drafter.choices.number(1..=4) {
        let key = values::key(drafter.choices);
        let condition = drafter.choices.pick(&conditions);
        contents += &format!("<Object><Key>{}</Key>{condition}</Object>", escaped_for_xml(&key));
        keys.push(key);
    }
    drafter.add_document(&mut draft, "Delete", &contents);
    draft.effect = Effect::Delete(keys);
    with("delete", draft)
}

fn get_object_attributes(drafter: &mut Drafter) -> Draft {
    let mut draft = drafter.on_object("GET");
    let attributes = "ETag,Checksum,ObjectParts,StorageClass,ObjectSize";
    draft.add_header("x-amz-object-attributes", attributes);
    drafter.add_own_conditions(&mut draft);
    drafter.sometimes_header(&mut draft, "x-amz-max-parts", &NUMBERS);
    drafter.sometimes_header(&mut draft, "x-amz-part-number-marker", &NUMBERS);
    with("attributes", draft)
}

fn put_object_tagging(drafter: &mut Drafter) -> Draft {
    let draft = drafter.on_object("PUT");
    drafter.with_tag_set(draft)
}

fn put_bucket_tagging(drafter: &mut Drafter) -> Draft {
    let draft = drafter.on_bucket("PUT");
    drafter.with_tag_set(draft)
}

fn create_upload(drafter: &mut Drafter) -> Draft {
    let name = drafter.any_name();
    let mut draft = drafter.on_name("POST", &name);
    drafter.describe(&mut draft);
    draft.effect = Effect::BeginUpload(None);
    if drafter.choices.one_in(2) {
        let algorithm = drafter.choices.pick(&ALGORITHMS);
        draft.add_header("x-amz-checksum-algorithm", algorithm);
        drafter.sometimes_header(&mut draft, "x-amz-checksum-type", &["FULL_OBJECT", "COMPOSITE"]);
        draft.effect = Effect::BeginUpload(Some(algorithm));
    }
    with("uploads", draft)
}

fn upload_part(drafter: &mut Drafter) -> Draft {
    let (mut draft, upload) = drafter.on_upload("PUT");
    let number = drafter.add_part_number(&mut draft);
    let may_be_full = number == 1 && !upload.has_ended && *drafter.full_parts < FULL_PARTS_MAX;
    let payload = if may_be_full && drafter.choices.one_in(4) {
        *drafter.full_parts += 1;
        values::payload_of_size(drafter.choices, FULL_PART_BYTES)
    } else {
        values::payload(drafter.choices)
    };
    drafter.add_payload(&mut draft, &payload, upload.algorithm);
    draft.effect = Effect::WritePart {
        upload_id: upload.id,
        number,
        bytes: Some(payload.into()),
    };
    draft
}

fn upload_part_copy(drafter: &mut Drafter) -> Draft {
    let (mut draft, upload) = drafter.on_upload("PUT");
    let number = drafter.add_part_number(&mut draft);
    let source = drafter.add_copy_source(&mut draft);
    let mut bytes = drafter.model.bytes_of(&source);
    if let Some(whole) = bytes.clone()
        && drafter.choices.one_in(2)
    {
        let first = drafter.offset_in(whole.len());
        let last = drafter.offset_in(whole.len());
        draft.add_header("x-amz-copy-source-range", format!("bytes={first}-{last}"));
        bytes = whole.get(first..=last).map(Rc::from);
    }
    draft.effect = Effect::WritePart {
        upload_id: upload.id,
        number,
        bytes,
    };
    draft
}

fn complete_upload(drafter: &mut Drafter) -> Draft {
    let (mut draft, upload) = drafter.on_upload("POST");
    let mut manifest = String::new();
    let mut contents = Vec::new();
    for (number, part) in &upload.parts {
        let mut fields = format!("<PartNumber>{number}</PartNumber><ETag>{}</ETag>", part.etag);
        if let Some(Checksum { algorithm, base64 }) = &part.checksum {
            fields += &format!("<Checksum{algorithm}>{base64}</Checksum{algorithm}>");
        }
        manifest += &format!("<Part>{fields}</Part>");
        contents.push(part.bytes.clone());
        let must_be_last = part.bytes.as_ref().is_none_or(|bytes| bytes.len() < FULL_PART_BYTES);
        if must_be_last && !drafter.choices.one_in(8) {
            break;
        }
    }
    let contents: Option<Vec<_>> = contents.into_iter().collect();
    let bytes: Option<Rc<[u8]>> = contents.map(|parts| parts.concat().into());

    drafter.add_own_conditions(&mut draft);
    draft.body = format!("<CompleteMultipartUpload>{manifest}</CompleteMultipartUpload>").into();
    // These headers describe the object, not the manifest.
    if let Some(bytes) = &bytes {
        drafter.sometimes_header(&mut draft, "x-amz-mp-object-size", &[&bytes.len().to_string()]);
        if let Some(algorithm) = upload.algorithm
            && drafter.choices.one_in(4)
        {
            let checksum = Checksum::of(algorithm, bytes);
            draft.add_header(&checksum.header(), checksum.base64);
        }
    }
    draft.effect = Effect::CompleteUpload {
        upload_id: upload.id,
        bytes,
    };
    draft
}

fn abort_upload(drafter: &mut Drafter) -> Draft {
    let (mut draft, upload) = drafter.on_upload("DELETE");
    draft.effect = Effect::AbortUpload { upload_id: upload.id };
    draft
}

fn list_parts(drafter: &mut Drafter) -> Draft {
    let (mut draft, _) = drafter.on_upload("GET");
    drafter.sometimes_parameter(&mut draft, "max-parts", &NUMBERS);
    drafter.sometimes_parameter(&mut draft, "part-number-marker", &NUMBERS);
    draft
}

fn list_uploads(drafter: &mut Drafter) -> Draft {
    let mut draft = drafter.listing("max-uploads", "key-marker");
    let (_, upload) = drafter.on_upload("GET");
    drafter.sometimes_parameter(&mut draft, "upload-id-marker", &[&upload.id]);
    with("uploads", draft)
}

fn list_objects(drafter: &mut Drafter) -> Draft {
    drafter.listing("max-keys", "marker")
}

fn list_objects_v2(drafter: &mut Drafter) -> Draft {
    let mut draft = drafter.listing("max-keys", "start-after");
    draft.add_parameter("list-type", 2);
    drafter.sometimes_parameter(&mut draft, "continuation-token", &["YQ", "Zm9sZGVyLw", ""]);
    drafter.sometimes_parameter(&mut draft, "fetch-owner", &["true"]);
    draft
}

fn list_versions(drafter: &mut Drafter) -> Draft {
    let mut draft = drafter.listing("max-keys", "key-marker");
    drafter.sometimes_parameter(&mut draft, "version-id-marker", &["null"]);
    with("versions", draft)
}

fn list_buckets(drafter: &mut Drafter) -> Draft {
    let mut draft = Draft::new("GET", values::user(drafter.choices), "", "");
    drafter.sometimes_parameter(&mut draft, "max-buckets", &NUMBERS);
    drafter.sometimes_parameter(&mut draft, "prefix", &["f", ""]);
    drafter.sometimes_parameter(&mut draft, "continuation-token", &values::BUCKETS);
    draft
}

fn create_bucket(drafter: &mut Drafter) -> Draft {
    let mut draft = drafter.on_bucket("PUT");
    if drafter.choices.one_in(3) {
        let tags = drafter.tags();
        let contents = format!("<LocationConstraint>{REGION}</LocationConstraint><Tags>{tags}</Tags>");
        drafter.add_document(&mut draft, "CreateBucketConfiguration", &contents);
    }
    draft
}

/// The routes of the RC shim. Without an RDMA device, only disconnecting can succeed.
fn pair_queues(drafter: &mut Drafter) -> Draft {
    let route = drafter.choices.pick(&["disconnect", "connect"]);
    let mut draft = Draft::new("POST", OWNER, ".s3rdma-rc", route);
    let loopback_endpoint = format!("0111000000{:032x}{}010000", 0xffff_7f00_0001_u64, "00".repeat(20));
    draft.add_header("x-amz-rdma-token", loopback_endpoint);
    draft.add_header("x-amz-rdma-psn", "000001");
    draft.add_header("x-amz-rdma-session", format!("{:032x}", 1));
    draft
}
