//! The steps by which a process becomes a store's owner, stays that, and lets go.
//!
//! Invariants:
//! - Nothing is written to a store before its heartbeat has been found silent, unless the applicant's terms say so.
//! - A former owner's lease has run out before our first heartbeat, and before any reservation is seized.
//! - A tenure claims the store at most once: `heart` and `unclaimed` are never both set.
//! - Every shared device that we have joined has a keeper, so that [`Tenure::end`] can leave it.

use std::any::Any;
use std::rc::Rc;
use std::sync::Arc;

use kantele_runtime::{Device, Fencing, Stop, sleep, spawn};

use super::heart::{Heart, Leftovers};
use super::keeper::Keeper;
use super::sign::Sign;
use super::timing::BEAT;
use crate::disks::members::{self, name};
use crate::error::{Error, OpenError};
use crate::format::{Mark, Process, StoreId};
use crate::health::lease::Lease;
use crate::mount::{self, Mode, Options};

/// Locks the store with this id against other processes nearby, or fails if one of them has.
pub type Lock = Box<dyn Fn(StoreId) -> Option<Box<dyn Any>>>;

/// Who wants to own a store.
pub struct Applicant {
    pub process: Process,
    /// Random, and different for each open.
    pub token: [u8; 16],
    pub lock: Lock,
    /// The same for all processes that `lock` keeps apart, and for no other.
    pub lock_scope: Option<[u8; 24]>,
    pub succession: Succession,
    /// Whether the applicant still has the right that its terms rest on. It is asked just before the claim is written.
    pub is_entitled: Box<dyn Fn() -> bool>,
}

/// On which terms a store is taken from an owner that has not closed it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Succession {
    /// Once that owner has been silent for its lease.
    IfSilent,
    /// At once, but only if every device shuts that owner out for good. An owner on this host must fall silent.
    IfFenced,
    /// At once.
    Takeover,
}

/// An attempt to claim a store that exists.
struct Bid<'a, D: Device> {
    devices: &'a [D],
    first_device: &'a D,
    options: &'a Options,
    succession: Succession,
    is_entitled: Box<dyn Fn() -> bool>,
    heart: Rc<Heart<D>>,
}

/// What the first look at the heartbeat says of the last owner.
struct Predecessor {
    heartbeat: Sign,
    /// Whether its process is known to have ended, though it did not close the store.
    has_ended: bool,
}

impl Predecessor {
    /// Whether it may still have the store open.
    fn is_rival(&self) -> bool {
        self.heartbeat.lease().is_some() && !self.has_ended
    }
}

impl<D: Device> Bid<'_, D> {
    async fn find_predecessor(&self) -> Result<Predecessor, Error> {
        let heartbeat = self.heart.read_heartbeat().await?;
        let has_ended = self.heart.is_of_an_ended_owner(&heartbeat).await?;
        Ok(Predecessor { heartbeat, has_ended })
    }

    /// The terms that hold against this predecessor.
    fn terms(&self, predecessor: &Predecessor) -> Succession {
        let needs_fence = predecessor.is_rival() && !self.heart.is_of_this_host(&predecessor.heartbeat);
        match self.succession {
            Succession::IfFenced if !needs_fence => Succession::IfSilent,
            asked => asked,
        }
    }

    /// Makes the last checks before the claim is written.
    async fn require_safe_claim(&self, predecessor: &Predecessor) -> Result<(), OpenError> {
        let terms = self.terms(predecessor);
        if predecessor.is_rival() && terms == Succession::Takeover {
            // A living owner's legs differ all the time, so they cannot be compared.
            return Ok(());
        }
        // Silence on the legs that this machine has says nothing of the one that it lacks.
        if predecessor.is_rival()
            && !self.heart.is_of_this_host(&predecessor.heartbeat)
            && let Some(mirror) = self.devices.iter().find_map(D::degraded_mirror)
        {
            return Err(OpenError::MaybeOwned {
                mirror,
                owner: predecessor.heartbeat.owner(),
            });
        }
        if terms == Succession::IfFenced {
            // That owner may be alive too.
            return Ok(());
        }
        // The claim is a write, and a mirror with a stale leg gets none.
        mount::require_equal_legs(self.devices, self.options).await?;
        if terms == Succession::IfSilent {
            self.heart.require_no_change(&predecessor.heartbeat).await?;
        }
        Ok(())
    }
}

