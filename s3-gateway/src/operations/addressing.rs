//! Telling a client that it and the target disagree on whether the host names a bucket.
//!
//! Without the right `domain`, a request for `BUCKET.example.com/key` reads as one for the bucket `key`.

use super::access;
use super::directory::Directory;
use super::operation::{ForUser, Needs};
use crate::context::Errand;
use crate::protocol::error::{Code, Result, S3Error};
use crate::protocol::host;
use crate::protocol::request::Request;

/// A host has a bucket's name in front of one of its first dots. A name of 63 bytes has at most this many labels.
const BUCKET_LABELS_MAX: usize = 32;
/// A ListObjects may have these parameters, and a ListBuckets has none of them.
const OBJECT_LISTING_PARAMETERS: [&str; 4] = ["delimiter", "encoding-type", "marker", "max-keys"];

/// Refuses a request that was meant for a bucket in its host, and that would succeed as something else.
pub fn refuse_misreading(errand: &Errand<'_>, buckets: &impl Directory, needs: Needs<'_>) -> Result<()> {
    let Needs::User(handler) = needs else { return Ok(()) };
    let request = errand.request;
    let Some(name) = host::unheeded_name(request.claimed_host(), &errand.settings.options.domain) else {
        return Ok(());
    };
    let is_misread = match handler {
        ForUser::CreateBucket => {
            // Some clients create their bucket anew before each copy.
            let is_new = !access::user_sees_name(errand, buckets, &request.bucket);
            is_marked_as_upload(request) || (is_new && starts_with_bucket(errand, buckets, name))
        }
        ForUser::ListBuckets => {
            let may_list_objects = OBJECT_LISTING_PARAMETERS.iter().any(|parameter| request.has(parameter));
            request.has("list-type") || (may_list_objects && starts_with_bucket(errand, buckets, name))
        }
        ForUser::DescribeTransports => false,
    };
    if is_misread {
        return Code::InvalidRequest.fail(format!(
            "The host {name:.253} seems to name a bucket, but is not under the target's option domain. \
             Set domain to the endpoint's own host name, or address buckets by path"
        ));
    }
    Ok(())
}

/// Whether an SDK has given the request what it gives a PutObject, and never a CreateBucket.
fn is_marked_as_upload(request: &Request) -> bool {
    request.parameter("x-id") == Some("PutObject") || request.header("x-amz-sdk-checksum-algorithm").is_some()
}

/// Whether a host's name starts with that of one of the user's buckets.
fn starts_with_bucket(errand: &Errand<'_>, buckets: &impl Directory, name: &str) -> bool {
    let mut dots = name.match_indices('.').take(BUCKET_LABELS_MAX);
    dots.any(|(end, _)| access::user_sees_name(errand, buckets, &name[..end]))
}

/// Adds a word on `domain` to an error that may come from such a disagreement.
pub fn with_advice(error: S3Error, request: &Request, domain: &str) -> S3Error {
    let may_be_misread = match error.code {
        Code::NoSuchBucket | Code::InvalidBucketName => true,
        Code::MethodNotAllowed => request.key.is_empty(),
        _ => false,
    };
    if !may_be_misread {
        return error;
    }
    let host = request.claimed_host();
    if let Some(name) = host::unheeded_name(host, domain) {
        return error.and(format_args!(
            "If the host {name:.253} is to name a bucket, set the target's option domain"
        ));
    }
    if host::is_local_bucket(host, domain) {
        return error.and("If the endpoint's own host name lies under localhost, set the target's option domain to it");
    }
    error
}
