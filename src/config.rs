//! Reading an SPDK JSON config as people save it: with a byte order mark, comments, CRLF or a trailing comma.

use std::io::Read;
use std::path::Path;

use jsonc_parser::ast::{Object, Value};
use jsonc_parser::common::Ranged;
use jsonc_parser::{CollectOptions, ParseOptions, parse_to_ast};
use spdk_target::ConfigEntry;

const FILE_BYTES_MAX: u64 = 64 << 20;

pub fn read(path: &Path) -> Result<Vec<ConfigEntry>, String> {
    let (name, mut bytes) = (path.display().to_string(), Vec::new());
    let read = std::fs::File::open(path).and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes));
    match read.map_err(|error| format!("cannot read the config {name}: {error}"))? as u64 {
        0..=FILE_BYTES_MAX => parse(&name, &bytes),
        _ => Err(format!("the config {name} has more than {} MiB", FILE_BYTES_MAX >> 20)),
    }
}

fn decode(name: &str, bytes: &[u8]) -> Result<String, String> {
    let utf16 = |units: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&units.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
            .map_err(|_| format!("{name}: the text is not valid UTF-16"))
    };
    let text = match bytes {
        [0xff, 0xfe, units @ ..] => utf16(units, u16::from_le_bytes)?,
        [0xfe, 0xff, units @ ..] => utf16(units, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes.to_vec()).map_err(|error| {
            let line = bytes[..error.utf8_error().valid_up_to()]
                .split(|&byte| byte == b'\n')
                .count();
            format!("{name}:{line}: the text is not UTF-8; save it as that")
        })?,
    };
    Ok(text
        .trim_start_matches('\u{feff}')
        .replace("\r\n", "\n")
        .replace('\r', "\n"))
}

struct Source<'a> {
    name: &'a str,
    line_ends: Vec<usize>,
}

impl Source<'_> {
    fn place(&self, node: &impl Ranged) -> String {
        format!(
            "{}:{}",
            self.name,
            self.line_ends.partition_point(|&end| end < node.start()) + 1
        )
    }

    fn fail<T>(&self, node: &impl Ranged, message: &str) -> Result<T, String> {
        Err(format!("{}: {message}", self.place(node)))
    }

    /// An object with no key twice, and with no keys but `allowed` if those are given.
    fn object<'v, 't>(&self, value: &'v Value<'t>, what: &str, allowed: &[&str]) -> Result<&'v Object<'t>, String> {
        let Value::Object(object) = value else {
            return self.fail(value, &format!("{what} must be an object"));
        };
        let mut seen = std::collections::HashSet::new();
        for property in &object.properties {
            let key = property.name.as_str();
            if !seen.insert(key) {
                return self.fail(property, &format!("the key {key:?} is given twice"));
            } else if !allowed.is_empty() && !allowed.contains(&key) {
                return self.fail(
                    property,
                    &format!("{what} has no key {key:?}; it has {}", allowed.join(" and ")),
                );
            }
        }
        Ok(object)
    }

    fn list<'v, 't>(&self, object: &'v Object<'t>, key: &str) -> Result<&'v [Value<'t>], String> {
        match object.get(key).map(|property| &property.value) {
            Some(Value::Array(array)) => Ok(&array.elements),
            Some(Value::NullKeyword(_)) => Ok(&[]),
            Some(other) => self.fail(other, &format!("{key:?} must be a list")),
            None => self.fail(object, &format!("{key:?} is missing")),
        }
    }

    fn entry(&self, value: &Value<'_>) -> Result<ConfigEntry, String> {
        let entry = self.object(value, "an entry", &["method", "params"])?;
        let Some(method) = entry.get_string("method") else {
            return self.fail(entry, "an entry needs a \"method\", as a string");
        };
        let params = entry
            .get("params")
            .map(|property| &property.value)
            .filter(|params| !matches!(params, Value::NullKeyword(_)));
        params
            .map(|params| self.object(params, "\"params\"", &[]))
            .transpose()?;
        Ok(ConfigEntry {
            place: self.place(value),
            method: method.value.to_string(),
            params: params.cloned().map(Into::into),
        })
    }
}

fn parse(name: &str, bytes: &[u8]) -> Result<Vec<ConfigEntry>, String> {
    let text = decode(name, bytes)?;
    let options = ParseOptions {
        allow_loose_object_property_names: false,
        allow_missing_commas: false,
        ..ParseOptions::default()
    };
    let parsed = parse_to_ast(&text, &CollectOptions::default(), &options);
    let root = parsed
        .map_err(|error| {
            format!(
                "{name}:{}:{}: {}",
                error.line_display(),
                error.column_display(),
                error.kind()
            )
        })?
        .value;
    let root = root.ok_or_else(|| format!("the config {name} is empty"))?;

    let source = Source {
        name,
        line_ends: text.match_indices('\n').map(|(end, _)| end).collect(),
    };
    let mut entries = Vec::new();
    for subsystem in source.list(source.object(&root, "the config", &[])?, "subsystems")? {
        for entry in source.list(
            source.object(subsystem, "a subsystem", &["subsystem", "config"])?,
            "config",
        )? {
            // SPDK can save entries in batches.
            for entry in entry
                .as_array()
                .map_or(std::slice::from_ref(entry), |batch| &batch.elements)
            {
                entries.push(source.entry(entry)?);
            }
        }
    }
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = "{\"subsystems\": [ // a comment\n{\"subsystem\": \"a\", \"config\": null},\n{\"subsystem\": \"b\", \"config\": [\n\
        {\"method\": \"first\", \"params\": {\"name\": \"é\", \"size\": 9007199254740993,}},\n[{\"method\": \"second\"}],]}]}";

    #[test]
    fn configs_load_as_people_save_them() {
        let utf16 = format!("\u{feff}{SAMPLE}")
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        for bytes in [
            SAMPLE.into(),
            format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n")).into_bytes(),
            utf16,
        ] {
            let entries = parse("c", &bytes)
                .unwrap()
                .into_iter()
                .map(|entry| (entry.place, entry.method, entry.params))
                .collect::<Vec<_>>();
            let params = serde_json::json!({"name": "é", "size": 9_007_199_254_740_993u64});
            assert_eq!(
                entries,
                [
                    ("c:4".into(), "first".into(), Some(params)),
                    ("c:5".into(), "second".into(), None)
                ]
            );
        }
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
            (" ".into(), "the config c is empty"),
        ];
        for (text, expected) in cases {
            let message = parse("c", text.as_bytes()).err().unwrap();
            assert!(message.starts_with(expected), "{message}");
        }
    }
}
