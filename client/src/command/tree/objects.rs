//! The objects under a prefix, page by page.

use anyhow::Context;
use kantele_client::s3::{Client, ListedObject, Listing, Page};

use super::entry::{Entry, Found, Stamp};
use crate::place::Object;

/// The pages of a listing. `delimiter` is empty for one that is recursive. An error is the last item.
pub fn pages<'a>(
    client: &'a Client,
    prefix: &Object,
    delimiter: &str,
) -> impl Iterator<Item = anyhow::Result<Page>> + use<'a> {
    let mut first = Listing::default();
    first.prefix.clone_from(&prefix.key);
    first.delimiter = delimiter.into();
    let mut next = Some(first);
    let prefix = prefix.clone();
    std::iter::from_fn(move || {
        let mut listing = next.take()?;
        let page = client.list(&prefix.bucket, &listing);
        if let Ok(Page { next: Some(token), .. }) = &page {
            listing.continuation = Some(token.clone());
            next = Some(listing);
        }
        Some(page.with_context(|| format!("cannot list {prefix}")))
    })
}

/// The objects in a folder, whose key is empty or ends with a slash.
pub fn objects<'a>(client: &'a Client, folder: &Object) -> impl Iterator<Item = anyhow::Result<Entry>> + use<'a> {
    assert!(folder.is_folder());
    let prefix = folder.key.clone();
    pages(client, folder, "").flat_map(move |page| match page {
        Ok(page) => Vec::from_iter(page.objects.into_iter().map(|object| entry_of(&prefix, object))),
        Err(error) => vec![Err(error)],
    })
}

fn entry_of(prefix: &str, object: ListedObject) -> anyhow::Result<Entry> {
    let name = object.key.strip_prefix(prefix);
    let name = name.context("the server lists a key that is not under the prefix")?;
    let stamp = Stamp {
        bytes: object.bytes,
        modified: object.modified,
    };
    let etag = object.etag;
    Ok(Entry {
        name: name.into(),
        found: Found::Data { stamp, etag },
    })
}
