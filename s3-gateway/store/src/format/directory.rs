//! The chain of blocks that lists a checkpoint's frames. Each pointer carries the checksum of what it points to.

use bytes::{Buf, BufMut};

use super::{Address, BLOCK_BYTES, Extent, Malformed, narrow};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    /// Each block is there twice, since all the frames from there on would be lost with it.
    pub copies: [Address; 2],
    pub checksum: u32,
}

impl Link {
    pub(super) fn encode(link: Option<Self>, output: &mut impl BufMut) {
        output.put_u32_le(link.map_or(0, |link| link.checksum));
        link.map_or([Address(0); 2], |link| link.copies)
            .iter()
            .for_each(|address| output.put_u64_le(address.0));
    }

    pub(super) fn decode(input: &mut &[u8]) -> Option<Self> {
        let link = Self {
            checksum: input.get_u32_le(),
            copies: [(); 2].map(|()| Address(input.get_u64_le())),
        };
        (link.copies[0].0 != 0).then_some(link)
    }
}

/// A slice of the checkpoint's stream of records.
#[derive(Clone, Copy, Debug)]
pub struct Frame {
    pub extent: Extent,
    pub bytes: u32,
    pub checksum: u32,
    /// Where the first record starts that starts here, or `bytes`. Salvage resumes there after a damaged frame.
    pub first_record: u32,
}

impl Frame {
    pub const BYTES_MAX: usize = 256 << 10;
}

pub struct Directory {
    pub next: Option<Link>,
    pub frames: Vec<Frame>,
}

impl Directory {
    pub const FRAMES_MAX: usize = (BLOCK_BYTES - 24) / 24;

    pub fn encode(&self) -> Vec<u8> {
        let mut block = Vec::with_capacity(BLOCK_BYTES);
        Link::encode(self.next, &mut block);
        block.put_u32_le(narrow(self.frames.len()));
        for frame in &self.frames {
            frame.extent.encode(&mut block);
            block.put_u32_le(frame.bytes);
            block.put_u32_le(frame.checksum);
            block.put_u32_le(frame.first_record);
        }
        block.resize(BLOCK_BYTES, 0);
        block
    }

    pub fn decode(mut block: &[u8]) -> Result<Self, Malformed> {
        let input = &mut block;
        let next = Link::decode(input);
        let frames = (0..input.try_get_u32_le()?).map(|_| {
            let frame = Frame {
                extent: Extent::decode(input)?,
                bytes: input.try_get_u32_le()?,
                checksum: input.try_get_u32_le()?,
                first_record: input.try_get_u32_le()?,
            };
            let fits = (frame.bytes as usize..=Frame::BYTES_MAX).contains(&frame.extent.bytes());
            (fits && frame.first_record <= frame.bytes)
                .then_some(frame)
                .ok_or(Malformed("a frame's sizes disagree"))
        });
        Ok(Self {
            next,
            frames: frames.collect::<Result<_, _>>()?,
        })
    }
}
