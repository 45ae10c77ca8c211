//! Moving the store's format on before metadata is stored that an earlier release could not read.

use kantele_runtime::Device;
use kantele_store::{Error as StoreError, Features, Store};

use crate::protocol::checksum::Algorithm;
use crate::protocol::metadata::Metadata;

/// Returns once the store's format allows this metadata.
pub async fn allow<D: Device>(store: &Store<D>, metadata: &Metadata) -> Result<(), StoreError> {
    let of_checksum = metadata.checksum.as_ref().map(|checksum| checksum.algorithm);
    let of_plan = metadata.checksum_plan.map(|(algorithm, _)| algorithm);
    match of_checksum.or(of_plan) {
        None | Some(Algorithm::Crc32 | Algorithm::Crc32c | Algorithm::Crc64Nvme) => Ok(()),
        Some(Algorithm::Sha1 | Algorithm::Sha256) => Ok(()),
        Some(_) => store.require_features(Features::MORE_CHECKSUMS).await,
    }
}
