//! A client and a server exchange two requests, in every order that a model checker can find.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use loom::sync::atomic::AtomicU64;
use loom::sync::mpsc::{self, Receiver, Sender};

use super::ends::{COMPLETIONS, ClientEnd, SUBMISSIONS, ServerEnd};
use super::queue::Words;
use crate::entry::{Completion, Opcode, Range, Submission};

const TOKENS: [u64; 2] = [1, 2];

/// The rings' memory. It has only the words that two requests touch, since each word costs the checker time.
struct Model(BTreeMap<usize, AtomicU64>);

impl Model {
    fn new() -> Arc<Self> {
        let magic = 0;
        let mut used = vec![magic];
        for (layout, entry_words) in [(SUBMISSIONS, 4), (COMPLETIONS, 2)] {
            used.extend([layout.published, layout.wish]);
            used.extend(layout.entries..layout.entries + TOKENS.len() * entry_words);
        }
        let words = used.into_iter().map(|index| (index, AtomicU64::new(0)));
        Arc::new(Self(words.collect()))
    }
}

impl Words for Model {
    fn load(&self, index: usize, order: Ordering) -> u64 {
        self.0[&index].load(order)
    }

    fn store(&self, index: usize, value: u64, order: Ordering) {
        self.0[&index].store(value, order);
    }

    fn fence(order: Ordering) {
        loom::sync::atomic::fence(order);
    }
}

/// One side's end of the socket.
struct Doorbells {
    other_side: Sender<()>,
    own: Receiver<()>,
}

fn submission(token: u64) -> Submission {
    let range = Range {
        address: token + 10,
        bytes: token + 20,
        device_offset: token + 30,
    };
    Submission {
        range,
        opcode: Opcode::Write,
        is_scatter: token == 1,
        token,
    }
}

fn completion(token: u64) -> Completion {
    Completion {
        token,
        result: Ok(token + 40),
    }
}

fn run_server(shm: &Model, doorbells: &Doorbells) {
    let mut server = ServerEnd::new(shm).unwrap();
    for token in TOKENS {
        let mut taken = None;
        while server.pop_all(shm, 1, |popped| taken = Some(popped)).unwrap() == 0 {
            if server.prepare_to_sleep(shm) {
                doorbells.own.recv().unwrap();
            }
        }
        assert_eq!(taken, Some(submission(token)));
        server.push(shm, &completion(token));
        if server.publish(shm) {
            doorbells.other_side.send(()).unwrap();
        }
    }
}

fn run_client(mut client: ClientEnd, shm: &Model, doorbells: &Doorbells) {
    for token in TOKENS {
        client.push(shm, &submission(token));
        if client.publish(shm) {
            doorbells.other_side.send(()).unwrap();
        }
    }
    let mut completions = Vec::new();
    while completions.len() < TOKENS.len() {
        let count = client.pop_all(shm, |popped| completions.push(popped)).unwrap();
        if count == 0 && client.prepare_to_sleep(shm) {
            doorbells.own.recv().unwrap();
        }
    }
    assert_eq!(completions, TOKENS.map(completion));
}

/// A lost doorbell shows as a deadlock, and an entry that is read too early as a wrong value.
#[test]
fn every_interleaving_delivers_whole_entries_and_loses_no_doorbell() {
    let mut checker = loom::model::Builder::new();
    checker.preemption_bound = Some(3);
    checker.check(|| {
        let (ring_server, server_bell) = mpsc::channel();
        let (ring_client, client_bell) = mpsc::channel();
        let server_doorbells = Doorbells {
            other_side: ring_client,
            own: server_bell,
        };
        let client_doorbells = Doorbells {
            other_side: ring_server,
            own: client_bell,
        };
        let shm = Model::new();
        let client = ClientEnd::new(&*shm);
        let server_shm = shm.clone();
        let serving = loom::thread::spawn(move || {
            run_server(&server_shm, &server_doorbells);
            // The client may still ring, so the server's doorbells outlive its thread.
            server_doorbells
        });
        run_client(client, &shm, &client_doorbells);
        serving.join().unwrap();
    });
}
