//! From a client's list of parts to the parts themselves, and to the ETag and the checksum of their object.
//!
//! Invariants:
//! - Every loop over the parts goes in slices, also the one that drops them after an error.

use kantele_runtime::yield_now;
use kantele_store::Part;
use kantele_store::limits::{ATTRIBUTE_BYTES_MAX, PARTS_MAX};
use md5::{Digest, Md5};
use serde::Deserialize;

use super::bounded_list::BoundedList;
use super::pacing::{drop_in_slices, pace};
use crate::protocol::checksum::{Algorithm, Checksum, Hasher};
use crate::protocol::error::{Code, Result};
use crate::protocol::metadata::{Etag, Metadata, PartChecksums};

/// The least size of each part but the last.
const PART_BYTES_MIN: u64 = 5 << 20;
/// What the checksums of an object's parts may take of its attributes. The rest is for its headers and tags.
const PART_CHECKSUM_BYTES_MAX: usize = ATTRIBUTE_BYTES_MAX - (64 << 10);

/// What assembling needs to know of a part that has been uploaded.
pub trait UploadedPart {
    fn bytes(&self) -> u64;
    fn metadata(&self) -> Result<Metadata>;
}

impl UploadedPart for Part {
    fn bytes(&self) -> u64 {
        self.content.bytes()
    }

    fn metadata(&self) -> Result<Metadata> {
        Metadata::decode(self.attributes())
    }
}

/// The document of a CompleteMultipartUpload.
#[derive(Deserialize)]
pub struct Manifest {
    #[serde(default, rename = "Part")]
    parts: BoundedList<ListedPart, { PARTS_MAX as usize }>,
}

#[derive(Default, Deserialize)]
struct ListedPart {
    #[serde(rename = "PartNumber")]
    number: u32,
    #[serde(rename = "ETag")]
    etag: Box<str>,
    #[serde(rename = "ChecksumCRC32")]
    crc32: Option<Box<str>>,
    #[serde(rename = "ChecksumCRC32C")]
    crc32c: Option<Box<str>>,
    #[serde(rename = "ChecksumCRC64NVME")]
    crc64_nvme: Option<Box<str>>,
    #[serde(rename = "ChecksumSHA1")]
    sha1: Option<Box<str>>,
    #[serde(rename = "ChecksumSHA256")]
    sha256: Option<Box<str>>,
    #[serde(rename = "ChecksumSHA512")]
    sha512: Option<Box<str>>,
    #[serde(rename = "ChecksumMD5")]
    md5: Option<Box<str>>,
    #[serde(rename = "ChecksumXXHASH64")]
    xxhash64: Option<Box<str>>,
    #[serde(rename = "ChecksumXXHASH3")]
    xxhash3: Option<Box<str>>,
    #[serde(rename = "ChecksumXXHASH128")]
    xxhash128: Option<Box<str>>,
}

impl ListedPart {
    /// Whether the ETag, and each checksum that is listed, are those of the part that was uploaded.
    fn describes(&self, uploaded: &Metadata) -> bool {
        let listed_etag = self.etag.trim().trim_matches('"');
        let has_etag = uploaded.etag.is_some_and(|etag| etag.unquoted() == listed_etag);
        let has_checksum = |algorithm| match self.checksum(algorithm) {
            None | Some("") => true,
            Some(text) => Checksum::parse(algorithm, text).is_ok_and(|listed| Some(listed) == uploaded.checksum),
        };
        has_etag && Algorithm::ALL.into_iter().all(has_checksum)
    }

    fn checksum(&self, algorithm: Algorithm) -> Option<&str> {
        match algorithm {
            Algorithm::Crc32 => self.crc32.as_deref(),
            Algorithm::Crc32c => self.crc32c.as_deref(),
            Algorithm::Crc64Nvme => self.crc64_nvme.as_deref(),
            Algorithm::Sha1 => self.sha1.as_deref(),
            Algorithm::Sha256 => self.sha256.as_deref(),
            Algorithm::Sha512 => self.sha512.as_deref(),
            Algorithm::Md5 => self.md5.as_deref(),
            Algorithm::XxHash64 => self.xxhash64.as_deref(),
            Algorithm::XxHash3 => self.xxhash3.as_deref(),
            Algorithm::XxHash128 => self.xxhash128.as_deref(),
        }
    }
}

