//! The tags of objects and buckets.

use http::Method;
use kantele_runtime::Device;
use kantele_store::{Description, Error as StoreError};
use serde::Deserialize;

use crate::config::Access;
use crate::context::Context;
use crate::http::Response;
use crate::protocol::error::{Code, Result};
use crate::protocol::metadata::Metadata;
use crate::protocol::request::{Request, parse_query};
use crate::protocol::xml::{self, Xml};

const OBJECT_TAGS_MAX: usize = 10;
const BUCKET_TAGS_MAX: usize = 50;
const KEY_CHARACTERS_MAX: usize = 128;
const VALUE_CHARACTERS_MAX: usize = 256;
/// When another request changes the same object in between.
const ATTEMPTS_MAX: usize = 8;

type Tags = Vec<(String, String)>;

#[derive(Default, Deserialize)]
pub struct TagSet {
    #[serde(default, rename = "Tag")]
    tags: Vec<Tag>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Tag {
    key: String,
    value: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Tagging {
    tag_set: TagSet,
}

impl TagSet {
    fn checked(self, count_max: usize) -> Result<Tags> {
        check(
            self.tags.into_iter().map(|tag| (tag.key, tag.value)).collect(),
            count_max,
        )
    }

    pub fn for_bucket(self) -> Result<Tags> {
        self.checked(BUCKET_TAGS_MAX)
    }
}

fn check(mut tags: Tags, count_max: usize) -> Result<Tags> {
    tags.sort();
    let fits = |(key, value): &(String, String)| {
        (1..=KEY_CHARACTERS_MAX).contains(&key.chars().count()) && value.chars().count() <= VALUE_CHARACTERS_MAX
    };
    if tags.len() > count_max {
        Code::InvalidTag.fail(format!("There may be {count_max} tags"))
    } else if !tags.iter().all(fits) {
        Code::InvalidTag.fail(format!(
            "A tag's key has 1 to {KEY_CHARACTERS_MAX} characters, and its value up to {VALUE_CHARACTERS_MAX}"
        ))
    } else if !tags
        .iter()
        .all(|(key, value)| xml::is_legal(key) && xml::is_legal(value))
    {
        Code::InvalidTag.fail("A tag has a character that XML cannot carry")
    } else if tags.windows(2).any(|pair| pair[0].0 == pair[1].0) {
        Code::InvalidTag.fail("Two tags have the same key")
    } else {
        Ok(tags)
    }
}

pub fn from_header(request: &Request) -> Result<Tags> {
    check(
        parse_query(request.header("x-amz-tagging").unwrap_or_default())?,
        OBJECT_TAGS_MAX,
    )
}

fn document(tags: &Tags) -> Response {
    Response::xml(Xml::new("Tagging").element("TagSet", |set| {
        tags.iter().fold(set, |set, (key, value)| {
            set.element("Tag", |tag| tag.field("Key", key).field("Value", value))
        })
    }))
}

/// None for a DELETE.
async fn new_tags<D: Device>(context: &mut Context<'_, D>, count_max: usize) -> Result<Tags> {
    if context.request.method == Method::DELETE {
        return Ok(Vec::new());
    }
    xml::parse_body::<Tagging>(&context.document().await?)
        .await?
        .tag_set
        .checked(count_max)
}

async fn retry(attempt: impl AsyncFn() -> Result<Result<(), StoreError>>) -> Result<()> {
    for _ in 1..ATTEMPTS_MAX {
        match attempt().await? {
            Err(StoreError::Changed) => {}
            result => return Ok(result?),
        }
    }
    Ok(attempt().await??)
}

pub fn get_for_object<D: Device>(context: &Context<'_, D>) -> Result<Response> {
    Ok(document(&context.object(Access::Read)?.1.tags))
}

pub async fn set_for_object<D: Device>(context: &mut Context<'_, D>) -> Result<Response> {
    context.bucket(Access::Write)?;
    let tags = new_tags(context, OBJECT_TAGS_MAX).await?;
    retry(async || {
        let (object, metadata) = context.object(Access::Write)?;
        let attributes = &Metadata {
            tags: tags.clone(),
            ..metadata
        }
        .encode();
        Ok(context
            .store()
            .describe_object(
                &object,
                Description {
                    time_ms: object.modified_ms(),
                    attributes,
                },
            )
            .await)
    })
    .await?;
    Ok(if context.request.method == Method::DELETE {
        Response::no_content()
    } else {
        Response::ok()
    })
}

pub fn get_for_bucket<D: Device>(context: &Context<'_, D>) -> Result<Response> {
    let tags = Metadata::decode(context.bucket(Access::Read)?.attributes())?.tags;
    if tags.is_empty() {
        Code::NoSuchTagSet.fail("The bucket has no tags")
    } else {
        Ok(document(&tags))
    }
}

pub async fn set_for_bucket<D: Device>(context: &mut Context<'_, D>) -> Result<Response> {
    context.bucket(Access::Own)?;
    let tags = new_tags(context, BUCKET_TAGS_MAX).await?;
    retry(async || {
        let bucket = context.bucket(Access::Own)?;
        let metadata = Metadata {
            tags: tags.clone(),
            ..Metadata::decode(bucket.attributes())?
        };
        Ok(context.store().describe_bucket(&bucket, &metadata.encode()).await)
    })
    .await?;
    Ok(Response::no_content())
}
