//! The fields that manifests and outcomes are made of: little-endian numbers, and texts behind a 16-bit length.

/// Why bytes are no manifest, or no outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("it ends in the middle of a field")]
    Truncated,
    #[error("it goes on after its last key")]
    TooLong,
    #[error("its {0} has a value that does not exist")]
    BadField(&'static str),
    #[error("it has more than {limit} {what}")]
    Limit { what: &'static str, limit: usize },
}

/// The bytes that have not been decoded yet.
#[derive(Clone, Copy)]
pub struct Fields<'a>(pub &'a [u8]);

impl<'a> Fields<'a> {
    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..count).ok_or(Malformed::Truncated)
    }

    fn array<const BYTES: usize>(&mut self) -> Result<[u8; BYTES], Malformed> {
        let (array, rest) = self.0.split_first_chunk().ok_or(Malformed::Truncated)?;
        self.0 = rest;
        Ok(*array)
    }

    pub fn u8(&mut self) -> Result<u8, Malformed> {
        self.array().map(u8::from_le_bytes)
    }

    pub fn u16(&mut self) -> Result<u16, Malformed> {
        self.array().map(u16::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, Malformed> {
        self.array().map(u64::from_le_bytes)
    }

    pub fn flag(&mut self, name: &'static str) -> Result<bool, Malformed> {
        match self.u8()? {
            0 => Ok(false),
            1 => Ok(true),
            _ => Err(Malformed::BadField(name)),
        }
    }

    /// A count that must not exceed `limit`.
    pub fn count(&mut self, what: &'static str, limit: usize) -> Result<usize, Malformed> {
        let count = usize::from(self.u16()?);
        if count > limit {
            return Err(Malformed::Limit { what, limit });
        }
        Ok(count)
    }

    /// A text that need not be UTF-8.
    pub fn raw_text(&mut self) -> Result<&'a [u8], Malformed> {
        let length = self.u16()?;
        self.bytes(length.into())
    }

    pub fn text(&mut self, name: &'static str) -> Result<&'a str, Malformed> {
        str::from_utf8(self.raw_text()?).map_err(|_| Malformed::BadField(name))
    }
}

pub fn put_count(output: &mut Vec<u8>, count: usize) {
    let count = u16::try_from(count).expect("the writer keeps within the limits");
    output.extend(count.to_le_bytes());
}

pub fn put_text(output: &mut Vec<u8>, text: impl AsRef<[u8]>) {
    put_count(output, text.as_ref().len());
    output.extend_from_slice(text.as_ref());
}
