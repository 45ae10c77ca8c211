//! The client's end of an HTTP connection. It never blocks, since the server runs on the same thread.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use super::response::Response;
use super::server::Server;

pub struct Connection {
    stream: TcpStream,
    received: Vec<u8>,
    /// Whether the server has closed its end.
    has_ended: bool,
}

impl Connection {
    pub fn open(server: &Server) -> Self {
        let stream = TcpStream::connect(server.address).unwrap();
        stream.set_nonblocking(true).unwrap();
        stream.set_nodelay(true).unwrap();
        // Closing then resets the connection. Otherwise a long run would use up the machine's ports.
        rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO)).unwrap();
        Self {
            stream,
            received: Vec::new(),
            has_ended: false,
        }
    }

    /// Sends a request, and returns its response, which must come. A refusal may come before all has been sent.
    pub fn exchange(&mut self, server: &Server, request: &[u8]) -> Response {
        let is_head = request.starts_with(b"HEAD ");
        let mut unsent = request;
        let response = server.run_until("a response", || {
            self.send_some(&mut unsent);
            self.receive_some();
            while let Some(response) = Response::take_from(&mut self.received, is_head) {
                if response.status != 100 {
                    return Some(response);
                }
            }
            assert!(!self.has_ended, "the connection ended without a whole response");
            None
        });
        assert!(self.received.is_empty(), "more bytes follow the response: {response}");
        response.check_form(is_head);
        response
    }

    /// Sends some or all of a request, hangs up, and waits until the server has let go of the request too.
    pub fn hang_up_after(mut self, server: &Server, mut unsent: &[u8]) {
        server.run_until("the server to take a request", || {
            self.send_some(&mut unsent);
            self.receive_some();
            unsent.is_empty().then_some(())
        });
        // This fails only if the server has hung up first.
        let _ = self.stream.shutdown(Shutdown::Write);
        server.run_until("the server to hang up", || {
            self.receive_some();
            self.has_ended.then_some(())
        });
    }

    fn send_some(&mut self, unsent: &mut &[u8]) {
        if unsent.is_empty() {
            return;
        }
        match self.stream.write(unsent) {
            Ok(count) => *unsent = &unsent[count..],
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            // The server wants no more. Its answer may still be there to read.
            Err(_) => *unsent = &[],
        }
    }

    fn receive_some(&mut self) {
        let outcome = self.stream.read_to_end(&mut self.received);
        let would_block = outcome.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        self.has_ended = !would_block;
    }
}
