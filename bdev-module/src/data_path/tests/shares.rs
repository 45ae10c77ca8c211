//! No session takes more than its share of a turn, or of the bounce buffers.

use std::time::{Duration, Instant};

use gusli_wire::{Failure, Opcode};

use super::rig::{BLOCK, MIB, Rig, Route, TestSession};

const BOUNCED_PIECE: u64 = 64 << 10;

fn poll_all(sessions: &mut [TestSession], turns: usize) {
    for _ in 0..turns {
        sessions.iter_mut().for_each(TestSession::poll);
    }
}

/// Sessions of one process that each want more bounce buffers than they can get, and have taken all that they can.
fn greedy_sessions(rig: &Rig, pid: i32, count: usize) -> Vec<TestSession> {
    let mut sessions: Vec<_> = (0..count).map(|_| rig.session(pid)).collect();
    for session in &mut sessions {
        session.submit_list(200, BLOCK);
    }
    poll_all(&mut sessions, 8);
    sessions
}

fn held_by(sessions: &[TestSession]) -> usize {
    sessions.iter().map(|session| session.device.held()).sum()
}

#[test]
fn a_turn_starts_64_transfers_or_1_mib() {
    let cases = [
        (Route::Direct, BLOCK, vec![BLOCK; 64]),
        (Route::Direct, 8 * MIB, vec![MIB]),
        (Route::Bounced, 8 * MIB, vec![BOUNCED_PIECE; 16]),
    ];
    for (route, request_bytes, transfers) in cases {
        let mut session = Rig::new(route).session(1);
        for _ in 0..500 {
            session.submit(Opcode::Read, request_bytes);
        }
        session.poll();
        assert_eq!(session.device.held_sizes(), transfers, "{route:?}");
    }
}

#[test]
fn a_process_with_many_sessions_gets_16_shares_of_a_turn_and_they_go_round() {
    let rig = Rig::new(Route::Direct);
    let mut greedy: Vec<_> = (0..100).map(|_| rig.session(1)).collect();
    let mut modest = rig.session(2);
    for session in greedy.iter_mut().chain([&mut modest]) {
        session.submit_list(100, MIB);
    }
    let mut now = Instant::now();
    let turns_per_round = 7;
    for round in 1..=2 {
        for _turn in 0..turns_per_round {
            now += Duration::from_micros(1);
            let held_before = held_by(&greedy);
            for session in greedy.iter_mut().chain([&mut modest]) {
                session.poll_at(now);
            }
            assert!(held_by(&greedy) - held_before <= 16);
        }
        assert!(greedy.iter().all(|session| session.device.held() == round));
        assert_eq!(modest.device.held(), round * turns_per_round);
    }
}

#[test]
fn a_turn_checks_one_longest_list_even_if_it_is_refused() {
    let mut session = Rig::new(Route::Direct).session(1);
    let empty_range = 0;
    session.submit_list(65_536, empty_range);
    session.submit_list(65_536, empty_range);
    for _turn in 0..2 {
        session.poll();
        assert_eq!(session.results(), [Err(Failure::BadParameters)]);
    }
}

#[test]
fn a_list_has_at_most_65_536_ranges_and_a_session_512_transfers() {
    let mut session = Rig::new(Route::Direct).session(1);
    session.submit_list(65_537, BLOCK);
    session.poll();
    assert_eq!(session.results(), [Err(Failure::BadParameters)]);

    session.submit_list(65_536, BLOCK);
    poll_all(std::slice::from_mut(&mut session), 20);
    assert_eq!(session.device.held(), 512);
}

#[test]
fn a_session_has_511_requests_in_flight_whatever_it_submits() {
    let mut session = Rig::new(Route::Direct).session(1);
    for _ in 0..2 {
        for _ in 0..400 {
            session.submit(Opcode::Read, BLOCK);
        }
        poll_all(std::slice::from_mut(&mut session), 10);
    }
    assert_eq!(session.device.held(), 511);
}

#[test]
fn a_session_holds_4_mib_of_bounce_buffers() {
    let mut session = Rig::new(Route::Bounced).session(1);
    session.submit(Opcode::Read, 8 * MIB);
    poll_all(std::slice::from_mut(&mut session), 20);
    assert_eq!(session.device.held_sizes().iter().sum::<u64>(), 4 * MIB);
}

