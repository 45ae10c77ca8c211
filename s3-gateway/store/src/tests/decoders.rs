//! Each decoder, given valid bytes that were changed a little and then sealed with their checksum again.
//!
//! A decoder must return what encodes to the same bytes, or name what is wrong. Each test also asserts that it has seen
//! every verdict that its decoder has, so it cannot pass by stopping at the magic number.

use std::collections::BTreeSet;
use std::ops::Range;

use bytes::{Buf, BufMut};

use crate::format::extent_map::{self, MapSummary};
use crate::format::{
    Address, BLOCK_BYTES, BatchHeader, Directory, Extent, Features, Fingerprinter, Found, Frame, HeadBuf, KeyList,
    Link, LogPosition, Malformed, Mark, PlainBlob, Process, RESERVED_BLOCKS, Record, SpillChain, Superblock, blob,
    checksum, narrow,
};
use crate::limits::PART_BYTES_MAX;
use crate::simulator::scheduler::{one_in, one_of};

const SEEDS: u64 = 20_000;
/// Where the checksums lie, as `docs/store-format.md` has it.
pub const SECTOR_CHECKSUM_OFFSET: usize = 508;
pub const BATCH_CHECKSUM_OFFSET: usize = 40;

/// Changes up to three short spans, mostly to the values at which checks go wrong.
pub fn mutate(bytes: &mut [u8]) {
    for _ in 0..fastrand::u8(1..4) {
        let start = fastrand::usize(..bytes.len());
        let end = bytes.len().min(start + one_of(&[1, 1, 2, 4, 8]));
        match fastrand::u8(..5) {
            0 => bytes[start..end].fill(0),
            1 => bytes[start..end].fill(0xff),
            2 => bytes[start] = bytes[start].wrapping_add(1),
            3 => bytes[start] = bytes[start].wrapping_sub(1),
            _ => fastrand::fill(&mut bytes[start..end]),
        }
    }
}

/// Writes at `offset` the checksum of all the bytes before it.
pub fn seal(bytes: &mut [u8], offset: usize) {
    let sum = checksum(&bytes[..offset]);
    bytes[offset..offset + 4].copy_from_slice(&sum.to_le_bytes());
}

/// Runs a case for each seed, and asserts that the cases' verdicts are exactly those expected.
fn assert_verdicts(expected: &[&str], case: impl Fn() -> &'static str + std::panic::RefUnwindSafe) {
    let mut seen = BTreeSet::new();
    for seed in 0..SEEDS {
        fastrand::seed(seed);
        let verdict = std::panic::catch_unwind(&case);
        seen.insert(verdict.unwrap_or_else(|_| panic!("seed {seed}")));
    }
    assert_eq!(seen, expected.iter().copied().collect());
}

fn padded_to_a_block(bytes: &[u8]) -> Vec<u8> {
    let mut block = bytes.to_vec();
    block.resize(BLOCK_BYTES, 0);
    block
}

/// Reads a little-endian number, without the help of the decoders.
fn number(bytes: &[u8], span: Range<usize>) -> u64 {
    (&bytes[span.start..]).get_uint_le(span.len())
}

fn any_link() -> Link {
    Link {
        copies: [Address::new(0, fastrand::u64(100..200)), Address::new(1, 300)],
        checksum: fastrand::u32(..),
    }
}

fn any_superblock() -> Superblock {
    let device_index = fastrand::usize(..2);
    let features = one_of(&[Features::empty(), Features::SPILLS, Features::all()]);
    let spills = SpillChain {
        newest: any_link(),
        directory_blocks: 1,
    };
    Superblock {
        store_id: [7; 16],
        device_index,
        device_blocks: one_of(&[48, 4096]),
        generation: 9,
        epoch: 3,
        log_blocks: if device_index == 0 { 16 } else { 0 },
        log_start: LogPosition {
            sequence: 70,
            block: one_of(&[0, 15]),
        },
        checkpoint: Some(any_link()),
        log_reached: 72,
        is_trimmed: fastrand::bool(),
        features,
        spills: Some(spills).filter(|_| !features.is_empty()),
        tags: vec![0, 5],
    }
}

