//! An owner's reads and writes of the two marks on device 0: the claim, and the heartbeat.
//!
//! Invariants:
//! - The claim is written before the first heartbeat, and never again.
//! - The lease is renewed only from the start of a read that found our own claim.
//! - It is renewed for no longer than any heartbeat that a newcomer may see announces.
//! - One write is in flight at a time, so an older heartbeat never lands on a newer one.
//! - Renewing the lease never waits for a write, so the store's reads go on while the device's writes fail or hang.

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use kantele_runtime::{Device, StopToken, since_boot, sleep, timeout};

use super::sign::Sign;
use super::timing::{BEAT, LEASE_MIN, SILENCE_MARGIN, lease_after};
use crate::disks::Disks;
use crate::disks::members::block_disks;
use crate::error::{Error, OpenError};
use crate::format::{Address, BLOCK_BYTES, CLAIM_BLOCK, Extent, HEARTBEAT_BLOCK, Mark, narrow};
use crate::health::lease::Lease;

/// How often a newcomer looks at a heartbeat that it is watching.
const WATCH_INTERVAL: Duration = BEAT.checked_div(5).unwrap();

/// Whether I/O of ours may still reach the devices.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Leftovers {
    None,
    Possible,
}

pub struct Heart<D: Device> {
    /// Device 0, with one buffer for reads.
    reads: Disks<D>,
    /// Device 0, with one buffer for writes.
    writes: Disks<D>,
    /// Our mark, as the last heartbeat that is known to be on the device has it.
    mark: RefCell<Mark>,
    /// The shortest lease in that heartbeat and in those that were submitted since, any of which a newcomer may see.
    shortest_announced: Cell<Duration>,
    lease: Arc<Lease>,
}

/// What a newcomer does before it writes anything.
impl<D: Device> Heart<D> {
    pub fn new(first_device: &D, mark: Mark, lease: Arc<Lease>) -> Result<Self, OpenError> {
        assert_eq!(mark.beats, 0);
        // This I/O is what grants the lease, so no lease limits it.
        Ok(Self {
            reads: block_disks(first_device, Arc::new(Lease::unlimited()))?,
            writes: block_disks(first_device, Arc::new(Lease::unlimited()))?,
            mark: RefCell::new(mark),
            shortest_announced: Cell::new(Duration::ZERO),
            lease,
        })
    }

    async fn read(&self, block: u64) -> Result<Sign, Error> {
        let buffer = self.reads.read(Extent::block(Address::new(0, block)), ()).await?;
        Ok(Sign::decode(&buffer[..BLOCK_BYTES]))
    }

    pub async fn read_heartbeat(&self) -> Result<Sign, Error> {
        self.read(HEARTBEAT_BLOCK).await
    }

    fn owned_by(&self, sign: &Sign) -> OpenError {
        OpenError::Owned {
            device: self.reads.name(0),
            owner: sign.owner(),
        }
    }

    /// Whether the heartbeat's owner is known to have ended: it was the last claimant, and we hold the lock that it held.
    pub async fn is_of_an_ended_owner(&self, heartbeat: &Sign) -> Result<bool, Error> {
        let Sign::Mark(theirs) = heartbeat else {
            return Ok(false);
        };
        let own_scope = self.mark.borrow().lock_scope;
        let holds_a_lock = own_scope != [0; 24];
        if !holds_a_lock || theirs.lock_scope != own_scope {
            return Ok(false);
        }
        match self.read(CLAIM_BLOCK).await? {
            Sign::Mark(claim) => Ok(claim.token == theirs.token),
            Sign::Blank | Sign::Garbled(_) => Ok(false),
        }
    }

    pub fn is_of_this_host(&self, heartbeat: &Sign) -> bool {
        match heartbeat {
            Sign::Mark(theirs) => theirs.owner.host == self.mark.borrow().owner.host,
            Sign::Blank | Sign::Garbled(_) => false,
        }
    }

    /// Fails if an owner has come or woken up since the heartbeat was seen. Returns the heartbeat as it is now.
    pub async fn require_no_change(&self, heartbeat: &Sign) -> Result<Sign, OpenError> {
        let latest = self.read_heartbeat().await?;
        if latest.lease().is_some() && latest != *heartbeat {
            return Err(self.owned_by(&latest));
        }
        Ok(latest)
    }

