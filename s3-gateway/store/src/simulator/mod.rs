//! The real store on devices that lose power, fail and lie, with a plain map as the oracle. A seed decides everything.
//!
//! `KANTELE_SIM_CUTS` sets the number of power cuts. `KANTELE_SIM_SEED` sets the first seed, which replays a failure.

mod client;
pub mod data;
pub mod disk;
pub mod medium;
mod oracle;
pub mod scheduler;
mod world;

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::disks::Barrier;
use world::{Tally, World};

/// As in the target. With glibc's, a quarter of a simulation went on allocating.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

thread_local! {
    static TAKEN_OUT: Cell<Option<Barrier>> = const { Cell::new(None) };
}

pub fn is_taken_out(barrier: Barrier) -> bool {
    TAKEN_OUT.get() == Some(barrier)
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name)
        .ok()
        .map(|value| value.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

/// Fails with the seed that went wrong.
fn simulate(first_seed: u64, power_cuts: u64) -> Result<Tally, u64> {
    let (mut tally, mut seed) = (Tally::default(), first_seed);
    while tally.power_cuts < power_cuts {
        catch_unwind(AssertUnwindSafe(|| World::run(seed, &mut tally))).map_err(|_| seed)?;
        seed += 1;
    }
    Ok(tally)
}

#[test]
fn nothing_acknowledged_is_lost() {
    let outcome = simulate(
        setting("KANTELE_SIM_SEED").unwrap_or(0),
        setting("KANTELE_SIM_CUTS").unwrap_or(2500),
    );
    let tally = outcome.unwrap_or_else(|seed| panic!("replay this failure with KANTELE_SIM_SEED={seed}"));
    println!("{tally:?}");
}

#[test]
fn every_kind_of_event_happens_and_a_seed_replays_exactly() {
    let [first, second] = [(); 2].map(|()| simulate(0, 200).unwrap());
    assert_eq!(first, second);
    let Tally {
        cuts_in_recovery,
        kills,
        clean_closes,
        halts,
        devices_added,
        superblocks_rotted,
        ..
    } = first;
    assert!(
        ![
            cuts_in_recovery,
            kills,
            clean_closes,
            halts,
            devices_added,
            superblocks_rotted
        ]
        .contains(&0)
    );
    let Tally {
        blocks_unmapped,
        full_hosts,
        stale_legs_refused,
        ..
    } = first;
    assert!(![blocks_unmapped, full_hosts, stale_legs_refused].contains(&0));
}

#[test]
fn taking_out_any_flush_is_noticed() {
    for barrier in Barrier::ALL {
        TAKEN_OUT.set(Some(barrier));
        let Err(seed) = simulate(0, 20_000) else {
            panic!("nothing went wrong without {barrier:?}")
        };
        println!("seed {seed} needs {barrier:?}");
        TAKEN_OUT.set(None);
        assert!(simulate(seed, 1).is_ok(), "seed {seed} fails with every flush in place");
    }
}
