//! A device behind a server: connecting, and connecting again. No step waits, so every deadline holds throughout.

mod lists;
mod registry;
mod rings;
mod session;
mod socket;

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use gusli_wire::{DeviceDescription, Message, Text};

use self::session::{Session, Violation};
use self::socket::{Closed, Socket};
use crate::backend::{Backend, Requests, wait_readable};
use crate::{DeviceConfig, DeviceInfo, Error, Location, Options};

/// Attempts to connect slow down as an outage goes on, since the server logs each one that it refuses.
const RETRY_INTERVAL_MIN: Duration = Duration::from_millis(10);
const RETRY_INTERVAL_MAX: Duration = Duration::from_millis(250);
/// UDP has no hang-up, so only a message finds out that the server has gone.
const PROBE_INTERVAL: Duration = Duration::from_millis(250);
/// A stock server aborts on an empty cookie.
const NO_COOKIE: &str = "-";
/// While all is well the socket is only drained of doorbells, and watched for its end.
const SOCKET_INTERVAL: Duration = Duration::from_micros(200);
/// For work that is waiting for a ring's lock or for room in the socket.
const NAP: Duration = Duration::from_micros(50);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
const BLOCK_BYTES_MAX: u32 = 64 << 10;

enum Phase {
    Hello,
    Open(Box<Session>),
    /// The server may still be using what it was given, until it closes too.
    Closing,
}

pub struct Remote {
    config: DeviceConfig,
    options: Options,
    link: Option<(Socket, Phase)>,
    /// As the first connection described it.
    description: Option<DeviceDescription>,
    /// Since when no request has been able to start, and why.
    outage: Option<(Instant, Error)>,
    last_check: Instant,
    last_attempt: Instant,
    last_probe: Instant,
}

impl Remote {
    pub fn open(config: &DeviceConfig, options: &Options) -> Result<(Box<dyn Backend>, DeviceInfo), Error> {
        let started = Instant::now();
        let outage = Some((started, Error::TimedOut));
        let mut this = Self {
            config: config.clone(),
            options: options.clone(),
            link: None,
            description: None,
            outage,
            last_check: started,
            last_attempt: started,
            last_probe: started,
        };
        let requests = &mut Requests::new(options);
        this.connect()?;
        while this.outage.is_some() {
            match (&this.link, options.open_timeout.checked_sub(started.elapsed())) {
                (Some((socket, Phase::Hello | Phase::Open(_))), Some(left)) => {
                    wait_readable([Some(socket.as_fd()), None], left)
                }
                _ => return Err(this.outage.take().expect("it is not open").1),
            }
            this.converse(requests, Instant::now());
        }
        let DeviceDescription {
            name,
            block_bytes,
            blocks,
            is_extended,
            ..
        } = this.description.expect("it has said hello");
        let info = DeviceInfo {
            name: name.lossy(),
            block_bytes,
            bytes: blocks.saturating_mul(block_bytes.into()),
            is_stock: !is_extended,
        };
        Ok((Box::new(this), info))
    }

    fn connect(&mut self) -> Result<(), Error> {
        let DeviceConfig {
            id, location, cookie, ..
        } = &self.config;
        let cookie = if cookie.is_empty() { NO_COOKIE } else { cookie };
        self.last_attempt = Instant::now();
        let socket = Socket::connect(location).map_err(Error::system(match location {
            Location::Socket(path) => format!("connect to {}", path.display()),
            other => format!("connect to {other:?}"),
        }))?;
        let (cookie, client, device) = (
            Text::clipped(cookie),
            Text::clipped(&self.options.name),
            Text::clipped(id),
        );
        // Memory that was allocated for a stock server stays usable, so the offer need not be repeated to one.
        let offers_extension = self.options.fast_paths && self.description.is_none_or(|first| first.is_extended);
        socket.send(
            Message::Hello {
                cookie,
                client,
                device,
                offers_extension,
            },
            None,
        );
        self.link = Some((socket, Phase::Hello));
        Ok(())
    }

    fn retry_interval(&self, now: Instant) -> Duration {
        let outage = self.outage.as_ref().map_or(Duration::ZERO, |(since, _)| now - *since);
        (outage / 8).clamp(RETRY_INTERVAL_MIN, RETRY_INTERVAL_MAX)
    }

    fn probe(&mut self, now: Instant) {
        let Some((socket, phase)) = self.link.as_ref().filter(|(socket, _)| socket.is_datagram) else {
            return;
        };
        let is_waiting = match phase {
            // Until the server has taken the hello, it would take a probe for one from a lost session.
            Phase::Hello => now - self.last_attempt >= self.options.open_timeout,
            Phase::Open(session) => session.is_busy(),
            Phase::Closing => true,
        };
        if is_waiting && now - self.last_probe >= PROBE_INTERVAL {
            socket.send(Message::Submitted, None);
            self.last_probe = now;
        }
    }

    fn note_outage(&mut self, now: Instant, cause: Error) {
        self.outage = Some((self.outage.take().map_or(now, |(since, _)| since), cause));
    }

    fn abandon(&mut self, cause: Error) {
        if let Some((socket, phase)) = &mut self.link {
            socket.ask_to_close();
            *phase = Phase::Closing;
        }
        self.note_outage(Instant::now(), cause);
    }

