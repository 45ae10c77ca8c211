//! An owner's I/O for its tenure: the marks on device 0, and the watch over each shared device.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use kantele_runtime::{Device, Fencing, IoError, Reserve, StopToken, sleep};

use crate::disks::Disks;
use crate::disks::members::{block_disks, name};
use crate::format::{Address, BLOCK_BYTES, CLAIM_BLOCK, Extent, HEARTBEAT_BLOCK, Mark, StoreId, narrow};
use crate::health::lease::{self, Lease};
use crate::{Error, OpenError};

/// The pause between two beats.
pub const BEAT: Duration = Duration::from_millis(if cfg!(test) { 50 } else { 500 });
const LEASE_MIN: Duration = BEAT.saturating_mul(4);
const LEASE_MAX: Duration = Duration::from_secs(60);
/// A slow device gets a lease of this many times what a beat took.
const LEASE_IN_BEATS: u32 = 4;
/// An owner counts as silent when its heartbeat has not changed for its lease and this much more.
const SILENCE_MARGIN: Duration = BEAT.saturating_mul(2);

/// What a mark's block holds.
#[derive(Clone, PartialEq, Eq)]
pub enum Sign {
    Blank,
    Mark(Mark),
    /// By a power cut, or by being read while it was written.
    Garbled(Vec<u8>),
}

impl Sign {
    /// For a heartbeat: how long its owner may go on after a new claim, if there is an owner.
    pub fn lease(&self) -> Option<Duration> {
        match self {
            Self::Blank | Self::Mark(Mark { lease_ms: 0, .. }) => None,
            Self::Mark(mark) => Some(Duration::from_millis(mark.lease_ms.into()).min(LEASE_MAX)),
            Self::Garbled(_) => Some(LEASE_MIN),
        }
    }

    pub fn owner(&self) -> String {
        match self {
            Self::Mark(mark) => format!("{:?}", mark.owner.to_string()),
            _ => "an unknown owner".into(),
        }
    }
}

pub struct Heart<D: Device> {
    disks: Disks<D>,
    /// As the last heartbeat that is known to be on the device has it.
    mark: RefCell<Mark>,
    lease: Arc<Lease>,
}

impl<D: Device> Heart<D> {
    pub fn new(first: &D, mark: Mark, lease: Arc<Lease>) -> Result<Self, OpenError> {
        Ok(Self {
            disks: block_disks(first, Arc::new(Lease::unlimited()))?,
            mark: RefCell::new(mark),
            lease,
        })
    }

    async fn read(&self, block: u64) -> Result<Sign, Error> {
        let buffer = self.disks.read(Extent::block(Address::new(0, block)), ()).await?;
        let bytes = &buffer[..BLOCK_BYTES];
        Ok(match Mark::decode(bytes) {
            Some(mark) => Sign::Mark(mark),
            None if bytes.iter().all(|&byte| byte == 0) => Sign::Blank,
            None => Sign::Garbled(bytes.to_vec()),
        })
    }

    pub async fn look(&self) -> Result<Sign, Error> {
        self.read(HEARTBEAT_BLOCK).await
    }

    /// Whether a heartbeat is that of the last claimant, and we hold the lock that it held.
    pub async fn is_of_an_ended_owner(&self, heartbeat: &Sign) -> Result<bool, Error> {
        let own_scope = self.mark.borrow().lock_scope;
        let Sign::Mark(theirs) = heartbeat else {
            return Ok(false);
        };
        if own_scope == [0; 24] || theirs.lock_scope != own_scope {
            return Ok(false);
        }
        Ok(matches!(self.read(CLAIM_BLOCK).await?, Sign::Mark(claim) if claim.token == theirs.token))
    }

    pub fn is_of_this_host(&self, heartbeat: &Sign) -> bool {
        matches!(heartbeat, Sign::Mark(theirs) if theirs.owner.host == self.mark.borrow().owner.host)
    }

    /// Fails if an owner has come or woken up since the heartbeat was seen.
    pub async fn require_no_change(&self, heartbeat: &Sign) -> Result<Sign, OpenError> {
        let latest = self.look().await?;
        if latest.lease().is_some() && latest != *heartbeat {
            return Err(OpenError::Owned {
                device: self.disks.name(0),
                owner: latest.owner(),
            });
        }
        Ok(latest)
    }

    /// Fails as soon as the heartbeat shows its owner to be alive.
    pub async fn require_silence(&self, heartbeat: &Sign) -> Result<(), OpenError> {
        let end = lease::now() + heartbeat.lease().unwrap_or_default() + SILENCE_MARGIN;
        while lease::now() < end {
            sleep(BEAT / 5).await;
            if self.require_no_change(heartbeat).await?.lease().is_none() {
                break;
            }
        }
        Ok(())
    }

    /// For a store that has just been formatted, and that another machine may have found already.
    pub async fn require_no_claim(&self) -> Result<(), OpenError> {
        match self.read(CLAIM_BLOCK).await? {
            Sign::Blank => Ok(()),
            claim => Err(OpenError::Owned {
                device: self.disks.name(0),
                owner: claim.owner(),
            }),
        }
    }

