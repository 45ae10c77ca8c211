//! Holding the NVMe namespaces under a store. `docs/architecture.md` gives the reasons for each choice.
//!
//! The reservation is *Write Exclusive, All Registrants*: whoever is registered may write. All owners of one store
//! register with the same key, so a new one removes the others without asking who they are. Reservation Report is never
//! sent, since it can crash a shelf on SPDK 20.07.
//!
//! Invariants:
//! - One step runs at a time in this process.
//! - This host never evicts a key while it is registered with that key.

use std::rc::Rc;

use async_lock::Mutex;
use kantele_runtime::{Fencing, IoError, Reserve};

use super::facts::Facts;
use super::namespace::{Keys, Namespace};
use super::nvme_status::NvmeStatus;
use super::open::OpenBdev;
use crate::spdk::thread::AppThread;

// From the NVMe base specification, "Reservation Register command" and "Reservation Acquire command".
const REGISTER_OPCODE: u8 = 0x0d;
const REGISTER: u32 = 0;
const UNREGISTER: u32 = 1;
const REPLACE: u32 = 2;
const IGNORE_EXISTING_KEY: u32 = 1 << 3;
const PERSIST_THROUGH_POWER_LOSS: u32 = 3 << 30;
const ACQUIRE_OPCODE: u8 = 0x11;
const ACQUIRE: u32 = 0;
const PREEMPT: u32 = 1;
const PREEMPT_AND_ABORT: u32 = 2;
const WRITE_EXCLUSIVE_ALL_REGISTRANTS: u32 = 5 << 8;

/// The key of a host that has no store open, and only lets a raid write its superblock.
const VISITOR_KEY: u64 = u64::from_be_bytes(*b"KVISITOR");
/// Stands where a command ignores a key.
const NO_KEY: u64 = 0;

thread_local! {
    /// A step is several commands, and two parts of one namespace must not mix theirs.
    static TURN: Rc<Mutex<()>> = Rc::default();
}

/// Takes one step in holding the namespaces under a store's bdev.
pub async fn take_step(app: AppThread, bdev: &OpenBdev, step: Reserve, key: u64) -> Result<Fencing, IoError> {
    let take = async |namespace: &Namespace| match step {
        Reserve::Join => namespace.join(key).await,
        Reserve::Seize => namespace.seize(key).await,
        Reserve::Confirm => namespace.confirm(key).await,
        Reserve::Leave => namespace.leave(key).await,
    };
    on_namespaces(app, bdev, take).await
}

/// Lets this host write to a reserved bdev without owning its store. It changes nothing for a host that does own it.
pub async fn begin_visit(app: AppThread, bdev: &OpenBdev) -> Result<(), IoError> {
    let visit = async |namespace: &Namespace| {
        namespace.visit().await?;
        Ok(Fencing::None)
    };
    on_namespaces(app, bdev, visit).await?;
    Ok(())
}

/// Undoes [`begin_visit`]. It changes nothing for a host that has become the store's owner meanwhile.
pub async fn end_visit(app: AppThread, bdev: &OpenBdev) -> Result<(), IoError> {
    let leave = async |namespace: &Namespace| {
        namespace.unregister(VISITOR_KEY).await?;
        Ok(Fencing::None)
    };
    on_namespaces(app, bdev, leave).await?;
    Ok(())
}

/// Runs `action` on each namespace under a bdev, even if it fails on some, and returns the worst outcome.
async fn on_namespaces(
    app: AppThread,
    bdev: &OpenBdev,
    action: impl AsyncFn(&Namespace) -> Result<Fencing, IoError>,
) -> Result<Fencing, IoError> {
    let turn = TURN.with(Rc::clone);
    let _turn = turn.lock().await;
    let facts = bdev.facts(app);
    let mut worst = Ok(Fencing::Lasting);
    for lowest in facts.layers().filter(|layer| layer.is_lowest()) {
        let outcome = on_namespace(app, bdev, lowest, &action).await;
        worst = worse_of(worst, outcome);
    }
    worst
}

/// Runs `action` on one of the lowest bdevs under `bdev`, unless that one is known to have no reservations.
async fn on_namespace(
    app: AppThread,
    bdev: &OpenBdev,
    lowest: &Facts,
    action: &impl AsyncFn(&Namespace) -> Result<Fencing, IoError>,
) -> Result<Fencing, IoError> {
    let is_unfenced = bdev.unfenced.lock().unwrap().contains(&lowest.name);
    if is_unfenced || !lowest.is_nvme() {
        return Ok(Fencing::None);
    }
    let namespace = Namespace::open(app, &lowest.name, bdev.vitals.clone())?;
    let fencing = action(&namespace).await?;
    if fencing == Fencing::None {
        bdev.unfenced.lock().unwrap().insert(lowest.name.clone());
    }
    Ok(fencing)
}

/// Another host's reservation is the worst outcome; then comes the earlier error, and then the weaker fencing.
fn worse_of(earlier: Result<Fencing, IoError>, later: Result<Fencing, IoError>) -> Result<Fencing, IoError> {
    match (earlier, later) {
        (_, Err(IoError::Reserved)) => Err(IoError::Reserved),
        (Err(error), _) | (Ok(_), Err(error)) => Err(error),
        (Ok(earlier), Ok(later)) => Ok(earlier.min(later)),
    }
}

