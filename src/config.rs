//! Reading an SPDK JSON config as people save it: with a byte order mark, in UTF-16, with comments, CRLF or a
//! trailing comma. Each error is a message for the operator, with the file and the line.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs::{DecoderResult, UTF_8};
use jsonc_parser::ast::{Object, Value};
use jsonc_parser::common::Ranged;
use jsonc_parser::{CollectOptions, ParseOptions, parse_to_ast};
use spdk_target::ConfigEntry;

const FILE_BYTES_MAX: u64 = 64 << 20;

/// Reads the entries of a config, in their order in the file.
pub fn read(path: &Path) -> Result<Vec<ConfigEntry>, String> {
    parse(&path.display().to_string(), &read_bytes(path)?)
}

/// Reads the file of `--state`, which people may edit too. There is none until an RPC has changed something.
pub fn read_state(path: &Path) -> Result<Option<serde_json::Value>, String> {
    if path.try_exists().is_ok_and(|exists| !exists) {
        return Ok(None);
    }
    let name = path.display().to_string();
    let text = decode(&name, &read_bytes(path)?)?;
    Ok(Some(parse_json(&name, &text)?.into()))
}

fn read_bytes(path: &Path) -> Result<Vec<u8>, String> {
    let name = path.display();
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read the file {name}: {error}"))?;
    if bytes.len() as u64 > FILE_BYTES_MAX {
        return Err(format!("the file {name} has more than {} MiB", FILE_BYTES_MAX >> 20));
    }
    Ok(bytes)
}

fn parse(name: &str, bytes: &[u8]) -> Result<Vec<ConfigEntry>, String> {
    let text = decode(name, bytes)?;
    let root = parse_json(name, &text)?;
    Source::new(name, &text).entries(&root)
}

/// Decodes UTF-8, or what a byte order mark names. In the result, every line ends in a line feed.
fn decode(name: &str, bytes: &[u8]) -> Result<String, String> {
    let mut decoder = UTF_8.new_decoder();
    let capacity = decoder.max_utf8_buffer_length_without_replacement(bytes.len());
    let mut text = String::with_capacity(capacity.expect("the file's size is limited"));
    // This lets a last half character pass, which is what `echo >>` leaves in a file of UTF-16.
    let is_strict_at_end = false;
    let (result, _) = decoder.decode_to_string_without_replacement(bytes, &mut text, is_strict_at_end);

    // Some tools add a mark to text that has one already.
    let text = text.trim_start_matches('\u{feff}');
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    if result != DecoderResult::InputEmpty {
        let line = text.split('\n').count();
        let encoding = decoder.encoding().name();
        return Err(format!("{name}:{line}: the text is not {encoding}; save it as UTF-8"));
    }
    Ok(text)
}

fn parse_json<'t>(name: &str, text: &'t str) -> Result<Value<'t>, String> {
    let options = ParseOptions {
        allow_loose_object_property_names: false,
        allow_missing_commas: false,
        ..ParseOptions::default()
    };
    match parse_to_ast(text, &CollectOptions::default(), &options) {
        Ok(parsed) => parsed.value.ok_or_else(|| format!("the file {name} is empty")),
        Err(error) => {
            let line = error.line_display();
            let column = error.column_display();
            Err(format!("{name}:{line}:{column}: {}", error.kind()))
        }
    }
}

/// The file that a tree of JSON came from. Its methods check the tree's shape, and name the line of a mistake.
struct Source<'a> {
    name: &'a str,
    /// The offset of each line feed.
    line_ends: Vec<usize>,
}

impl<'a> Source<'a> {
    fn new(name: &'a str, text: &str) -> Self {
        let line_ends = text.match_indices('\n').map(|(offset, _)| offset).collect();
        Self { name, line_ends }
    }

    /// The entries of all subsystems.
    fn entries(&self, root: &Value<'_>) -> Result<Vec<ConfigEntry>, String> {
        let root = self.object(root, "the config")?;
        let mut entries = Vec::new();
        for subsystem in self.list(root, "subsystems")? {
            let subsystem = self.object_with_keys(subsystem, "a subsystem", &["subsystem", "config"])?;
            for item in self.list(subsystem, "config")? {
                // SPDK can save entries in batches.
                let batch = match item {
                    Value::Array(batch) => batch.elements.as_slice(),
                    single => std::slice::from_ref(single),
                };
                for entry in batch {
                    entries.push(self.entry(entry)?);
                }
            }
        }
        Ok(entries)
    }

    fn entry(&self, value: &Value<'_>) -> Result<ConfigEntry, String> {
        let entry = self.object_with_keys(value, "an entry", &["method", "params"])?;
        let Some(method) = entry.get_string("method") else {
            return Err(self.mistake(entry, "an entry needs a \"method\", as a string"));
        };
        let params = match entry.get("params").map(|property| &property.value) {
            None | Some(Value::NullKeyword(_)) => None,
            Some(params) => {
                self.object(params, "\"params\"")?;
                Some(params.clone().into())
            }
        };
        Ok(ConfigEntry {
            place: self.place(value),
            method: method.value.to_string(),
            params,
        })
    }