    /// Watches a heartbeat for its lease and a margin. Fails as soon as it shows its owner to be alive.
    pub async fn require_silence(&self, heartbeat: &Sign) -> Result<(), OpenError> {
        let end = since_boot() + heartbeat.lease().unwrap_or_default() + SILENCE_MARGIN;
        while since_boot() < end {
            sleep(WATCH_INTERVAL).await;
            let latest = self.require_no_change(heartbeat).await?;
            let has_closed = latest.lease().is_none();
            if has_closed {
                break;
            }
        }
        Ok(())
    }

    /// Fails if another machine has already claimed a store that we have just formatted.
    pub async fn require_no_claim(&self) -> Result<(), OpenError> {
        match self.read(CLAIM_BLOCK).await? {
            Sign::Blank => Ok(()),
            claim => Err(self.owned_by(&claim)),
        }
    }
}

/// What an owner does, from its claim on.
impl<D: Device> Heart<D> {
    pub async fn write_claim(&self) -> Result<(), Error> {
        assert!(!self.has_beaten(), "a late claim could undo a newcomer's");
        let claim = self.mark.borrow().encode();
        self.writes.write(Address::new(0, CLAIM_BLOCK), &claim, ()).await
    }

    fn has_beaten(&self) -> bool {
        self.mark.borrow().beats > 0
    }

    async fn write_heartbeat(&self, lease: Duration) -> Result<(), Error> {
        let mut mark = self.mark.borrow().clone();
        mark.beats += 1;
        mark.lease_ms = narrow(lease.as_millis());
        let announced = Duration::from_millis(mark.lease_ms.into());

        // Even a write that fails may land.
        self.shortest_announced.update(|shortest| shortest.min(announced));
        let address = Address::new(0, HEARTBEAT_BLOCK);
        self.writes.write(address, &mark.encode(), ()).await?;
        self.shortest_announced.set(announced);
        self.mark.replace(mark);
        Ok(())
    }

    async fn require_own_claim(&self) -> Result<(), Error> {
        let claim = self.read(CLAIM_BLOCK).await?;
        match &claim {
            Sign::Mark(mark) if mark.token == self.mark.borrow().token => Ok(()),
            Sign::Mark(_) => Err(Error::Displaced { owner: claim.owner() }),
            Sign::Blank | Sign::Garbled(_) => Err(self.reads.damaged(Address::new(0, CLAIM_BLOCK))),
        }
    }

    /// Renews the lease if the claim is still ours. The heartbeat that is written next announces `next_lease`.
    async fn renew(&self, next_lease: Duration) -> Result<(), Error> {
        let began = since_boot();
        self.require_own_claim().await?;
        let lease = self.shortest_announced.get().min(next_lease);
        self.lease.renew(began + lease);
        Ok(())
    }

    /// The heartbeat goes first: of two newcomers at once, one then sees the other's claim, or the other its heartbeat.
    pub async fn first_beat(&self) -> Result<(), Error> {
        self.write_heartbeat(LEASE_MIN).await?;
        self.beat(LEASE_MIN).await
    }

    /// Renews the lease and writes a heartbeat. For as long as that write takes, it goes on renewing.
    async fn beat(&self, next_lease: Duration) -> Result<(), Error> {
        assert!(self.has_beaten(), "a lease needs a heartbeat that announces it");
        self.renew(next_lease).await?;
        let mut write = pin!(self.write_heartbeat(next_lease));
        // The write's own outcome is not needed: the device logs its errors, and the lease rests on reads.
        while timeout(BEAT, &mut write).await.is_err() {
            self.renew(next_lease).await?;
        }
        Ok(())
    }

    /// Beats until it is told to stop, or another owner has taken the store.
    pub async fn keep_beating(self: Rc<Self>, stop: StopToken) {
        let mut next_lease = LEASE_MIN;
        while stop.or_stop(sleep(BEAT)).await.is_some() {
            let began = since_boot();
            match self.beat(next_lease).await {
                Ok(()) => next_lease = lease_after(since_boot() - began),
                Err(cause @ Error::Displaced { .. }) => {
                    self.lease.revoke(cause);
                    return;
                }
                Err(cause) => self.lease.fail_to_renew(cause),
            }
        }
    }

    /// Ends the lease, and lets the next owner in at once if no I/O of ours can be left. Returns whether another owner
    /// has the store already.
    pub async fn stop(&self, leftovers: Leftovers) -> bool {
        let claim = self.require_own_claim().await;
        self.lease.revoke(Error::Closed);
        if leftovers == Leftovers::None && self.has_beaten() && claim.is_ok() {
            // If this write fails, the next owner only waits.
            let _ = self.write_heartbeat(Duration::ZERO).await;
        }
        matches!(claim, Err(Error::Displaced { .. }))
    }
}
