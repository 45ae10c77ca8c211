//! Changing an object's metadata, and keeping its content.

use kantele_runtime::Device;
use kantele_store::{Description, Object};

use crate::budget::Charge;
use crate::context::Context;
use crate::protocol::error::Result;
use crate::protocol::metadata::Metadata;

/// Until its commit, a change holds the attributes encoded, in the change, and in the store's record.
const COPIES: usize = 3;
/// A connection's own charge covers the copies of attributes up to this size. Larger ones hold many parts' checksums.
const ATTRIBUTE_BYTES_COVERED: usize = 32 << 10;

/// Commits the object with edited metadata and a new time. Fails if the object is not current any more.
pub async fn redescribe<D: Device>(
    context: &Context<'_, D>,
    object: &Object,
    time_ms: u64,
    edit: impl FnOnce(&mut Metadata),
) -> Result<()> {
    let (attributes, _reservation) = edited_attributes(context, object, edit).await?;
    let description = Description {
        time_ms,
        attributes: &attributes,
    };
    Ok(context.store().describe_object(object, description).await?)
}

/// An object's attributes after an edit, and the memory for their copies, which is to be held until the commit.
pub async fn edited_attributes<D: Device>(
    context: &Context<'_, D>,
    object: &Object,
    edit: impl FnOnce(&mut Metadata),
) -> Result<(Vec<u8>, Option<Charge>)> {
    let bytes = object.attributes().len();
    let reservation = if bytes > ATTRIBUTE_BYTES_COVERED {
        Some(context.reserve(COPIES * bytes).await?)
    } else {
        None
    };
    let mut metadata = Metadata::decode(object.attributes())?;
    edit(&mut metadata);
    Ok((metadata.encode(), reservation))
}
