//! The tests that run the simulator.
//!
//! `KANTELE_SIM_CUTS` sets the number of power cuts. `KANTELE_SIM_SEED` sets the first seed, which replays a failure.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::tally::Tally;
use super::world::World;
use crate::disks::Barrier;

thread_local! {
    static TAKEN_OUT: Cell<Option<Barrier>> = const { Cell::new(None) };
}

/// Whether the store is to skip this flush, so that a test can see the simulator notice.
pub fn is_taken_out(barrier: Barrier) -> bool {
    TAKEN_OUT.get() == Some(barrier)
}

fn setting(name: &str, default: u64) -> u64 {
    match std::env::var(name) {
        Ok(text) => text.parse().unwrap_or_else(|_| panic!("{name} is not a number")),
        Err(_) => default,
    }
}

#[derive(Debug)]
struct FailedSeed(u64);

/// Runs one seed after another, until the power has been cut so many times.
fn simulate(first_seed: u64, power_cuts: u64) -> Result<Tally, FailedSeed> {
    let mut tally = Tally::default();
    let mut seed = first_seed;
    while tally.power_cuts < power_cuts {
        let outcome = catch_unwind(AssertUnwindSafe(|| World::run(seed, &mut tally)));
        if outcome.is_err() {
            return Err(FailedSeed(seed));
        }
        seed += 1;
    }
    Ok(tally)
}

#[test]
fn nothing_acknowledged_is_lost() {
    let first_seed = setting("KANTELE_SIM_SEED", 0);
    let power_cuts = setting("KANTELE_SIM_CUTS", 2500);
    match simulate(first_seed, power_cuts) {
        Ok(tally) => println!("{tally:?}"),
        Err(FailedSeed(seed)) => panic!("replay this failure with KANTELE_SIM_SEED={seed}"),
    }
}

#[test]
fn rare_events_are_borne() {
    let stale_maps_on_a_leg = [11_000_454, 16_000_407, 35_000_165];
    let checkpoints_that_fit_the_host_at_last = [13_000_313, 19_000_163, 8_000_060, 9_000_254];
    let read_that_outlasts_an_eviction = 37_000_568;
    for seed in stale_maps_on_a_leg
        .into_iter()
        .chain(checkpoints_that_fit_the_host_at_last)
        .chain([read_that_outlasts_an_eviction])
    {
        assert!(simulate(seed, 1).is_ok(), "seed {seed} fails");
    }
}

#[test]
fn every_kind_of_event_happens_and_a_seed_replays_exactly() {
    let first = simulate(0, 400).unwrap();
    let second = simulate(0, 400).unwrap();
    assert_eq!(first, second);
    for (event, count) in first.common_events() {
        assert!(count > 0, "there were no {event}: {first:?}");
    }
}

#[test]
fn taking_out_any_flush_is_noticed() {
    for barrier in Barrier::ALL {
        TAKEN_OUT.set(Some(barrier));
        let Err(FailedSeed(seed)) = simulate(0, 20_000) else {
            panic!("nothing went wrong without {barrier:?}")
        };
        println!("seed {seed} needs {barrier:?}");

        TAKEN_OUT.set(None);
        assert!(simulate(seed, 1).is_ok(), "seed {seed} fails with every flush in place");
    }
}
