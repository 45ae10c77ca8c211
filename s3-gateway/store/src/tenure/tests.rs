//! Owners on one disk in memory, in real time. Real reservations are tested with real targets, in `tests/`.

use std::cell::RefCell;

use futures_util::future::join;
use kantele_runtime::{DeviceInfo, Executor, IoError, OutOfMemory, RamDisk, Region};

use super::*;
use crate::Store;

#[derive(Clone)]
struct Shelf(RamDisk);

impl Device for Shelf {
    type Channel = RamDisk;

    fn info(&self) -> &DeviceInfo {
        self.0.info()
    }

    fn channel(&self) -> Result<RamDisk, IoError> {
        self.0.channel()
    }

    fn allocate(bytes: usize) -> Result<Region, OutOfMemory> {
        Region::heap(bytes)
    }

    fn is_shared(&self) -> bool {
        true
    }
}

/// Its processes share one lock.
#[derive(Default)]
struct Machine(Rc<RefCell<std::rc::Weak<()>>>);

impl Machine {
    async fn begin(&self, shelf: &Shelf, host: &str, takeover: bool) -> Result<Tenure<Shelf>, OpenError> {
        let holder = self.0.clone();
        let lock: Lock = Box::new(move |_| {
            let held = (holder.borrow().strong_count() == 0).then(|| Rc::new(()))?;
            holder.replace(Rc::downgrade(&held));
            Some(Box::new(held))
        });
        let lock_scope = [Rc::as_ptr(&self.0).addr().to_le_bytes(); 3].concat().try_into().ok();
        let process = Process {
            host: host.into(),
            id: 7,
        };
        let applicant = Applicant {
            process,
            token: fastrand::u128(..).to_le_bytes(),
            lock,
            lock_scope,
            takeover,
        };
        Tenure::begin(
            std::slice::from_ref(shelf),
            &Options::new(Mode::Existing, [0; 16]),
            applicant,
        )
        .await
    }
}

fn on_a_closed_store(test: impl AsyncFnOnce(&Shelf, &Machine, &Machine) + 'static) {
    Executor::new().unwrap().block_on(async {
        let shelf = Shelf(RamDisk::new("shelf", 4096, vec![0; 16 << 20]));
        let (store, owner) = Store::open(std::slice::from_ref(&shelf), Options::new(Mode::CreateIfBlank, [7; 16]))
            .await
            .unwrap();
        store.close();
        owner.run().await;
        test(&shelf, &Machine::default(), &Machine::default()).await;
    });
}

#[test]
fn a_living_owner_is_named_and_one_that_has_closed_is_not_waited_for() {
    on_a_closed_store(async |shelf, here, there| {
        let first = here.begin(shelf, "first", false).await.unwrap();
        assert!(matches!(
            here.begin(shelf, "neighbour", false).await,
            Err(OpenError::InUse(_))
        ));
        let refusal = there.begin(shelf, "second", false).await.err();
        assert!(matches!(refusal, Some(OpenError::Owned { owner, .. }) if owner == "\"first, process 7\""));
        assert_eq!(first.lease().confirm().await, Ok(()));

        first.end().await;
        assert!(!there.begin(shelf, "second", false).await.unwrap().has_displaced);
    });
}

#[test]
fn a_crashed_owner_is_waited_for_except_on_its_own_machine() {
    on_a_closed_store(async |shelf, here, there| {
        drop(here.begin(shelf, "first", false).await.unwrap());
        let restarted = here.begin(shelf, "restarted", false).await.unwrap();
        assert!(!restarted.has_displaced);

        let lease = restarted.lease().clone();
        drop(restarted);
        assert!(there.begin(shelf, "standby", false).await.unwrap().has_displaced);
        assert!(!lease.is_valid());
    });
}

#[test]
fn a_takeover_returns_only_when_the_old_lease_is_over() {
    on_a_closed_store(async |shelf, here, there| {
        let first = here.begin(shelf, "first", false).await.unwrap();
        let second = there.begin(shelf, "second", true).await.unwrap();
        assert!(!first.lease().is_valid());
        assert_eq!(
            first.lease().confirm().await,
            Err(Error::Displaced {
                owner: "\"second, process 7\"".into()
            })
        );

        // Its end must not tell a third that the store is free.
        first.end().await;
        assert!(matches!(
            here.begin(shelf, "third", false).await,
            Err(OpenError::Owned { .. })
        ));
        assert_eq!(second.lease().confirm().await, Ok(()));
    });
}

#[test]
fn of_two_newcomers_at_once_one_gets_the_store() {
    on_a_closed_store(async |shelf, here, there| {
        drop(Machine::default().begin(shelf, "crashed", false).await.unwrap());
        let (one, other) = join(here.begin(shelf, "one", false), there.begin(shelf, "other", false)).await;
        assert_eq!([one, other].iter().flatten().count(), 1);
    });
}
