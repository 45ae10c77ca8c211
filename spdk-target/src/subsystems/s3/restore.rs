//! Laying the state over the config. The thread that applies the config calls these, and waits.

use std::sync::mpsc;

use anyhow::Context;
use kantele_runtime::spawn;
use s3_gateway::StateFile;

use super::front_end::S3;
use crate::subsystems::front_end::change;
use crate::subsystems::workers::call_on_main_worker;

pub fn restore_options(file: StateFile) -> anyhow::Result<StateFile> {
    wait_for(async move |s3| {
        let restored = s3.gateway.restore_options(&file).await;
        restored.context("an option in the file of --state is refused")?;
        Ok(file)
    })
}

pub fn restore_users(file: StateFile) -> anyhow::Result<()> {
    wait_for(async move |s3| Ok(s3.gateway.restore_users(file).await?))
}

fn wait_for<T: Send + 'static>(
    action: impl AsyncFnOnce(&mut S3) -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    let (sender, outcome) = mpsc::channel();
    call_on_main_worker(|_| spawn(async move { sender.send(change(action).await) }).detach());
    outcome.recv().context("the target is stopping")?
}