#[test]
fn a_client_that_takes_no_completions_holds_no_bounce_buffer() {
    let rig = Rig::new(Route::Bounced);
    let mut stalled: Vec<_> = (0..4).map(|_| rig.session(1)).collect();
    for session in &mut stalled {
        for _ in 0..64 {
            session.submit(Opcode::Read, BLOCK);
        }
        session.poll();
        session.device.finish_all();
        session.poll();
    }
    assert_eq!(held_by(&greedy_sessions(&rig, 2, 3)), 3 * 64);
}

#[test]
fn a_process_with_many_stuck_sessions_leaves_bounce_buffers_for_another() {
    let rig = Rig::new(Route::Bounced);
    let mut greedy = greedy_sessions(&rig, 1, 300);
    let mut modest = rig.session(2);
    for _ in 0..100 {
        modest.submit(Opcode::Read, BLOCK);
        poll_all(&mut greedy, 1);
        modest.poll();
        modest.device.finish_all();
        modest.poll();
        assert_eq!(modest.results(), [Ok(BLOCK)]);
    }
    assert_eq!(held_by(&greedy), 192 + 32);
}

#[test]
fn buffers_that_a_device_keeps_count_against_their_process_after_its_sessions_end() {
    let rig = Rig::new(Route::Bounced);
    let mut greedy = greedy_sessions(&rig, 1, 300);
    for session in &greedy {
        session.device.pass_deadline();
    }
    poll_all(&mut greedy, 1);
    // The sessions that had no buffer do not wait for the stranded ones.
    for session in &mut greedy {
        assert_eq!(session.results(), [Err(Failure::DeviceFault)]);
    }
    let stuck_devices: Vec<_> = greedy.into_iter().map(|session| session.device).collect();

    assert_eq!(held_by(&greedy_sessions(&rig, 1, 300)), 0);
    assert_eq!(held_by(&greedy_sessions(&rig, 2, 1)), 1);

    for device in stuck_devices {
        device.finish_all();
    }
    assert_eq!(held_by(&greedy_sessions(&rig, 1, 1)), 64);
}

#[test]
fn every_session_gets_a_bounce_buffer_though_earlier_ones_always_want_more() {
    for processes in [1, 3, 300] {
        let rig = Rig::new(Route::Bounced);
        let mut sessions = Vec::new();
        for pid in 0..processes {
            sessions.extend(greedy_sessions(&rig, pid, 300 / usize::try_from(processes).unwrap()));
        }
        sessions.iter_mut().for_each(TestSession::submit_list_again);
        let mut was_served = vec![false; sessions.len()];
        for _turn in 0..sessions.len() {
            for (session, was_served) in sessions.iter_mut().zip(&mut was_served) {
                *was_served |= session.device.held() > 0;
                // A session finds its own buffers free just as it is polled, so it could take them again at once.
                session.device.finish_all();
                session.poll();
                for _ in session.results() {
                    session.submit_list_again();
                }
            }
        }
        let starved = was_served.iter().filter(|&&was_served| !was_served).count();
        assert_eq!(starved, 0, "with {processes} processes");
    }
}

#[test]
fn a_session_that_ends_gives_up_its_place_in_line() {
    let rig = Rig::new(Route::Bounced);
    let first_process = greedy_sessions(&rig, 1, 300);
    let mut second_process = greedy_sessions(&rig, 2, 32);
    assert_eq!(held_by(&first_process) + held_by(&second_process), 256);
    let mut draining = greedy_sessions(&rig, 3, 1).remove(0);
    let dropped = greedy_sessions(&rig, 4, 1);
    let mut last = greedy_sessions(&rig, 5, 1).remove(0);

    draining.path.begin_draining();
    draining.poll();
    assert_eq!(draining.results(), [Err(Failure::Cancelled)]);
    drop(dropped);
    // One buffer comes free.
    second_process[0].device.finish_all();
    second_process[0].poll();
    last.poll();
    assert_eq!(last.device.held(), 1);
}

#[test]
fn completions_are_gathered_only_while_a_burst_lasts() {
    let mut session = Rig::new(Route::Direct).session(1);
    for _ in 0..64 {
        session.submit(Opcode::Read, BLOCK);
    }
    session.poll();
    let finished_and_posted = [
        (1, 1),
        (8, 0),
        (0, 8),
        (8, 0),
        (8, 0),
        (8, 0),
        (8, 32),
        (8, 0),
        (15, 23),
    ];
    for (finished, posted) in finished_and_posted {
        session.device.finish(finished);
        session.poll();
        assert_eq!(session.results().len(), posted);
    }
}
