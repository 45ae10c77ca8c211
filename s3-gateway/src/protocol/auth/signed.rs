//! What every kind of signature is checked against, and what a valid one tells.

use super::payload::PayloadMode;
use super::signing_key::SigningKeys;
use super::users::{User, Users};
use crate::protocol::error::{Code, Result};

/// The target's side of a signature.
#[derive(Clone, Copy)]
pub struct Terms<'a> {
    pub users: &'a Users,
    pub signing_keys: &'a SigningKeys,
    /// The only region that may be signed for. Empty for any.
    pub region: &'a str,
    /// The host name under which buckets are virtual hosts. Empty for none.
    pub domain: &'a str,
    pub allows_sigv2: bool,
    pub now_ms: u64,
}

impl<'a> Terms<'a> {
    /// The terms of a target whose options have their defaults.
    #[cfg(any(test, feature = "fuzzing"))]
    pub fn usual(users: &'a Users, signing_keys: &'a SigningKeys, now_ms: u64) -> Self {
        Self {
            users,
            signing_keys,
            region: "",
            domain: "",
            allows_sigv2: true,
            now_ms,
        }
    }

    pub(super) fn user(&self, access_key: &str) -> Result<&'a User> {
        match self.users.with_access_key(access_key) {
            Some(user) => Ok(user),
            None => Code::InvalidAccessKeyId.fail("The access key does not exist"),
        }
    }
}

/// What a valid signature tells about its request.
pub struct Signed<'a> {
    pub user: &'a User,
    /// How the body is to be checked. None of the body has been seen yet.
    pub payload: PayloadMode,
}
