//! A device's connections of hipobj-rc-v3: dialling new ones, and keeping idle ones for the next request.
//!
//! Invariants:
//! - An idle connection has nothing in flight, and has met no error.
//! - There are at most [`IDLE_MAX`] idle connections.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use kantele_runtime::{Async, Direction};
use kantele_verbs::{Device, Dialled, Route};

use super::workshop::{Kept, Workshop};
use crate::error::Error;

const IDLE_MAX: usize = 256;
const IDLE_LIFETIME: Duration = Duration::from_secs(60);

struct IdleConnection {
    listener: SocketAddr,
    connection: Kept<Dialled>,
    since: Instant,
}

pub struct Connections {
    device: Arc<Device>,
    route: Route,
    workshop: Workshop,
    /// Oldest first.
    idle: Mutex<VecDeque<IdleConnection>>,
}

/// Waits for the event that ends a step of connecting, and leaves it unread.
async fn wait_for_event(connection: &Dialled) -> Result<(), kantele_verbs::Error> {
    let failed = kantele_verbs::Error::of_call::<io::Error>("epoll_ctl");
    let watched = Async::new(connection).map_err(&failed)?;
    let look = |connection: &&Dialled| {
        if connection.has_event() {
            Ok(())
        } else {
            Err(io::ErrorKind::WouldBlock.into())
        }
    };
    watched.io(Direction::Read, look).await.map_err(&failed)
}

/// Takes the first step towards a listener, in which the kernel's routes choose the device.
pub async fn resolve_address(listener: SocketAddr) -> Result<Dialled, Error> {
    let mut connection = Dialled::start_address(listener)?;
    wait_for_event(&connection).await?;
    connection.finish_address()?;
    Ok(connection)
}

impl Connections {
    pub fn new(device: &Arc<Device>, route: Route, workshop: &Workshop) -> Self {
        Self {
            device: device.clone(),
            route,
            workshop: workshop.clone(),
            idle: Mutex::default(),
        }
    }

    /// Connects to a listener whose address has been resolved to this device.
    pub async fn connect(&self, resolved: Dialled) -> Result<Kept<Dialled>, Error> {
        let mut connection = self.workshop.keep(resolved);
        connection.start_route(self.route.traffic_class)?;
        wait_for_event(&connection).await?;
        connection.finish_route()?;

        let device = self.device.clone();
        let start = move |connection: &mut Dialled| connection.start_connection(&device);
        let connection = self.take_blocking_step(connection, start).await?;
        wait_for_event(&connection).await?;
        self.take_blocking_step(connection, Dialled::finish_connection).await
    }

    async fn take_blocking_step(
        &self,
        mut connection: Kept<Dialled>,
        step: impl FnOnce(&mut Dialled) -> Result<(), kantele_verbs::Error> + Send + 'static,
    ) -> Result<Kept<Dialled>, Error> {
        let taken = self.workshop.maker.run(move || {
            step(&mut connection)?;
            Ok(connection)
        });
        taken.await
    }

    pub fn take_idle(&self, listener: SocketAddr) -> Option<Kept<Dialled>> {
        loop {
            let connection = self.take_newest(listener)?;
            // A client that has gone has disconnected, and another may listen on its port by now.
            if connection.is_alive() {
                return Some(connection);
            }
        }
    }

    fn take_newest(&self, listener: SocketAddr) -> Option<Kept<Dialled>> {
        let mut idle = self.idle.lock().unwrap();
        let index = idle.iter().rposition(|own| own.listener == listener)?;
        Some(idle.remove(index)?.connection)
    }

    pub fn keep_idle(&self, listener: SocketAddr, connection: Kept<Dialled>) {
        let mut idle = self.idle.lock().unwrap();
        if idle.len() == IDLE_MAX {
            idle.pop_front();
        }
        idle.push_back(IdleConnection {
            listener,
            connection,
            since: Instant::now(),
        });
        debug_assert!(idle.len() <= IDLE_MAX);
    }

    pub fn sweep(&self) {
        let is_usable = |own: &IdleConnection| own.since.elapsed() < IDLE_LIFETIME && own.connection.is_alive();
        self.idle.lock().unwrap().retain(is_usable);
    }
}
