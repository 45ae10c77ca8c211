//! Running a scrub beside requests, and reporting on it.

use std::sync::{Arc, Mutex};

use kantele_runtime::{Device, Stop};
use kantele_store::ScrubReport;
use serde::Serialize;

use crate::Error;
use crate::context::Shared;

#[derive(Serialize)]
pub struct DamagedObject {
    bucket: String,
    key: String,
    cause: String,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum ScrubState {
    #[default]
    Idle,
    Running,
    Finished,
    Stopped,
}

#[derive(Serialize)]
pub struct ScrubStatus {
    state: ScrubState,
    objects_total: u64,
    objects_checked: u64,
    bytes_checked: u64,
    objects_damaged: u64,
    damaged: Vec<DamagedObject>,
}

#[derive(Default)]
struct Scrub {
    state: Mutex<ScrubState>,
    report: Mutex<ScrubReport>,
}

#[derive(Default)]
pub struct Scrubber {
    current: Arc<Scrub>,
    running: Stop,
}

impl Scrubber {
    pub fn start<D: Device>(&mut self, shared: &Arc<Shared<D>>) -> Result<(), Error> {
        if *self.current.state.lock().unwrap() == ScrubState::Running {
            return Err(Error::ScrubRunning);
        }
        self.current = Arc::new(Scrub {
            state: ScrubState::Running.into(),
            report: Mutex::default(),
        });
        let (scrub, token) = (self.current.clone(), self.running.token());
        shared.start_chore(async move |local| {
            let work = async {
                local.scrub(&scrub.report).await?;
                // Damaged metadata would show only at the next open, when the good copy in memory is gone. So it is
                // written afresh, unless the store takes no writes, which its status says.
                let _ = local.store().checkpoint().await;
                Ok::<_, kantele_store::Error>(())
            };
            let finished = matches!(token.or_stop(work).await, Some(Ok(())));
            *scrub.state.lock().unwrap() = if finished {
                ScrubState::Finished
            } else {
                ScrubState::Stopped
            };
        });
        Ok(())
    }

    pub async fn stop(&mut self) {
        std::mem::take(&mut self.running).stop().await;
    }

    pub fn status(&self) -> ScrubStatus {
        let state = *self.current.state.lock().unwrap();
        let ScrubReport {
            objects_total,
            objects_checked,
            bytes_checked,
            objects_damaged,
            damage,
        } = self.current.report.lock().unwrap().clone();
        let damaged = damage.into_iter().map(|damage| DamagedObject {
            bucket: damage.bucket,
            key: damage.key,
            cause: damage.cause.to_string(),
        });
        ScrubStatus {
            state,
            objects_total,
            objects_checked,
            bytes_checked,
            objects_damaged,
            damaged: damaged.collect(),
        }
    }
}
