//! The document of a lifecycle configuration: reading and checking one, and writing one.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::bounded_list::BoundedList;
use super::pacing::pace;
use super::unsupported;
use crate::protocol::error::{Code, Result};
use crate::protocol::lifecycle::{Day, Expiry, Filter, FilterForm, Rule};
use crate::protocol::request::KEY_BYTES_MAX;
use crate::protocol::time;
use crate::protocol::xml::Xml;

const RULES_MAX: usize = 1000;
const ID_CHARACTERS_MAX: usize = 255;
/// As many as an object can have.
const TAGS_MAX: usize = 10;
/// All rules together, as they are stored.
const STORED_BYTES_MAX: usize = 256 << 10;

/// Every element that holds a condition refuses unknown ones: to pass over a misspelt condition would delete more.
#[derive(Deserialize)]
pub struct Configuration {
    #[serde(default, rename = "Rule")]
    rules: BoundedList<RuleElement, RULES_MAX>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
struct RuleElement {
    #[serde(rename = "ID")]
    id: Option<String>,
    status: String,
    prefix: Option<String>,
    filter: Option<Conditions<Option<Conditions<Nothing>>>>,
    expiration: Option<ExpirationElement>,
    abort_incomplete_multipart_upload: Option<AbortElement>,
    noncurrent_version_expiration: Option<NoncurrentElement>,
    #[serde(default)]
    transition: BoundedList<IgnoredAny, 0>,
    #[serde(default)]
    noncurrent_version_transition: BoundedList<IgnoredAny, 0>,
}

/// What stands for the `And` within an `And`. No element is one.
type Nothing = Option<Never>;

#[derive(Deserialize)]
enum Never {}

/// A `Filter`, or the `And` within one.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
struct Conditions<And: Default> {
    prefix: Option<String>,
    #[serde(default, rename = "Tag")]
    tags: BoundedList<TagElement, TAGS_MAX>,
    object_size_greater_than: Option<u64>,
    object_size_less_than: Option<u64>,
    #[serde(default)]
    and: And,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
struct TagElement {
    key: String,
    #[serde(default)]
    value: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
struct ExpirationElement {
    days: Option<i32>,
    date: Option<String>,
    expired_object_delete_marker: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
struct AbortElement {
    days_after_initiation: i32,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
struct NoncurrentElement {
    noncurrent_days: Option<i32>,
    newer_noncurrent_versions: Option<i32>,
}

fn positive(name: &str, number: i32) -> Result<u32> {
    match u32::try_from(number) {
        Ok(number @ 1..) => Ok(number),
        _ => Code::InvalidArgument.fail(format!("{name} must be a positive integer")),
    }
}

impl Configuration {
    /// Checks the rules, and returns them as they are stored.
    pub async fn encode(&self) -> Result<Vec<u8>> {
        let elements = &self.rules.0;
        if !(1..=RULES_MAX).contains(&elements.len()) {
            return Code::MalformedXML.fail(format!("A lifecycle configuration has 1 to {RULES_MAX} rules"));
        }
        let mut ids = BTreeSet::new();
        for id in elements.iter().filter_map(RuleElement::given_id) {
            if id.chars().nth(ID_CHARACTERS_MAX).is_some() {
                return Code::InvalidArgument.fail(format!("A rule's ID may have {ID_CHARACTERS_MAX} characters"));
            }
            if !ids.insert(id) {
                return Code::InvalidArgument.fail(format!("Two rules have the ID {id:?}"));
            }
        }
        let numbered_ids = (1..).map(|number| format!("rule-{number}"));
        let mut unused_ids = numbered_ids.filter(|id| !ids.contains(id.as_str()));

        let mut stored = Vec::new();
        for (index, element) in elements.iter().enumerate() {
            let id = match element.given_id() {
                Some(id) => id.to_owned(),
                None => unused_ids.next().expect("numbers do not run out"),
            };
            stored = element.checked(&id)?.encode(stored);
            if stored.len() > STORED_BYTES_MAX {
                return Code::InvalidRequest.fail(format!("The rules may have {STORED_BYTES_MAX} bytes of text"));
            }
            pace(index).await;
        }
        Ok(stored)
    }
}

impl RuleElement {
    fn given_id(&self) -> Option<&str> {
        self.id.as_deref().filter(|id| !id.is_empty())
    }

