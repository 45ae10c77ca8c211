//! One connection to a server, from its hello to its end.
//!
//! Invariants:
//! - The phases only ever follow one another in the order in which they are listed.
//! - The device of every link is no smaller than the first one's, and has the same block size.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use gusli_wire::{DeviceDescription, Message, Text};

use super::session::Session;
use super::socket::{Closed, Socket};
use crate::config::{DeviceConfig, Location};
use crate::error::Error;
use crate::region::BLOCK_BYTES_MAX;
use crate::wakeup::wait_readable;

/// Stands for an empty cookie, on which a stock server aborts.
const NO_COOKIE: &str = "-";
/// How long closing waits for the server's reply.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

pub enum Phase {
    /// The hello has been sent, and not answered.
    Hello,
    Open(Box<Session>),
    /// The client has given the link up. The server may still be using what it was given, until it closes too.
    Closing,
}

pub struct Link {
    pub socket: Socket,
    pub phase: Phase,
}

impl Link {
    /// Connects, and says hello.
    pub fn connect(config: &DeviceConfig, client_name: &str, offers_extension: bool) -> Result<Self, Error> {
        let action = match &config.location {
            Location::Socket(path) => format!("connect to {}", path.display()),
            other => format!("connect to {other:?}"),
        };
        let socket = Socket::connect(&config.location).map_err(Error::system(action))?;
        let cookie = if config.cookie.is_empty() {
            NO_COOKIE
        } else {
            &config.cookie
        };
        socket.send(Message::Hello {
            cookie: Text::clipped(cookie),
            client: Text::clipped(client_name),
            device: Text::clipped(&config.id),
            offers_extension,
        });
        Ok(Self {
            socket,
            phase: Phase::Hello,
        })
    }

    pub fn is_closing(&self) -> bool {
        matches!(self.phase, Phase::Closing)
    }

    /// Handles a message of the server. `first_description` is what the first link was told of the device.
    pub fn handle(&mut self, message: Message, first_description: &mut Option<DeviceDescription>) -> Result<(), Error> {
        match (&mut self.phase, message) {
            (Phase::Hello, Message::HelloReply(description)) => {
                let first = first_description.get_or_insert(description);
                check_description(&description, first)?;
                self.phase = Phase::Open(Box::new(Session::new(description)?));
                Ok(())
            }
            (Phase::Hello, _) => Err(Error::Refused),
            (Phase::Open(session), _) => session.registry.take_reply(message),
            (Phase::Closing, _) => Ok(()),
        }
    }

    /// Sends the control message that is due, if any, and returns whether the link can carry requests.
    pub fn advance(&mut self) -> Result<bool, Error> {
        let Phase::Open(session) = &mut self.phase else {
            return Ok(false);
        };
        let is_ready = session.register_rings(&self.socket)?;
        session.registry.unregister_dropped(&self.socket);
        Ok(is_ready)
    }

    /// Gives the link up. It ends when the server has closed it too.
    pub fn abandon(&mut self) {
        self.socket.ask_to_close();
        self.phase = Phase::Closing;
    }

    /// Ends an open session in good order, and waits a short while for the server to confirm that.
    pub fn close(mut self, device_id: &str) {
        let Phase::Open(session) = &self.phase else {
            return;
        };
        session.registry.unregister_all(&self.socket);
        self.socket.send(Message::Close {
            device: Text::clipped(device_id),
        });
        let started = Instant::now();
        while let Some(time_left) = CLOSE_TIMEOUT.checked_sub(started.elapsed()) {
            match self.socket.receive() {
                Ok(Some(Message::CloseReply { .. })) | Err(Closed) => break,
                Ok(Some(_)) => {}
                Ok(None) => wait_readable([Some(self.socket.as_fd()), None], time_left),
            }
        }
        self.socket.ask_to_close();
    }
}

/// Checks that a device can be used, and that what was asked of the first one can be repeated on it.
fn check_description(description: &DeviceDescription, first: &DeviceDescription) -> Result<(), Error> {
    if !description.block_bytes.is_power_of_two() || description.block_bytes > BLOCK_BYTES_MAX {
        return Err(Error::Unsupported(
            "the device's block size is not a power of two up to 64 KiB",
        ));
    }
    if description.block_bytes != first.block_bytes || description.blocks < first.blocks {
        return Err(Error::DeviceChanged);
    }
    Ok(())
}
