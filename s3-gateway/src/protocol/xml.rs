//! Writing and reading S3's XML documents.

use std::fmt::{Display, Write};
use std::sync::LazyLock;

use kantele_runtime::Helper;
use serde::de::DeserializeOwned;

use crate::protocol::error::{Code, Result};

const INLINE_BYTES_MAX: usize = 16 << 10;

pub struct Xml {
    text: String,
    root: &'static str,
}

struct Escaped<'a>(&'a mut String);

impl Write for Escaped<'_> {
    fn write_str(&mut self, text: &str) -> std::fmt::Result {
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

/// Whether XML 1.0 can carry this text at all.
pub fn is_legal(text: &str) -> bool {
    text.chars()
        .all(|character| matches!(character, '\t' | '\n' | '\r' | ' '..='\u{fffd}' | '\u{10000}'..))
}

impl Xml {
    pub fn new(root: &'static str) -> Self {
        // Clients look for an error document without a namespace.
        let namespace = if root == "Error" {
            ""
        } else {
            r#" xmlns="http://s3.amazonaws.com/doc/2006-03-01/""#
        };
        Self {
            text: format!("<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<{root}{namespace}>"),
            root,
        }
    }

    pub fn text(&mut self, value: impl Display) -> &mut Self {
        write!(Escaped(&mut self.text), "{value}").expect("a string takes anything");
        self
    }

    /// `tag` may carry attributes.
    pub fn element(&mut self, tag: &str, contents: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        self.text.extend(["<", tag, ">"]);
        contents(self)
            .text
            .extend(["</", tag.split(' ').next().unwrap_or(tag), ">"]);
        self
    }

    pub fn field(&mut self, tag: &str, value: impl Display) -> &mut Self {
        self.element(tag, |xml| xml.text(value))
    }

    pub fn optional(&mut self, tag: &str, value: Option<impl Display>) -> &mut Self {
        match value {
            Some(value) => self.field(tag, value),
            None => self,
        }
    }

    /// A key that only echoes the request's. It is left out where it would make strict parsers refuse the document.
    pub fn key(&mut self, key: &str) -> &mut Self {
        self.optional("Key", is_legal(key).then_some(key))
    }

    pub fn person(&mut self, tag: &str, name: &str) -> &mut Self {
        self.element(tag, |xml| xml.field("ID", name).field("DisplayName", name))
    }

    pub fn finish(&mut self) -> String {
        self.text.extend(["</", self.root, ">"]);
        std::mem::take(&mut self.text)
    }
}

pub fn parse<T: DeserializeOwned>(document: &[u8]) -> Result<T> {
    let text = str::from_utf8(document).map_err(|_| Code::MalformedXML.because("The XML is not UTF-8"))?;
    quick_xml::de::from_str(text).map_err(|error| {
        Code::MalformedXML.because(format!("The XML is not valid: {error:.200}", error = error.to_string()))
    })
}

/// A large document would hold the reactor for milliseconds, so a helper parses those, one at a time.
pub async fn parse_body<T: DeserializeOwned + Send + 'static>(document: &[u8]) -> Result<T> {
    static HELPER: LazyLock<Option<Helper>> = LazyLock::new(|| Helper::new("xml-parser").ok());
    static TURN: async_lock::Mutex<()> = async_lock::Mutex::new(());
    let Some(helper) = (document.len() > INLINE_BYTES_MAX).then(|| HELPER.as_ref()).flatten() else {
        return parse(document);
    };
    let (turn, copy) = (TURN.lock().await, document.to_vec());
    helper.run(move || (parse(&copy), turn).0).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(serde::Deserialize)]
    struct Document {
        #[serde(rename = "Key")]
        key: String,
    }

    #[test]
    fn text_stays_text() {
        for key in ["</Key><Key>x", " padded ", " ", "a\r\nb\tc", "&amp;\"']]>", "\u{1}é"] {
            let text = Xml::new("Document").field("Key", key).finish();
            assert_eq!(parse::<Document>(text.as_bytes()).unwrap().key, key);
        }
    }

    #[test]
    fn entities_are_not_expanded_and_depth_is_harmless() {
        assert!(parse::<Document>(b"<!DOCTYPE a [<!ENTITY e 'x'>]><a><Key>&e;</Key></a>").is_err());
        let deep = format!("<a>{}{}<Key>k</Key></a>", "<b>".repeat(200_000), "</b>".repeat(200_000));
        assert!(parse::<Document>(deep.as_bytes()).map_or(true, |document| document.key == "k"));
    }
}