impl Manifest {
    /// The uploaded parts that the manifest lists. `find` looks one up by its number.
    pub async fn find_parts<P: UploadedPart>(self, find: impl Fn(u16) -> Option<P>) -> Result<Vec<P>> {
        let listed = self.parts.0;
        let mut found = Vec::with_capacity(listed.len());
        let outcome = match_parts(&listed, find, &mut found).await;
        drop_in_slices(listed).await;
        if let Err(error) = outcome {
            drop_in_slices(found).await;
            return Err(error);
        }
        Ok(found)
    }
}

async fn match_parts<P: UploadedPart>(
    manifest: &[ListedPart],
    find: impl Fn(u16) -> Option<P>,
    found: &mut Vec<P>,
) -> Result<()> {
    check_order(manifest).await?;
    for (index, listed) in manifest.iter().enumerate() {
        let number = listed.number;
        let part = match u16::try_from(number).ok().and_then(&find) {
            Some(part) if listed.describes(&part.metadata()?) => part,
            _ => {
                return Code::InvalidPart.fail(format!(
                    "Part {number} was not uploaded, or its ETag or checksum is another"
                ));
            }
        };
        let is_last = index + 1 == manifest.len();
        if !is_last && part.bytes() < PART_BYTES_MIN {
            return Code::EntityTooSmall.fail(format!(
                "Part {number} is not the last, and has less than {PART_BYTES_MIN} bytes"
            ));
        }
        found.push(part);
        pace(index).await;
    }
    Ok(())
}

async fn check_order(manifest: &[ListedPart]) -> Result<()> {
    if manifest.is_empty() {
        return Code::MalformedXML.fail("An upload needs at least one part");
    }
    for (index, [before, after]) in manifest.array_windows().enumerate() {
        if before.number >= after.number {
            return Code::InvalidPartOrder.fail("The list of parts was not in ascending order");
        }
        pace(index).await;
    }
    Ok(())
}

/// What follows for an object from its parts.
pub struct Assembled {
    pub bytes: u64,
    pub etag: Etag,
    /// Present if every part has a checksum by the upload's algorithm.
    pub checksum: Option<Checksum>,
    pub part_checksums: PartChecksums,
}

/// Sums up the parts of an upload that was created with this checksum plan. There are 1 to [`PARTS_MAX`] of them.
pub async fn assemble(parts: &[impl UploadedPart], plan: Option<(Algorithm, bool)>) -> Result<Assembled> {
    let count = u16::try_from(parts.len()).expect("each part has a number of its own");
    let mut bytes = 0;
    let mut etags = Md5::new();
    let mut checksums = ChecksumSum::begin(plan, &parts[0].metadata()?);
    for (index, part) in parts.iter().enumerate() {
        let metadata = part.metadata()?;
        bytes += part.bytes();
        if let Some(etag) = metadata.etag {
            etags.update(etag.digest);
        }
        match (&mut checksums, &metadata.checksum) {
            (Some(sum), Some(checksum)) if checksum.algorithm == sum.algorithm => sum.add(checksum, part.bytes()).await,
            _ => checksums = None,
        }
        pace(index).await;
    }

    let mut assembled = Assembled {
        bytes,
        etag: Etag {
            digest: etags.finalize().into(),
            parts: count,
        },
        checksum: None,
        part_checksums: PartChecksums::default(),
    };
    if let Some(sum) = checksums {
        assembled.checksum = Some(sum.total.finish(count));
        // Only SHA-512s can be too many. The object then has its own checksum alone.
        if sum.of_parts.bytes() <= PART_CHECKSUM_BYTES_MAX {
            assembled.part_checksums = sum.of_parts;
        }
    }
    Ok(assembled)
}

/// The checksums of the parts so far.
struct ChecksumSum {
    algorithm: Algorithm,
    total: Total,
    of_parts: PartChecksums,
}

enum Total {
    /// A checksum of the parts' checksums.
    Composite(Hasher),
    /// The CRC of the parts' bytes.
    FullObject(Checksum),
}

impl ChecksumSum {
    /// Parts that all carry one kind of CRC give the whole object's, even if the upload has no plan.
    fn begin(plan: Option<(Algorithm, bool)>, first_part: &Metadata) -> Option<Self> {
        let (algorithm, is_composite) = match (plan, &first_part.checksum) {
            (Some(plan), _) => plan,
            (None, Some(checksum)) if checksum.algorithm.combines() => (checksum.algorithm, false),
            (None, _) => return None,
        };
        let hasher = Hasher::new(algorithm);
        let total = if is_composite {
            Total::Composite(hasher)
        } else {
            Total::FullObject(hasher.finish())
        };
        Some(Self {
            algorithm,
            total,
            of_parts: PartChecksums::default(),
        })
    }

