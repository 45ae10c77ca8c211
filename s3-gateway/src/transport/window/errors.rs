//! What can go wrong with a window, in S3's terms.

use std::fmt::Display;

use kantele_store::Error as StoreError;
use kantele_token::TokenError;

use crate::protocol::error::{Code, S3Error};

/// The error for a dialect that this target does not speak.
pub fn unsupported(reason: impl Display) -> S3Error {
    Code::NotImplemented
        .because(reason.to_string())
        .with_header("x-amz-rdma-protocol-status", "unsupported")
}

pub fn malformed(error: TokenError) -> S3Error {
    Code::InvalidRDMAToken.because(error.to_string())
}

impl From<kantele_rdma::Error> for S3Error {
    fn from(error: kantele_rdma::Error) -> Self {
        match error {
            kantele_rdma::Error::Stranded(cause) => StoreError::from(cause).into(),
            error => Code::RDMATransferFailed.because(error.to_string()),
        }
    }
}
