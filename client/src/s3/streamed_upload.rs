//! An upload whose size is not known beforehand. Only the command and the Python package use it.

use crate::s3::client::Client;
use crate::s3::error::Error;
use crate::s3::memory::Piece;
use crate::s3::transfer::{Multipart, StoredPart, UploadChecksum, UploadSource, send_part};

/// A multipart upload of host memory, part after part.
#[doc(hidden)]
pub struct StreamedUpload {
    bucket: String,
    key: String,
    id: String,
    checksum: UploadChecksum,
    parts: Vec<StoredPart>,
}

impl StreamedUpload {
    pub fn begin(client: &Client, bucket: String, key: String) -> Result<Self, Error> {
        let checksum = if client.link.config.sends_checksums {
            UploadChecksum::Crc64Nvme
        } else {
            UploadChecksum::None
        };
        let id = client.on_object(&bucket, &key, |call| Ok(Multipart::create(&call, checksum)?.id))?;
        Ok(Self {
            bucket,
            key,
            id,
            checksum,
            parts: Vec::new(),
        })
    }

    fn with_multipart<T>(&self, client: &Client, work: impl Fn(Multipart<'_>) -> Result<T, Error>) -> Result<T, Error> {
        client.on_object(&self.bucket, &self.key, |call| {
            let id = self.id.clone();
            work(Multipart { call: &call, id })
        })
    }

    /// Sends the next part. All parts but the last need 5 MiB.
    pub fn add<'a>(&mut self, client: &Client, pieces: impl Iterator<Item = Piece<'a>>) -> Result<(), Error> {
        let spans: Vec<_> = pieces.map(|piece| piece.0).collect();
        for span in &spans {
            span.memory().check_usable_with(&client.link)?;
            if span.gpu().is_some() {
                return Err(Error::Config("a streamed upload takes only host memory".into()));
            }
        }
        let stored = self.with_multipart(client, |upload| {
            let request = upload.part_request(self.parts.len() + 1);
            let spans = spans.iter().map(|span| span.via(upload.call.link)).collect();
            send_part(upload.call, UploadSource::pieces(spans), request, self.checksum)
        })?;
        self.parts.push(stored);
        Ok(())
    }

    pub fn complete(&self, client: &Client) -> Result<(), Error> {
        self.with_multipart(client, |upload| upload.complete(&self.parts).map(drop))
    }

    pub fn abort(&self, client: &Client) -> Result<(), Error> {
        self.with_multipart(client, |upload| {
            upload.abort();
            Ok(())
        })
    }
}
