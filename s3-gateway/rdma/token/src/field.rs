//! The numbers of fixed width that tokens are made of.

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    #[error("the RDMA token's fields are malformed")]
    Malformed,
    #[error("hipObject's first dialect connects too late to work")]
    HipObjectV1,
    #[error("the RDMA token is of an unknown scheme")]
    UnknownScheme,
}

/// Whether a text is exactly `digits` hex digits, of either case.
pub(crate) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Parses a number of exactly `digits` hex digits.
pub fn hex_field<T: TryFrom<u128>>(text: &str, digits: usize) -> Result<T, TokenError> {
    // The parser alone would also take a sign.
    if !is_hex(text, digits) {
        return Err(TokenError::Malformed);
    }
    let number = u128::from_str_radix(text, 16).map_err(|_| TokenError::Malformed)?;
    number.try_into().map_err(|_| TokenError::Malformed)
}
