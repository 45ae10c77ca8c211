//! A request from its head to its response: the gateway as the HTTP layer's handler.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use http::HeaderName;
use hyper::body::{Body, Incoming};
use kantele_placement::names::CLUSTER_HEADER;
use kantele_runtime::{BufferPool, Device, Remote};
use kantele_store::LocalStore;

use super::cluster::Passage;
use super::route::route;
use super::{addressing, browser, dispatch};
use crate::budget::Budget;
use crate::cluster::STAMP_HEADER;
use crate::context::{Context, Errand};
use crate::http::{Connection, Handler, HangUp, Response, Server, Strangers};
use crate::protocol::error::{Code, Result, S3Error};
use crate::protocol::request::Request;
use crate::protocol::{auth, time};
use crate::state::{GatewayState, Role, Settings, Worker, WorkerSettings};
use crate::stats::RequestRecord;
use crate::transport::body::{RequestBody, error_response};
use crate::transport::window::{Failure, PairingCall};

const REQUEST_ID: HeaderName = HeaderName::from_static("x-amz-request-id");
const CLUSTER: HeaderName = HeaderName::from_static(CLUSTER_HEADER);

impl<D: Device> Server for GatewayState<D> {
    type Handler = S3Handler<D>;

    fn workers(&self) -> &[Remote] {
        &self.workers
    }

    fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    fn strangers(&self) -> &Strangers {
        &self.strangers
    }

    fn handler(self: Arc<Self>) -> Option<S3Handler<D>> {
        let worker = self.per_worker.get()?;
        Some(S3Handler { state: self, worker })
    }
}

/// Answers the S3 requests of one connection.
pub struct S3Handler<D: Device> {
    state: Arc<GatewayState<D>>,
    worker: Rc<Worker<D>>,
}

impl<D: Device> Handler for S3Handler<D> {
    fn pool(&self) -> &BufferPool {
        &self.worker.pool
    }

    fn idle_timeout(&self) -> Duration {
        self.state.settings().idle_timeout()
    }

    async fn respond(&self, connection: &Rc<Connection>, request: http::Request<Incoming>) -> Result<Response, HangUp> {
        let held = self.state.settings_for(&self.worker);
        let mut record = RequestRecord::begin(
            self.state.new_request_id(&self.worker),
            connection.peer,
            &self.worker.stats,
            held.settings.access_log.as_ref(),
        );
        let (head, incoming) = request.into_parts();
        // A request that is forwarded takes its body along.
        let mut incoming = Some(incoming);

        let result = match self.serve(connection, &held, head, &mut incoming, &mut record).await {
            Ok(response) => Ok(response),
            Err(Failure::Declined(declined)) => declined.answer(&record.window_use),
            Err(Failure::Error(error)) => Err(error),
            Err(Failure::Unanswerable(error)) => {
                record.error = Some(error.code);
                record.status = error.code.status().as_u16();
                return Err(HangUp);
            }
        };
        let mut response = match result {
            Ok(response) => response,
            Err(error) => {
                record.error = Some(error.code);
                answer_error(&error, &record.request_id, connection, incoming.as_ref())
            }
        };
        record.status = response.status().as_u16();
        record.body_traffic.sent_bytes = response.body_bytes();
        if let Some(view) = &held.settings.cluster {
            response = response.with_text(CLUSTER, &view.cluster.name);
        }
        Ok(response.with_text(REQUEST_ID, &record.request_id))
    }
}

