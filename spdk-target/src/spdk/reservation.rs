//! Holding the NVMe namespaces under a store. `docs/architecture.md` gives the reasons for each choice.
//!
//! The reservation is *Write Exclusive, All Registrants*: whoever is registered may write. All owners of one store
//! register with the same key, so a new one removes the others without asking who they are. Reservation Report is never
//! sent, since it can crash a shelf on SPDK 20.07.

use std::rc::Rc;

use async_lock::Mutex;
use kantele_runtime::{Fencing, IoError, Reserve};

use super::namespace::{Namespace, Status};
use super::{AppThread, Bdev};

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

thread_local! {
    /// A step is several commands, and two parts of one namespace must not mix theirs.
    static TURN: Rc<Mutex<()>> = Rc::default();
}

fn require_success(status: Status) -> Result<(), IoError> {
    if status == Status::Success {
        Ok(())
    } else {
        Err(status.into())
    }
}

impl Namespace {
    async fn acquire(&self, action: u32, own_key: u64, other_key: u64) -> Result<Status, IoError> {
        self.send(
            ACQUIRE_OPCODE,
            action | WRITE_EXCLUSIVE_ALL_REGISTRANTS,
            [own_key, other_key],
        )
        .await
    }

    /// A conflict means that this host has another key already.
    async fn register(&self, key: u64) -> Result<(Status, Fencing), IoError> {
        match self
            .send(REGISTER_OPCODE, REGISTER | PERSIST_THROUGH_POWER_LOSS, [0, key])
            .await?
        {
            Status::Unsupported => Ok((
                self.send(REGISTER_OPCODE, REGISTER, [0, key]).await?,
                Fencing::UntilItRestarts,
            )),
            status => Ok((status, Fencing::Lasting)),
        }
    }

    /// Fails if this host has been evicted meanwhile.
    async fn replace_key(&self, old_key: u64, key: u64) -> Result<(), IoError> {
        require_success(self.send(REGISTER_OPCODE, REPLACE, [old_key, key]).await?)
    }

    /// Registers this host with the key, whichever it has had.
    async fn join(&self, key: u64) -> Result<Fencing, IoError> {
        match self.register(key).await? {
            (Status::Unsupported, _) => Ok(Fencing::None),
            (Status::Conflict, fencing) => {
                let status = self
                    .send(REGISTER_OPCODE, REPLACE | IGNORE_EXISTING_KEY, [0, key])
                    .await?;
                require_success(status).map(|()| fencing)
            }
            (status, fencing) => require_success(status).map(|()| fencing),
        }
    }

    /// Removes the registrants that have a key. A conflict means that there are none.
    async fn evict(&self, own_key: u64, other_key: u64) -> Result<(), IoError> {
        let mut status = self.acquire(PREEMPT_AND_ABORT, own_key, other_key).await?;
        if status == Status::Unsupported {
            status = self.acquire(PREEMPT, own_key, other_key).await?;
        }
        if status == Status::Conflict {
            Ok(())
        } else {
            require_success(status)
        }
    }

    async fn seize(&self, key: u64) -> Result<Fencing, IoError> {
        // SPDK's target would evict this host too, if it had the key.
        let interim_key = !key;
        let fencing = self.join(interim_key).await?;
        if fencing != Fencing::None {
            self.evict(interim_key, key).await?;
            self.evict(interim_key, VISITOR_KEY).await?;
            self.replace_key(interim_key, key).await?;
            // A former owner may have been paused in the middle of these steps.
            self.evict(key, interim_key).await?;
            require_success(self.acquire(ACQUIRE, key, 0).await?)?;
        }
        Ok(fencing)
    }

    /// A conflict means that this host does not have the key.
    async fn unregister(&self, key: u64) -> Result<(), IoError> {
        match self.send(REGISTER_OPCODE, UNREGISTER, [key, 0]).await? {
            Status::Failure => Err(IoError::Failed),
            _ => Ok(()),
        }
    }

    async fn take_step(&self, step: Reserve, key: u64) -> Result<Fencing, IoError> {
        match step {
            Reserve::Join => self.join(key).await,
            Reserve::Seize => self.seize(key).await,
            Reserve::Confirm => match self.acquire(ACQUIRE, key, 0).await? {
                Status::Unsupported => Ok(Fencing::None),
                status => require_success(status).map(|()| Fencing::UntilItRestarts),
            },
            Reserve::Leave => {
                // The last registrant keeps the reservation, and a visitor may have ended without leaving.
                self.evict(key, VISITOR_KEY).await?;
                self.unregister(key).await.map(|()| Fencing::UntilItRestarts)
            }
        }
    }

    async fn visit(&self) -> Result<(), IoError> {
        // A namespace has room for few registrants, so visitors that have ended are removed.
        if self.register(!VISITOR_KEY).await?.0 == Status::Success {
            self.evict(!VISITOR_KEY, VISITOR_KEY).await?;
            self.replace_key(!VISITOR_KEY, VISITOR_KEY).await?;
        }
        Ok(())
    }
}

/// Runs `action` on each namespace under a bdev, even if it fails on some, and returns the worst outcome.
async fn on_namespaces(
    app: AppThread,
    bdev: &Bdev,
    action: impl AsyncFn(&Namespace) -> Result<Fencing, IoError>,
) -> Result<Fencing, IoError> {
    let turn = TURN.with(Rc::clone);
    let _turn = turn.lock().await;
    let mut weakest = Ok(Fencing::Lasting);
    for lowest in bdev.facts(app).layers().filter(|layer| layer.is_lowest()) {
        let mut outcome = Ok(Fencing::None);
        if lowest.is_nvme() && !bdev.0.unfenced.lock().unwrap().contains(&lowest.name) {
            outcome = async { action(&Namespace::open(app, &lowest.name, bdev.0.vitals.clone())?).await }.await;
            if outcome == Ok(Fencing::None) {
                bdev.0.unfenced.lock().unwrap().insert(lowest.name.clone());
            }
        }
        weakest = match (weakest, outcome) {
            (Ok(weakest), Ok(fencing)) => Ok(weakest.min(fencing)),
            (_, Err(IoError::Reserved)) => Err(IoError::Reserved),
            (Err(error), _) | (_, Err(error)) => Err(error),
        };
    }
    weakest
}

pub async fn take_step(app: AppThread, bdev: &Bdev, step: Reserve, key: u64) -> Result<Fencing, IoError> {
    on_namespaces(app, bdev, async |namespace| namespace.take_step(step, key).await).await
}

/// Lets this host write to a reserved bdev without owning its store. It changes nothing for a host that does.
pub async fn begin_visit(app: AppThread, bdev: &Bdev) -> Result<(), IoError> {
    on_namespaces(app, bdev, async |namespace| {
        namespace.visit().await.map(|()| Fencing::None)
    })
    .await
    .map(drop)
}

pub async fn end_visit(app: AppThread, bdev: &Bdev) -> Result<(), IoError> {
    let leave = async |namespace: &Namespace| namespace.unregister(VISITOR_KEY).await.map(|()| Fencing::None);
    on_namespaces(app, bdev, leave).await.map(drop)
}