    pub async fn write_claim(&self) -> Result<(), Error> {
        let claim = self.mark.borrow().encode();
        self.disks.write(Address::new(0, CLAIM_BLOCK), &claim, ()).await
    }

    async fn write_heartbeat(&self, lease: Duration) -> Result<(), Error> {
        let mut mark = self.mark.borrow().clone();
        mark.beats += 1;
        mark.lease_ms = narrow(lease.as_millis());
        self.disks
            .write(Address::new(0, HEARTBEAT_BLOCK), &mark.encode(), ())
            .await?;
        self.mark.replace(mark);
        Ok(())
    }

    async fn require_own_claim(&self) -> Result<(), Error> {
        match self.read(CLAIM_BLOCK).await? {
            Sign::Mark(claim) if claim.token == self.mark.borrow().token => Ok(()),
            claim @ Sign::Mark(_) => Err(Error::Displaced { owner: claim.owner() }),
            _ => Err(self.disks.damaged(Address::new(0, CLAIM_BLOCK))),
        }
    }

    /// The heartbeat goes first: of two newcomers at once, one then sees the other's claim, or the other its heartbeat.
    pub async fn first_beat(&self) -> Result<(), Error> {
        self.write_heartbeat(LEASE_MIN).await?;
        self.beat(LEASE_MIN).await
    }

    /// A device that takes no writes still renews the lease, so that reads go on.
    async fn beat(&self, next_lease: Duration) -> Result<(), Error> {
        let began = lease::now();
        self.require_own_claim().await?;
        // A newcomer may see either heartbeat.
        let announced = Duration::from_millis(self.mark.borrow().lease_ms.into());
        self.lease.renew(began + announced.min(next_lease));
        // The device logs its own errors.
        let _ = self.write_heartbeat(next_lease).await;
        Ok(())
    }

    pub async fn keep_beating(self: Rc<Self>, stop: StopToken) {
        let mut next_lease = LEASE_MIN;
        while stop.or_stop(sleep(BEAT)).await.is_some() {
            let began = lease::now();
            match self.beat(next_lease).await {
                Ok(()) => next_lease = ((lease::now() - began) * LEASE_IN_BEATS).clamp(LEASE_MIN, LEASE_MAX),
                Err(cause @ Error::Displaced { .. }) => return self.lease.revoke(cause),
                Err(cause) => self.lease.fail_to_renew(cause),
            }
        }
    }

    /// Lets the next owner in at once, if no I/O of ours can be left. Returns whether another has the store already.
    pub async fn stop(&self, is_quiet: bool) -> bool {
        let claim = self.require_own_claim().await;
        self.lease.revoke(Error::Closed);
        let has_beaten = self.mark.borrow().beats > 0;
        if is_quiet && has_beaten && claim.is_ok() {
            // Without it the next owner only waits.
            let _ = self.write_heartbeat(Duration::ZERO).await;
        }
        matches!(claim, Err(Error::Displaced { .. }))
    }
}

/// Holds the reservation of one device, and reads from it now and then, so that an idle store notices its failure.
pub struct Keeper<D: Device> {
    pub device: D,
    disks: Disks<D>,
    key: u64,
    pub fencing: Cell<Fencing>,
}

impl<D: Device> Keeper<D> {
    pub fn new(device: &D, store_id: StoreId) -> Result<Self, OpenError> {
        let disks = block_disks(device, Arc::new(Lease::unlimited()))?;
        let key = u64::from_le_bytes(*store_id.first_chunk().expect("an id is longer than a key"));
        Ok(Self {
            device: device.clone(),
            disks,
            key,
            fencing: Cell::new(Fencing::None),
        })
    }

    pub async fn reserve(&self, step: Reserve) -> Result<(), Error> {
        let fencing = self.device.reserve(step, self.key).await;
        let fencing = fencing.map_err(|cause| Error::io("reserve", name(&self.device), cause))?;
        if step == Reserve::Seize {
            self.fencing.set(fencing);
        }
        Ok(())
    }

    pub async fn leave(&self) {
        if let Err(error) = self.reserve(Reserve::Leave).await {
            log::warn!("{error}, so it may stay reserved until the store is opened again");
        }
    }

    pub async fn probe(&self) -> Result<(), Error> {
        self.disks.read(Extent::block(Address::new(0, 0)), ()).await.map(drop)
    }

    /// A shelf that has restarted, or a leg that is new, has no reservation of ours.
    pub async fn keep_watch(self: Rc<Self>, lease: Arc<Lease>, stop: StopToken) {
        while stop.or_stop(sleep(BEAT)).await.is_some() {
            if self.probe().await.is_err() {
                continue;
            }
            let is_lost = self.device.reserve(Reserve::Confirm, self.key).await == Err(IoError::Reserved);
            // Within the lease, no successor has seized it yet.
            if is_lost && lease.is_valid() {
                match self.reserve(Reserve::Seize).await {
                    Ok(()) => log::warn!(
                        "bdev {:?} had lost its reservation, and has it again",
                        name(&self.device)
                    ),
                    Err(error) => log::error!("{error}"),
                }
            }
        }
    }
}
