//! The chain of blocks that lists a checkpoint's frames. Each pointer carries the checksum of what it points to.

use bytes::{Buf, BufMut};

use super::address::{Address, Extent};
use super::codec::{Malformed, narrow};
use super::layout::BLOCK_BYTES;

/// Points to a block of the directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    /// Each block is there twice, since all the frames from there on would be lost with it.
    pub copies: [Address; 2],
    pub checksum: u32,
}

impl Link {
    const ENCODED_BYTES: usize = 4 + 2 * 8;
    /// How the absence of a link is stored. Address 0 is a superblock's, so no real link has it.
    const NONE: Self = Self {
        copies: [Address(0); 2],
        checksum: 0,
    };

    pub(super) fn encode(link: Option<Self>, output: &mut impl BufMut) {
        let link = link.unwrap_or(Self::NONE);
        output.put_u32_le(link.checksum);
        output.put_u64_le(link.copies[0].0);
        output.put_u64_le(link.copies[1].0);
    }

    pub(super) fn decode(input: &mut &[u8]) -> Option<Self> {
        let checksum = input.get_u32_le();
        let first = Address(input.get_u64_le());
        let second = Address(input.get_u64_le());
        if first == Self::NONE.copies[0] {
            return None;
        }
        Some(Self {
            copies: [first, second],
            checksum,
        })
    }
}

/// Points to a stretch of the checkpoint's stream of records. A record may run on from one frame into the next.
#[derive(Clone, Copy, Debug)]
pub struct Frame {
    pub extent: Extent,
    pub bytes: u32,
    pub checksum: u32,
    /// The offset of the first record that starts in this frame, or `bytes` if none does. A salvage resumes there
    /// after a damaged frame.
    pub first_record: u32,
}

const _: () = assert!(Frame::BYTES_MAX.is_multiple_of(BLOCK_BYTES));

impl Frame {
    pub const BYTES_MAX: usize = 256 << 10;
    const ENCODED_BYTES: usize = Extent::ENCODED_BYTES + 3 * 4;

    fn encode(&self, output: &mut Vec<u8>) {
        self.extent.encode(output);
        output.put_u32_le(self.bytes);
        output.put_u32_le(self.checksum);
        output.put_u32_le(self.first_record);
    }

    fn decode(input: &mut &[u8]) -> Result<Self, Malformed> {
        let frame = Self {
            extent: Extent::decode(input)?,
            bytes: input.try_get_u32_le()?,
            checksum: input.try_get_u32_le()?,
            first_record: input.try_get_u32_le()?,
        };
        let sizes_agree = frame.first_record <= frame.bytes
            && frame.bytes as usize <= frame.extent.bytes()
            && frame.extent.bytes() <= Self::BYTES_MAX;
        if !sizes_agree {
            return Err(Malformed("a frame's sizes disagree"));
        }
        Ok(frame)
    }
}

/// One block of the chain.
pub struct Directory {
    pub next: Option<Link>,
    pub frames: Vec<Frame>,
}

impl Directory {
    /// The link to the next block, and the number of frames.
    const HEADER_BYTES: usize = Link::ENCODED_BYTES + 4;
    pub const FRAMES_MAX: usize = (BLOCK_BYTES - Self::HEADER_BYTES) / Frame::ENCODED_BYTES;

    pub fn encode(&self) -> Vec<u8> {
        assert!(self.frames.len() <= Self::FRAMES_MAX);
        let mut block = Vec::with_capacity(BLOCK_BYTES);
        Link::encode(self.next, &mut block);
        block.put_u32_le(narrow(self.frames.len()));
        for frame in &self.frames {
            frame.encode(&mut block);
        }
        block.resize(BLOCK_BYTES, 0);
        block
    }

    pub fn decode(mut block: &[u8]) -> Result<Self, Malformed> {
        let next = Link::decode(&mut block);
        let frame_count = block.try_get_u32_le()?;
        let mut frames = Vec::new();
        for _ in 0..frame_count {
            frames.push(Frame::decode(&mut block)?);
        }
        Ok(Self { next, frames })
    }
}
