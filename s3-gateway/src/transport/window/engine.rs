//! The engine's transfers, by direction.

use std::net::IpAddr;
use std::ops::Range;
use std::rc::Rc;
use std::time::Instant;

use futures_util::stream;
use kantele_rdma::token::Token;
use kantele_rdma::{Pace, Refusal, Shard, Transfer};
use kantele_runtime::Buffer;

pub type WindowUpload = Transfer;

/// A download up to this size has nothing to read ahead, and says little about how long a large one takes.
const UNPACED_BYTES_MAX: u64 = 256 << 10;

pub struct Caller<'a> {
    pub http_peer: IpAddr,
    pub access_key: &'a str,
}

pub trait ChunkSource {
    type Error: From<kantele_rdma::Error>;

    async fn next(&mut self) -> Result<Option<(Buffer, Range<usize>)>, Self::Error>;
    fn set_depth(&mut self, reads: usize);
    #[expect(dead_code)]
    fn release_buffers(&mut self);
}

pub struct WindowDownload {
    transfer: Transfer,
    pace: Option<Rc<Pace>>,
}

pub trait Begin {
    async fn begin_upload(&self, token: Token, caller: Caller<'_>) -> Result<WindowUpload, Refusal>;
    async fn begin_download(&self, token: Token, bytes: u64, caller: Caller<'_>) -> Result<WindowDownload, Refusal>;
}

impl Begin for Shard {
    async fn begin_upload(&self, token: Token, caller: Caller<'_>) -> Result<WindowUpload, Refusal> {
        self.begin(token, caller.http_peer, caller.access_key).await
    }

    async fn begin_download(&self, token: Token, bytes: u64, caller: Caller<'_>) -> Result<WindowDownload, Refusal> {
        let mut transfer = self.begin(token, caller.http_peer, caller.access_key).await?;
        let is_paced = bytes > UNPACED_BYTES_MAX;
        let pace = if is_paced { self.pace(&mut transfer) } else { None };
        Ok(WindowDownload { transfer, pace })
    }
}

impl WindowDownload {
    pub fn is_by_verbs(&self) -> bool {
        matches!(self.transfer, Transfer::Verbs(_))
    }

    pub async fn send<S: ChunkSource>(self, source: &mut S) -> Result<(), S::Error> {
        let pace = self.pace.as_ref();
        let first_began = pace.map(|_| Instant::now());
        let chunks = stream::try_unfold((source, first_began), |(source, first_began)| async move {
            if let Some(pace) = pace {
                source.set_depth(pace.claim_reads());
            }
            let chunk = source.next().await?;
            if let (Some(pace), Some(began)) = (pace, first_began) {
                pace.note_first_read(began.elapsed());
            }
            Ok(chunk.map(|chunk| (chunk, (source, None))))
        });
        self.transfer.write(chunks).await
    }
}
