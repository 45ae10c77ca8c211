//! RFC 2047's encoded words, in which S3 returns a value of user metadata that is not ASCII. Many HTTP libraries
//! refuse any other bytes in a header.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

const WORD_START: &str = "=?UTF-8?B?";
const WORD_END: &str = "?=";
/// With this much text, a word stays within the RFC's 75 characters.
const TEXT_BYTES_PER_WORD: usize = 45;

/// The text in a header's value. Bytes that are not UTF-8 are taken for Latin-1, as HTTP once took them.
pub fn text_of(value: &[u8]) -> String {
    match str::from_utf8(value) {
        Ok(text) => text.into(),
        Err(_) => value.iter().copied().map(char::from).collect(),
    }
}

/// A stored value as it is sent.
pub fn encode(value: &[u8]) -> Cow<'_, [u8]> {
    if value.is_ascii() {
        return value.into();
    }
    let text = text_of(value);
    let mut words = Vec::new();
    let mut rest = text.as_str();
    while !rest.is_empty() {
        let (piece, behind) = rest.split_at(rest.floor_char_boundary(TEXT_BYTES_PER_WORD));
        words.push(format!("{WORD_START}{}{WORD_END}", BASE64_STANDARD.encode(piece)));
        rest = behind;
    }
    words.join(" ").into_bytes().into()
}

/// The value that [`encode`] turns into exactly these words, if there is one.
///
/// A client that writes back what it has read thus stores the text, and not its longer form.
pub fn decode(words: &[u8]) -> Option<Vec<u8>> {
    let mut value = Vec::new();
    for word in words.split(|&byte| byte == b' ') {
        let digits = word
            .strip_prefix(WORD_START.as_bytes())?
            .strip_suffix(WORD_END.as_bytes())?;
        BASE64_STANDARD.decode_vec(digits, &mut value).ok()?;
    }
    // An earlier release sends a stored value as it is, which it could not with a control character.
    let fits_a_header = http::HeaderValue::from_bytes(&value).is_ok();
    (fits_a_header && *encode(&value) == *words).then_some(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_not_ascii_is_encoded() {
        assert_eq!(*encode(b"plain\t=?text?="), *b"plain\t=?text?=");
        assert_eq!(*encode("Väinö".as_bytes()), *b"=?UTF-8?B?VsOkaW7Dtg==?=");
        assert_eq!(*encode(b"V\xe4in\xf6"), *b"=?UTF-8?B?VsOkaW7Dtg==?=");
    }

    #[test]
    fn a_long_value_is_cut_between_characters_into_short_words() {
        let value = "aé€😀".repeat(200);
        let words = encode(value.as_bytes());
        for word in words.split(|&byte| byte == b' ') {
            assert!(word.len() <= 75);
            let digits = &word[WORD_START.len()..word.len() - WORD_END.len()];
            assert!(String::from_utf8(BASE64_STANDARD.decode(digits).unwrap()).is_ok());
        }
        assert_eq!(decode(&words).unwrap(), value.as_bytes());
    }

    #[test]
    fn words_that_would_come_back_otherwise_are_left_alone() {
        for words in [
            "",
            "=?UTF-8?B?YQ==?=",
            "=?UTF-8?Q?=C3=A4?=",
            "=?UTF-8?B?5A==?=",
            "=?UTF-8?B?w6QK?=",
            "=?UTF-8?B?=",
        ] {
            assert_eq!(decode(words.as_bytes()), None, "{words}");
        }
    }
}
