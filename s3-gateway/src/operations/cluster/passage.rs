//! One request's way through a target that is in a cluster. The service calls these steps between its own.

use std::borrow::Cow;
use std::cell::RefCell;
use std::net::IpAddr;
use std::rc::Rc;

use http::HeaderValue;
use hyper::body::{Body, Incoming};
use kantele_runtime::Device;

use super::answers::{self, answer_call};
use super::placement::{describe_placement, is_placement};
use super::routing::{Router, Site};
use crate::cluster::{Neighbours, Stamp, View};
use crate::context::{Context, Errand, Visit};
use crate::http::{Connection, Response};
use crate::operations::route::route;
use crate::operations::{addressing, dispatch};
use crate::protocol::error::{Code, Result, S3Error};
use crate::protocol::request::Request;
use crate::protocol::time;
use crate::state::{ServedShard, Settings, Worker};
use crate::stats::{OTHER_OPERATION, RequestRecord};
use crate::transport::body::RequestBody;
use crate::transport::window::Failure;

/// The name under which a request is counted that is for a shard which is not served here. Its owner counts it again.
const FORWARDED_OPERATION: &str = "Forwarded";
const CALL_OPERATION: &str = "ShardCall";

pub struct Passage<'a, D: Device> {
    worker: &'a Worker<D>,
    settings: &'a Settings,
    view: Cow<'a, View>,
    /// Present if the request comes from another target.
    stamp: Option<Stamp>,
    /// Where the client is.
    pub client: IpAddr,
    /// The shard that the request has entered, if it is about a key.
    served: Option<Rc<ServedShard<D>>>,
}

impl<'a, D: Device> Passage<'a, D> {
    pub fn begin(
        worker: &'a Worker<D>,
        settings: &'a Settings,
        view: &'a View,
        connection: &Connection,
        request: &Request,
        sealed_stamp: Option<HeaderValue>,
    ) -> Result<Self> {
        let open = |sealed| view.cluster.stamp_key.open(&sealed, &request.into(), time::now_ms());
        let stamp = sealed_stamp.map(open).transpose()?;
        let mut client = connection.peer;
        if let Some(stamp) = &stamp {
            connection.note_signed_request();
            // A client on the other target's loopback is on that machine, and not on this one.
            if !stamp.client.is_loopback() {
                client = stamp.client;
            }
        }
        Ok(Self {
            worker,
            settings,
            view: Cow::Borrowed(view),
            stamp,
            client,
            served: None,
        })
    }

    /// Whether the request is another target's own, and no client's.
    pub fn is_call(&self, request: &Request) -> bool {
        self.stamp.is_some() && answers::is_call(request)
    }

    pub async fn serve_call(
        &mut self,
        connection: &Rc<Connection>,
        request: &Request,
        incoming: &mut Option<Incoming>,
        record: &mut RequestRecord<'_>,
    ) -> Result<Response, Failure> {
        if let Some(response) = self.enter_or_forward(request, incoming, record).await? {
            return Ok(response);
        }
        record.operation = CALL_OPERATION;
        let (served, body) = self
            .served
            .as_ref()
            .zip(incoming.as_mut())
            .expect("a call is for a shard");
        let idle_timeout = self.settings.idle_timeout();
        let mut response = answer_call(served, &self.view, connection, request, body, idle_timeout).await?;
        response.charge_long_text(connection.budget()).map_err(S3Error::from)?;
        Ok(response.holding(served.clone()))
    }

    /// Enters the request's shard, if it has one and that is served here. Returns the answer of one that is not.
    pub async fn enter_or_forward(
        &mut self,
        request: &Request,
        incoming: &mut Option<Incoming>,
        record: &mut RequestRecord<'_>,
    ) -> Result<Option<Response>, Failure> {
        let router = Router {
            worker: self.worker,
            request,
            stamp: self.stamp.as_ref(),
            client: self.client,
            idle_timeout: self.settings.idle_timeout(),
        };
        let announced_bytes = incoming.as_ref().map_or(0, |body| body.size_hint().lower());
        record.operation = FORWARDED_OPERATION;
        match router.find_site(&mut self.view, incoming).await? {
            Site::Catalog => {}
            Site::Here(served) => self.served = Some(served),
            Site::Elsewhere(response) => {
                record.body_traffic.received_bytes = announced_bytes;
                // An error document has the owner's id, and so both access logs have that too.
                if let Some(id) = response.header_text("x-amz-request-id") {
                    id.clone_into(&mut record.request_id);
                }
                return Ok(Some(response));
            }
        }
        record.operation = OTHER_OPERATION;
        Ok(None)
    }

    /// Serves a request that has not been forwarded.
    pub async fn run(
        &self,
        errand: Errand<'_>,
        body: &mut RequestBody<'_>,
        record: &mut RequestRecord<'_>,
    ) -> Result<Response, Failure> {
        let request = errand.request;
        let view = &*self.view;
        if is_placement(request) {
            return Ok(describe_placement(&errand, view)?);
        }
        let operation = route(request)?;
        record.operation = operation.name;
        let neighbours = Neighbours {
            view,
            peers: &self.worker.peers,
            idle_timeout: self.settings.idle_timeout(),
        };
        let Some(served) = &self.served else {
            addressing::refuse_misreading(&errand, &*view.catalog, operation.needs)?;
            return Ok(super::dispatch::run(&errand, neighbours, &self.worker.rdma, body, operation.needs).await?);
        };

        let visit = Visit {
            neighbours,
            shard: &served.open,
            bucket: view.bucket(&request.bucket)?,
            arrivals: RefCell::default(),
        };
        let context = Context {
            errand,
            local: served.local.clone(),
            worker: self.worker,
            window_use: &record.window_use,
            visit: Some(&visit),
        };
        match dispatch::run(&context, body, operation.needs).await {
            Ok(response) => Ok(response.holding(served.clone())),
            Err(Failure::Error(error)) => Err(in_terms_of_cluster(error, &visit).into()),
            Err(failure) => Err(failure),
        }
    }
}

/// A store speaks of its own part of a bucket as if that were all.
fn in_terms_of_cluster(error: S3Error, visit: &Visit<'_>) -> S3Error {
    let quota_bytes = visit.bucket.quota_bytes;
    let is_still_there = || visit.neighbours.view.cluster.catalog().latest(visit.bucket).is_some();
    match error.code {
        Code::QuotaExceeded if visit.bucket.shares_quota() => Code::QuotaExceeded.because(format!(
            "the upload would pass the bucket's quota of {quota_bytes} bytes"
        )),
        Code::QuotaExceeded | Code::EntityTooLarge if visit.bucket.is_cache && quota_bytes > 0 => error.and(
            format_args!("Each shard has an even share of the cache's {quota_bytes} bytes"),
        ),
        // The part has gone for a deletion that may yet be called off. The source of a copy has its name in the error.
        Code::NoSuchBucket if error.details.is_empty() && is_still_there() => {
            Code::ServiceUnavailable.because("Another request has tried to delete the bucket")
        }
        _ => error,
    }
}