    async fn add(&mut self, checksum: &Checksum, part_bytes: u64) {
        self.of_parts.push(&checksum.value);
        match &mut self.total {
            Total::Composite(hasher) => hasher.update(&checksum.value),
            Total::FullObject(crc) => {
                *crc = crc.followed_by(&checksum.value, part_bytes);
                // That step takes tens of microseconds.
                yield_now().await;
            }
        }
    }
}

impl Total {
    fn finish(self, parts: u16) -> Checksum {
        match self {
            Self::Composite(hasher) => Checksum {
                parts,
                ..hasher.finish()
            },
            Self::FullObject(crc) => crc,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::super::pacing::{ENTRIES_PER_SLICE, run_observed};
    use super::*;

    const ETAG: Etag = Etag {
        digest: [7; 16],
        parts: 0,
    };

    /// A part that counts how often it is decoded or dropped.
    struct CountedPart<'a>(&'a Cell<usize>);

    impl UploadedPart for CountedPart<'_> {
        fn bytes(&self) -> u64 {
            PART_BYTES_MIN
        }

        fn metadata(&self) -> Result<Metadata> {
            self.0.update(|steps| steps + 1);
            Ok(Metadata {
                etag: Some(ETAG),
                checksum: Some(Hasher::new(Algorithm::Sha256).finish()),
                ..Metadata::default()
            })
        }
    }

    impl Drop for CountedPart<'_> {
        fn drop(&mut self) {
            self.0.update(|steps| steps + 1);
        }
    }

    fn longest_manifest() -> Manifest {
        let listed = |number| ListedPart {
            number,
            etag: ETAG.to_string().into(),
            ..ListedPart::default()
        };
        Manifest {
            parts: BoundedList((1..=PARTS_MAX.into()).map(listed).collect()),
        }
    }

    /// Runs a future, and checks that no turn of it takes many more steps than a slice has.
    fn run_in_slices<T>(steps: &Cell<usize>, future: impl Future<Output = T>) -> T {
        let check = || assert!(steps.take() <= ENTRIES_PER_SLICE + 1);
        let output = run_observed(future, check);
        check();
        output
    }

    #[test]
    fn ten_thousand_parts_are_found_and_summed_up_in_slices() {
        let steps = Cell::new(0);
        let parts = run_in_slices(&steps, longest_manifest().find_parts(|_| Some(CountedPart(&steps)))).unwrap();
        let assembled = run_in_slices(&steps, assemble(&parts, Some((Algorithm::Sha256, true)))).unwrap();
        assert_eq!(assembled.bytes, u64::from(PARTS_MAX) * PART_BYTES_MIN);
        assert_eq!(assembled.etag.parts, PARTS_MAX);
        assert_eq!(assembled.checksum.unwrap().parts, PARTS_MAX);
    }

    struct PartWith(Algorithm);

    impl UploadedPart for PartWith {
        fn bytes(&self) -> u64 {
            PART_BYTES_MIN
        }

        fn metadata(&self) -> Result<Metadata> {
            Ok(Metadata {
                checksum: Some(Hasher::new(self.0).finish()),
                ..Metadata::default()
            })
        }
    }

    #[test]
    fn the_checksums_of_parts_are_kept_as_far_as_the_store_takes_them() {
        for (algorithm, count, are_kept) in [
            (Algorithm::Sha256, PARTS_MAX, true),
            (Algorithm::Sha512, 6847, true),
            (Algorithm::Sha512, 6848, false),
        ] {
            let parts: Vec<_> = (0..count).map(|_| PartWith(algorithm)).collect();
            let assembled = run_observed(assemble(&parts, Some((algorithm, true))), || {}).unwrap();
            assert_eq!(assembled.checksum.unwrap().parts, count);
            assert_eq!(assembled.part_checksums.bytes() > 0, are_kept);
        }
    }

    #[test]
    fn the_parts_before_a_missing_one_are_dropped_in_slices() {
        let steps = Cell::new(0);
        let all_but_the_last = |number| (number < PARTS_MAX).then(|| CountedPart(&steps));
        let outcome = run_in_slices(&steps, longest_manifest().find_parts(all_but_the_last));
        assert_eq!(outcome.err().unwrap().code, Code::InvalidPart);
    }
}
