//! Keeping a link to the server: connecting, watching the link, and connecting again.
//!
//! Invariants:
//! - A request that a server was given is repeated, or handed back, only after that server has answered it or has
//!   closed the connection. Until then the server may still touch its memory.
//! - There is an outage whenever there is no link that can carry requests.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use gusli_wire::{DeviceDescription, Message};

use super::link::{Link, Phase};
use super::session::Violation;
use super::socket::Closed;
use crate::backend::Backend;
use crate::config::DeviceConfig;
use crate::error::Error;
use crate::info::DeviceInfo;
use crate::options::Options;
use crate::request_table::RequestTable;
use crate::wakeup::wait_readable;

/// Attempts to connect slow down as an outage goes on, since the server logs each one that it refuses.
const RETRY_INTERVAL_MIN: Duration = Duration::from_millis(10);
const RETRY_INTERVAL_MAX: Duration = Duration::from_millis(250);
/// UDP has no hang-up, so only a message finds out that the server has gone.
const PROBE_INTERVAL: Duration = Duration::from_millis(250);
/// While all is well the socket is read this often, only to drain it of doorbells and to see its end.
const SOCKET_INTERVAL: Duration = Duration::from_micros(200);
/// How long to sleep when work is waiting for a ring's lock or for room in the socket, which nothing announces.
const NAP: Duration = Duration::from_micros(50);

/// A time in which no request can start.
struct Outage {
    since: Instant,
    /// The latest reason.
    cause: Error,
}

pub struct RemoteBackend {
    config: DeviceConfig,
    options: Options,
    link: Option<Link>,
    /// The device as the first link described it.
    description: Option<DeviceDescription>,
    outage: Option<Outage>,
    last_socket_read: Instant,
    last_attempt: Instant,
    last_probe: Instant,
}

impl RemoteBackend {
    /// Connects, and waits until the server has the rings. Opening makes only one attempt.
    pub fn open(config: &DeviceConfig, options: &Options) -> Result<(Box<dyn Backend>, DeviceInfo), Error> {
        let started = Instant::now();
        let mut backend = Self {
            config: config.clone(),
            options: options.clone(),
            link: None,
            description: None,
            // If nothing else goes wrong, and the outage still does not end, this is why.
            outage: Some(Outage {
                since: started,
                cause: Error::TimedOut,
            }),
            last_socket_read: started,
            last_attempt: started,
            last_probe: started,
        };
        backend.connect()?;
        backend.wait_until_open(started)?;
        let description = backend.description.expect("the server has answered the hello");
        let info = DeviceInfo {
            name: description.name.lossy(),
            block_bytes: description.block_bytes,
            bytes: description.blocks.saturating_mul(description.block_bytes.into()),
            is_stock: !description.is_extended,
        };
        Ok((Box::new(backend), info))
    }

    fn wait_until_open(&mut self, started: Instant) -> Result<(), Error> {
        let mut no_requests = RequestTable::new(&self.options);
        while self.outage.is_some()
            && let Some(link) = self.link.as_ref().filter(|link| !link.is_closing())
            && let Some(time_left) = self.options.open_timeout.checked_sub(started.elapsed())
        {
            wait_readable([Some(link.socket.as_fd()), None], time_left);
            self.converse(&mut no_requests, Instant::now());
        }
        match self.outage.take() {
            Some(outage) => Err(outage.cause),
            None => Ok(()),
        }
    }

    fn connect(&mut self) -> Result<(), Error> {
        assert!(self.link.is_none() && self.outage.is_some());
        self.last_attempt = Instant::now();
        // Memory that was allocated for a stock server stays usable, so the offer need not be repeated to one.
        let was_stock = self.description.is_some_and(|first| !first.is_extended);
        let offers_extension = self.options.fast_paths && !was_stock;
        self.link = Some(Link::connect(&self.config, &self.options.name, offers_extension)?);
        Ok(())
    }

    fn retry_interval(&self, now: Instant) -> Duration {
        match &self.outage {
            Some(outage) => ((now - outage.since) / 8).clamp(RETRY_INTERVAL_MIN, RETRY_INTERVAL_MAX),
            None => RETRY_INTERVAL_MIN,
        }
    }

    /// Begins an outage, or gives the one that is going on a new cause.
    fn note_outage(&mut self, now: Instant, cause: Error) {
        match &mut self.outage {
            Some(outage) => outage.cause = cause,
            None => self.outage = Some(Outage { since: now, cause }),
        }
    }

    /// Gives up a link that cannot go on.
    fn abandon(&mut self, cause: Error) {
        if let Some(link) = &mut self.link {
            link.abandon();
        }
        self.note_outage(Instant::now(), cause);
    }

    /// Sends a UDP server a doorbell now and then while the client waits for it, to find out whether it is still there.
    fn probe(&mut self, now: Instant) {
        let Some(link) = self.link.as_ref().filter(|link| link.socket.is_datagram) else {
            return;
        };
        let is_waiting = match &link.phase {
            // Until the server has taken the hello, it would take a probe for one from a lost session.
            Phase::Hello => now - self.last_attempt >= self.options.open_timeout,
            Phase::Open(session) => session.is_busy(),
            Phase::Closing => true,
        };
        if is_waiting && now - self.last_probe >= PROBE_INTERVAL {
            link.socket.send(Message::Submitted);
            self.last_probe = now;
        }
    }

