//! What a request's `Host` says about its bucket.

use std::net::Ipv4Addr;

/// Every name under `localhost` is the local machine, so buckets are its virtual hosts with nothing set up.
/// No bucket can be called `s3`, so that name is an endpoint's.
const LOCAL_DOMAINS: [&str; 2] = ["s3.localhost", "localhost"];

/// A host's name without the port that may follow it.
fn without_port(host: &str) -> &str {
    host.split_once(':').map_or(host, |(name, _)| name)
}

/// The bucket that a host of the form `BUCKET.domain` names. If `domain` is empty, the local domains stand in for it.
pub fn bucket_in(host: &str, domain: &str) -> Option<String> {
    let name = without_port(host);
    let domains: &[&str] = if domain.is_empty() { &LOCAL_DOMAINS } else { &[domain] };
    if domains.iter().any(|domain| name.eq_ignore_ascii_case(domain)) {
        return None;
    }
    let bucket = domains.iter().find_map(|domain| labels_before(name, domain))?;
    Some(bucket.to_ascii_lowercase())
}

fn labels_before<'a>(name: &'a str, domain: &str) -> Option<&'a str> {
    let (start, end) = name.split_at_checked(name.len().checked_sub(domain.len())?)?;
    let labels = start.strip_suffix('.')?;
    let is_under_domain = end.eq_ignore_ascii_case(domain);
    (is_under_domain && !labels.is_empty()).then_some(labels)
}

/// The host's name, if a client could have put a bucket in it that [`bucket_in`] does not find.
pub fn unheeded_name<'a>(host: &'a str, domain: &str) -> Option<&'a str> {
    let name = without_port(host);
    let has_labels = name.contains('.') && name.parse::<Ipv4Addr>().is_err();
    let is_understood = name.eq_ignore_ascii_case(domain) || bucket_in(host, domain).is_some();
    (has_labels && !is_understood).then_some(name)
}

/// Whether a host names a bucket only because no `domain` is set.
pub fn is_local_bucket(host: &str, domain: &str) -> bool {
    domain.is_empty() && bucket_in(host, domain).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_is_found_under_the_domain_and_under_localhost() {
        for (host, domain, bucket) in [
            ("Data.LocalHost:9000", "", Some("data")),
            ("a.b.localhost", "", Some("a.b")),
            ("data.s3.localhost", "", Some("data")),
            ("data.localhost", "s3.test", None),
            ("data.s3.test:80", "s3.test", Some("data")),
            ("data.s3.localhost", "s3.localhost", Some("data")),
            ("s3.localhost:9000", "s3.localhost", None),
            ("s3.localhost:9000", "", None),
            ("localhost", "", None),
            (".localhost", "", None),
            ("notlocalhost", "", None),
            ("data.s3.test", "", None),
            ("data.", "", None),
            ("[::1]:9000", "", None),
            ("ééééé", "", None),
        ] {
            assert_eq!(bucket_in(host, domain).as_deref(), bucket, "{host}");
        }
    }

    #[test]
    fn only_a_name_with_dots_outside_the_domain_is_unheeded() {
        assert_eq!(unheeded_name("data.s3.test:9000", "other.test"), Some("data.s3.test"));
        for host in ["127.0.0.1:9000", "[::1]", "storage", "s3.test", "data.s3.test"] {
            assert_eq!(unheeded_name(host, "s3.test"), None, "{host}");
        }
    }
}
