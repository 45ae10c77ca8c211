//! A blocking client of the target's own RPC server.

use std::io::{self, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};

const CONNECT_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    /// The server's answer is an error. SPDK's methods use their codes at will, so only the text tells the reason.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Send(io::Error),
    #[error("SPDK did not answer: {0}")]
    Receive(serde_json::Error),
}

pub struct RpcClient(UnixStream);

impl RpcClient {
    /// Connects as soon as SPDK has started. If SPDK never does, the process ends.
    pub fn connect(socket: &Path) -> Self {
        loop {
            match UnixStream::connect(socket) {
                Ok(stream) => return Self(stream),
                Err(_) => std::thread::sleep(CONNECT_INTERVAL),
            }
        }
    }

    pub fn call(&mut self, method: &str, params: Option<&Value>) -> Result<Value, CallError> {
        let mut request = json!({"jsonrpc": "2.0", "id": 1, "method": method});
        // SPDK's methods that take no parameters refuse even an empty set.
        if let Some(params) = params
            && *params != json!({})
        {
            request["params"] = params.clone();
        }
        self.0
            .write_all(request.to_string().as_bytes())
            .map_err(CallError::Send)?;

        // The connection stays open, so this reads one value, and not up to the end.
        let mut reader = serde_json::Deserializer::from_reader(BufReader::new(&self.0));
        let mut response = Value::deserialize(&mut reader).map_err(CallError::Receive)?;
        match response["error"]["message"].as_str() {
            Some(message) => Err(CallError::Refused(message.into())),
            None => Ok(response["result"].take()),
        }
    }

    /// Every method that the server has.
    pub fn all_methods(&mut self) -> Result<Vec<String>, CallError> {
        self.methods(&json!({"current": false, "include_aliases": true}))
    }

    /// The methods that may be called just now. They change when the subsystems start.
    pub fn current_methods(&mut self) -> Result<Vec<String>, CallError> {
        self.methods(&json!({"current": true, "include_aliases": true}))
    }

    fn methods(&mut self, filter: &Value) -> Result<Vec<String>, CallError> {
        let names = self.call("rpc_get_methods", Some(filter))?;
        serde_json::from_value(names).map_err(CallError::Receive)
    }
}
