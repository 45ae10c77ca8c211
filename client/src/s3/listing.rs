//! Listing a bucket's objects, and the buckets.

use std::time::SystemTime;

use http::Method;
use percent_encoding::percent_decode_str;
use serde::Deserialize;

use crate::s3::error::Error;
use crate::s3::http::{HttpClient, S3Request};

/// Which of a bucket's keys are listed.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Listing {
    /// Only keys that start with this.
    pub prefix: String,
    /// Keys that have this behind the prefix are given as one prefix, which ends with it. Empty for none.
    pub delimiter: String,
    /// The `next` of the page before.
    pub continuation: Option<String>,
}

/// Up to 1,000 objects and prefixes, each in the order of their bytes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Page {
    pub objects: Vec<ListedObject>,
    pub prefixes: Vec<String>,
    /// Where the listing goes on, unless this page is its last.
    pub next: Option<String>,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ListedObject {
    pub key: String,
    pub bytes: u64,
    /// The object's ETag, in its quotes.
    pub etag: String,
    pub modified: SystemTime,
}

#[doc(hidden)]
pub struct ListedBucket {
    pub name: String,
    pub created: Option<SystemTime>,
}

/// The children of ListBucketResult. Objects and prefixes may come in any mix.
#[derive(Deserialize)]
struct ListDocument {
    #[serde(default, rename = "$value")]
    children: Vec<Child>,
}

#[derive(Deserialize)]
#[serde(rename_all_fields = "PascalCase")]
enum Child {
    Contents {
        key: String,
        size: u64,
        #[serde(default)]
        e_tag: String,
        last_modified: String,
    },
    CommonPrefixes {
        prefix: String,
    },
    NextContinuationToken(String),
    EncodingType(String),
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct BucketsDocument {
    buckets: Buckets,
    continuation_token: Option<String>,
}

#[derive(Deserialize)]
struct Buckets {
    #[serde(default, rename = "Bucket")]
    list: Vec<Bucket>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Bucket {
    name: String,
    #[serde(default)]
    creation_date: String,
}

fn parse_time(text: &str) -> Option<SystemTime> {
    text.parse::<jiff::Timestamp>().and_then(SystemTime::try_from).ok()
}

/// Undoes `encoding-type=url`, in which AWS writes a space as a plus.
fn decode_key(text: &str) -> Result<String, Error> {
    let spaced = text.replace('+', " ");
    let key = percent_decode_str(&spaced).decode_utf8();
    Ok(key.map_err(|_| Error::Protocol("a key is not UTF-8"))?.into())
}

pub fn list_objects(http: &HttpClient, bucket: &str, listing: &Listing) -> Result<Page, Error> {
    let mut request = S3Request::new(Method::GET, bucket, "")
        .parameter("list-type", "2")
        .parameter("encoding-type", "url")
        .parameter("prefix", &listing.prefix);
    if !listing.delimiter.is_empty() {
        request = request.parameter("delimiter", &listing.delimiter);
    }
    if let Some(continuation) = &listing.continuation {
        request = request.parameter("continuation-token", continuation);
    }
    let document: ListDocument = http.call(&request)?.document()?;

    let says_encoded = |child: &Child| matches!(child, Child::EncodingType(kind) if kind == "url");
    let is_encoded = document.children.iter().any(says_encoded);
    let decode = |text: String| if is_encoded { decode_key(&text) } else { Ok(text) };
    let mut page = Page::default();
    for child in document.children {
        match child {
            Child::Contents {
                key,
                size,
                e_tag,
                last_modified,
            } => {
                page.objects.push(ListedObject {
                    key: decode(key)?,
                    bytes: size,
                    etag: e_tag,
                    modified: parse_time(&last_modified).ok_or(Error::Protocol("an object has no time"))?,
                });
            }
            Child::CommonPrefixes { prefix } => page.prefixes.push(decode(prefix)?),
            Child::NextContinuationToken(token) => page.next = going_on(Some(token), &listing.continuation)?,
            Child::EncodingType(_) | Child::Other => {}
        }
    }
    Ok(page)
}

/// The token for the next page, if there is one.
fn going_on(token: Option<String>, previous: &Option<String>) -> Result<Option<String>, Error> {
    let token = token.filter(|token| !token.is_empty());
    if token.is_some() && token == *previous {
        return Err(Error::Protocol("its listing does not advance"));
    }
    Ok(token)
}

pub fn list_buckets(http: &HttpClient) -> Result<Vec<ListedBucket>, Error> {
    let mut buckets = Vec::new();
    let mut continuation: Option<String> = None;
    loop {
        let mut request = S3Request::new(Method::GET, "", "");
        if let Some(continuation) = &continuation {
            request = request.parameter("continuation-token", continuation);
        }
        let document: BucketsDocument = http.call(&request)?.document()?;
        buckets.extend(document.buckets.list.into_iter().map(|bucket| ListedBucket {
            created: parse_time(&bucket.creation_date),
            name: bucket.name,
        }));
        continuation = going_on(document.continuation_token, &continuation)?;
        if continuation.is_none() {
            return Ok(buckets);
        }
    }
}