/// The first rule that a superblock with a good checksum and of our version breaks.
fn broken_rule(block: &[u8]) -> Option<&'static str> {
    let device_index = number(block, 12..14);
    let tag_count = number(block, 14..16);
    let device_blocks = number(block, 32..40);
    let log_blocks = number(block, 52..56);
    let has_log = device_index == 0;
    let features = number(block, 100..104);
    let has_spills = number(block, 108..116) != 0;
    let rules = [
        ("version 0", number(block, 8..12) == 0),
        (
            "version and features disagree",
            (number(block, 8..12) == 1) != (features == 0),
        ),
        ("no tag of its own", device_index >= tag_count),
        ("too many tags", tag_count > 64),
        ("too few blocks", device_blocks < RESERVED_BLOCKS + log_blocks),
        ("too many blocks", device_blocks >= 1 << 48),
        ("generation too high", number(block, 40..48) >= 1 << 62),
        ("epoch too high", number(block, 48..52) == u64::from(u32::MAX)),
        ("log too small", has_log && log_blocks < 16),
        ("log too large", has_log && log_blocks > 65_536),
        ("sequence too high", number(block, 56..64) >= 1 << 62),
        ("start outside the log", has_log && number(block, 64..68) >= log_blocks),
        ("spills without their feature", has_spills && features & 1 == 0),
        ("spills without a directory", has_spills && number(block, 124..128) == 0),
    ];
    let (rule, _) = rules.into_iter().find(|(_, is_broken)| *is_broken)?;
    Some(rule)
}

#[test]
fn a_superblock_is_valid_exactly_if_it_keeps_every_rule() {
    let expected = [
        "no magic",
        "bad checksum",
        "newer",
        "valid",
        "unknown features",
        "version 0",
        "version and features disagree",
        "spills without their feature",
        "spills without a directory",
        "no tag of its own",
        "too many tags",
        "too few blocks",
        "too many blocks",
        "generation too high",
        "epoch too high",
        "log too small",
        "log too large",
        "sequence too high",
        "start outside the log",
    ];
    assert_verdicts(&expected, || {
        let mut superblock = any_superblock();
        superblock.device_blocks <<= one_of(&[0, 0, 20]);
        let mut block = padded_to_a_block(&superblock.encode());
        mutate(&mut block[one_of(&[0..96, 0..96, 100..128])]);
        seal(&mut block, SECTOR_CHECKSUM_OFFSET);
        let has_bad_checksum = one_in(20);
        if has_bad_checksum {
            block[fastrand::usize(8..512)] ^= 1;
        }

        let found = Superblock::decode(&block);
        let version = number(&block, 8..12);
        if !block.starts_with(b"KANTELE\0") {
            assert!(matches!(found, Found::Nothing));
            "no magic"
        } else if has_bad_checksum {
            assert!(matches!(found, Found::Damaged));
            "bad checksum"
        } else if version > 2 {
            assert!(matches!(found, Found::Newer(named) if u64::from(named) == version));
            "newer"
        } else if version == 2 && number(&block, 100..104) > 31 {
            assert!(
                matches!(found, Found::UnknownFeatures(flags) if u64::from(flags) == number(&block, 100..104) & !31)
            );
            "unknown features"
        } else if let Some(rule) = broken_rule(&block) {
            assert!(matches!(found, Found::Damaged), "accepted with {rule}");
            rule
        } else {
            let Found::Valid(decoded) = found else {
                panic!("a valid superblock was refused");
            };
            assert_superblock_is_faithful(&decoded, block);
            "valid"
        }
    });
}

fn assert_superblock_is_faithful(decoded: &Superblock, mut block: Vec<u8>) {
    // Nothing is kept of a link that points nowhere, or of the place for tags that the superblock does not count.
    if decoded.checkpoint.is_none() {
        assert_eq!(number(&block, 72..80), 0);
        block[68..88].fill(0);
    }
    if decoded.spills.is_none() {
        block[104..128].fill(0);
    }
    block[252 + 4 * decoded.tags.len()..SECTOR_CHECKSUM_OFFSET].fill(0);
    seal(&mut block, SECTOR_CHECKSUM_OFFSET);
    assert_eq!(decoded.encode(), block[..512]);
}

