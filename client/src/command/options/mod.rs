//! Options that several subcommands share.

mod gusli;
mod s3;
mod values;

pub use gusli::{GusliOptions, Intent};
pub use s3::{RdmaOptions, S3Options, ServerOptions, bucket_name, report_fallback};
pub use values::{parse_seconds, parse_size};