    /// Requires an object that has no key twice. `what` names the value in a message.
    fn object<'v, 't>(&self, value: &'v Value<'t>, what: &str) -> Result<&'v Object<'t>, String> {
        let Value::Object(object) = value else {
            return Err(self.mistake(value, &format!("{what} must be an object")));
        };
        let mut seen = HashSet::new();
        for property in &object.properties {
            let key = property.name.as_str();
            if !seen.insert(key) {
                return Err(self.mistake(property, &format!("the key {key:?} is given twice")));
            }
        }
        Ok(object)
    }

    /// Like [`Source::object`], and requires that each key is one of `allowed`.
    fn object_with_keys<'v, 't>(
        &self,
        value: &'v Value<'t>,
        what: &str,
        allowed: &[&str],
    ) -> Result<&'v Object<'t>, String> {
        let object = self.object(value, what)?;
        for property in &object.properties {
            let key = property.name.as_str();
            if !allowed.contains(&key) {
                let message = format!("{what} has no key {key:?}; it has {}", allowed.join(" and "));
                return Err(self.mistake(property, &message));
            }
        }
        Ok(object)
    }

    /// Requires a list under a key. SPDK saves an empty list as `null`.
    fn list<'v, 't>(&self, object: &'v Object<'t>, key: &str) -> Result<&'v [Value<'t>], String> {
        match object.get(key).map(|property| &property.value) {
            Some(Value::Array(array)) => Ok(&array.elements),
            Some(Value::NullKeyword(_)) => Ok(&[]),
            Some(other) => Err(self.mistake(other, &format!("{key:?} must be a list"))),
            None => Err(self.mistake(object, &format!("{key:?} is missing"))),
        }
    }

    /// The file and the line at which a node begins.
    fn place(&self, node: &impl Ranged) -> String {
        let lines_before = self.line_ends.partition_point(|&end| end < node.start());
        format!("{}:{}", self.name, lines_before + 1)
    }

    fn mistake(&self, node: &impl Ranged, message: &str) -> String {
        format!("{}: {message}", self.place(node))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = r#"{"subsystems": [ // a comment
        {"subsystem": "a", "config": null},
        {"subsystem": "b", "config": [
        {"method": "first", "params": {"name": "é", "size": 9007199254740993,}},
        [{"method": "second"}],]}]}"#;

    /// The text after a byte order mark, with each unit in the given order of bytes.
    fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
        format!("\u{feff}{text}").encode_utf16().flat_map(to_bytes).collect()
    }

    #[test]
    fn configs_load_as_people_save_them() {
        let files = [
            SAMPLE.into(),
            SAMPLE.replace('\n', "\r").into(),
            format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n")).into(),
            format!("\u{feff}\u{feff}{SAMPLE}").into(),
            utf16(SAMPLE, u16::to_le_bytes),
            utf16(SAMPLE, u16::to_be_bytes),
            [utf16(SAMPLE, u16::to_le_bytes), b"\n".into()].concat(),
        ];
        for bytes in files {
            let entries = parse("c", &bytes).unwrap();
            let [first, second] = &entries[..] else {
                panic!("there are {} entries", entries.len());
            };
            let params = serde_json::json!({"name": "é", "size": 9_007_199_254_740_993u64});
            assert_eq!(first.place, "c:4");
            assert_eq!(first.method, "first");
            assert_eq!(first.params, Some(params));
            assert_eq!(second.place, "c:5");
            assert_eq!(second.method, "second");
            assert_eq!(second.params, None);
        }
    }

    #[test]
    fn text_that_cannot_be_decoded_is_named_with_its_line() {
        let latin_1: Vec<u8> = SAMPLE.chars().map(|letter| u8::try_from(letter).unwrap()).collect();
        let message = parse("c", &latin_1).err().unwrap();
        assert_eq!(message, "c:4: the text is not UTF-8; save it as UTF-8");

        let lone_surrogate = vec![0x00, 0xdc];
        let broken = [utf16("{\n", u16::to_le_bytes), lone_surrogate].concat();
        let message = parse("c", &broken).err().unwrap();
        assert_eq!(message, "c:2: the text is not UTF-16LE; save it as UTF-8");
    }

    #[test]
    fn mistakes_are_named_with_their_line() {
        let cases = [
            (
                SAMPLE.replace("\"params\"", "\"parms\""),
                "c:4: an entry has no key \"parms\"",
            ),
            (
                SAMPLE.replace("\"size\"", "\"name\""),
                "c:4: the key \"name\" is given twice",
            ),
            (
                SAMPLE.replace("\"subsystems\"", "\"subsystem\""),
                "c:1: \"subsystems\" is missing",
            ),
            (SAMPLE.replace("null", "3"), "c:2: \"config\" must be a list"),
            (SAMPLE.replace("\"second\"", "second"), "c:5:"),
            ("[".repeat(100_000), "c:1:"),
            (" ".into(), "the file c is empty"),
        ];
        for (text, expected) in cases {
            let message = parse("c", text.as_bytes()).err().unwrap();
            assert!(message.starts_with(expected), "{message}");
        }
    }
}
