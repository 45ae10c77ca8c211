//! Choosing the kind of signature by which a request is checked.

use super::signed::{Signed, Terms};
use super::{sigv2, sigv4};
use crate::protocol::error::Result;
use crate::protocol::request::Request;

/// Checks that one of the users has signed the request's head.
pub fn verify<'a>(request: &Request, terms: &Terms<'a>) -> Result<Signed<'a>> {
    if request.uses_sigv2() {
        sigv2::verify(request, terms)
    } else {
        sigv4::verify(request, terms)
    }
}
