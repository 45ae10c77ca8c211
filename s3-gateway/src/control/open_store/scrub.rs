//! Running a scrub beside requests, and reporting on it.
//!
//! Invariants:
//! - One scrub runs at most. The scrub's chore sets its state to `Finished` or `Stopped` as its last step.

use std::sync::{Arc, Mutex};

use kantele_runtime::{Device, Stop};
use kantele_store::{Damage, Error as StoreError, LocalStore, ScrubReport};
use serde::Serialize;

use crate::control::error::Error;
use crate::state::{GatewayState, Role};

/// The answer to `s3_get_scrub`.
#[derive(Serialize)]
pub struct ScrubStatus {
    state: ScrubState,
    /// How many objects the store had when the scrub began.
    objects_total: u64,
    objects_checked: u64,
    bytes_checked: u64,
    pub objects_damaged: u64,
    /// The first of the damaged objects. The store limits how many are named.
    damaged: Vec<DamagedObject>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum ScrubState {
    /// This mount has had no scrub.
    #[default]
    Idle,
    Running,
    /// Every object has been read.
    Finished,
    /// The scrub was ended early, by the operator or by the store's closing.
    Stopped,
}

#[derive(Serialize)]
struct DamagedObject {
    bucket: String,
    key: String,
    cause: String,
}

impl From<Damage> for DamagedObject {
    fn from(damage: Damage) -> Self {
        Self {
            bucket: damage.bucket,
            key: damage.key,
            cause: damage.cause.to_string(),
        }
    }
}

/// How far one scrub has come. The worker that runs the scrub writes it, and the gateway's thread reads it.
#[derive(Default)]
struct Progress {
    state: Mutex<ScrubState>,
    report: Mutex<ScrubReport>,
}

impl Progress {
    fn state(&self) -> ScrubState {
        *self.state.lock().unwrap()
    }

    fn end_in(&self, end: ScrubState) {
        let mut state = self.state.lock().unwrap();
        assert!(*state == ScrubState::Running, "a scrub ends once");
        *state = end;
    }
}

/// Starts and stops the scrubs of one mount, and keeps the report of the last.
#[derive(Default)]
pub struct Scrubber {
    last: Arc<Progress>,
    running: Stop,
}

impl Scrubber {
    /// Starts a scrub on one of the workers, unless a scrub is running.
    pub fn start<D: Device>(&mut self, state: &Arc<GatewayState<D>>, role: Role) -> Result<(), Error> {
        if self.last.state() == ScrubState::Running {
            return Err(Error::ScrubRunning);
        }
        let progress = Arc::new(Progress {
            state: Mutex::new(ScrubState::Running),
            report: Mutex::default(),
        });
        self.last = progress.clone();
        let token = self.running.token();
        state.start_chore(role, async move |local| {
            match token.or_stop(scrub(&local, &progress.report)).await {
                Some(Ok(())) => progress.end_in(ScrubState::Finished),
                Some(Err(_)) | None => progress.end_in(ScrubState::Stopped),
            }
        });
        Ok(())
    }

    /// Returns when no scrub is running.
    pub async fn stop(&mut self) {
        std::mem::take(&mut self.running).stop().await;
    }

    pub fn status(&self) -> ScrubStatus {
        // The state is read first, so that the report of a scrub that has ended is its final one.
        let state = self.last.state();
        let report = self.last.report.lock().unwrap().clone();
        ScrubStatus {
            state,
            objects_total: report.objects_total,
            objects_checked: report.objects_checked,
            bytes_checked: report.bytes_checked,
            objects_damaged: report.objects_damaged,
            damaged: report.damage.into_iter().map(DamagedObject::from).collect(),
        }
    }
}

async fn scrub<D: Device>(local: &LocalStore<D>, report: &Mutex<ScrubReport>) -> Result<(), StoreError> {
    local.scrub(report).await?;
    // Damaged metadata would show only at the next open, when the good copy in memory is gone. So the metadata is
    // written afresh, unless the store takes no writes, which its status says.
    let _ = local.store().checkpoint().await;
    Ok(())
}
