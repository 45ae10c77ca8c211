//! ListObjects, ListObjectsV2 and ListObjectVersions.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use kantele_runtime::Device;
use kantele_store::Object;

use crate::budget::Charge;
use crate::context::{Context, Errand};
use crate::http::Response;
use crate::operations::access::AuthorisedBucket;
use crate::operations::rules::listing::{self, Page, Query, TOKEN_PREFIX};
use crate::operations::rules::unsupported;
use crate::protocol::checksum::kind_name;
use crate::protocol::error::{Code, Result};
use crate::protocol::metadata::{self, Etag};
use crate::protocol::request::Request;
use crate::protocol::store_terms::ObjectFacts;
use crate::protocol::time;
use crate::protocol::xml::{self, Xml};
use crate::transport::body::{Rows, long_xml_response};

/// Answers from the request's store.
pub async fn list<D: Device>(
    context: &Context<'_, D>,
    bucket: &AuthorisedBucket,
    listing: ObjectListing,
) -> Result<Response> {
    let page = {
        let snapshot = context.store().snapshot();
        let seek = |from: &[u8]| snapshot.objects(bucket, from);
        let marker = &listing.marker;
        listing
            .query
            .page(marker, listing::after(marker), seek, Object::key)
            .await
    };
    listing.answer(context, bucket.owner(), page, None).await
}

/// The three operations list the same keys, and differ in their markers and their XML.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    V1,
    V2,
    Versions,
}

/// The arguments of a listing of objects.
pub struct ObjectListing {
    form: Form,
    /// The page starts behind this key.
    pub marker: String,
    pub query: Query,
}

impl ObjectListing {
    pub fn of_objects(request: &Request) -> Result<Self> {
        match request.parameter("list-type") {
            None => Self::new(request, Form::V1, parameter(request, "marker").into()),
            Some("2") => Self::new(request, Form::V2, second_form_marker(request)?),
            Some(_) => Code::InvalidArgument.fail("The only list-type is 2"),
        }
    }

    pub fn of_versions(request: &Request) -> Result<Self> {
        let version = request.parameter("version-id-marker");
        unsupported::check_version(version.filter(|version| !version.is_empty()))?;
        Self::new(request, Form::Versions, parameter(request, "key-marker").into())
    }

    fn new(request: &Request, form: Form, marker: String) -> Result<Self> {
        let query = Query::of(request, "max-keys")?;
        Ok(Self { form, marker, query })
    }

    /// Answers with a page of a bucket that has this owner. The reservation covers the page, if that needs one.
    pub async fn answer<T: ObjectFacts + 'static>(
        self,
        errand: &Errand<'_>,
        owner: &str,
        page: Page<T>,
        reservation: Option<Charge>,
    ) -> Result<Response> {
        let request = errand.request;
        let mut document = match self.form {
            Form::V1 | Form::V2 => Xml::new("ListBucketResult"),
            Form::Versions => Xml::new("ListVersionsResult"),
        };
        document
            .field("Name", &request.bucket)
            .field("MaxKeys", self.query.limit);
        match self.form {
            Form::V1 => self.write_first_form_markers(&mut document, &page),
            Form::V2 => self.write_second_form_markers(&mut document, &page, request),
            Form::Versions => self.write_version_markers(&mut document, &page, request),
        }

        let names_owner = self.form != Form::V2 || parameter(request, "fetch-owner").eq_ignore_ascii_case("true");
        let owner = names_owner.then(|| owner.to_owned());
        let rows = Rows::new(page.rows() + 1, move |xml, index| {
            self.query.write_row(xml, &page, index, T::key, |xml, object| {
                self.write_object(xml, object, owner.as_deref());
                Ok(())
            })
        });
        long_xml_response(errand.connection, document, rows.holding(reservation), |_| {}).await
    }

    fn write_key(&self, xml: &mut Xml, tag: &str, key: Option<&str>) {
        xml.optional(tag, key.map(|key| self.query.encoded(key)));
    }

    fn write_first_form_markers<T>(&self, xml: &mut Xml, page: &Page<T>) {
        let prefix = &self.query.prefix;
        // In this listing alone, clients do not decode the prefix. It is still escaped where XML could not carry it.
        if xml::is_legal(prefix) {
            xml.field("Prefix", prefix);
        } else {
            self.write_key(xml, "Prefix", Some(prefix));
        }
        self.write_key(xml, "Marker", Some(&self.marker));
        self.write_key(xml, "NextMarker", page.next.as_deref());
    }

    fn write_second_form_markers<T>(&self, xml: &mut Xml, page: &Page<T>, request: &Request) {
        self.write_key(xml, "Prefix", Some(&self.query.prefix));
        self.write_key(xml, "StartAfter", request.parameter("start-after"));
        let next_token = page.next.as_deref().map(continuation_token);
        xml.field("KeyCount", page.rows())
            .optional("ContinuationToken", request.parameter("continuation-token"))
            .optional("NextContinuationToken", next_token);
    }

    fn write_version_markers<T>(&self, xml: &mut Xml, page: &Page<T>, request: &Request) {
        self.write_key(xml, "Prefix", Some(&self.query.prefix));
        self.write_key(xml, "KeyMarker", Some(&self.marker));
        self.write_key(xml, "NextKeyMarker", page.next.as_deref());
        xml.field("VersionIdMarker", parameter(request, "version-id-marker"));
        if page.next.is_some() {
            xml.field("NextVersionIdMarker", "null");
        }
    }

    fn write_object(&self, xml: &mut Xml, object: &impl ObjectFacts, owner: Option<&str>) {
        let is_version = self.form == Form::Versions;
        let tag = if is_version { "Version" } else { "Contents" };
        xml.open(tag)
            .field("Key", self.query.encoded(object.key()))
            .field("LastModified", time::iso_date(object.modified_ms()))
            .field("ETag", Etag::of(object.attributes()))
            .field("Size", object.bytes())
            .field("StorageClass", "STANDARD");
        if let Some((algorithm, is_composite)) = metadata::checksum_kind(object.attributes()) {
            xml.field("ChecksumAlgorithm", algorithm.name())
                .field("ChecksumType", kind_name(is_composite));
        }
        if is_version {
            xml.field("VersionId", "null").field("IsLatest", true);
        }
        if let Some(owner) = owner {
            xml.person("Owner", owner);
        }
        xml.close(tag);
    }
}

/// The value of a parameter, which is empty if the parameter is missing.
fn parameter<'a>(request: &'a Request, name: &str) -> &'a str {
    request.parameter(name).unwrap_or_default()
}

/// The token for the page behind a key.
fn continuation_token(key: &str) -> String {
    format!("{TOKEN_PREFIX}{}", BASE64_URL_SAFE_NO_PAD.encode(key))
}

/// The key that a ListObjectsV2 starts behind.
fn second_form_marker(request: &Request) -> Result<String> {
    let token = listing::continuation(request);
    if token.is_empty() {
        return Ok(parameter(request, "start-after").into());
    }
    match BASE64_URL_SAFE_NO_PAD.decode(token).map(String::from_utf8) {
        Ok(Ok(key)) => Ok(key),
        _ => Code::InvalidArgument.fail("The continuation token provided is incorrect"),
    }
}
