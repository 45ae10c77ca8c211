//! The connections of a run, driven in steps that are short enough for a caller to do other things in between.
//!
//! Invariants:
//! - A connection is in `idle` exactly while it has no request.
//! - A connection that could make progress is in `ready`, or will get an event.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::time::{Duration, Instant};

use anyhow::ensure;
use mio::{Events, Interest, Poll, Token};

use super::connection::{Connection, Progress};
use super::requests::Requests;
use super::traffic::Traffic;

/// A server that answers nothing for this long has failed.
const SILENCE_MAX: Duration = Duration::from_secs(60);
const EVENTS_MAX: usize = 256;

pub struct Pool<'a> {
    requests: Requests<'a>,
    connections: Vec<Connection>,
    idle: VecDeque<usize>,
    ready: VecDeque<usize>,
    is_ready: Vec<bool>,
    /// The steps until the next look for events. It keeps a long body from shutting out the other connections.
    steps_until_poll: usize,
    poll: Poll,
    events: Events,
    /// All bodies are read into this one buffer, so that it stays in the processor's cache.
    scratch: Vec<u8>,
    /// When the last answer came, or a request ended a time without any.
    waiting_since: Instant,
    /// The answers so far, with those that warmed the connections.
    pub answers: usize,
}

impl<'a> Pool<'a> {
    /// Opens every connection, and has one request answered on each. A step moves up to `slice_bytes` of a body.
    pub fn warmed(traffic: &'a Traffic, slice_bytes: usize) -> anyhow::Result<Self> {
        let count = traffic.connections.get();
        let poll = Poll::new()?;
        let mut connections = Vec::new();
        for index in 0..count {
            let mut connection = Connection::open(traffic.address)?;
            let interest = Interest::READABLE | Interest::WRITABLE;
            poll.registry()
                .register(&mut connection.stream, Token(index), interest)?;
            connections.push(connection);
        }
        let mut pool = Self {
            requests: Requests::new(traffic),
            connections,
            idle: (0..count).collect(),
            ready: VecDeque::new(),
            is_ready: vec![false; count],
            steps_until_poll: 0,
            poll,
            events: Events::with_capacity(EVENTS_MAX),
            scratch: vec![0; slice_bytes],
            waiting_since: Instant::now(),
            answers: 0,
        };
        while pool.can_start() {
            pool.start(Instant::now());
        }
        pool.drain()?;
        Ok(pool)
    }

    pub fn has_more_requests(&self) -> bool {
        self.requests.has_more()
    }

    pub fn can_start(&self) -> bool {
        !self.idle.is_empty() && self.requests.has_more()
    }

    pub fn is_waiting(&self) -> bool {
        self.idle.len() < self.connections.len()
    }

    /// Gives the next request to the connection that has been idle longest. The next step sends it.
    pub fn start(&mut self, due: Instant) {
        if !self.is_waiting() {
            self.waiting_since = Instant::now();
        }
        let index = self.idle.pop_front().expect("the caller has asked `can_start`");
        self.connections[index].begin(&mut self.requests, due);
        if !std::mem::replace(&mut self.is_ready[index], true) {
            self.ready.push_front(index);
            self.steps_until_poll += 1;
        }
    }

    /// Waits for the answers to all requests in flight.
    pub fn drain(&mut self) -> anyhow::Result<()> {
        while self.is_waiting() {
            self.step(SILENCE_MAX)?;
        }
        Ok(())
    }

    /// Moves one connection on, after sleeping for up to `patience` if none is ready.
    /// If that completes a request, this returns the time from when the request was due.
    pub fn step(&mut self, patience: Duration) -> anyhow::Result<Option<Duration>> {
        if self.steps_until_poll == 0 {
            self.collect_events(patience)?;
        }
        let Some(index) = self.ready.pop_front() else {
            let is_silent = self.is_waiting() && self.waiting_since.elapsed() >= SILENCE_MAX;
            ensure!(!is_silent, "the server has answered nothing for {SILENCE_MAX:?}");
            return Ok(None);
        };
        self.steps_until_poll -= 1;
        self.is_ready[index] = false;
        match self.connections[index].step(&self.requests.body_bytes, &mut self.scratch)? {
            Progress::Blocked => Ok(None),
            Progress::Moved => {
                self.is_ready[index] = true;
                self.ready.push_back(index);
                Ok(None)
            }
            Progress::Answered { due } => {
                let now = Instant::now();
                self.waiting_since = now;
                self.answers += 1;
                self.idle.push_back(index);
                Ok(Some(now - due))
            }
        }
    }

    fn collect_events(&mut self, patience: Duration) -> anyhow::Result<()> {
        let timeout = if self.ready.is_empty() {
            patience
        } else {
            Duration::ZERO
        };
        match self.poll.poll(&mut self.events, Some(timeout)) {
            Err(error) if error.kind() == ErrorKind::Interrupted => self.events.clear(),
            other => other?,
        }
        for event in &self.events {
            let Token(index) = event.token();
            self.connections[index].may_have_input |= event.is_readable();
            if !std::mem::replace(&mut self.is_ready[index], true) {
                self.ready.push_back(index);
            }
        }
        self.steps_until_poll = self.ready.len();
        Ok(())
    }
}
