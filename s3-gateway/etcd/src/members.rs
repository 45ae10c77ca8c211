//! Talking to one member of etcd at a time, and turning to the next when it fails.
//!
//! gRPC's own balancer would go on sending calls to a member that is cut off from the others.
//!
//! Invariants:
//! - Calls and the watch use the same member. So a member that renews a lease also reports what has changed.

use std::sync::Mutex;
use std::time::Duration;

use etcd_client::{Certificate, Client, ConnectOptions, TlsOptions};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::error::{Error, cause_of};

/// How often an idle connection is tested, and how long the answer may take.
const PING_INTERVAL: Duration = Duration::from_secs(10);
const PING_TIMEOUT: Duration = Duration::from_secs(3);

/// How etcd is reached. It has no `Debug`, so that no secret can end up in a log.
pub struct Access {
    /// The members' URLs. There is at least one, and all have the same scheme.
    pub urls: Vec<String>,
    /// A user's name and password.
    pub login: Option<(String, String)>,
    /// The certificates to trust in place of the system's, in PEM form.
    pub authorities: Option<Vec<u8>>,
    pub identity: Option<Identity>,
}

/// A client's certificate and its key, in PEM form.
pub struct Identity {
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
}

/// Counts the turns to another member. Modulo the number of members, it is the one in use.
pub type Turn = usize;

pub struct Members {
    urls: Vec<String>,
    options: ConnectOptions,
    turn: watch::Sender<Turn>,
    client: Mutex<Option<(Turn, Client)>>,
}

fn connect_options(access: &Access) -> ConnectOptions {
    let mut options = ConnectOptions::new()
        .with_keep_alive(PING_INTERVAL, PING_TIMEOUT)
        .with_require_leader(true)
        .with_auto_token_refresh(true);
    if let Some((user, password)) = &access.login {
        options = options.with_user(user, password);
    }
    if !access.urls[0].starts_with("https://") {
        return options;
    }
    let mut tls = match &access.authorities {
        Some(pem) => TlsOptions::new().ca_certificate(Certificate::from_pem(pem)),
        None => TlsOptions::new().with_native_roots(),
    };
    if let Some(Identity { certificate, key }) = &access.identity {
        tls = tls.identity(etcd_client::Identity::from_pem(certificate, key));
    }
    options.with_tls(tls)
}

impl Members {
    pub fn new(access: Access) -> Self {
        assert!(!access.urls.is_empty());
        Self {
            options: connect_options(&access),
            urls: access.urls,
            turn: watch::Sender::new(0),
            client: Mutex::default(),
        }
    }

    fn url(&self, turn: Turn) -> &str {
        &self.urls[turn % self.urls.len()]
    }

    async fn client(&self, turn: Turn) -> Result<Client, etcd_client::Error> {
        if let Some((kept_turn, client)) = &*self.client.lock().unwrap()
            && *kept_turn == turn
        {
            return Ok(client.clone());
        }
        let client = Client::connect([self.url(turn)], Some(self.options.clone())).await?;
        *self.client.lock().unwrap() = Some((turn, client.clone()));
        Ok(client)
    }

    /// Turns to the next member, unless another call has done so since `failed`.
    pub fn give_up(&self, failed: Turn) {
        self.turn.send_if_modified(|turn| {
            let is_current = *turn == failed;
            *turn += usize::from(is_current);
            is_current
        });
    }

    /// Returns when the member of this turn has been given up.
    pub async fn until_given_up(&self, turn: Turn) {
        let mut turns = self.turn.subscribe();
        let waited = turns.wait_for(|current| *current != turn).await;
        waited.expect("the sender lives in `self`");
    }

    /// Makes a call, on as many members as it takes. Each has `patience` to answer.
    pub async fn call<T, F>(&self, patience: Duration, call: impl Fn(Client) -> F) -> Result<(Turn, T), Error>
    where
        F: Future<Output = Result<T, etcd_client::Error>>,
    {
        let mut failures = Vec::new();
        for _ in &self.urls {
            let turn = *self.turn.borrow();
            let attempt = async { call(self.client(turn).await?).await };
            let cause = match timeout(patience, attempt).await {
                Ok(Ok(answer)) => return Ok((turn, answer)),
                Ok(Err(error)) => cause_of(&error),
                Err(_) => format!("no answer within {patience:.1?}"),
            };
            failures.push(format!("{}: {cause}", self.url(turn)));
            self.give_up(turn);
        }
        failures.sort();
        failures.dedup();
        Err(Error(failures.join("; ")))
    }
}
