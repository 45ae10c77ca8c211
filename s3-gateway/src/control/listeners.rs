//! Managing the sockets on which clients arrive: TCP listeners for HTTP, and Unix sockets for shared memory.

use std::net::SocketAddr;
use std::path::Path;

use kantele_rdma::{ShmListener, ShmListenerConfig};
use kantele_runtime::{Device, unix_socket};

use super::error::Error;
use super::gateway::Gateway;
use crate::config::ListenerConfig;
use crate::http::Listener;

impl<D: Device> Gateway<D> {
    /// The config of each HTTP listener, with the port that it got if it asked for port 0.
    pub fn listeners(&self) -> Vec<ListenerConfig> {
        self.listeners.iter().map(|listener| listener.config.clone()).collect()
    }

    pub async fn add_listener(&mut self, config: ListenerConfig) -> Result<(), Error> {
        self.start_workers().await?;
        let listener = Listener::start(config, self.state.clone())?;
        self.listeners.push(listener);
        Ok(())
    }

    /// Closes an HTTP listener and its connections. Requests that are running get a few seconds to finish.
    pub async fn remove_listener(&mut self, address: SocketAddr) -> Result<(), Error> {
        let is_named = |listener: &Listener| listener.config.address == address;
        let Some(index) = self.listeners.iter().position(is_named) else {
            return Err(Error::NoSuchListener(address));
        };
        let listener = self.listeners.remove(index);
        listener.stop().await;
        Ok(())
    }

    /// Reads each listener's certificate and key again, and stops at the first listener whose files cannot be used.
    pub fn reload_tls(&self) -> Result<(), Error> {
        for listener in &self.listeners {
            listener.reload_tls()?;
        }
        Ok(())
    }

    pub fn shm_listeners(&self) -> Vec<ShmListenerConfig> {
        let listeners = self.shm_listeners.iter();
        listeners.map(|listener| listener.config.clone()).collect()
    }

    pub fn add_shm_listener(&mut self, config: ShmListenerConfig) -> Result<(), Error> {
        let path = config.socket.clone();
        let started = ShmListener::start(config, self.state.rdma.grants(), super::memory::usable_bytes());
        let listener = started.map_err(|cause| Error::ListenForMemory(path, cause))?;
        self.shm_listeners.push(listener);
        Ok(())
    }

    /// Closes a shared-memory listener, under any path that leads to its socket. Transfers that are running fail.
    pub async fn remove_shm_listener(&mut self, socket: &Path) -> Result<(), Error> {
        let path = unix_socket::canonical(socket).unwrap_or(socket.into());
        let Some(index) = self.shm_listeners.iter().position(|listener| listener.path == path) else {
            return Err(Error::NoSuchShmListener(path));
        };
        let listener = self.shm_listeners.remove(index);
        listener.stop().await;
        Ok(())
    }
}
