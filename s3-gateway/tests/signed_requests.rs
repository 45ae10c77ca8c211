//! The driver of the fuzz target `operations`, on seeded inputs. It shows that the driver still reaches everything.

#[path = "../../fuzz/driver/mod.rs"]
mod driver;

use std::collections::BTreeSet;

/// Every run has these inputs.
const SEEDS_MIN: u64 = 20;
/// It goes on up to this many, until everything has been reached.
const SEEDS_MAX: u64 = 300;
const INPUT_BYTES: usize = 4096;

/// What must be reached beside the operations themselves.
const WAYS: [&str; 21] = [
    "PutObject Unsigned with a checksum",
    "PutObject Hashed with a checksum",
    "PutObject SignedChunks with a checksum",
    "PutObject SignedChunksAndTrailer with a checksum",
    "PutObject UnsignedChunksAndTrailer with a checksum",
    "PutObject in HTTP chunks",
    "PutObject presigned",
    "PutObject virtual-hosted",
    "PutObject by shared memory",
    "UploadPart by shared memory",
    "GetObject by shared memory",
    "GetObject presigned",
    "CompleteMultipartUpload of several parts",
    "a declined token",
    "status 206",
    "status 304",
    "status 403",
    "status 404",
    "status 409",
    "status 412",
    "status 416",
];

#[test]
fn seeded_requests_reach_every_operation_and_are_answered_correctly() {
    let operations = driver::OPERATIONS.iter().map(|operation| operation.name);
    let mut missing: BTreeSet<&str> = operations.chain(WAYS).collect();
    for seed in 0..SEEDS_MAX {
        if seed >= SEEDS_MIN && missing.is_empty() {
            break;
        }
        println!("seed {seed}");
        let mut input = vec![0; INPUT_BYTES];
        fastrand::Rng::with_seed(seed).fill(&mut input);
        let reached = driver::run(&input);
        missing.retain(|name| !reached.contains(*name));
    }
    assert!(missing.is_empty(), "no request succeeded with {missing:?}");
}
