//! Checking the signature of an upload by HTML form. What is signed is a policy, which says what the fields may be.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde_json::Value;

use super::signed::Terms;
use super::signing_key::wrong_signature;
use super::sigv2;
use crate::protocol::error::{Code, Result};
use crate::protocol::form::Fields;
use crate::protocol::time;

/// The fields on which a policy need have no condition, beside those that start with `x-ignore-`.
const FREE_FIELDS: [&str; 4] = ["awsaccesskeyid", "policy", "signature", "x-amz-signature"];

#[derive(Deserialize)]
struct Policy {
    expiration: String,
    conditions: Vec<Value>,
}

/// What a policy demands of one field.
struct Condition<'a> {
    field: String,
    text: &'a str,
    is_prefix: bool,
}

/// Checks that a user has allowed a form with these fields to be posted to this bucket.
pub fn verify_form(mut fields: Fields, bucket: &str, terms: &Terms) -> Result<()> {
    let encoded = fields.get("policy").map_or("", String::as_str);
    check_signature(&fields, encoded, terms)?;
    let document = BASE64_STANDARD.decode(encoded).unwrap_or_default();
    let Ok(policy) = serde_json::from_slice::<Policy>(&document) else {
        return Code::InvalidArgument.fail("The form's policy is not JSON in base64, with expiration and conditions");
    };
    let Some(expiry_ms) = time::parse_iso_date(&policy.expiration) else {
        return Code::InvalidArgument.fail("The expiration of the form's policy is not a date");
    };
    if terms.now_ms >= expiry_ms {
        return Code::AccessDenied.fail("The form's policy has expired");
    }
    fields.insert("bucket".into(), bucket.into());
    check_fields(&fields, &policy)
}

fn check_signature(fields: &Fields, policy: &str, terms: &Terms) -> Result<()> {
    let field = |name| fields.get(name).map(String::as_str);
    let is_signed = if let (Some(credential), Some(signature)) = (field("x-amz-credential"), field("x-amz-signature")) {
        let (access_key, scope) = credential.split_once('/').unwrap_or_default();
        // Each step of a scope costs an HMAC.
        if scope.split('/').count() != 4 {
            return Code::InvalidArgument
                .fail("x-amz-credential must be of the form ACCESS-KEY/DAY/REGION/s3/aws4_request");
        }
        let key = terms.signing_keys.of(terms.user(access_key)?, scope);
        key.has_signed(&[policy], signature)
    } else if let (Some(access_key), Some(signature)) = (field("awsaccesskeyid"), field("signature")) {
        sigv2::require_allowed(terms)?;
        sigv2::has_signed(terms.user(access_key)?, policy.as_bytes(), signature)
    } else {
        return Code::InvalidArgument.fail("The form has a policy, and lacks its signature or the access key");
    };
    if is_signed { Ok(()) } else { Err(wrong_signature()) }
}

fn check_fields(fields: &Fields, policy: &Policy) -> Result<()> {
    let conditions: Vec<Condition> = policy.conditions.iter().filter_map(Condition::of).collect();
    for condition in &conditions {
        let name = &condition.field;
        if !condition.allows(fields.get(name).map_or("", String::as_str)) {
            return Code::AccessDenied.fail(format!("The form's policy does not allow this value of {name:.100}"));
        }
    }
    for name in fields.keys() {
        let is_free = FREE_FIELDS.contains(&name.as_str()) || name.starts_with("x-ignore-");
        if !is_free && !conditions.iter().any(|condition| condition.field == *name) {
            return Code::AccessDenied.fail(format!("The form's policy has no condition on {name:.100}"));
        }
    }
    Ok(())
}

impl<'a> Condition<'a> {
    /// Reads `{"FIELD": TEXT}` or `[OPERATOR, "$FIELD", TEXT]`. A condition on the file's size is about no field.
    fn of(condition: &'a Value) -> Option<Self> {
        let (field, text, is_prefix) = match condition {
            Value::Object(pairs) => {
                let (field, text) = pairs.iter().next()?;
                (field.as_str(), text, false)
            }
            _ => {
                let [operator, field, text] = &condition.as_array()?[..] else {
                    return None;
                };
                let is_prefix = operator.as_str()?.eq_ignore_ascii_case("starts-with");
                (field.as_str()?.strip_prefix('$')?, text, is_prefix)
            }
        };
        Some(Self {
            field: field.to_ascii_lowercase(),
            text: text.as_str()?,
            is_prefix,
        })
    }

    fn allows(&self, value: &str) -> bool {
        if self.is_prefix {
            value.starts_with(self.text)
        } else {
            value == self.text
        }
    }
}
