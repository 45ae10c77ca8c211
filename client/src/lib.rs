//! Clients for Kantele, and for other servers that speak its protocols. They never link SPDK.

pub use kantele_gusli as gusli;

pub mod s3;