#[test]
fn a_batch_header_is_read_exactly_if_its_magic_and_checksum_hold() {
    assert_verdicts(&["no magic", "bad checksum", "valid"], || {
        let header = BatchHeader {
            store_id: [7; 16],
            sequence: 70,
            epoch: 3,
            payload_bytes: 100,
            payload_checksum: 0x1234_5678,
        };
        let mut encoded = header.encode().to_vec();
        mutate(&mut encoded);
        seal(&mut encoded, BATCH_CHECKSUM_OFFSET);
        let has_bad_checksum = one_in(4);
        if has_bad_checksum {
            encoded[fastrand::usize(4..BatchHeader::BYTES)] ^= 1;
        }

        let decoded = BatchHeader::decode(&padded_to_a_block(&encoded));
        if !encoded.starts_with(b"KLOG") {
            assert!(decoded.is_none());
            "no magic"
        } else if has_bad_checksum {
            assert!(decoded.is_none());
            "bad checksum"
        } else {
            let again = decoded.expect("a valid header was refused").encode().to_vec();
            assert_eq!(again, encoded);
            "valid"
        }
    });
}

#[test]
fn a_mark_is_read_exactly_if_its_magic_and_checksum_hold() {
    const HOST_OFFSET: usize = 81;
    let expected = ["no magic", "bad checksum", "valid", "valid, but the host is no text"];
    assert_verdicts(&expected, || {
        let mark = Mark {
            store_id: [7; 16],
            token: [8; 16],
            beats: 70,
            lease_ms: 2000,
            lock_scope: [9; 24],
            owner: Process {
                host: "väinö".into(),
                id: 7,
            },
        };
        let mut block = padded_to_a_block(&mark.encode());
        mutate(&mut block[..96]);
        seal(&mut block, SECTOR_CHECKSUM_OFFSET);
        let has_bad_checksum = one_in(4);
        if has_bad_checksum {
            block[fastrand::usize(8..512)] ^= 1;
        }

        let decoded = Mark::decode(&block);
        if !block.starts_with(b"KOWNER\0\0") {
            assert!(decoded.is_none());
            return "no magic";
        }
        if has_bad_checksum {
            assert!(decoded.is_none());
            return "bad checksum";
        }
        let decoded = decoded.expect("a valid mark was refused");
        let host = &block[HOST_OFFSET..][..usize::from(block[HOST_OFFSET - 1])];
        assert_eq!(decoded.owner.host, String::from_utf8_lossy(host));
        assert_eq!(decoded.encode()[..HOST_OFFSET - 1], block[..HOST_OFFSET - 1]);
        match str::from_utf8(host) {
            Ok(_) => "valid",
            Err(_) => "valid, but the host is no text",
        }
    });
}

/// What is wrong with a directory block, by the layout of `docs/store-format.md`.
fn directory_defect(block: &[u8]) -> Option<&'static str> {
    let mut frames = block[24..].chunks(24);
    for _ in 0..number(block, 20..24) {
        let frame = frames.next().expect("the last chunk is short, and ends the loop");
        let extent_bytes = number(frame, 8..12) * BLOCK_BYTES as u64;
        if extent_bytes == 0 {
            return Some("an extent is empty");
        }
        if frame.len() < 24 {
            return Some("a record ends early");
        }
        let bytes = number(frame, 12..16);
        let first_record = number(frame, 20..24);
        if first_record > bytes || bytes > extent_bytes || extent_bytes > 256 << 10 {
            return Some("a frame's sizes disagree");
        }
    }
    None
}

