//! Everything that SPDK must know of before it starts.

use super::front_end::FrontEnd;
use super::gusli::Gusli;
use super::life_cycle::AsSubsystem;
use super::metrics::Metrics;
use super::s3::S3;
use super::workers;
use crate::launch::Launch;
use crate::spdk::{examine, framework, object_bdev};

/// Registers our subsystems, their RPC methods and our bdev module. Call this once, before the application starts.
pub fn register(launch: &Launch) -> anyhow::Result<()> {
    workers::configure(launch)?;

    framework::register::<AsSubsystem<Gusli>>();
    framework::register::<AsSubsystem<S3>>();
    framework::register::<AsSubsystem<Metrics>>();
    framework::order(c"bdev", S3::NAME);
    // What serves bdevs comes after the store, whose objects can be bdevs.
    framework::order(S3::NAME, Gusli::NAME);
    framework::order(S3::NAME, c"nvmf");
    framework::order(Gusli::NAME, Metrics::NAME);

    object_bdev::register_module();
    examine::install();

    Gusli::register_methods();
    S3::register_methods();
    Metrics::register_methods();
    Ok(())
}
