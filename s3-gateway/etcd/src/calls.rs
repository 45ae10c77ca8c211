//! The handle on etcd: transactions and leases.
//!
//! Invariants:
//! - A call runs to its end on the helper thread, even if its future is dropped.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use etcd_client::{Client, Compare, CompareOp, PutOptions, Txn, TxnOp};
use futures_channel::oneshot;
use kantele_runtime::Helper;
use tokio::runtime::{Builder, Handle};

use crate::error::Error;
use crate::follow::{Follower, follow};
use crate::members::{Access, Members};
use crate::numbers::{LeaseId, Revision};

/// How long one member may take over a write.
const WRITE_PATIENCE: Duration = Duration::from_secs(2);

/// Holds if the key was last written at this revision, or for 0 if it does not exist.
pub struct Condition {
    pub key: String,
    pub written: Revision,
}

pub enum Write {
    Put {
        key: String,
        value: Vec<u8>,
        /// The key goes when this lease ends.
        lease: Option<LeaseId>,
    },
    Delete {
        key: String,
    },
}

impl Write {
    fn into_operation(self) -> TxnOp {
        match self {
            Self::Put { key, value, lease } => {
                let options = lease.map(|LeaseId(id)| PutOptions::new().with_lease(id));
                TxnOp::put(key, value, options)
            }
            Self::Delete { key } => TxnOp::delete(key, None),
        }
    }
}

/// A way to etcd, for any thread. Dropping it ends the helper thread, and with that all calls.
pub struct Etcd {
    members: Arc<Members>,
    runtime: Handle,
    _keeps_running: oneshot::Sender<()>,
}

impl Etcd {
    /// Starts the helper thread. Nothing is sent yet.
    pub fn start(access: Access) -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let (keeps_running, dropped) = oneshot::channel();
        let etcd = Self {
            members: Arc::new(Members::new(access)),
            runtime: runtime.handle().clone(),
            _keeps_running: keeps_running,
        };
        Helper::new("etcd")?.detach(move || {
            // Nothing is ever sent, so the wait ends only with the sender.
            let _ = runtime.block_on(dropped);
        });
        Ok(etcd)
    }

    async fn call<T, F>(
        &self,
        patience: Duration,
        call: impl Fn(Client) -> F + Send + Sync + 'static,
    ) -> Result<T, Error>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, etcd_client::Error>> + Send,
    {
        let members = self.members.clone();
        let task = self.runtime.spawn(async move { members.call(patience, call).await });
        let (_, answer) = task.await.expect("the thread runs for as long as this handle lives")?;
        Ok(answer)
    }

    /// Tells `follower` of all keys under a prefix, and from then on of each change to them.
    pub fn follow(&self, prefix: String, follower: impl Follower) {
        self.runtime.spawn(follow(self.members.clone(), prefix, follower));
    }

    /// Makes all writes at once, if all conditions hold. Returns the writes' revision, or `None` if a condition fails.
    ///
    /// A member may fail after it has passed the writes on. They can then be the reason why a condition fails.
    pub async fn commit(&self, conditions: Vec<Condition>, writes: Vec<Write>) -> Result<Option<Revision>, Error> {
        let compare = |Condition { key, written }| Compare::mod_revision(key, CompareOp::Equal, written);
        let transaction = Txn::new()
            .when(Vec::from_iter(conditions.into_iter().map(compare)))
            .and_then(Vec::from_iter(writes.into_iter().map(Write::into_operation)));
        let send = move |mut client: Client| {
            let transaction = transaction.clone();
            async move { client.txn(transaction).await }
        };
        let answer = self.call(WRITE_PATIENCE, send).await?;
        let revision = answer.header().map_or(0, etcd_client::ResponseHeader::revision);
        Ok(answer.succeeded().then_some(revision))
    }

    /// Begins a lease that ends when it has not been renewed for so long.
    pub async fn grant(&self, seconds: u32) -> Result<LeaseId, Error> {
        let send = move |mut client: Client| async move { client.lease_grant(seconds.into(), None).await };
        Ok(LeaseId(self.call(WRITE_PATIENCE, send).await?.id()))
    }

    /// Renews a lease. Returns false if it has ended.
    pub async fn renew(&self, LeaseId(id): LeaseId, patience: Duration) -> Result<bool, Error> {
        let send = move |mut client: Client| async move {
            // Opening the stream renews the lease once.
            match client.lease_keep_alive(id).await {
                Ok(_stream) => Ok(true),
                Err(etcd_client::Error::LeaseKeepAliveError(_)) => Ok(false),
                Err(error) => Err(error),
            }
        };
        self.call(patience, send).await
    }

    /// Ends a lease now.
    pub async fn revoke(&self, LeaseId(id): LeaseId) -> Result<(), Error> {
        let send = move |mut client: Client| async move { client.lease_revoke(id).await };
        self.call(WRITE_PATIENCE, send).await.map(drop)
    }
}
