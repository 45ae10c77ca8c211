//! The HTTP side of RDMA.

mod carrier;
mod download;
mod offer;
mod routes;

pub use carrier::{STATUS_ONLY_HEADER, refuse_foreign_token};
pub use download::send;
pub use offer::{Declined, Offer, TokenPayload, decline_code};
pub use routes::{describe_transports, is_discovery, pairing_route};

use std::fmt::Display;

use kantele_rdma::token::TokenError;

use crate::protocol::error::{Code, S3Error};

fn unsupported(reason: impl Display) -> S3Error {
    Code::NotImplemented
        .because(reason.to_string())
        .with_header("x-amz-rdma-protocol-status", "unsupported")
}

fn malformed(error: TokenError) -> S3Error {
    Code::InvalidRDMAToken.because(error.to_string())
}
