//! What a request's `Host` says about its bucket.

use std::net::Ipv4Addr;

/// Every name under this one is the local machine, so buckets are its virtual hosts with nothing set up.
const LOCAL_DOMAIN: &str = "localhost";
/// A shorter name under `localhost`, such as `s3`, is no bucket's. It is the endpoint's own.
const BUCKET_BYTES_MIN: usize = 3;

/// A host's name without the port that may follow it.
fn without_port(host: &str) -> &str {
    host.split_once(':').map_or(host, |(name, _)| name)
}

/// The bucket that a host of the form `BUCKET.domain` or `BUCKET.localhost` names. `domain` may be empty.
pub fn bucket_in(host: &str, domain: &str) -> Option<String> {
    let name = without_port(host);
    // The domain itself may lie under localhost.
    if name.eq_ignore_ascii_case(domain) {
        return None;
    }
    let local_bucket = || labels_before(name, LOCAL_DOMAIN).filter(|labels| labels.len() >= BUCKET_BYTES_MIN);
    let bucket = labels_before(name, domain).or_else(local_bucket)?;
    Some(bucket.to_ascii_lowercase())
}

fn labels_before<'a>(name: &'a str, domain: &str) -> Option<&'a str> {
    let (start, end) = name.split_at_checked(name.len().checked_sub(domain.len())?)?;
    let labels = start.strip_suffix('.')?;
    let is_under_domain = !domain.is_empty() && end.eq_ignore_ascii_case(domain);
    (is_under_domain && !labels.is_empty()).then_some(labels)
}

/// The host's name, if a client could have put a bucket in it that [`bucket_in`] does not find.
pub fn unheeded_name<'a>(host: &'a str, domain: &str) -> Option<&'a str> {
    let name = without_port(host);
    let has_labels = name.contains('.') && name.parse::<Ipv4Addr>().is_err();
    let is_understood = name.eq_ignore_ascii_case(domain) || bucket_in(host, domain).is_some();
    (has_labels && !is_understood).then_some(name)
}

/// Whether a host names a bucket although it is not under `domain`.
pub fn is_local_bucket(host: &str, domain: &str) -> bool {
    labels_before(without_port(host), domain).is_none() && bucket_in(host, domain).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_is_found_under_the_domain_and_under_localhost() {
        for (host, domain, bucket) in [
            ("Data.LocalHost:9000", "", Some("data")),
            ("a.b.localhost", "s3.test", Some("a.b")),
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
        for host in [
            "127.0.0.1:9000",
            "[::1]",
            "storage",
            "s3.test",
            "data.s3.test",
            "data.localhost",
        ] {
            assert_eq!(unheeded_name(host, "s3.test"), None, "{host}");
        }
    }
}