/// A process's hold on a store. It outlasts mounts: a store that opens itself anew stays owned meanwhile.
pub struct Tenure<D: Device> {
    pub(crate) store_id: StoreId,
    pub(crate) lease: Arc<Lease>,
    keepers: Vec<Rc<Keeper<D>>>,
    /// Absent where no other machine can reach the store, and in a salvage.
    heart: Option<Rc<Heart<D>>>,
    /// Our mark for a store that is not formatted yet, until [`Tenure::start`] claims that.
    unclaimed: Option<Mark>,
    /// Whether a former owner may be only paused, with writes on their way.
    pub(super) has_displaced: bool,
    /// Stops the tasks of the heart and the keepers.
    chores: Stop,
    _lock: Option<Box<dyn Any>>,
}

impl<D: Device> Tenure<D> {
    /// Returns once any former owner has stopped. A store on blank devices is claimed by [`Tenure::start`].
    pub async fn begin(devices: &[D], options: &Options, applicant: Applicant) -> Result<Self, OpenError> {
        let found = mount::identify(devices, options).await?;
        let (store_id, first_device) = match &found {
            Some((store_id, first_device)) => (*store_id, first_device),
            None => (options.random, &devices[0]),
        };

        let lock = (applicant.lock)(store_id);
        let may_go_without_lock = applicant.succession != Succession::IfSilent && first_device.is_shared();
        if lock.is_none() && !may_go_without_lock {
            return Err(OpenError::InUse(name(first_device)));
        }
        let lock_scope = if lock.is_some() { applicant.lock_scope } else { None };
        let mark = Mark {
            store_id,
            token: applicant.token,
            beats: 0,
            lease_ms: 0,
            lock_scope: lock_scope.unwrap_or_default(),
            owner: applicant.process,
        };

        let mut tenure = Self::new(store_id, lock);
        let outcome = if found.is_some() {
            let heart = Heart::new(first_device, mark, tenure.lease.clone())?;
            let bid = Bid {
                devices,
                first_device,
                options,
                succession: applicant.succession,
                is_entitled: applicant.is_entitled,
                heart: Rc::new(heart),
            };
            tenure.claim_existing(&bid).await
        } else {
            tenure.prepare_blank(devices, mark).await
        };
        if let Err(error) = outcome {
            tenure.end().await;
            return Err(error);
        }
        for keeper in &tenure.keepers {
            tenure.keep_watch(keeper);
        }
        Ok(tenure)
    }

    fn new(store_id: StoreId, lock: Option<Box<dyn Any>>) -> Self {
        Self {
            store_id,
            lease: Arc::new(Lease::unlimited()),
            keepers: Vec::new(),
            heart: None,
            unclaimed: None,
            has_displaced: false,
            chores: Stop::default(),
            _lock: lock,
        }
    }

    async fn prepare_blank(&mut self, devices: &[D], mark: Mark) -> Result<(), OpenError> {
        // Another store may have reserved the drive that these are parts of.
        self.join(devices).await?;
        self.seize().await?;
        if devices.iter().any(D::is_shared) {
            self.unclaimed = Some(mark);
        }
        Ok(())
    }

    /// Takes a newcomer's steps 1 to 5 of `docs/store-format.md`.
    async fn claim_existing(&mut self, bid: &Bid<'_, D>) -> Result<(), OpenError> {
        let predecessor = bid.find_predecessor().await?;
        let terms = bid.terms(&predecessor);
        if predecessor.is_rival() && terms == Succession::IfSilent {
            bid.heart.require_silence(&predecessor.heartbeat).await?;
        }
        let is_contested = predecessor.is_rival() || bid.devices.iter().any(D::is_shared);
        if bid.options.mode == Mode::Salvage || !is_contested {
            return Ok(());
        }

        bid.require_safe_claim(&predecessor).await?;
        self.join(bid.devices).await?;
        let require_fence = |tenure: &Self| match tenure.unfenced(bid.devices) {
            Some(device) if terms == Succession::IfFenced => Err(OpenError::Unfenced {
                device: name(device),
                owner: predecessor.heartbeat.owner(),
            }),
            _ => Ok(()),
        };
        require_fence(self)?;
        if !(bid.is_entitled)() {
            return Err(OpenError::Withdrawn);
        }
        self.write_claim(&bid.heart).await?;
        self.wait_out_former_lease(bid, &predecessor).await?;
        self.start_beating(&bid.heart).await?;
        self.seize().await?;
        require_fence(self)?;
        if self.has_displaced {
            // Older shelves do not wait for the writes that they have already accepted.
            sleep(BEAT).await;
        }
        Ok(())
    }