impl<D: Device> S3Handler<D> {
    /// Takes a request through its steps. Their order is the order in which a client learns of its mistakes.
    async fn serve(
        &self,
        connection: &Rc<Connection>,
        held: &WorkerSettings,
        mut head: http::request::Parts,
        incoming: &mut Option<Incoming>,
        record: &mut RequestRecord<'_>,
    ) -> Result<Response, Failure> {
        let settings = &*held.settings;
        let sealed_stamp = settings
            .cluster
            .as_ref()
            .and_then(|_| head.headers.remove(STAMP_HEADER));
        let mut request = Request::parse(head, &settings.options.domain)?;
        if let Some(names) = &mut record.names {
            names.bucket.clone_from(&request.bucket);
            names.key.clone_from(&request.key);
        }
        if let Some(call) = PairingCall::of(&request) {
            return Ok(call.answer(&request, &self.worker.rdma, connection.peer).await?);
        }
        let mut passage = match &settings.cluster {
            Some(view) => Some(Passage::begin(
                &self.worker,
                settings,
                view,
                connection,
                &request,
                sealed_stamp,
            )?),
            None => None,
        };
        if let Some(passage) = &mut passage {
            record.peer = passage.client;
            if passage.is_call(&request) {
                return Box::pin(passage.serve_call(connection, &request, incoming, record)).await;
            }
        }

        browser::refuse_preflight(&request)?;
        let terms = signature_terms(held);
        if let Some(boundary) = browser::form_boundary(&request) {
            let refusal = browser::form_refusal(&request, boundary, kept(incoming), &terms, settings.idle_timeout());
            return Err(Box::pin(refusal).await.into());
        }
        let signed = auth::verify(&request, &terms)?;
        connection.note_signed_request();
        if let Some(names) = &mut record.names {
            names.user = signed.user.name().into();
        }
        // A request is forwarded as it was signed, so that comes before its parameters become headers.
        if let Some(passage) = &mut passage
            && let Some(response) = Box::pin(passage.enter_or_forward(&request, incoming, record)).await?
        {
            return Ok(response);
        }
        request.adopt_parameters_as_headers()?;
        let mut body = RequestBody::new(&request, kept(incoming), signed.payload, settings.idle_timeout())?;

        let errand = Errand {
            request: &request,
            user: signed.user,
            settings,
            connection,
            address: record.peer,
        };
        let result = match &passage {
            Some(passage) => Box::pin(passage.run(errand, &mut body, record)).await,
            None => self.run_alone(errand, &mut body, record).await,
        };
        record.body_traffic.received_bytes = body.received;

        let mut response = match result {
            Err(Failure::Error(error)) => return Err(explain(error, &request, settings).into()),
            result => result?,
        };
        response.charge_long_text(connection.budget()).map_err(S3Error::from)?;
        Ok(response)
    }

    /// Serves a request on a target that is in no cluster.
    async fn run_alone(
        &self,
        errand: Errand<'_>,
        body: &mut RequestBody<'_>,
        record: &mut RequestRecord<'_>,
    ) -> Result<Response, Failure> {
        let local = self.open_store(errand.settings)?;
        // What the index says is current only while this target still owns the store.
        local.store().lease().confirm().await?;

        let operation = route(errand.request)?;
        // The name is noted before the operation runs, since a request that is dropped is counted too.
        record.operation = operation.name;
        let context = Context {
            errand,
            local,
            worker: &self.worker,
            window_use: &record.window_use,
            visit: None,
        };
        addressing::refuse_misreading(&context, context.store(), operation.needs)?;
        dispatch::run(&context, body, operation.needs).await
    }

    fn open_store(&self, settings: &Settings) -> Result<LocalStore<D>> {
        match (self.worker.local_store(&Role::Sole), &settings.store_outage) {
            (Some(local), _) => Ok(local),
            (None, Some(cause)) => Code::ServiceUnavailable.fail(format!("No store is open: {cause}")),
            (None, None) => Code::ServiceUnavailable.fail("No store is open"),
        }
    }
}

/// The body of a request that has not been forwarded.
fn kept(incoming: &mut Option<Incoming>) -> &mut Incoming {
    incoming
        .as_mut()
        .expect("a request that has been forwarded goes no further")
}

fn signature_terms(held: &WorkerSettings) -> auth::Terms<'_> {
    let settings = &held.settings;
    auth::Terms {
        users: &settings.users,
        signing_keys: &held.signing_keys,
        region: &settings.options.region,
        domain: &settings.options.domain,
        allows_sigv2: settings.options.allow_sigv2,
        now_ms: time::now_ms(),
    }
}

/// Adds to an error what only the request as a whole tells.
fn explain(error: S3Error, request: &Request, settings: &Settings) -> S3Error {
    let error = error.about(&request.bucket, &request.key);
    addressing::with_advice(error, request, &settings.options.domain)
}

fn answer_error(error: &S3Error, request_id: &str, connection: &Connection, incoming: Option<&Incoming>) -> Response {
    if matches!(error.code, Code::InternalError | Code::RDMATransferFailed) {
        let peer = connection.peer;
        log::error!("request {request_id} from {peer} failed: {:?}", error.message);
    }
    let response = error_response(error, request_id);
    if incoming.is_some_and(Body::is_end_stream) {
        response
    } else {
        // A body that is left unread ends the connection. Unless told so, a client sends its next request into it.
        response.with("connection", "close")
    }
}

#[cfg(test)]
mod tests {
    use kantele_runtime::RamDisk;

    use super::*;
    use crate::http::REQUEST_STATE_BYTES;

    fn size_of_result<A, B, C, R>(_: impl Fn(A, B, C) -> R) -> usize {
        size_of::<R>()
    }

    #[test]
    fn a_connections_charge_covers_the_state_of_its_request() {
        let bytes = size_of_result(S3Handler::<RamDisk>::respond);
        println!("a request's future has {bytes} bytes");
        assert!(bytes <= REQUEST_STATE_BYTES);
    }
}
