//! Owners on one disk in memory, in real time. Real reservations are tested with real targets, in `tests/`.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

use futures_util::future::join;
use kantele_runtime::{
    Channel, Command, Device, DeviceInfo, Executor, IoError, Operation, OutOfMemory, RamDisk, Region, sleep, timeout,
};

use super::timing::{BEAT, LEASE_MAX, LEASE_MIN};
use super::{Applicant, Lock, Succession, Tenure};
use crate::{Error, Mode, OpenError, Options, Process, Store};

thread_local! {
    static WRITES_HANG: Cell<bool> = const { Cell::new(false) };
    /// Each of these submits a write that the shelf has held back.
    static HUNG_WRITES: RefCell<Vec<Box<dyn FnOnce()>>> = RefCell::default();
}

/// A disk that several machines can reach.
#[derive(Clone)]
struct Shelf(RamDisk);

impl Device for Shelf {
    type Channel = Self;

    fn info(&self) -> &DeviceInfo {
        self.0.info()
    }

    fn channel(&self) -> Result<Self, IoError> {
        Ok(self.clone())
    }

    fn allocate(bytes: usize) -> Result<Region, OutOfMemory> {
        Region::heap(bytes)
    }

    fn is_shared(&self) -> bool {
        true
    }
}

impl Channel for Shelf {
    fn submit<O: Operation>(&self, operation: Box<O>) {
        let disk = self.0.clone();
        if WRITES_HANG.get() && matches!(operation.command(), Command::Write { .. }) {
            HUNG_WRITES.with_borrow_mut(|hung| hung.push(Box::new(move || disk.submit(operation))));
        } else {
            disk.submit(operation);
        }
    }
}

/// A machine, whose processes share one lock.
#[derive(Default)]
struct Machine {
    lock_holder: Rc<RefCell<Weak<()>>>,
}

impl Machine {
    fn applicant(&self, host: &str) -> Applicant {
        let holder = self.lock_holder.clone();
        let lock: Lock = Box::new(move |_| {
            if holder.borrow().strong_count() > 0 {
                return None;
            }
            let held = Rc::new(());
            holder.replace(Rc::downgrade(&held));
            Some(Box::new(held))
        });
        let mut lock_scope = [0; 24];
        lock_scope[..8].copy_from_slice(&Rc::as_ptr(&self.lock_holder).addr().to_le_bytes());
        Applicant {
            process: Process {
                host: host.into(),
                id: 7,
            },
            token: fastrand::u128(..).to_le_bytes(),
            lock,
            lock_scope: Some(lock_scope),
            succession: Succession::IfSilent,
            is_entitled: Box::new(|| true),
        }
    }

    async fn open(&self, shelf: &Shelf, host: &str) -> Result<Tenure<Shelf>, OpenError> {
        begin(shelf, self.applicant(host)).await
    }

    async fn take_over(&self, shelf: &Shelf, host: &str) -> Result<Tenure<Shelf>, OpenError> {
        let mut applicant = self.applicant(host);
        applicant.succession = Succession::Takeover;
        begin(shelf, applicant).await
    }
}

async fn begin(shelf: &Shelf, applicant: Applicant) -> Result<Tenure<Shelf>, OpenError> {
    let options = Options::new(Mode::Existing, [0; 16]);
    Tenure::begin(std::slice::from_ref(shelf), &options, applicant).await
}

/// Runs a test with a shelf that holds a store, and two machines.
fn on_a_closed_store(test: impl AsyncFnOnce(&Shelf, &Machine, &Machine) + 'static) {
    Executor::new().unwrap().block_on(async {
        let shelf = Shelf(RamDisk::new("shelf", 4096, vec![0; 16 << 20]));
        let options = Options::new(Mode::CreateIfBlank, [7; 16]);
        let (store, owner) = Store::open(std::slice::from_ref(&shelf), options).await.unwrap();
        store.close();
        owner.run().await;
        test(&shelf, &Machine::default(), &Machine::default()).await;
    });
}

#[test]
fn a_living_owner_is_named_and_one_that_has_closed_is_not_waited_for() {
    on_a_closed_store(async |shelf, here, there| {
        let first = here.open(shelf, "first").await.unwrap();
        let neighbour = here.open(shelf, "neighbour").await;
        assert!(matches!(neighbour, Err(OpenError::InUse(_))));
        let Err(OpenError::Owned { owner, .. }) = there.open(shelf, "second").await else {
            panic!("the living owner was not noticed");
        };
        assert_eq!(owner, "\"first, process 7\"");
        assert_eq!(first.lease().confirm().await, Ok(()));

        first.end().await;
        let second = there.open(shelf, "second").await.unwrap();
        assert!(!second.has_displaced);
    });
}

