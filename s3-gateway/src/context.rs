//! What one authenticated request runs against.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use kantele_runtime::Device;
use kantele_store::{LocalStore, Store};

use crate::budget::{Budget, Charge, Client, OverBudget};
use crate::http::Connection;
use crate::protocol::auth::User;
use crate::protocol::error::{Result, S3Error};
use crate::protocol::request::Request;
use crate::state::{Settings, Worker};
use crate::stats::WindowUse;

/// A request whose signature has been checked, and its surroundings. What it may do is decided apart from this.
pub struct Context<'a, D: Device> {
    pub request: &'a Request,
    /// The user who signed the request.
    pub user: &'a User,
    /// The settings as they were when the request began.
    pub settings: &'a Settings,
    /// This thread's way to the data of the store.
    pub local: LocalStore<D>,
    pub worker: &'a Worker<D>,
    pub connection: &'a Rc<Connection>,
    /// Where the request's source or sink notes what the statistics are to say.
    pub window_use: &'a Cell<WindowUse>,
}

impl<D: Device> Context<'_, D> {
    pub fn store(&self) -> &Store<D> {
        self.local.store()
    }

    pub fn budget(&self) -> &Arc<Budget> {
        self.connection.budget()
    }

    /// Reserves memory from this client's share of the budget, and waits for it if need be.
    pub async fn reserve(&self, bytes: usize) -> Result<Charge> {
        Ok(self.budget().reserve(self.client(), bytes).await?)
    }

    /// Whose share of the budget this request counts against.
    pub fn client(&self) -> Client {
        Client {
            user: self.user.name().into(),
            address: self.connection.peer,
        }
    }
}

impl From<OverBudget> for S3Error {
    fn from(_: OverBudget) -> Self {
        Self::over_budget()
    }
}