    /// Handles what the server has sent, and takes the next step of a connection.
    fn converse(&mut self, requests: &mut Requests, now: Instant) {
        self.last_check = now;
        while let Some((socket, phase)) = &mut self.link {
            let outcome = match (socket.receive(), phase) {
                (Err(Closed), phase) => {
                    // What it finished before it went is not repeated.
                    let _ = if let Phase::Open(session) = phase {
                        session.reap(requests)
                    } else {
                        Ok(())
                    };
                    if !matches!(phase, Phase::Closing) {
                        self.note_outage(now, Error::Refused);
                    }
                    self.link = None;
                    return requests.requeue_all();
                }
                (Ok(None), Phase::Open(session)) => match session.is_ready(socket) {
                    Ok(is_ready) => {
                        session.registry.unregister_dropped(socket);
                        self.outage.take_if(|_| is_ready);
                        return;
                    }
                    Err(error) => Err(error),
                },
                (Ok(None), _) => return,
                (Ok(Some(_)), Phase::Closing) => Ok(()),
                (Ok(Some(Message::HelloReply(description))), phase @ Phase::Hello) => {
                    check(description, &mut self.description)
                        .and_then(Session::new)
                        .map(|session| *phase = Phase::Open(Box::new(session)))
                }
                (Ok(Some(message)), Phase::Open(session)) => {
                    session.registry.take_reply(message).then_some(()).ok_or(Error::Refused)
                }
                (Ok(Some(_)), Phase::Hello) => Err(Error::Refused),
            };
            outcome.unwrap_or_else(|cause| self.abandon(cause));
        }
    }
}

fn check(description: DeviceDescription, first: &mut Option<DeviceDescription>) -> Result<DeviceDescription, Error> {
    let first = first.get_or_insert(description);
    if !description.block_bytes.is_power_of_two() || description.block_bytes > BLOCK_BYTES_MAX {
        Err(Error::Unsupported(
            "the device's block size is not a power of two up to 64 KiB",
        ))
    } else if description.block_bytes != first.block_bytes || description.blocks < first.blocks {
        Err(Error::DeviceChanged)
    } else {
        Ok(description)
    }
}

impl Backend for Remote {
    fn start(&mut self, requests: &mut Requests) {
        if let Some((socket, Phase::Open(session))) = &mut self.link
            && let Err(Violation) = session.start(requests, socket)
        {
            self.abandon(Error::Refused);
        }
    }

    fn reap(&mut self, requests: &mut Requests, now: Instant) {
        self.probe(now);
        let retry_interval = self.retry_interval(now);
        let is_due = match &mut self.link {
            Some((_, Phase::Open(session))) => {
                let is_waiting = session.registry.is_waiting();
                session
                    .reap(requests)
                    .unwrap_or_else(|Violation| self.abandon(Error::Refused));
                is_waiting || now - self.last_check >= SOCKET_INTERVAL
            }
            Some(_) => true,
            None if now - self.last_attempt >= retry_interval => {
                self.connect().unwrap_or_else(|cause| self.note_outage(now, cause));
                true
            }
            None => false,
        };
        if is_due {
            self.converse(requests, now);
            self.start(requests);
        }
        // The server may have come back long ago, unseen by a caller that had nothing to ask.
        let is_trying = match self.link {
            Some((_, Phase::Hello | Phase::Open(_))) => now - self.last_attempt < self.options.open_timeout,
            Some((_, Phase::Closing)) => false,
            None => now - self.last_attempt >= retry_interval,
        };
        match &self.outage {
            _ if is_trying => {}
            Some((_, Error::DeviceChanged)) => requests.fail_queued(|| Error::DeviceChanged),
            Some((since, _)) if now - *since >= self.options.reconnect_timeout => {
                requests.fail_queued(|| Error::Disconnected)
            }
            _ => {}
        }
    }

    fn sleep(&mut self, requests: &Requests, wake: Option<BorrowedFd<'_>>, mut limit: Duration) {
        if self.outage.is_some() {
            limit = limit.min(self.retry_interval(Instant::now()));
        } else if self.link.as_ref().is_some_and(|(socket, _)| socket.is_datagram) {
            limit = limit.min(PROBE_INTERVAL);
        }
        if let Some((_, Phase::Open(session))) = &mut self.link {
            if !session.rings.prepare_to_sleep() {
                limit = Duration::ZERO;
            } else if requests.next_queued().is_some() && session.can_start_more() {
                limit = limit.min(NAP);
            }
            // Whatever ends the sleep is read at once.
            self.last_check = self.last_check.checked_sub(SOCKET_INTERVAL).unwrap_or(self.last_check);
        }
        wait_readable([self.link.as_ref().map(|(socket, _)| socket.as_fd()), wake], limit);
    }

    fn needs_named_memory(&self) -> bool {
        self.description.is_some_and(|description| !description.is_extended)
    }

    fn close(&mut self, _: &mut Requests) {
        let Some((mut socket, Phase::Open(session))) = self.link.take() else {
            return;
        };
        session.registry.unregister_all(&socket);
        socket.send(
            Message::Close {
                device: Text::clipped(&self.config.id),
            },
            None,
        );
        let started = Instant::now();
        while let Some(left) = CLOSE_TIMEOUT.checked_sub(started.elapsed()) {
            match socket.receive() {
                Ok(Some(Message::CloseReply { .. })) | Err(Closed) => break,
                Ok(Some(_)) => {}
                Ok(None) => wait_readable([Some(socket.as_fd()), None], left),
            }
        }
        socket.ask_to_close();
    }
}
