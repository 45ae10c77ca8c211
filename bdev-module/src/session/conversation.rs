//! The messages inside a session: the reply to the hello, registrations, and the close.
//!
//! Invariants:
//! - A session has one pair of rings, which it never replaces.
//! - A stock client's buffer is acknowledged even when it is refused.
//! - The conversation may be dropped at any `await`. Its admission turn then ends, and a mapping that is being made is
//!   dropped on the helper.

use std::pin::pin;
use std::rc::Rc;

use futures_util::future::{Either, select};
use gusli_wire::{DeviceDescription, IN_FLIGHT_MAX, Message, Registration, Text};
use kantele_runtime::Device;

use super::admission::{AdmissionTurn, STOCK_NAME_PREFIX};
use super::directory::SessionStatus;
use super::ended::Ended;
use super::polled::PolledPath;
use super::services::Services;
use crate::data_path::{Dialect, SessionRings};
use crate::shm::{BUFFERS_PER_SESSION_MAX, ClientBuffer, ClientMemory, MemoryRefused, MemorySource};
use crate::socket::{Connection, ConnectionEnded};

pub struct Conversation<'a, D: Device> {
    pub services: &'a Services<D>,
    pub connection: &'a Connection,
    pub device: &'a D,
    pub polled: &'a PolledPath<D>,
    pub dialect: Dialect,
    pub status: SessionStatus,
    /// Held by a stock client from the reply to its hello until it has registered its first buffer.
    pub turn: Option<AdmissionTurn<'a>>,
}

impl<D: Device> Conversation<'_, D> {
    /// Answers the hello and all that follows. Returns the reply to the client's close, without sending it.
    pub async fn run(mut self) -> Result<Message, Ended> {
        if self.dialect == Dialect::Stock {
            self.turn = Some(self.services.admission.enter(self.connection.peer.pid).await);
        }
        self.reply(Message::HelloReply(self.description())).await?;
        loop {
            match self.receive().await? {
                Message::Register(registration) => {
                    let answer = self.register(registration).await?;
                    self.reply(Message::RegisterReply(answer)).await?;
                }
                Message::Unregister(registration) => {
                    if registration.is_data {
                        self.polled.path.borrow_mut().buffers.remove(registration.index);
                    }
                    self.reply(Message::UnregisterReply(registration.accepted())).await?;
                }
                Message::Close { device } => return Ok(Message::CloseReply { device }),
                other => self.connection.answer_common(other).await?,
            }
        }
    }

    fn description(&self) -> DeviceDescription {
        let info = self.device.info();
        DeviceDescription {
            name: Text::clipped(&info.name),
            block_bytes: info.block_bytes,
            blocks: info.blocks,
            in_flight_max: IN_FLIGHT_MAX,
            is_extended: self.dialect == Dialect::Extended,
        }
    }

    /// The next message, unless the client breaks its data path first.
    async fn receive(&self) -> Result<Message, Ended> {
        let broken = pin!(self.polled.broken());
        let message = pin!(self.connection.receive_in_session());
        match select(broken, message).await {
            Either::Left((broken, _)) => Err(broken.into()),
            Either::Right((message, _)) => Ok(message?),
        }
    }

    /// Sends a reply. The session's status is published first, so that it shows whatever the client has been told.
    async fn reply(&mut self, message: Message) -> Result<(), ConnectionEnded> {
        self.status.buffers = self.polled.path.borrow().buffers.count();
        self.status.buffer_bytes = self.polled.path.borrow().buffers.mapped_bytes();
        self.services.sessions.publish(&self.status);
        self.connection.send(message).await
    }

    /// Carries out a registration, and returns the answer to it.
    async fn register(&mut self, registration: Registration) -> Result<Registration, Ended> {
        let source = match self.dialect {
            Dialect::Stock => MemorySource::Named(registration),
            Dialect::Extended => MemorySource::Passed(self.connection.take_file()?),
        };
        if registration.is_data {
            Ok(self.register_buffer(registration, source).await)
        } else {
            self.register_rings(registration, source).await
        }
    }

    async fn register_rings(
        &mut self,
        registration: Registration,
        source: MemorySource,
    ) -> Result<Registration, Ended> {
        if self.polled.path.borrow().rings.is_some() {
            return Err(ConnectionEnded::OutOfTurn.into());
        }
        let memory = self.map(source, self.dialect.ring_bytes(), None).await?;
        let rings = SessionRings::new(memory, self.dialect)?;
        self.polled.path.borrow_mut().rings = Some(rings);
        let can_collide = registration.name.as_bytes().starts_with(STOCK_NAME_PREFIX);
        if !can_collide {
            self.turn = None;
        }
        Ok(registration.accepted())
    }

    async fn register_buffer(&mut self, registration: Registration, source: MemorySource) -> Registration {
        let bytes = u64::from(registration.blocks) * u64::from(self.device.info().block_bytes);
        let mapped = self.map(source, bytes, Some(self.device.clone())).await;
        if let Err(cause) = &mapped {
            let name = registration.name;
            self.connection.log(
                log::Level::Warn,
                format_args!("I/O on buffer {name:?} will fail: {cause}"),
            );
            if self.dialect == Dialect::Extended {
                return registration.refused();
            }
        }
        self.polled.path.borrow_mut().buffers.insert(ClientBuffer {
            index: registration.index,
            address: registration.address,
            bytes,
            memory: mapped.ok(),
        });
        if self.turn.is_some() {
            self.turn = None;
            self.services.admission.wait_for_crowd().await;
        }
        registration.accepted()
    }

    /// Has the helper map the client's memory. Rings have no device.
    async fn map(&self, source: MemorySource, bytes: u64, device: Option<D>) -> Result<ClientMemory, MemoryRefused> {
        if self.polled.path.borrow().buffers.count() >= BUFFERS_PER_SESSION_MAX {
            return Err(MemoryRefused::Limit("a session's buffers"));
        }
        let mapper = self.services.mapper.clone();
        let peer = self.connection.peer;
        let map = move || mapper.map(peer, source, bytes, device);
        let mapping = self.services.mapper.helper.run(map).await?;
        Ok(Rc::new(mapping))
    }
}
