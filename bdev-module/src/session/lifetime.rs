//! A session, from its hello to its end.
//!
//! Invariants:
//! - However a session ends, its data path is drained first. So the client learns of the end only when nothing will
//!   touch its memory again.
//! - Only the conversation is ever cancelled. The task itself is detached, and runs to its end.

use std::rc::Rc;
use std::sync::Arc;

use gusli_wire::Message;
use kantele_runtime::{Device, StopToken, register_poller};

use super::conversation::Conversation;
use super::directory::SessionStatus;
use super::ended::Ended;
use super::polled::PolledPath;
use super::services::Services;
use crate::data_path::{DataPath, Dialect};
use crate::export::Export;
use crate::socket::Connection;

/// What an accepted hello has settled.
pub struct Welcome<D> {
    pub export: Arc<Export<D>>,
    pub client_name: String,
    pub dialect: Dialect,
}

/// Runs a session. If the client closes it, this returns the reply to that close, which has not been sent yet.
pub async fn run_session<D: Device>(
    services: &Services<D>,
    connection: &Rc<Connection>,
    welcome: Welcome<D>,
    export_deleted: &StopToken,
) -> Result<Message, Ended> {
    let export = &*welcome.export;
    let peer = connection.peer;
    let channel = export.device.channel()?;
    let (id, ended_by_operator) = services.sessions.add();
    let path = DataPath::new(export, channel, peer.pid, export.counts.join(id));
    let polled = Rc::new(PolledPath::new(path, connection.clone()));
    let _polling = register_poller(polled.clone());

    let status = SessionStatus {
        id,
        export: export.config.id.clone(),
        client: welcome.client_name,
        pid: peer.pid.0,
        uid: peer.uid,
        extended: welcome.dialect == Dialect::Extended,
        buffers: 0,
        buffer_bytes: 0,
    };
    let conversation = Conversation {
        services,
        connection,
        device: &export.device,
        polled: &polled,
        dialect: welcome.dialect,
        status,
        turn: None,
    };
    let until_ended = ended_by_operator.or_stop(conversation.run());
    let outcome = match export_deleted.or_stop(until_ended).await {
        Some(Some(outcome)) => outcome,
        Some(None) | None => Err(Ended::Stopped),
    };

    polled.drain().await;
    services.sessions.remove(id);
    export.counts.leave(id);
    outcome
}
