//! Being a store's only owner. `docs/store-format.md` gives the protocol, and says why it is safe.
//!
//! - The owner is whoever wrote the *claim* last. An owner only ever reads that block.
//! - An owner acts only within a lease from a read that found its own claim. So a newcomer that has written its claim,
//!   and waited for that long, is alone.
//! - The *heartbeat* tells a newcomer whether there is an owner, and how long its lease is.
//! - A reservation stops the writes that an owner had already submitted when it was paused.
//!
//! This module and the lease are the only parts of the store that know a clock.

mod heartbeat;
#[cfg(test)]
mod tests;

use std::any::Any;
use std::rc::Rc;
use std::sync::Arc;

use kantele_runtime::{Device, Fencing, Reserve, Stop, sleep, spawn};

use crate::disks::members::name;
use crate::format::{Mark, Process, StoreId};
use crate::{Error, Lease, Mode, OpenError, Options};
use heartbeat::{BEAT, Heart, Keeper};

/// Locks the store with this id against other processes nearby, or fails if one of them has.
pub type Lock = Box<dyn Fn(StoreId) -> Option<Box<dyn Any>>>;

/// Who wants to own a store.
pub struct Applicant {
    pub process: Process,
    /// Random.
    pub token: [u8; 16],
    pub lock: Lock,
    /// The same for all processes that `lock` keeps apart, and for no other.
    pub lock_scope: Option<[u8; 24]>,
    /// Whether to displace an owner that is alive.
    pub takeover: bool,
}

/// It outlasts mounts: a store that opens itself anew stays owned meanwhile.
pub struct Tenure<D: Device> {
    pub(crate) store_id: StoreId,
    pub(crate) lease: Arc<Lease>,
    keepers: Vec<Rc<Keeper<D>>>,
    /// Absent where no other machine can reach the store, and in a salvage.
    heart: Option<Rc<Heart<D>>>,
    /// Until [`Tenure::start`], for a store that is not formatted yet.
    unclaimed: Option<Mark>,
    /// Whether a former owner may be only paused, with writes on their way.
    has_displaced: bool,
    chores: Stop,
    _lock: Option<Box<dyn Any>>,
}

impl<D: Device> Tenure<D> {
    /// Returns once any former owner has stopped. A store on blank devices is claimed by [`Tenure::start`].
    pub async fn begin(devices: &[D], options: &Options, applicant: Applicant) -> Result<Self, OpenError> {
        let found = crate::mount::identify(devices, options).await?;
        let store_id = found.as_ref().map_or(options.random, |(id, _)| *id);
        let first = found.as_ref().map_or(&devices[0], |(_, device)| device);
        let lock = (applicant.lock)(store_id);
        if lock.is_none() && !(applicant.takeover && first.is_shared()) {
            return Err(OpenError::InUse(name(first)));
        }
        let mark = Mark {
            store_id,
            token: applicant.token,
            beats: 0,
            lease_ms: 0,
            lock_scope: applicant.lock_scope.filter(|_| lock.is_some()).unwrap_or_default(),
            owner: applicant.process,
        };
        let mut this = Self {
            store_id,
            lease: Arc::new(Lease::unlimited()),
            keepers: Vec::new(),
            heart: None,
            unclaimed: None,
            has_displaced: false,
            chores: Stop::default(),
            _lock: lock,
        };
        let begun = match found {
            Some((_, first)) => this.claim(devices, &first, options, mark, applicant.takeover).await,
            None => this.prepare_blank(devices, mark).await,
        };
        if let Err(error) = begun {
            this.end().await;
            return Err(error);
        }
        this.keepers.iter().for_each(|keeper| this.keep_watch(keeper));
        Ok(this)
    }

    async fn prepare_blank(&mut self, devices: &[D], mark: Mark) -> Result<(), OpenError> {
        // Another store may have reserved the drive that these are parts of.
        self.join(devices).await?;
        self.seize().await?;
        self.unclaimed = devices.iter().any(D::is_shared).then_some(mark);
        Ok(())
    }

