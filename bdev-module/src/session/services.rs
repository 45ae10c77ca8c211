//! What the sessions on all threads have in common. None of it is touched for an I/O.

use std::io;
use std::sync::Arc;

use super::admission::Admission;
use super::directory::{Offers, Sessions};
use crate::budget::Budget;
use crate::shm::{Mapper, can_open_without_name};

/// The connections of all clients together.
const CONNECTIONS_MAX: u64 = 4096;

pub struct Services<D> {
    pub offers: Offers<D>,
    pub sessions: Sessions,
    pub connections: Budget,
    pub admission: Admission,
    pub mapper: Arc<Mapper>,
}

impl<D> Services<D> {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            offers: Offers::default(),
            sessions: Sessions::default(),
            connections: Budget::new(CONNECTIONS_MAX),
            admission: Admission::new(can_open_without_name()),
            mapper: Arc::new(Mapper::new()?),
        })
    }
}
