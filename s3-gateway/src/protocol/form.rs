//! The fields of an upload by HTML form, which stand in front of its file in a `multipart/form-data` body.

use std::collections::BTreeMap;

/// The fields must end within this much of the body, as on S3.
pub const FIELD_BYTES_MAX: usize = 20 << 10;

/// The values of a form's fields, by their names in lower case.
pub type Fields = BTreeMap<String, String>;

/// The text between the parts of a body with this `Content-Type`, if the body is a form.
pub fn boundary_in(content_type: &str) -> Option<&str> {
    let (kind, parameters) = content_type.split_once(';')?;
    let boundary = parameter_in(parameters, "boundary")?;
    let is_form = kind.trim().eq_ignore_ascii_case("multipart/form-data");
    (is_form && !boundary.is_empty()).then_some(boundary)
}

/// The value of one of the `NAME=VALUE` parameters of a header, which have semicolons between them.
fn parameter_in<'a>(parameters: &'a str, wanted: &str) -> Option<&'a str> {
    let mut pairs = parameters.split(';').filter_map(|pair| pair.split_once('='));
    let (_, value) = pairs.find(|(name, _)| name.trim().eq_ignore_ascii_case(wanted))?;
    Some(value.trim().trim_matches('"'))
}

/// The fields in the start of a body, or `None` if that start is malformed or does not reach the file.
pub fn fields_in(start: &[u8], boundary: &str) -> Option<Fields> {
    let text = format!("\r\n{}", String::from_utf8_lossy(start));
    let mut fields = Fields::new();
    for part in text.split(&format!("\r\n--{boundary}\r\n")).skip(1) {
        let (head, value) = part.split_once("\r\n\r\n")?;
        let name = head
            .lines()
            .find_map(|line| parameter_in(line, "name"))?
            .to_ascii_lowercase();
        if name == "file" {
            return Some(fields);
        }
        fields.insert(name, value.into());
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fields_are_known_once_the_file_has_begun() {
        let boundary = boundary_in("Multipart/Form-Data; charset=x; boundary=\"b\"").unwrap();
        let head = "--b\r\nContent-Disposition: form-data; name=\"Key\"\r\n\r\na\r\n--b é\r\n\
            --b\r\nContent-Disposition: form-data; filename=\"f\"; name=\"file\"\r\nContent-Type: a/b\r\n\r\n";
        let expected = Fields::from([("key".into(), "a\r\n--b é".into())]);
        assert_eq!(
            fields_in(&[head.as_bytes(), b"\xff"].concat(), boundary),
            Some(expected)
        );
        for end in 0..head.len() {
            assert_eq!(fields_in(&head.as_bytes()[..end], boundary), None);
        }
        assert_eq!(boundary_in("text/plain; boundary=b"), None);
    }
}
