//! The text fields of control messages.

use std::fmt;

/// A text field of `N` bytes, padded with NULs or full. It prints quoted and escaped, since a client chose it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Text<const N: usize>([u8; N]);

impl<const N: usize> Text<N> {
    /// Makes a field of as much of `text` as fits, up to its first NUL.
    pub fn clipped(text: impl AsRef<[u8]>) -> Self {
        let text = before_nul(text.as_ref());
        let kept = text.len().min(N);
        let mut field = [0; N];
        field[..kept].copy_from_slice(&text[..kept]);
        Self(field)
    }

    /// The text without its padding.
    pub fn as_bytes(&self) -> &[u8] {
        before_nul(&self.0)
    }

    /// The text as a string, with a replacement character for whatever is not UTF-8.
    pub fn lossy(&self) -> String {
        String::from_utf8_lossy(self.as_bytes()).into_owned()
    }

    /// Reads the field at `offset` of a message.
    pub(crate) fn at(message: &[u8], offset: usize) -> Self {
        Self::clipped(&message[offset..offset + N])
    }

    /// The whole field, as it travels.
    pub(crate) fn padded(&self) -> &[u8; N] {
        &self.0
    }
}

fn before_nul(bytes: &[u8]) -> &[u8] {
    match bytes.iter().position(|&byte| byte == 0) {
        Some(nul) => &bytes[..nul],
        None => bytes,
    }
}

impl<const N: usize> fmt::Debug for Text<N> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.lossy().fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_ends_at_its_first_nul_and_prints_escaped() {
        assert_eq!(Text::<8>::clipped(b"11\0junk"), Text::clipped("11"));
        assert_eq!(format!("{:?}", Text::<4>::clipped("a\nbcdef")), r#""a\nbc""#);
    }
}
