//! One process's way to the server.

use std::sync::OnceLock;

use kantele_client::s3::{Client, Config, Error};

/// It connects when it is first used, so that a program can start while its target is down.
pub struct Connection {
    config: Config,
    client: OnceLock<Client>,
}

impl Connection {
    pub fn new(config: Config) -> Self {
        let client = OnceLock::new();
        Self { config, client }
    }

    pub fn client(&self) -> Result<&Client, Error> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        // Each of the first calls connects by itself, since none may wait under another's deadline.
        let client = Client::new(self.config.clone())?;
        Ok(self.client.get_or_init(|| client))
    }
}
