//! One input's run: a fresh gateway, a request for each step, and the checks on what comes back.

use std::collections::BTreeSet;

use super::choices::Choices;
use super::connection::Connection;
use super::draft::{Draft, Effect};
use super::drafter::Drafter;
use super::model::{Model, Name, Object};
use super::mutations;
use super::operations::Operation;
use super::response::Response;
use super::server::Server;
use super::signing::{SignedRequest, Style};
use super::values::{BUCKETS, FULL_PART_BYTES, OWNER, READER};
use super::window::Window;

const STEPS_MAX: usize = 100;

/// Runs the requests that the input stands for, and panics if the gateway does anything wrong. Returns the names of the
/// operations, and of the ways to send them, that undamaged requests have succeeded with.
///
/// With `KANTELE_FUZZ_TRACE` set, it prints each request and its response.
pub fn run(input: &[u8]) -> BTreeSet<String> {
    // On a thread of its own, so that not even thread-local state is left over from another input.
    let outcome = std::thread::scope(|scope| scope.spawn(|| run_on_this_thread(input)).join());
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn run_on_this_thread(input: &[u8]) -> BTreeSet<String> {
    let mut choices = Choices::new(input);
    let mut session = Session::start(choices.pick(&["md5", "fast"]));
    for _ in 0..STEPS_MAX {
        if choices.are_used_up() {
            break;
        }
        session.step(&mut choices);
    }
    session.finish()
}

struct Session {
    /// The connection that the next request may use.
    connection: Option<Connection>,
    window: Window,
    server: Server,
    model: Model,
    full_parts: usize,
    reached: BTreeSet<String>,
    is_traced: bool,
}

impl Session {
    /// Starts a gateway that has the first bucket, so that even a short input gets far.
    fn start(etag: &str) -> Self {
        let mut server = Server::start(etag);
        let mut session = Self {
            connection: None,
            window: Window::hand_over(&mut server),
            server,
            model: Model::default(),
            full_parts: 0,
            reached: BTreeSet::new(),
            is_traced: std::env::var_os("KANTELE_FUZZ_TRACE").is_some(),
        };
        let created = session.send_plainly(&Draft::new("PUT", OWNER, BUCKETS[0], ""));
        assert!(created.is_success(), "{created}");
        session
    }

    fn step(&mut self, choices: &mut Choices) {
        let operation = Operation::choose(choices);
        let mut draft = (operation.draft)(&mut Drafter {
            choices,
            model: &self.model,
            window: &self.window,
            full_parts: &mut self.full_parts,
        });
        while choices.one_in(4) {
            mutations::damage_draft(choices, &self.model, &mut draft);
        }
        let style = Style::choose(choices, &draft);
        let request = sign(choices, &mut draft, &style);

        if choices.one_in(32) {
            let unsent_bytes = choices.number(0..=request.len().min(255));
            self.hang_up_after(&request[..request.len() - unsent_bytes]);
            self.model.doubt(&draft);
            return;
        }
        let response = self.send(&draft, &request);
        if !draft.is_damaged() {
            assert_ne!(response.element("Code"), Some("SignatureDoesNotMatch"), "{response}");
            self.note_reached(operation, &draft, &style, &response);
        }
        if response.is_success() {
            self.check_success(&draft, &response);
        }
        self.read_back(&(draft.bucket, draft.key));
    }

    /// Checks that everything is still there when the store has been read again from its disk.
    fn finish(mut self) -> BTreeSet<String> {
        self.server.reopen_store();
        let names: Vec<_> = self.model.objects.keys().cloned().collect();
        for name in &names {
            self.read_back(name);
        }
        drop(self.connection);
        self.server.stop();
        self.reached
    }

    fn send(&mut self, draft: &Draft, request: &[u8]) -> Response {
        self.trace_request(request);
        let mut connection = self.take_connection();
        let response = connection.exchange(&self.server, request);
        if self.is_traced {
            eprintln!("< {response}\n");
        }
        // The server may close a connection on which it has left a body unread.
        let had_no_body = request.ends_with(b"content-length: 0\r\n\r\n");
        let body_was_read = response.is_success() && !draft.is_damaged() && !draft.body.is_empty();
        let is_kept_open = response.header("connection") != Some("close");
        if is_kept_open && (had_no_body || body_was_read) {
            self.connection = Some(connection);
        }
        response
    }

    fn send_plainly(&mut self, draft: &Draft) -> Response {
        let style = Style::default();
        self.send(draft, &SignedRequest::of(draft, &style).to_http(&style))
    }

    fn hang_up_after(&mut self, bytes: &[u8]) {
        self.trace_request(bytes);
        self.take_connection().hang_up_after(&self.server, bytes);
    }

    fn take_connection(&mut self) -> Connection {
        let kept = self.connection.take();
        kept.unwrap_or_else(|| Connection::open(&self.server))
    }

    fn trace_request(&self, request: &[u8]) {
        if self.is_traced {
            let start = &request[..request.len().min(2000)];
            eprintln!("> {}", start.escape_ascii());
        }
    }

    fn check_success(&mut self, draft: &Draft, response: &Response) {
        match draft.effect {
            Effect::Read { window_offset } => self.check_read(draft, response, window_offset),
            _ if response.is_declined() => {}
            _ => self.model.acknowledge(draft, response),
        }
    }

    /// Checks that a GET has sent the bytes that its headers name.
    fn check_read(&mut self, draft: &Draft, response: &Response, window_offset: Option<usize>) {
        let Some(object) = self.model.bytes_of(&(draft.bucket, draft.key.clone())) else {
            return;
        };
        let expected = match response.header("content-range") {
            Some(header) => &object[parse_content_range(header)],
            // A part that is empty has no range.
            None if response.header("x-amz-mp-parts-count").is_some() => &[],
            None => &object,
        };
        match response.header("x-amz-rdma-bytes-transferred") {
            None => assert!(response.body == expected, "a GET sent wrong bytes: {response}"),
            // Where there is nothing to send, any token will do.
            Some("0") => assert!(expected.is_empty(), "a GET sent no bytes: {response}"),
            Some(count) => {
                let offset = window_offset.expect("only a usable token moves bytes");
                let delivered = self.window.read(offset, count.parse().unwrap());
                // A window may be shorter than the range.
                assert!(
                    expected.starts_with(&delivered),
                    "wrong bytes in the window: {response}"
                );
            }
        }
    }

    /// Checks that an object is as the model has it. So what was acknowledged is there, and a refusal changed nothing.
    fn read_back(&mut self, name: &Name) {
        let Some(object) = self.model.objects.get(name).cloned() else {
            return;
        };
        let (bucket, key) = name;
        let response = self.send_plainly(&Draft::new("GET", READER, bucket, key));
        match object {
            Object::Absent => assert_eq!(response.status, 404, "{name:?} was deleted: {response}"),
            Object::Present { bytes, etag } => {
                assert_eq!(response.status, 200, "{name:?} is lost: {response}");
                assert_eq!(response.header("etag"), Some(etag.as_str()), "{name:?}");
                assert!(response.body == *bytes, "{name:?} has other bytes: {response}");
            }
        }
    }

    fn note_reached(&mut self, operation: Operation, draft: &Draft, style: &Style, response: &Response) {
        self.reached.insert(format!("status {}", response.status));
        if response.is_declined() {
            self.reached.insert("a declined token".into());
            return;
        }
        if !response.is_success() {
            return;
        }
        self.reached.insert(operation.name.into());
        let joins_parts = matches!(
            &draft.effect,
            Effect::CompleteUpload { bytes: Some(bytes), .. } if bytes.len() > FULL_PART_BYTES
        );
        let used_window = response.header("x-amz-rdma-bytes-transferred").is_some();
        let ways = [
            (style.is_presigned, "presigned".into()),
            (style.is_virtual_hosted, "virtual-hosted".into()),
            (style.uses_http_chunks, "in HTTP chunks".into()),
            (used_window, "by shared memory".into()),
            (joins_parts, "of several parts".into()),
            (
                draft.checksum.is_some(),
                format!("{:?} with a checksum", style.payload_mode),
            ),
        ];
        for (was_used, way) in ways {
            if was_used {
                self.reached.insert(format!("{} {way}", operation.name));
            }
        }
    }
}

/// The request's bytes. Now and then they are damaged after signing, which the draft then says.
fn sign(choices: &mut Choices, draft: &mut Draft, style: &Style) -> Vec<u8> {
    let mut request = SignedRequest::of(draft, style);
    if choices.one_in(16) {
        mutations::damage_signed(choices, &mut request);
        draft.effect = Effect::Unknown;
    }
    request.to_http(style)
}

/// Reads `bytes FIRST-LAST/SIZE`.
fn parse_content_range(header: &str) -> std::ops::RangeInclusive<usize> {
    let numbers: Vec<usize> = header["bytes ".len()..]
        .split(['-', '/'])
        .map(|number| number.parse().expect("a range has numbers"))
        .collect();
    numbers[0]..=numbers[1]
}