#[test]
fn a_crashed_owner_is_waited_for_except_on_its_own_machine() {
    on_a_closed_store(async |shelf, here, there| {
        let crashed = here.open(shelf, "first").await.unwrap();
        drop(crashed);
        let restarted = here.open(shelf, "restarted").await.unwrap();
        assert!(!restarted.has_displaced);

        let lease = restarted.lease().clone();
        drop(restarted);
        let standby = there.open(shelf, "standby").await.unwrap();
        assert!(standby.has_displaced);
        assert!(!lease.is_valid());
    });
}

#[test]
fn a_takeover_returns_only_when_the_old_lease_is_over() {
    on_a_closed_store(async |shelf, here, there| {
        let first = here.open(shelf, "first").await.unwrap();
        let second = there.take_over(shelf, "second").await.unwrap();
        assert!(!first.lease().is_valid());
        let displaced = Error::Displaced {
            owner: "\"second, process 7\"".into(),
        };
        assert_eq!(first.lease().confirm().await, Err(displaced));

        // The first owner's end must not tell a third that the store is free.
        first.end().await;
        let third = here.open(shelf, "third").await;
        assert!(matches!(third, Err(OpenError::Owned { .. })));
        assert_eq!(second.lease().confirm().await, Ok(()));
    });
}

#[test]
fn storage_that_cannot_fence_passes_by_itself_only_from_an_owner_that_has_closed_or_to_its_host() {
    on_a_closed_store(async |shelf, here, there| {
        let if_fenced = |machine: &Machine, host| Applicant {
            succession: Succession::IfFenced,
            ..machine.applicant(host)
        };
        let first = begin(shelf, if_fenced(here, "first")).await.unwrap();
        let refused = begin(shelf, if_fenced(there, "second")).await;
        assert!(matches!(refused, Err(OpenError::Unfenced { .. })));
        sleep(2 * BEAT).await;
        assert_eq!(first.lease().confirm().await, Ok(()));

        drop(first);
        let rebooted = begin(shelf, if_fenced(&Machine::default(), "first")).await.unwrap();
        rebooted.end().await;
        assert!(begin(shelf, if_fenced(there, "second")).await.is_ok());
    });
}

#[test]
fn an_applicant_whose_right_has_run_out_leaves_the_owner_alone() {
    on_a_closed_store(async |shelf, here, there| {
        let first = here.open(shelf, "first").await.unwrap();
        let late = Applicant {
            succession: Succession::Takeover,
            is_entitled: Box::new(|| false),
            ..there.applicant("late")
        };
        assert!(matches!(begin(shelf, late).await, Err(OpenError::Withdrawn)));
        sleep(2 * BEAT).await;
        assert_eq!(first.lease().confirm().await, Ok(()));
    });
}

#[test]
fn of_two_newcomers_at_once_one_gets_the_store() {
    on_a_closed_store(async |shelf, here, there| {
        let crashed = Machine::default().open(shelf, "crashed").await.unwrap();
        drop(crashed);
        let (one, other) = join(here.open(shelf, "one"), there.open(shelf, "other")).await;
        assert_ne!(one.is_ok(), other.is_ok());
    });
}

#[test]
fn an_owner_whose_heartbeat_hangs_keeps_its_lease_until_another_claims_the_store() {
    on_a_closed_store(async |shelf, here, there| {
        let first = here.open(shelf, "first").await.unwrap();
        WRITES_HANG.set(true);
        while HUNG_WRITES.with_borrow(Vec::is_empty) {
            sleep(BEAT).await;
        }
        WRITES_HANG.set(false);

        // By now the lease from before the hang is over. Reads wait for just this confirmation.
        sleep(2 * LEASE_MIN).await;
        let confirmed = timeout(LEASE_MAX, first.lease().confirm()).await;
        assert!(matches!(confirmed, Ok(Ok(()))), "the lease waits for a write");

        let second = there.open(shelf, "second").await.unwrap();
        assert!(second.has_displaced);
        assert!(!first.lease().is_valid());
        assert!(matches!(first.lease().confirm().await, Err(Error::Displaced { .. })));
        drop(HUNG_WRITES.take());
    });
}
