//! The parts of S3 that several operations share. None of them finds or changes an entry of the store by itself.

pub mod assembly;
pub mod bounded_list;
pub mod change_list;
pub mod conditions;
pub mod description;
pub mod expiration;
pub mod formats;
pub mod lifecycle_document;
pub mod listing;
pub mod pacing;
pub mod retry;
pub mod tags;
pub mod unsupported;
pub mod uploads;
