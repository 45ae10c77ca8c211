//! The `metrics` subsystem: Prometheus's text at `/metrics`, and a verdict at `/health`.

mod exposition;
mod front_end;
mod health;
mod http;
mod page;

pub use front_end::Metrics;