    fn checked<'a>(&'a self, id: &'a str) -> Result<Rule<'a>> {
        if !self.transition.0.is_empty() || !self.noncurrent_version_transition.0.is_empty() {
            return unsupported::feature("A transition to another storage class");
        }
        let mut rule = Rule {
            id,
            is_enabled: match self.status.as_str() {
                "Enabled" => true,
                "Disabled" => false,
                _ => return Code::MalformedXML.fail("A rule's Status is Enabled or Disabled"),
            },
            filter: self.checked_filter()?,
            expiry: self.expiration.as_ref().map(ExpirationElement::checked).transpose()?,
            ..Rule::default()
        };
        if let Some(abort) = &self.abort_incomplete_multipart_upload {
            rule.abort_days = Some(positive("DaysAfterInitiation", abort.days_after_initiation)?);
            let filter = &rule.filter;
            if !filter.tags.is_empty() || filter.larger_than.is_some() || filter.smaller_than.is_some() {
                return Code::InvalidRequest.fail("AbortIncompleteMultipartUpload cannot be filtered by tag or size");
            }
        }
        if let Some(noncurrent) = &self.noncurrent_version_expiration {
            let optional = |name, number: Option<i32>| number.map(|number| positive(name, number)).transpose();
            rule.noncurrent_days = optional("NoncurrentDays", noncurrent.noncurrent_days)?;
            rule.newer_noncurrent_versions = optional("NewerNoncurrentVersions", noncurrent.newer_noncurrent_versions)?;
        }
        if rule.expiry.is_none() && rule.abort_days.is_none() && !is_about_old_versions(&rule) {
            return Code::InvalidRequest.fail("At least one action needs to be specified in a rule");
        }
        Ok(rule)
    }

