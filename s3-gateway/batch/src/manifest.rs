//! The manifest: the memories that a batch uses, and then an entry for each key.

use crate::fields::{Fields, Malformed, put_count, put_text};
use crate::limits::{MEMORIES_MAX, PIECES_PER_KEY_MAX};

const PIECE_BYTES: usize = 18;

/// What a batch does with each of its keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Lookup,
    Get,
    Put,
    Delete,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Lookup, Self::Get, Self::Put, Self::Delete];

    pub fn name(self) -> &'static str {
        match self {
            Self::Lookup => "lookup",
            Self::Get => "get",
            Self::Put => "put",
            Self::Delete => "delete",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }

    fn has_pieces(self) -> bool {
        matches!(self, Self::Get | Self::Put)
    }
}

/// A token for any window of one memory. It gives the way to the memory, and its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryName<'a> {
    /// Whether the token is in the dialect hipobj-rc-v3, which has a header and a syntax of its own.
    pub is_dial: bool,
    pub token: &'a str,
}

/// A span of one of the batch's memories. In a batch without memories, only its length counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Piece {
    /// The memory's place in the manifest.
    pub memory: u16,
    /// What a token for this span would have as its address.
    pub address: u64,
    pub bytes: u64,
}

/// The pieces that one value is gathered from or scattered over, in order.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pieces<'a>(&'a [[u8; PIECE_BYTES]]);

impl<'a> Pieces<'a> {
    pub fn iter(self) -> impl ExactSizeIterator<Item = Piece> + 'a {
        self.0.iter().map(|encoded| {
            let mut fields = Fields(encoded);
            let whole = "a piece has all of its fields";
            Piece {
                memory: fields.u16().expect(whole),
                address: fields.u64().expect(whole),
                bytes: fields.u64().expect(whole),
            }
        })
    }

    /// The length of all pieces together, or `u64::MAX` if it is more.
    pub fn bytes(self) -> u64 {
        self.iter().fold(0, |sum, piece| piece.bytes.saturating_add(sum))
    }
}

/// What a batch says about one key, but for its pieces. The fields that its kind lacks have their defaults.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Entry<'a> {
    /// It may be no valid key, which fails this entry alone.
    pub key: &'a [u8],
    /// Of a get: where in the object the range starts.
    pub offset: u64,
    /// Of a get: the ETag that the object must have. Empty for any.
    pub etag: &'a str,
    /// Of a put: the value's CRC64NVME.
    pub checksum: Option<u64>,
}

/// Decodes a manifest, entry by entry.
pub struct ManifestReader<'a> {
    kind: Kind,
    fields: Fields<'a>,
}

impl<'a> ManifestReader<'a> {
    /// Decodes the memories, and returns them with a reader that stands at the first entry.
    pub fn begin(kind: Kind, manifest: &'a [u8]) -> Result<(Vec<MemoryName<'a>>, Self), Malformed> {
        let mut fields = Fields(manifest);
        let mut memories = Vec::new();
        for _ in 0..fields.count("memories", MEMORIES_MAX)? {
            memories.push(MemoryName {
                is_dial: fields.flag("dialect")?,
                token: fields.text("token")?,
            });
        }
        Ok((memories, Self { kind, fields }))
    }

    pub fn entry(&mut self) -> Result<(Entry<'a>, Pieces<'a>), Malformed> {
        let fields = &mut self.fields;
        let mut entry = Entry {
            key: fields.raw_text()?,
            ..Entry::default()
        };
        if self.kind == Kind::Get {
            entry.offset = fields.u64()?;
            entry.etag = fields.text("ETag")?;
        }
        if self.kind == Kind::Put && fields.flag("flag for a checksum")? {
            entry.checksum = Some(fields.u64()?);
        }
        let mut pieces = Pieces::default();
        if self.kind.has_pieces() {
            let count = fields.count("pieces for one key", PIECES_PER_KEY_MAX)?;
            pieces = Pieces(fields.bytes(count * PIECE_BYTES)?.as_chunks().0);
        }
        Ok((entry, pieces))
    }

    /// Checks that nothing follows the last entry.
    pub fn finish(self) -> Result<(), Malformed> {
        if self.fields.0.is_empty() {
            Ok(())
        } else {
            Err(Malformed::TooLong)
        }
    }
}

/// Encodes a manifest. The caller keeps within the limits, and gives no text of 64 KiB or more.
pub struct ManifestWriter {
    kind: Kind,
    output: Vec<u8>,
}

impl ManifestWriter {
    pub fn begin(kind: Kind, memories: &[MemoryName<'_>]) -> Self {
        let mut output = Vec::new();
        put_count(&mut output, memories.len());
        for memory in memories {
            output.push(memory.is_dial.into());
            put_text(&mut output, memory.token);
        }
        Self { kind, output }
    }

    /// The most that an entry with so many pieces adds to a manifest.
    pub fn entry_bytes_max(entry: &Entry<'_>, piece_count: usize) -> usize {
        const FIXED_BYTES_MAX: usize = 14;
        FIXED_BYTES_MAX + entry.key.len() + entry.etag.len() + piece_count * PIECE_BYTES
    }

    pub fn add(&mut self, entry: &Entry<'_>, pieces: &[Piece]) {
        let output = &mut self.output;
        put_text(output, entry.key);
        if self.kind == Kind::Get {
            output.extend(entry.offset.to_le_bytes());
            put_text(output, entry.etag);
        }
        if self.kind == Kind::Put {
            output.push(entry.checksum.is_some().into());
            if let Some(checksum) = entry.checksum {
                output.extend(checksum.to_le_bytes());
            }
        }
        if self.kind.has_pieces() {
            put_count(output, pieces.len());
            for piece in pieces {
                output.extend(piece.memory.to_le_bytes());
                output.extend(piece.address.to_le_bytes());
                output.extend(piece.bytes.to_le_bytes());
            }
        }
    }

    pub fn finish(self) -> Vec<u8> {
        self.output
    }
}
