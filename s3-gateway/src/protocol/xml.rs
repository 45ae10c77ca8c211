//! Writing and reading S3's XML documents.

use std::borrow::Cow;
use std::fmt::{self, Display, Write};
use std::sync::LazyLock;

use bytes::Bytes;
use kantele_runtime::Helper;
use serde::de::DeserializeOwned;

use crate::protocol::error::{Code, Result};

/// A document up to this size is parsed on the reactor. A large one would hold the reactor for milliseconds.
const INLINE_BYTES_MAX: usize = 16 << 10;
const DECLARATION: &str = r#"<?xml version="1.0" encoding="UTF-8"?>"#;
const NAMESPACE_ATTRIBUTE: &str = r#" xmlns="http://s3.amazonaws.com/doc/2006-03-01/""#;

/// A document that is being written. Values are escaped. Tags are not, so a tag never comes from a client.
pub struct Xml {
    text: String,
    root: &'static str,
}

impl Xml {
    /// Begins a document, and opens its root element.
    pub fn new(root: &'static str) -> Self {
        // Clients look for an error document without a namespace.
        let namespace = if root == "Error" { "" } else { NAMESPACE_ATTRIBUTE };
        Self {
            text: format!("{DECLARATION}\n<{root}{namespace}>"),
            root,
        }
    }

    /// Begins a piece from the middle of a document, which is ended with [`Xml::take`].
    pub fn fragment(capacity: usize) -> Self {
        Self {
            text: String::with_capacity(capacity),
            root: "",
        }
    }

    /// Opens an element. In `tag`, attributes may follow the element's name.
    pub fn open(&mut self, tag: &str) -> &mut Self {
        self.text.extend(["<", tag, ">"]);
        self
    }

    /// Closes the element that was opened with this `tag`.
    pub fn close(&mut self, tag: &str) -> &mut Self {
        let name = tag.split(' ').next().unwrap_or(tag);
        self.text.extend(["</", name, ">"]);
        self
    }

    /// Writes a value into the element that is open.
    pub fn text(&mut self, value: impl Display) -> &mut Self {
        write!(Escaper(&mut self.text), "{value}").expect("writing to a string cannot fail");
        self
    }

    /// Writes an element around what `contents` writes. In `tag`, attributes may follow the element's name.
    pub fn element(&mut self, tag: &str, contents: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        self.open(tag);
        contents(self);
        self.close(tag)
    }

    /// Writes an element that holds a value.
    pub fn field(&mut self, tag: &str, value: impl Display) -> &mut Self {
        self.element(tag, |xml| xml.text(value))
    }

    /// Writes an element that holds a value, if there is a value.
    pub fn optional(&mut self, tag: &str, value: Option<impl Display>) -> &mut Self {
        match value {
            Some(value) => self.field(tag, value),
            None => self,
        }
    }

    /// Writes a `Key` that only echoes the request's key, unless that would make strict parsers refuse the document.
    pub fn key(&mut self, key: &str) -> &mut Self {
        if is_legal(key) { self.field("Key", key) } else { self }
    }

    /// Writes an element that names a user, such as `Owner`.
    pub fn person(&mut self, tag: &str, name: &str) -> &mut Self {
        self.element(tag, |xml| xml.field("ID", name).field("DisplayName", name))
    }

    /// The size of the text that has been written and not taken.
    pub fn bytes(&self) -> usize {
        self.text.len()
    }

    /// Takes the text that has been written so far. Writing may go on, so a long document can be sent in pieces.
    pub fn take(&mut self) -> String {
        std::mem::take(&mut self.text)
    }

    /// Closes the root element, and takes the rest of the document's text.
    pub fn finish(&mut self) -> String {
        debug_assert!(!self.root.is_empty(), "a fragment has no root to close");
        self.close(self.root).take()
    }
}

/// Appends text to a document, with references in place of the characters that XML would not read as text.
struct Escaper<'a>(&'a mut String);

impl Write for Escaper<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for character in text.chars() {
            match character {
                '<' => self.0.push_str("&lt;"),
                '>' => self.0.push_str("&gt;"),
                '&' => self.0.push_str("&amp;"),
                '"' => self.0.push_str("&quot;"),
                // As S3 does. Strict parsers refuse most of these, which is what `encoding-type=url` is for.
                '\0'..' ' | '\u{fffe}' | '\u{ffff}' => write!(self.0, "&#x{:x};", u32::from(character))?,
                _ => self.0.push(character),
            }
        }
        Ok(())
    }
}

