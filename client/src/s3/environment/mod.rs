//! Reading a client's settings as botocore does: from variables, and then from a profile in AWS's files.

mod keys;
mod profile;
mod settings;

pub use settings::Given;