#[test]
fn a_directory_comes_back_as_it_was_or_its_defect_is_named() {
    let expected = [
        "valid",
        "an extent is empty",
        "a frame's sizes disagree",
        "a record ends early",
    ];
    assert_verdicts(&expected, || {
        let any_frame = |_| {
            let blocks = one_of(&[1, 64]);
            let bytes = blocks * 4096 - one_of(&[0, 1]);
            Frame {
                extent: Extent {
                    start: Address::new(0, 100),
                    blocks,
                },
                bytes,
                checksum: 0x1234_5678,
                first_record: one_of(&[0, bytes]),
            }
        };
        let directory = Directory {
            next: Some(any_link()),
            frames: (0..one_of(&[1, 3, Directory::FRAMES_MAX])).map(any_frame).collect(),
        };
        let mut block = directory.encode();
        // With this, a count that is too high runs into the end of the block, and not into an empty extent.
        block[BLOCK_BYTES - 16..].fill(1);
        mutate(&mut block[..96]);

        match (Directory::decode(&block), directory_defect(&block)) {
            (Ok(decoded), None) => {
                let start = if decoded.next.is_some() { 0 } else { 20 };
                let end = 24 + 24 * narrow::<usize, _>(number(&block, 20..24));
                assert_eq!(decoded.encode()[start..end], block[start..end]);
                "valid"
            }
            (Ok(_), Some(defect)) => panic!("accepted, though {defect}"),
            (Err(Malformed(cause)), defect) => {
                assert_eq!(Some(cause), defect);
                cause
            }
        }
    });
}

/// The head of a bucket, an object, an upload or a part.
fn any_head() -> HeadBuf {
    let id = 5u64.to_be_bytes();
    let key = match fastrand::u8(..4) {
        0 => b"bname".to_vec(),
        1 => [b"o", &id[..], "avaín".as_bytes()].concat(),
        2 => [b"u", &id[..], b"key\0", &id[..]].concat(),
        _ => [b"p", &id[..], &id[..], &[0, 1]].concat(),
    };
    HeadBuf::new(&key, 1000, &id)
}

/// A blob of at least three blocks, in two extents.
fn any_blob() -> PlainBlob {
    let bytes = one_of(&[9000, 1 << 20, (1 << 20) + 1]);
    let extent = |block, blocks| Extent {
        start: Address::new(0, block),
        blocks,
    };
    PlainBlob {
        bytes,
        extents: [extent(100, 2), extent(200, blob::blocks(bytes) - 2)]
            .into_iter()
            .collect(),
        map: None,
        checksums: (0..blob::checksum_count(bytes)).collect(),
    }
}

/// A blob whose three extents are listed in a map of one block.
fn mapped_blob() -> PlainBlob {
    PlainBlob {
        extents: [Extent::block(Address::new(0, 100))].into(),
        map: Some(MapSummary {
            extent_count: 3,
            checksum: 7,
        }),
        ..any_blob()
    }
}

fn any_encoded_record() -> Vec<u8> {
    let fingerprint = Fingerprinter::default().finish();
    let (head, other) = (any_head(), any_head());
    let (head, key) = (head.head(), other.head().key());
    let mut sources = KeyList::default();
    sources.push(head.key());
    sources.push(key);
    encoded(&match fastrand::u8(..12) {
        0 => Record::Put(head, any_blob()),
        1 => Record::Remove(key),
        2 => Record::RemovePrefix(b"p".into()),
        3 => Record::Join(head, fingerprint, sources),
        4 => Record::Relabel(head, fingerprint),
        5 => Record::Piece(any_blob()),
        6 => Record::Gather(head, 2),
        7 => Record::Move(head, fingerprint, key),
        8 => Record::Share(head, fingerprint, key),
        9 => Record::PutShared(head, any_blob()),
        10 => Record::GatherShared(head, 2),
        _ => Record::Put(head, mapped_blob()),
    })
}

/// Readers index into a blob's extents and checksums by its size, without a further check.
fn assert_consistent(blob: &PlainBlob) {
    let blocks: u32 = blob.extents.iter().map(|extent| extent.blocks).sum();
    assert!(blob.bytes <= PART_BYTES_MAX);
    match blob.map {
        None => assert_eq!(blocks, blob::blocks(blob.bytes)),
        Some(map) => assert_eq!(blocks, extent_map::blocks(map.extent_count as usize)),
    }
    assert_eq!(blob.checksums.len(), blob::checksum_count(blob.bytes) as usize);
}