/// Whether XML 1.0 can carry this text at all, even with escapes.
pub fn is_legal(text: &str) -> bool {
    text.chars().all(is_legal_character)
}

fn is_legal_character(character: char) -> bool {
    matches!(character, '\t' | '\n' | '\r' | ' '..='\u{fffd}' | '\u{10000}'..)
}

/// A text for people to read, with a replacement for each character that would make strict parsers refuse its document.
pub fn legible(text: &str) -> Cow<'_, str> {
    if is_legal(text) {
        return text.into();
    }
    text.replace(|character| !is_legal_character(character), "\u{fffd}")
        .into()
}

/// Reads a document on the calling thread. Elements that `T` does not know are passed over.
pub fn parse<T: DeserializeOwned>(document: &[u8]) -> Result<T> {
    let Ok(text) = str::from_utf8(document) else {
        return Code::MalformedXML.fail("The XML is not UTF-8");
    };
    quick_xml::de::from_str(text).map_err(|error| {
        // The parser's message may quote any amount of the document, so it is cut short.
        let cause = error.to_string();
        Code::MalformedXML.because(format!("The XML is not valid: {cause:.200}"))
    })
}

/// Reads a request's document without holding the reactor: a helper thread parses large documents, one at a time.
pub async fn parse_document<T: DeserializeOwned + Send + 'static>(document: Bytes) -> Result<T> {
    /// `None` if the thread could not be started.
    static HELPER: LazyLock<Option<Helper>> = LazyLock::new(|| Helper::new("xml-parser").ok());
    /// Held for as long as the helper has a document. So the helper's queue holds no document whose request has gone.
    static HELPER_TURN: async_lock::Mutex<()> = async_lock::Mutex::new(());

    if document.len() <= INLINE_BYTES_MAX {
        return parse(&document);
    }
    let Some(helper) = HELPER.as_ref() else {
        return parse(&document);
    };
    let turn = HELPER_TURN.lock().await;
    // The call owns the turn, since the helper goes on if this future is dropped.
    let parse_in_turn = move || {
        let parsed = parse(&document);
        drop(turn);
        parsed
    };
    helper.run(parse_in_turn).await
}

#[cfg(test)]
mod tests {
    use kantele_runtime::Executor;

    use super::*;

    #[derive(serde::Deserialize)]
    struct Document {
        #[serde(rename = "Key")]
        key: String,
    }

    fn key_in(document: &str) -> Result<String, Code> {
        match parse::<Document>(document.as_bytes()) {
            Ok(document) => Ok(document.key),
            Err(error) => Err(error.code),
        }
    }

    /// A document whose key, `k`, follows unknown elements that are nested `depth` deep.
    fn with_nesting(depth: usize) -> String {
        format!("<a>{}{}<Key>k</Key></a>", "<b>".repeat(depth), "</b>".repeat(depth))
    }

    #[test]
    fn text_stays_text() {
        for key in ["</Key><Key>x", " padded ", " ", "a\r\nb\tc", "&amp;\"']]>", "\u{1}é"] {
            let document = Xml::new("Document").field("Key", key).finish();
            assert_eq!(key_in(&document), Ok(key.into()));
        }
    }

    #[test]
    fn a_documents_own_entities_are_not_expanded() {
        let with_key = |key| format!("<!DOCTYPE a [<!ENTITY e 'x'>]><a><Key>{key}</Key></a>");
        assert_eq!(key_in(&with_key("&amp;")), Ok("&".into()));
        assert_eq!(key_in(&with_key("&e;")), Err(Code::MalformedXML));
    }

    #[test]
    fn nesting_is_passed_over_without_using_up_the_stack() {
        assert_eq!(key_in(&with_nesting(200_000)), Ok("k".into()));
    }

    #[test]
    fn the_helper_reads_a_large_document_and_gives_its_turn_back() {
        Executor::new().unwrap().block_on(async {
            let key = "k".repeat(INLINE_BYTES_MAX);
            let document = Bytes::from(Xml::new("Document").field("Key", &key).finish());
            let cut_short = document.slice(..document.len() - 1);

            let refusal = parse_document::<Document>(cut_short).await.err().unwrap();
            assert_eq!(refusal.code, Code::MalformedXML);
            let parsed = parse_document::<Document>(document).await.unwrap();
            assert_eq!(parsed.key, key);
        });
    }
}