    /// Handles all that the server has sent, and takes the link's next step.
    fn converse(&mut self, requests: &mut RequestTable, now: Instant) {
        self.last_socket_read = now;
        while let Some(link) = &mut self.link {
            let cause = match link.socket.receive() {
                Err(Closed) => return self.on_closed(requests, now),
                Ok(Some(message)) => match link.handle(message, &mut self.description) {
                    Ok(()) => continue,
                    Err(cause) => cause,
                },
                Ok(None) => match link.advance() {
                    Ok(is_ready) => {
                        if is_ready {
                            self.outage = None;
                        }
                        return;
                    }
                    Err(cause) => cause,
                },
            };
            self.abandon(cause);
        }
    }

    /// Drops a link that the server has closed, and queues its requests again.
    fn on_closed(&mut self, requests: &mut RequestTable, now: Instant) {
        let mut link = self.link.take().expect("there was a link to close");
        if let Phase::Open(session) = &mut link.phase {
            // What the server finished before it went is not repeated. A violation no longer matters.
            let _ = session.reap(requests);
        }
        // A link that was given up has its cause already.
        if !link.is_closing() {
            self.note_outage(now, Error::Refused);
        }
        requests.requeue_all();
    }

    /// Takes completions from the ring, or makes the next attempt to connect. Returns whether to read the socket.
    fn tend_link(&mut self, requests: &mut RequestTable, now: Instant) -> bool {
        let Some(link) = &mut self.link else {
            if !self.is_attempt_due(now) {
                return false;
            }
            if let Err(cause) = self.connect() {
                self.note_outage(now, cause);
            }
            return true;
        };
        let Phase::Open(session) = &mut link.phase else {
            return true;
        };
        let expects_reply = session.registry.is_waiting();
        if let Err(Violation) = session.reap(requests) {
            self.abandon(Error::Refused);
        }
        expects_reply || now - self.last_socket_read >= SOCKET_INTERVAL
    }

    fn is_attempt_due(&self, now: Instant) -> bool {
        now - self.last_attempt >= self.retry_interval(now)
    }

    /// Fails the queued requests if an outage has gone on for too long, or cannot end.
    fn fail_if_hopeless(&self, requests: &mut RequestTable, now: Instant) {
        let Some(outage) = &self.outage else {
            return;
        };
        // The server may have come back long ago, unseen by a caller that had nothing to ask. So no request fails
        // while an attempt is going on, or is due.
        let is_trying = match &self.link {
            Some(link) => !link.is_closing() && now - self.last_attempt < self.options.open_timeout,
            None => self.is_attempt_due(now),
        };
        if is_trying {
            return;
        }
        if matches!(outage.cause, Error::DeviceChanged) {
            requests.fail_queued(|| Error::DeviceChanged);
        } else if now - outage.since >= self.options.reconnect_timeout {
            requests.fail_queued(|| Error::Disconnected);
        }
    }
}

impl Backend for RemoteBackend {
    fn start(&mut self, requests: &mut RequestTable) {
        if let Some(link) = &mut self.link
            && let Phase::Open(session) = &mut link.phase
            && let Err(Violation) = session.start(requests, &link.socket)
        {
            self.abandon(Error::Refused);
        }
    }

    fn reap(&mut self, requests: &mut RequestTable, now: Instant) {
        self.probe(now);
        let is_socket_due = self.tend_link(requests, now);
        if is_socket_due {
            self.converse(requests, now);
            // A reply may have let requests start.
            self.start(requests);
        }
        self.fail_if_hopeless(requests, now);
    }

    fn sleep(&mut self, requests: &RequestTable, wake: Option<BorrowedFd<'_>>, mut limit: Duration) {
        if self.outage.is_some() {
            limit = limit.min(self.retry_interval(Instant::now()));
        } else if self.link.as_ref().is_some_and(|link| link.socket.is_datagram) {
            limit = limit.min(PROBE_INTERVAL);
        }
        if let Some(link) = &mut self.link
            && let Phase::Open(session) = &mut link.phase
        {
            if !session.rings.prepare_to_sleep() {
                limit = Duration::ZERO;
            } else if requests.next_queued().is_some() && session.can_start_more() {
                limit = limit.min(NAP);
            }
            // Whatever ends the sleep is to be read at once.
            if let Some(long_ago) = self.last_socket_read.checked_sub(SOCKET_INTERVAL) {
                self.last_socket_read = long_ago;
            }
        }
        let socket = self.link.as_ref().map(|link| link.socket.as_fd());
        wait_readable([socket, wake], limit);
    }

    fn close(&mut self, _: &mut RequestTable) {
        if let Some(link) = self.link.take() {
            link.close(&self.config.id);
        }
    }
}