/// Decodes a record, checks one that is accepted, and returns its kind or the reason for its refusal.
fn record_verdict(encoded: &[u8]) -> &'static str {
    let mut rest = encoded;
    let record = match Record::decode(&mut rest) {
        Ok(record) => record,
        Err(Malformed(cause)) => return cause,
    };
    let mut again = Vec::new();
    record.encode(&mut again);
    assert_eq!([&again, rest].concat(), encoded);

    if let Record::Put(_, blob) | Record::PutShared(_, blob) | Record::Piece(blob) = &record {
        assert_consistent(blob);
    }
    match record {
        Record::Put(..) => "put",
        Record::Remove(_) => "remove",
        Record::RemovePrefix(_) => "remove prefix",
        Record::Join(..) => "join",
        Record::Relabel(..) => "relabel",
        Record::Piece(_) => "piece",
        Record::Gather(..) => "gather",
        Record::Move(..) => "move",
        Record::Share(..) => "share",
        Record::PutShared(..) => "put shared",
        Record::GatherShared(..) => "gather shared",
    }
}

fn encoded(record: &Record) -> Vec<u8> {
    let mut bytes = Vec::new();
    record.encode(&mut bytes);
    bytes
}

#[test]
fn a_record_comes_back_as_it_was_or_is_refused_with_a_reason() {
    let expected = [
        "put",
        "remove",
        "remove prefix",
        "join",
        "relabel",
        "piece",
        "gather",
        "move",
        "share",
        "put shared",
        "gather shared",
        "a map's count of extents does not fit its blob",
        "a record ends early",
        "a record is longer than its fields",
        "a record is of an unknown kind",
        "an entry has no valid key",
        "an extent is empty",
        "a blob is too long",
        "a blob has too many blocks",
        "a blob has too few blocks",
    ];
    assert_verdicts(&expected, || {
        let mut bytes = any_encoded_record();
        assert!(Record::decode(&mut &bytes[..]).is_ok());
        mutate(&mut bytes);
        record_verdict(&bytes)
    });
}

#[test]
fn each_defect_of_a_record_gets_its_own_reason() {
    let with_blob = |change: fn(&mut PlainBlob)| {
        let mut blob = any_blob();
        change(&mut blob);
        record_verdict(&encoded(&Record::Piece(blob)))
    };
    assert_eq!(with_blob(|_| {}), "piece");
    assert_eq!(with_blob(|blob| blob.bytes = PART_BYTES_MAX + 1), "a blob is too long");
    assert_eq!(with_blob(|blob| blob.extents[0].blocks = 0), "an extent is empty");
    assert_eq!(
        with_blob(|blob| blob.extents[0].blocks += 1),
        "a blob has too many blocks"
    );
    assert_eq!(
        with_blob(|blob| blob.extents[0].blocks -= 1),
        "a blob has too few blocks"
    );
    assert_eq!(with_blob(|blob| blob.checksums.clear()), "a record ends early");
    assert_eq!(
        with_blob(|blob| blob.checksums.push(0)),
        "a record is longer than its fields"
    );

    let with_head = |kind: u8, key: &[u8], attributes: &[u8]| {
        let key_bytes: u16 = narrow(key.len());
        let head = [&key_bytes.to_le_bytes(), key, &[0; 8], attributes].concat();
        let mut bytes = Vec::new();
        bytes.put_u32_le(narrow(1 + 4 + head.len() + 4));
        bytes.put_u8(kind);
        bytes.put_u32_le(narrow(head.len()));
        bytes.put_slice(&head);
        bytes.put_u32_le(0);
        record_verdict(&bytes)
    };
    const GATHER: u8 = 7;
    assert_eq!(with_head(GATHER, b"bname", b"bucketid"), "gather");
    assert_eq!(with_head(0, b"bname", b"bucketid"), "a record is of an unknown kind");
    assert_eq!(with_head(12, b"bname", b"bucketid"), "a record is of an unknown kind");
    assert_eq!(with_head(GATHER, b"bname", b"no id"), "an entry has no valid key");
    assert_eq!(with_head(GATHER, b"sbucketid", b"8 bytes.\x01rules"), "gather");
    assert_eq!(
        with_head(GATHER, b"sbucketid", b"8 bytes.\x04"),
        "an entry has no valid key"
    );
    let bad_keys: [&[u8]; 8] = [
        b"sbucketid",
        b"",
        b"xbucketid",
        b"b\xff",
        b"oshort",
        b"obucketid\xff",
        b"ubucketidshort",
        b"pbucketiduploadid1",
    ];
    for key in bad_keys {
        assert_eq!(with_head(GATHER, key, b"bucketid"), "an entry has no valid key");
    }
}
