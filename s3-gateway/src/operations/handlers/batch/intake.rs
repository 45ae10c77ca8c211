//! Writing the values of a put to free space, from windows or from the body. Nothing is committed here.

use std::cell::Cell;
use std::collections::VecDeque;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use kantele_runtime::Device;
use kantele_store::{Destination, Writer};

use super::items::Item;
use super::lanes::transfer_each;
use crate::config::Etag as EtagKind;
use crate::context::Context;
use crate::operations::access::AuthorisedBucket;
use crate::operations::rules::pacing::pace;
use crate::protocol::checksum::Algorithm;
use crate::protocol::error::{Code, Result};
use crate::transport::batch::BatchBody;
use crate::transport::body::{Digests, Expected, Stored, write_stream};
use crate::transport::window::{Failure, Memories};

/// How many values from the body the device may be writing while the next ones arrive.
const UNFINISHED_VALUES_MAX: usize = 16;

/// Admits the values of one put. None counts against the quota before the commit, so together they get no more room than
/// the quota has. Otherwise they could fill the store, and empty its caches.
pub struct Intake<'a> {
    bucket: &'a AuthorisedBucket,
    quota_bytes: u64,
    admitted_bytes: Cell<u64>,
}

impl<'a> Intake<'a> {
    pub fn new<D: Device>(context: &Context<'_, D>, bucket: &'a AuthorisedBucket) -> Self {
        let settings = context.store().snapshot().settings(bucket);
        Self {
            bucket,
            quota_bytes: settings.fields().quota_bytes.map_or(u64::MAX, u64::from),
            admitted_bytes: Cell::new(0),
        }
    }

    async fn writer_for<D: Device>(&self, context: &Context<'_, D>, item: &Item<'_>) -> Result<Writer<D>> {
        let destination = Destination::object(self.bucket, item.key()?);
        let writer = context.local.writer_for(&destination, item.bytes).await?;
        let admitted = self.admitted_bytes.get();
        // The store has allowed the first value by itself, as it would for a plain PUT.
        if admitted == 0 || admitted + item.bytes <= self.quota_bytes {
            self.admitted_bytes.set(admitted + item.bytes);
            return Ok(writer);
        }
        if context.store().is_cached_object(&destination) {
            return Ok(context.local.discarding_writer(item.bytes));
        }
        let quota = self.quota_bytes;
        Code::QuotaExceeded.fail(format!(
            "The batch's values have more than the bucket's quota of {quota} bytes"
        ))
    }
}

async fn begin_value<D: Device>(
    context: &Context<'_, D>,
    intake: &Intake<'_>,
    item: &Item<'_>,
) -> Result<(Writer<D>, Digests)> {
    let writer = intake.writer_for(context, item).await?;
    let mut expected = Expected::default();
    if let Some(checksum) = item.entry.checksum {
        expected.algorithm = Some(Algorithm::Crc64Nvme);
        expected.value = Some(BASE64_STANDARD.encode(checksum.to_be_bytes()));
    }
    Ok((writer, Digests::new(expected, EtagKind::Fast)))
}

pub async fn receive_from_windows<D: Device>(
    context: &Context<'_, D>,
    intake: &Intake<'_>,
    memories: &Memories,
    items: &[Item<'_>],
) -> Result<Vec<Result<Stored>>, Failure> {
    let receive = async |index: usize| {
        let item = &items[index];
        let (mut writer, mut digests) = begin_value(context, intake, item).await?;
        memories
            .receive(context, item.pieces, &mut writer, &mut digests)
            .await?;
        Ok(Stored::finish(writer, digests, None).await?)
    };
    Ok(transfer_each(context, memories, items, receive).await?.collect())
}

pub async fn receive_from_body<D: Device>(
    context: &Context<'_, D>,
    intake: &Intake<'_>,
    items: &[Item<'_>],
    body: &mut BatchBody<'_, '_>,
) -> Result<Vec<Result<Stored>>> {
    let finish = async |written: Result<(Writer<D>, Digests)>| {
        let (writer, digests) = written?;
        Stored::finish(writer, digests, None).await
    };
    let mut stored = Vec::with_capacity(items.len());
    let mut unfinished = VecDeque::new();
    for (index, item) in items.iter().enumerate() {
        let mut unread = item.bytes;
        let written = async {
            let (writer, mut digests) = begin_value(context, intake, item).await?;
            let next = async || body.next_of(&mut unread).await;
            let writer = write_stream(context, writer, &mut digests, next).await?;
            Ok((writer, digests))
        };
        unfinished.push_back(written.await);
        // The bytes of a value that has failed lie in front of the next. If the body itself has failed, so does this.
        while body.next_of(&mut unread).await?.is_some() {}

        if unfinished.len() > UNFINISHED_VALUES_MAX {
            stored.push(finish(unfinished.pop_front().expect("there are many")).await);
        }
        pace(index).await;
    }
    body.expect_end().await?;
    for written in unfinished {
        stored.push(finish(written).await);
    }
    Ok(stored)
}
