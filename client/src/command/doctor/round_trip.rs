//! Uploading an object by one transport, and checking what comes back.

use anyhow::ensure;
use kantele_client::s3::{self, Client, Config, Memory, Transport};

use super::verdict::Verdict;
use crate::pattern;

const PART_BYTES: usize = 5 << 20;
/// The object has two parts, the second of an odd size.
const OBJECT_BYTES: usize = (6 << 20) + 12_345;
const _: () = assert!(OBJECT_BYTES.div_ceil(PART_BYTES) == 2);

/// What the round trips of one run share. They all overwrite one object.
pub struct RoundTrips<'a> {
    pub config: &'a Config,
    /// A client that uses plain HTTP, and so shows what the server has really stored.
    pub http_client: &'a Client,
    pub bucket: &'a str,
    pub key: &'a str,
}

/// Whether a round trip has failed only because the target's operator has not turned its transport on.
fn is_turned_off(transport: Transport, error: &anyhow::Error) -> bool {
    let is_optional = matches!(transport, Transport::SharedMemory | Transport::Shim);
    is_optional && matches!(error.downcast_ref(), Some(s3::Error::Declined(_)))
}

fn allocate(client: &Client, gpu: Option<usize>) -> Result<Memory, s3::Error> {
    match gpu {
        Some(gpu) => client.allocate_on_gpu(gpu, OBJECT_BYTES),
        None => client.allocate(OBJECT_BYTES),
    }
}

impl RoundTrips<'_> {
    /// Makes a round trip with memory of a GPU, or else of the host, and prints the outcome.
    pub fn check(&self, transport: Transport, gpu: Option<usize>) -> Verdict {
        let name = transport.name();
        let subject = match gpu {
            Some(gpu) => format!("round trip by {name}, GPU {gpu}"),
            None => format!("round trip by {name}, host memory"),
        };
        let (verdict, finding) = match self.make(transport, gpu) {
            Ok(None) => (Verdict::Ok, subject),
            Ok(Some(reason)) => (Verdict::Ok, format!("{subject} (staged through host memory): {reason}")),
            Err(error) if is_turned_off(transport, &error) => (Verdict::Absent, format!("{subject}: {error}")),
            Err(error) => (Verdict::Failed, format!("{subject}: {error}")),
        };
        verdict.say(finding);
        verdict
    }

    /// Uploads a new pattern, and reads it back both by the transport and by HTTP. Returns why the memory was staged,
    /// if it was.
    fn make(&self, transport: Transport, gpu: Option<usize>) -> anyhow::Result<Option<String>> {
        let mut config = self.config.clone();
        config.transport = transport;
        config.allows_fallback = false;
        config.part_bytes = PART_BYTES;
        let client = Client::new(config)?;

        let seed = fastrand::u64(..);
        let staging_reason = self.upload(&client, gpu, seed)?;
        self.verify_download(&client, gpu, seed)?;
        self.verify_download(self.http_client, None, seed)?;
        Ok(staging_reason)
    }

    /// Stores the seed's pattern. Returns why the memory was staged, if it was.
    fn upload(&self, client: &Client, gpu: Option<usize>, seed: u64) -> anyhow::Result<Option<String>> {
        let mut data = vec![0; OBJECT_BYTES];
        pattern::fill(&mut data, seed);
        let mut memory = allocate(client, gpu)?;
        memory.write(0, &data)?;
        client.put(self.bucket, self.key, &memory, ..)?;
        Ok(memory.staging_reason())
    }

    fn verify_download(&self, client: &Client, gpu: Option<usize>, seed: u64) -> anyhow::Result<()> {
        let mut memory = allocate(client, gpu)?;
        client.get(self.bucket, self.key, 0, &mut memory, ..)?;
        let mut data = vec![0; OBJECT_BYTES];
        memory.read(0, &mut data)?;
        let transport = client.transport().name();
        ensure!(pattern::matches(&data, seed), "other bytes came back by {transport}");
        Ok(())
    }
}