    async fn claim(
        &mut self,
        devices: &[D],
        first: &D,
        options: &Options,
        mark: Mark,
        takeover: bool,
    ) -> Result<(), OpenError> {
        let heart = Rc::new(Heart::new(first, mark, self.lease.clone())?);
        let sign = heart.look().await?;
        let ended = heart.is_of_an_ended_owner(&sign).await?.then(|| sign.clone());
        let has_rival = sign.lease().is_some() && ended.is_none();
        if has_rival && !takeover {
            heart.require_silence(&sign).await?;
        }
        if options.mode == Mode::Salvage || !(has_rival || devices.iter().any(D::is_shared)) {
            return Ok(());
        }
        // Silence on the legs that this machine has says nothing of the one that it lacks.
        if let Some(mirror) = devices.iter().find_map(D::degraded_mirror)
            && has_rival
            && !takeover
            && !heart.is_of_this_host(&sign)
        {
            return Err(OpenError::MaybeOwned {
                mirror,
                owner: sign.owner(),
            });
        }
        // The claim is a write, and a mirror with a stale leg gets none. A living owner's legs differ all the time.
        if !(has_rival && takeover) {
            crate::mount::require_equal_legs(devices, options).await?;
        }
        if !takeover {
            heart.require_no_change(&sign).await?;
        }

        self.join(devices).await?;
        self.heart = Some(heart.clone());
        heart.write_claim().await?;
        // Only what is seen after the claim counts: an owner may have come since the first look.
        let sign = heart.look().await?;
        if let Some(lease) = sign.lease().filter(|_| ended.as_ref() != Some(&sign)) {
            log::warn!("taking the store on bdev {:?} from {}", name(first), sign.owner());
            self.has_displaced = true;
            sleep(lease).await;
        }
        heart.first_beat().await?;
        self.keep_beating(&heart);
        self.seize().await?;
        if self.has_displaced {
            // Older shelves do not wait for the writes that they have already accepted.
            sleep(BEAT).await;
        }
        Ok(())
    }

    async fn join(&mut self, devices: &[D]) -> Result<(), OpenError> {
        for device in devices.iter().filter(|device| device.is_shared()) {
            let keeper = Rc::new(Keeper::new(device, self.store_id)?);
            self.keepers.push(keeper.clone());
            keeper.reserve(Reserve::Join).await?;
        }
        Ok(())
    }

    async fn seize(&self) -> Result<(), Error> {
        for keeper in &self.keepers {
            self.lease.confirm().await?;
            keeper.reserve(Reserve::Seize).await?;
        }
        Ok(())
    }

    fn keep_beating(&self, heart: &Rc<Heart<D>>) {
        spawn(heart.clone().keep_beating(self.chores.token())).detach();
    }

    /// Call this whenever the store has been opened, with its device 0, and before it serves anyone.
    pub async fn start(&mut self, first: &D) -> Result<(), OpenError> {
        if let Some(mark) = self.unclaimed.take() {
            let heart = Rc::new(Heart::new(first, mark, self.lease.clone())?);
            heart.require_no_claim().await?;
            self.heart = Some(heart.clone());
            heart.write_claim().await?;
            heart.first_beat().await?;
            self.keep_beating(&heart);
        }
        Ok(())
    }

    fn keep_watch(&self, keeper: &Rc<Keeper<D>>) {
        spawn(keeper.clone().keep_watch(self.lease.clone(), self.chores.token())).detach();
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
        crate::disks::members::require_blank(device).await?;
        let keeper = Rc::new(Keeper::new(device, self.store_id)?);
        let added = async {
            keeper.reserve(Reserve::Seize).await?;
            add.await
        };
        // After a failure the device may be a part of a drive that the store uses, whose keeper seizes it again.
        if let Err(error) = added.await {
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
        self.keepers
            .iter()
            .find(|keeper| name(&keeper.device) == name(device))
            .map(|keeper| keeper.fencing.get())
    }

    /// Call this once the store has closed. Where a device fails, the next owner finds what a crash would leave.
    pub async fn end(self) {
        self.chores.stop().await;
        let mut is_quiet = true;
        for keeper in &self.keepers {
            is_quiet &= keeper.probe().await.is_ok();
        }
        let mut is_displaced = false;
        if let Some(heart) = &self.heart {
            is_displaced = heart.stop(is_quiet).await;
        }
        // The reservation is all that keeps out the writes of an owner that was paused.
        if is_displaced || !self.has_displaced {
            for keeper in &self.keepers {
                keeper.leave().await;
            }
        }
    }
}
