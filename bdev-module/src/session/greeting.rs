//! A connection outside a session: finding out who the client is, and checking its hello.

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use gusli_wire::Message;
use kantele_runtime::{Device, StopToken};

use super::ended::Ended;
use super::lifetime::{Welcome, run_session};
use super::services::Services;
use crate::data_path::Dialect;
use crate::peer::{Peer, ProcessId};
use crate::socket::{Accepted, Connection, Endpoint, IpProtocol, peer_of_ip_socket, peer_of_unix_socket};

/// Serves one connection to its end. `stop` says when its listener has been stopped.
pub async fn serve<D: Device>(services: Arc<Services<D>>, accepted: Accepted, stop: StopToken) {
    if let Err(error) = admit_and_serve(&services, accepted, &stop).await {
        log::warn!("a Gusli client was turned away: {error}");
    }
}

async fn admit_and_serve<D: Device>(services: &Services<D>, accepted: Accepted, stop: &StopToken) -> io::Result<()> {
    let peer = identify(services, &accepted).await?;
    let connection = Rc::new(Connection::new(accepted, peer)?);
    let Some(_claim) = services.connections.claim(peer.pid, 1) else {
        return Err(io::Error::other(
            "its process, or all together, have too many connections",
        ));
    };
    let cause = loop {
        if let Err(cause) = answer_next(services, &connection, stop).await {
            break cause;
        }
    };
    if !cause.is_ordinary() {
        log::warn!("Gusli client {} was disconnected: {cause}", peer.pid);
    }
    Ok(())
}

/// Finds the process and the user at the other end of a socket.
async fn identify<D>(services: &Services<D>, accepted: &Accepted) -> io::Result<Peer> {
    let socket = &accepted.socket;
    let protocol = match accepted.endpoint {
        Endpoint::Unix(_) => return peer_of_unix_socket(socket),
        Endpoint::Tcp(_) => IpProtocol::Tcp,
        Endpoint::Udp(_) => IpProtocol::Udp,
    };
    let client = rustix::net::getpeername(socket)?.ok_or(io::ErrorKind::NotConnected)?;
    let client = SocketAddr::try_from(client)?;
    let server = SocketAddr::try_from(rustix::net::getsockname(socket)?)?;
    // Until their processes are known, such connections count as those of one process.
    let Some(_claim) = services.connections.claim(ProcessId::UNKNOWN, 1) else {
        return Err(io::Error::other("too many are waiting"));
    };
    let search = move || peer_of_ip_socket(protocol, client, server);
    services.mapper.helper.run(search).await
}

/// Answers the next message. If that is a good hello, this returns only after the session's close.
async fn answer_next<D: Device>(
    services: &Services<D>,
    connection: &Rc<Connection>,
    stop: &StopToken,
) -> Result<(), Ended> {
    let Some(received) = stop.or_stop(connection.receive_outside_session()).await else {
        return Err(Ended::Stopped);
    };
    let message = received?;
    let Message::Hello {
        cookie,
        client,
        device: export_id,
        offers_extension,
    } = message
    else {
        return Ok(connection.answer_common(message).await?);
    };

    let Some((export, export_deleted)) = services.offers.find(&connection.endpoint, &export_id.lossy()) else {
        return Err(Ended::NoSuchExport(export_id));
    };
    if !export.config.accepts_user(connection.peer.uid) {
        return Err(Ended::WrongUser(export_id, connection.peer.uid));
    }
    if !export.config.accepts_cookie(cookie) {
        return Err(Ended::WrongCookie(export_id));
    }
    // Only a Unix socket can carry files.
    let dialect = if offers_extension && connection.endpoint.is_unix() {
        Dialect::Extended
    } else {
        Dialect::Stock
    };
    let welcome = Welcome {
        export,
        client_name: client.lossy(),
        dialect,
    };
    let close_reply = run_session(services, connection, welcome, &export_deleted).await?;
    // A deletion of the export waits for this token. It must not wait for a client that is slow to read its reply.
    drop(export_deleted);
    Ok(connection.send(close_reply).await?)
}