    async fn write_claim(&mut self, heart: &Rc<Heart<D>>) -> Result<(), Error> {
        assert!(self.heart.is_none() && self.unclaimed.is_none());
        // Set first, since even a write that fails may land.
        self.heart = Some(heart.clone());
        heart.write_claim().await
    }

    /// Only a heartbeat that is seen after the claim counts: an owner may have come since the first look.
    async fn wait_out_former_lease(&mut self, bid: &Bid<'_, D>, predecessor: &Predecessor) -> Result<(), Error> {
        let heartbeat = bid.heart.read_heartbeat().await?;
        let Some(lease) = heartbeat.lease() else {
            return Ok(());
        };
        if predecessor.has_ended && heartbeat == predecessor.heartbeat {
            return Ok(());
        }
        let device = name(bid.first_device);
        log::warn!("taking the store on bdev {device:?} from {}", heartbeat.owner());
        self.has_displaced = true;
        sleep(lease).await;
        Ok(())
    }

    async fn start_beating(&self, heart: &Rc<Heart<D>>) -> Result<(), Error> {
        heart.first_beat().await?;
        spawn(heart.clone().keep_beating(self.chores.token())).detach();
        Ok(())
    }

    async fn join(&mut self, devices: &[D]) -> Result<(), OpenError> {
        for device in devices.iter().filter(|device| device.is_shared()) {
            let keeper = Rc::new(Keeper::new(device, self.store_id)?);
            self.keepers.push(keeper.clone());
            keeper.join().await?;
        }
        Ok(())
    }

    async fn seize(&self) -> Result<(), Error> {
        for keeper in &self.keepers {
            self.lease.confirm().await?;
            keeper.seize().await?;
        }
        Ok(())
    }

    fn keep_watch(&self, keeper: &Rc<Keeper<D>>) {
        spawn(keeper.clone().keep_watch(self.lease.clone(), self.chores.token())).detach();
    }

    /// Claims a store that has just been formatted. Call this whenever the store has been opened, with its device 0,
    /// and before it serves anyone.
    pub async fn start(&mut self, first_device: &D) -> Result<(), OpenError> {
        let Some(mark) = self.unclaimed.take() else {
            return Ok(());
        };
        let heart = Rc::new(Heart::new(first_device, mark, self.lease.clone())?);
        heart.require_no_claim().await?;
        self.write_claim(&heart).await?;
        self.start_beating(&heart).await?;
        Ok(())
    }

    /// Reserves a device for as long as `add` makes it part of the store, and from then on if that succeeds.
    pub async fn extend(
        &mut self,
        device: &D,
        add: impl Future<Output = Result<(), OpenError>>,
    ) -> Result<(), OpenError> {
        if !device.is_shared() {
            return add.await;
        }
        self.lease.confirm().await?;
        members::require_blank(device).await?;
        let keeper = Rc::new(Keeper::new(device, self.store_id)?);
        let seize_and_add = async {
            keeper.seize().await?;
            add.await
        };
        if let Err(error) = seize_and_add.await {
            // The device may be a part of a drive that the store uses. That one's keeper then seizes it again.
            keeper.leave().await;
            return Err(error);
        }
        self.keep_watch(&keeper);
        self.keepers.push(keeper);
        Ok(())
    }

    pub fn lease(&self) -> &Arc<Lease> {
        &self.lease
    }

    /// How far the storage itself keeps a former owner out. `None` for a device that no other machine can reach.
    pub fn fencing(&self, device: &D) -> Option<Fencing> {
        let keeper = self.keepers.iter().find(|keeper| keeper.keeps(device))?;
        Some(keeper.fencing())
    }

    /// The first of these devices that would not keep a former owner out for good.
    pub fn unfenced<'a>(&self, devices: &'a [D]) -> Option<&'a D> {
        devices
            .iter()
            .find(|device| self.fencing(device) != Some(Fencing::Lasting))
    }

    /// Lets go of the store, once that has closed. Where a device fails, the next owner finds what a crash would leave.
    pub async fn end(self) {
        self.chores.stop().await;
        let mut leftovers = Leftovers::None;
        for keeper in &self.keepers {
            if !keeper.answers().await {
                leftovers = Leftovers::Possible;
            }
        }
        let has_successor = match &self.heart {
            Some(heart) => heart.stop(leftovers).await,
            None => false,
        };
        // The reservation is all that keeps out the writes of an owner that was paused.
        let keeps_reservations = self.has_displaced && !has_successor;
        if !keeps_reservations {
            for keeper in &self.keepers {
                keeper.leave().await;
            }
        }
    }
}