    fn checked_filter(&self) -> Result<Filter<'_>> {
        let filter = match (&self.prefix, &self.filter) {
            (Some(_), Some(_)) => return Code::MalformedXML.fail("A rule has a Prefix or a Filter, and not both"),
            (prefix, None) => Filter {
                form: FilterForm::Bare,
                prefix: prefix.as_deref(),
                ..Filter::default()
            },
            (None, Some(outer)) => match &outer.and {
                None => outer.as_filter(FilterForm::Filter),
                Some(inner) => both(outer.as_filter(FilterForm::And), inner.as_filter(FilterForm::And))?,
            },
        };
        if filter.prefix.is_some_and(|prefix| prefix.len() > KEY_BYTES_MAX) {
            return Code::InvalidRequest.fail(format!("A prefix may have {KEY_BYTES_MAX} bytes"));
        }
        let tag_keys: BTreeSet<&str> = filter.tags.iter().map(|(key, _)| *key).collect();
        if filter.tags.len() > TAGS_MAX || tag_keys.len() < filter.tags.len() {
            return Code::InvalidRequest.fail(format!("A filter may have {TAGS_MAX} tags, each with another key"));
        }
        if let (Some(larger_than), Some(smaller_than)) = (filter.larger_than, filter.smaller_than)
            && larger_than >= smaller_than
        {
            return Code::InvalidRequest.fail("ObjectSizeLessThan must be above ObjectSizeGreaterThan");
        }
        Ok(filter)
    }
}

/// A filter with the conditions of two. Ceph takes conditions beside an `And`, so its users write them.
fn both<'a>(one: Filter<'a>, other: Filter<'a>) -> Result<Filter<'a>> {
    let shorter = one.prefix.min(other.prefix).unwrap_or_default();
    let prefix = one.prefix.max(other.prefix);
    if !prefix.unwrap_or_default().starts_with(shorter) {
        return Code::MalformedXML.fail("A Filter has two prefixes that no key can both have");
    }
    Ok(Filter {
        form: FilterForm::And,
        prefix,
        tags: [one.tags, other.tags].concat(),
        larger_than: one.larger_than.max(other.larger_than),
        smaller_than: one.smaller_than.into_iter().chain(other.smaller_than).min(),
    })
}

impl<And: Default> Conditions<And> {
    fn as_filter(&self, form: FilterForm) -> Filter<'_> {
        Filter {
            form,
            prefix: self.prefix.as_deref(),
            tags: self.tags.0.iter().map(|tag| (&tag.key[..], &tag.value[..])).collect(),
            larger_than: self.object_size_greater_than,
            smaller_than: self.object_size_less_than,
        }
    }
}

impl ExpirationElement {
    fn checked(&self) -> Result<Expiry> {
        // Some tools write the flag as false beside a time.
        match (self.days, &self.date, self.expired_object_delete_marker) {
            (Some(days), None, None | Some(false)) => Ok(Expiry::Days(positive("Days", days)?)),
            (None, Some(date), None | Some(false)) => match time::parse_iso_date(date.trim()) {
                Some(date_ms) if date_ms.is_multiple_of(Day::REAL.ms) => Ok(Expiry::Date(date_ms)),
                _ => Code::InvalidArgument.fail("A Date must be at midnight UTC, in ISO 8601"),
            },
            (None, None, Some(flag)) => Ok(Expiry::DeleteMarker(flag)),
            _ => Code::MalformedXML.fail("An Expiration has one of Days, Date and ExpiredObjectDeleteMarker"),
        }
    }
}

fn is_about_old_versions(rule: &Rule<'_>) -> bool {
    rule.noncurrent_days.is_some() || rule.newer_noncurrent_versions.is_some()
}

pub fn write_rule(xml: &mut Xml, rule: &Rule<'_>) {
    xml.open("Rule").field("ID", rule.id);
    match rule.filter.form {
        FilterForm::Bare => write_conditions(xml, &rule.filter),
        FilterForm::Filter => xml.element("Filter", |xml| write_conditions(xml, &rule.filter)),
        FilterForm::And => xml.element("Filter", |xml| {
            xml.element("And", |xml| write_conditions(xml, &rule.filter))
        }),
    };
    xml.field("Status", if rule.is_enabled { "Enabled" } else { "Disabled" });
    if let Some(expiry) = rule.expiry {
        xml.element("Expiration", |xml| match expiry {
            Expiry::Days(days) => xml.field("Days", days),
            Expiry::Date(date_ms) => xml.field("Date", time::iso_date(date_ms)),
            Expiry::DeleteMarker(flag) => xml.field("ExpiredObjectDeleteMarker", flag),
        });
    }
    if is_about_old_versions(rule) {
        xml.open("NoncurrentVersionExpiration")
            .optional("NoncurrentDays", rule.noncurrent_days)
            .optional("NewerNoncurrentVersions", rule.newer_noncurrent_versions)
            .close("NoncurrentVersionExpiration");
    }
    if let Some(days) = rule.abort_days {
        xml.element("AbortIncompleteMultipartUpload", |xml| {
            xml.field("DaysAfterInitiation", days)
        });
    }
    xml.close("Rule");
}

fn write_conditions<'a>(xml: &'a mut Xml, filter: &Filter<'_>) -> &'a mut Xml {
    xml.optional("Prefix", filter.prefix);
    for (key, value) in &filter.tags {
        xml.element("Tag", |xml| xml.field("Key", key).field("Value", value));
    }
    xml.optional("ObjectSizeGreaterThan", filter.larger_than)
        .optional("ObjectSizeLessThan", filter.smaller_than)
}