/// The answer to a first registration.
struct Registration {
    /// A conflict means that this host has another key already.
    status: NvmeStatus,
    fencing: Fencing,
}

/// The steps, each of several commands.
impl Namespace {
    /// Registers this host with the key, whichever key it has had.
    async fn join(&self, key: u64) -> Result<Fencing, IoError> {
        let registration = self.register(key).await?;
        let status = match registration.status {
            NvmeStatus::Unsupported => return Ok(Fencing::None),
            NvmeStatus::Conflict => self.send_register(REPLACE | IGNORE_EXISTING_KEY, NO_KEY, key).await?,
            status => status,
        };
        status.require_success()?;
        Ok(registration.fencing)
    }

    /// Evicts all former owners and visitors, and takes the reservation.
    async fn seize(&self, key: u64) -> Result<Fencing, IoError> {
        // SPDK's target would evict this host too, if it had the key.
        let interim_key = !key;
        let fencing = self.join(interim_key).await?;
        if fencing == Fencing::None {
            return Ok(fencing);
        }
        self.evict(interim_key, key).await?;
        self.evict(interim_key, VISITOR_KEY).await?;
        self.replace_key(interim_key, key).await?;
        // A former owner may have been paused in the middle of these steps.
        self.evict(key, interim_key).await?;
        self.send_acquire(ACQUIRE, key, NO_KEY).await?.require_success()?;
        Ok(fencing)
    }

    /// Fails unless this host still holds the reservation. Acquiring it again changes nothing.
    async fn confirm(&self, key: u64) -> Result<Fencing, IoError> {
        let status = self.send_acquire(ACQUIRE, key, NO_KEY).await?;
        if status == NvmeStatus::Unsupported {
            return Ok(Fencing::None);
        }
        status.require_success()?;
        Ok(Fencing::UntilItRestarts)
    }

    async fn leave(&self, key: u64) -> Result<Fencing, IoError> {
        // The last registrant keeps the reservation, and a visitor may have ended without leaving.
        self.evict(key, VISITOR_KEY).await?;
        self.unregister(key).await?;
        Ok(Fencing::UntilItRestarts)
    }

    /// Registers this host as a visitor, unless it has a key already.
    async fn visit(&self) -> Result<(), IoError> {
        let interim_key = !VISITOR_KEY;
        let registration = self.register(interim_key).await?;
        if registration.status == NvmeStatus::Success {
            // A namespace has room for few registrants, so visitors that have ended are removed.
            self.evict(interim_key, VISITOR_KEY).await?;
            self.replace_key(interim_key, VISITOR_KEY).await?;
        }
        Ok(())
    }
}

/// The commands.
impl Namespace {
    /// Registers a host that has no key yet, so that the registration outlasts a restart of the drive if it can.
    async fn register(&self, key: u64) -> Result<Registration, IoError> {
        let status = self
            .send_register(REGISTER | PERSIST_THROUGH_POWER_LOSS, NO_KEY, key)
            .await?;
        if status != NvmeStatus::Unsupported {
            let fencing = Fencing::Lasting;
            return Ok(Registration { status, fencing });
        }
        let status = self.send_register(REGISTER, NO_KEY, key).await?;
        let fencing = Fencing::UntilItRestarts;
        Ok(Registration { status, fencing })
    }

    /// Changes this host's key. It fails if this host has been evicted meanwhile.
    async fn replace_key(&self, old_key: u64, new_key: u64) -> Result<(), IoError> {
        self.send_register(REPLACE, old_key, new_key).await?.require_success()
    }

    /// Removes this host's registration, if it is with this key.
    async fn unregister(&self, key: u64) -> Result<(), IoError> {
        match self.send_register(UNREGISTER, key, NO_KEY).await? {
            NvmeStatus::Failure => Err(IoError::Failed),
            // A conflict means that this host does not have the key.
            NvmeStatus::Success | NvmeStatus::Conflict | NvmeStatus::Unsupported => Ok(()),
        }
    }

    /// Removes the registrants that have `evicted_key`.
    async fn evict(&self, own_key: u64, evicted_key: u64) -> Result<(), IoError> {
        let mut status = self.send_acquire(PREEMPT_AND_ABORT, own_key, evicted_key).await?;
        if status == NvmeStatus::Unsupported {
            status = self.send_acquire(PREEMPT, own_key, evicted_key).await?;
        }
        // A conflict means that nobody has the key.
        if status == NvmeStatus::Conflict {
            return Ok(());
        }
        status.require_success()
    }

    async fn send_register(&self, action: u32, current: u64, other: u64) -> Result<NvmeStatus, IoError> {
        self.send(REGISTER_OPCODE, action, Keys { current, other }).await
    }

    async fn send_acquire(&self, action: u32, current: u64, other: u64) -> Result<NvmeStatus, IoError> {
        let dword_10 = action | WRITE_EXCLUSIVE_ALL_REGISTRANTS;
        self.send(ACQUIRE_OPCODE, dword_10, Keys { current, other }).await
    }
}
