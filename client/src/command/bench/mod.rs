//! `bench`: measuring throughput and latency.

mod gusli;
mod gusli_arguments;
mod gusli_worker;
mod s3;
mod summary;

pub use gusli::run_gusli;
pub use gusli_arguments::GusliBenchArguments;
pub use s3::{S3BenchArguments, run_s3};
