//! From a request to its operation.

mod absent;
mod attributes;
mod buckets;
mod complete;
mod conditions;
mod copy;
mod delete;
mod description;
mod get;
mod list_objects;
mod list_uploads;
mod listing;
mod multipart;
mod put;
mod tagging;

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use hyper::body::{Body, Incoming};
use kantele_runtime::Device;

use crate::context::{Context, Settings, Shard, Shared};
use crate::http::{Connection, Response, ResponseBody};
use crate::protocol::error::{Code, Result};
use crate::protocol::request::{Request, is_amz};
use crate::stats::Exchange;
use crate::transport::body::RequestBody;

/// Parameters that choose the operation. Any other without a value is taken to be one that we do not know.
const SUBRESOURCES: [&str; 8] = [
    "uploadId",
    "uploads",
    "tagging",
    "attributes",
    "delete",
    "location",
    "versions",
    "acl",
];
/// These may be empty.
const PARAMETERS: [&str; 20] = [
    "prefix",
    "delimiter",
    "marker",
    "start-after",
    "continuation-token",
    "key-marker",
    "version-id-marker",
    "upload-id-marker",
    "encoding-type",
    "fetch-owner",
    "list-type",
    "max-buckets",
    "max-keys",
    "max-parts",
    "max-uploads",
    "part-number-marker",
    "partNumber",
    "versionId",
    "x-id",
    "bucket-region",
];

/// Reads the bytes as each kind of XML body that a request can have.
#[cfg(any(test, feature = "fuzzing"))]
pub fn parse_as_every_document(document: &[u8]) {
    use crate::protocol::xml::parse;
    let _ = (
        parse::<complete::Manifest>(document),
        parse::<delete::Delete>(document),
        parse::<absent::Policy>(document),
    );
    let _ = (
        parse::<tagging::Tagging>(document),
        parse::<buckets::Configuration>(document),
    );
}

pub async fn respond<D: Device>(
    shared: &Shared<D>,
    shard: &Shard<D>,
    connection: &Rc<Connection>,
    request: http::Request<Incoming>,
) -> http::Response<ResponseBody> {
    let (id, settings) = (
        shared.next_request_id.fetch_add(1, Ordering::Relaxed),
        shared.settings(),
    );
    let mut exchange = Exchange::begin(id, connection.peer, &shard.stats, settings.access_log.clone());
    let (head, mut incoming) = request.into_parts();
    let result = authenticate_and_run(shared, shard, connection, settings, head, &mut incoming, &mut exchange)
        .await
        .and_then(|response| response.charged(&shared.budget));
    exchange.error = result.as_ref().err().map(|error| error.code);
    let id = &exchange.request_id;
    let response = result.unwrap_or_else(|error| {
        if matches!(error.code, Code::InternalError | Code::RDMATransferFailed) {
            log::error!("request {id} from {} failed: {:?}", connection.peer, error.message);
        }
        // A body that is left unread ends the connection. Unless told so, a client sends its next request into it.
        Response::error(&error, id).with_optional("connection", (!incoming.is_end_stream()).then_some("close"))
    });
    exchange.answer(&response);
    response.with("x-amz-request-id", &exchange.request_id).0
}

async fn authenticate_and_run<D: Device>(
    shared: &Shared<D>,
    shard: &Shard<D>,
    connection: &Rc<Connection>,
    settings: Arc<Settings>,
    head: http::request::Parts,
    incoming: &mut Incoming,
    exchange: &mut Exchange<'_>,
) -> Result<Response> {
    let mut request = Request::parse(head, &settings.options.domain)?;
    if let Some(names) = &mut exchange.names {
        (names.bucket, names.key) = (request.bucket.clone(), request.key.clone());
    }
    if let Some(response) = crate::transport::window::pairing_route(&request, &shard.rdma, connection.peer).await {
        return response;
    }
    let signed = crate::protocol::auth::verify(
        &request,
        &settings.users,
        &settings.options.region,
        crate::protocol::time::now_ms(),
    )?;
    connection.note_signed_request();
    exchange
        .names
        .iter_mut()
        .for_each(|names| names.user = signed.user.name().into());
    request.adopt_parameters_as_headers()?;
    let body = RequestBody::new(&request, incoming, signed.payload, settings.idle_timeout())?;
    let local = shard
        .store
        .borrow()
        .clone()
        .ok_or_else(|| match &settings.store_outage {
            Some(cause) => Code::ServiceUnavailable.because(format!("No store is open: {cause}")),
            None => Code::ServiceUnavailable.because("No store is open"),
        })?;
    local.store().lease().confirm().await?;
    let mut context = Context {
        request: &request,
        body,
        user: signed.user,
        settings,
        local,
        shard,
        budget: &shared.budget,
        connection,
    };
    let response = route(&mut context, &mut exchange.operation).await;
    exchange.traffic.received_bytes = context.body.received;
    response
}

fn subresource(request: &Request) -> Option<&str> {
    let is_parameter = |name: &str| PARAMETERS.contains(&name) || name.starts_with("response-") || is_amz(name);
    let unknown = request.query.iter().find(|(name, value)| {
        !SUBRESOURCES.contains(&name.as_str())
            && (absent::is_subresource(name) || (value.is_empty() && !is_parameter(name)))
    });
    unknown
        .map(|(name, _)| name.as_str())
        .or_else(|| SUBRESOURCES.into_iter().find(|name| request.has(name)))
}

async fn route<D: Device>(context: &mut Context<'_, D>, operation: &mut &'static str) -> Result<Response> {
    let request = context.request;
    absent::refuse_unsupported(request)?;
    let is_copy = request.headers.contains_key("x-amz-copy-source");
    let target = match (request.bucket.is_empty(), request.key.is_empty()) {
        (true, _) => "service",
        (false, true) => "bucket",
        (false, false) => "object",
    };
    // The name is noted first, since a request that is dropped is counted too.
    macro_rules! run {
        ($name:literal, $call:expr) => {{
            *operation = $name;
            $call
        }};
    }
    match (request.method.as_str(), target, subresource(request)) {
        ("GET", "object", None) if crate::transport::window::is_discovery(request) => {
            Ok(crate::transport::window::describe_transports(&context.shard.rdma))
        }
        ("GET", "object", None) => run!("GetObject", get::object(context).await),
        ("HEAD", "object", None) => run!("HeadObject", get::object(context).await),
        ("PUT", "object", None) if request.has("partNumber") => {
            Code::InvalidArgument.fail("partNumber needs an uploadId")
        }
        ("PUT", "object", None) if is_copy => run!("CopyObject", copy::object(context).await),
        ("PUT", "object", None) => run!("PutObject", put::object(context).await),
        ("DELETE", "object", None) => run!("DeleteObject", delete::object(context).await),
        ("GET", "object", Some("attributes")) => run!("GetObjectAttributes", attributes::get(context)),
        ("GET", "object", Some("tagging")) => run!("GetObjectTagging", tagging::get_for_object(context)),
        ("PUT" | "DELETE", "object", Some("tagging")) => {
            run!("PutObjectTagging", tagging::set_for_object(context).await)
        }

        ("POST", "object", Some("uploads")) => run!("CreateMultipartUpload", multipart::create(context).await),
        ("PUT", "object", Some("uploadId")) if is_copy => run!("UploadPartCopy", copy::part(context).await),
        ("PUT", "object", Some("uploadId")) => run!("UploadPart", put::part(context).await),
        ("POST", "object", Some("uploadId")) => run!("CompleteMultipartUpload", complete::upload(context).await),
        ("DELETE", "object", Some("uploadId")) => run!("AbortMultipartUpload", multipart::abort(context).await),
        ("GET", "object", Some("uploadId")) => run!("ListParts", multipart::list_parts(context)),

        ("GET", "service", None) => run!("ListBuckets", buckets::list(context).await),
        ("PUT", "bucket", None) => run!("CreateBucket", buckets::create(context).await),
        ("HEAD", "bucket", None) => run!("HeadBucket", buckets::head(context)),
        ("DELETE", "bucket", None) => run!("DeleteBucket", buckets::delete(context).await),
        ("GET", "bucket", Some("location")) => run!("GetBucketLocation", buckets::location(context)),
        ("GET", "bucket", None) => run!("ListObjects", list_objects::current(context).await),
        ("GET", "bucket", Some("versions")) => run!("ListObjectVersions", list_objects::versions(context).await),
        ("GET", "bucket", Some("uploads")) => run!("ListMultipartUploads", list_uploads::list(context).await),
        ("POST", "bucket", Some("delete")) => run!("DeleteObjects", delete::objects(context).await),
        ("GET", "bucket", Some("tagging")) => run!("GetBucketTagging", tagging::get_for_bucket(context)),
        ("PUT" | "DELETE", "bucket", Some("tagging")) => {
            run!("PutBucketTagging", tagging::set_for_bucket(context).await)
        }

        ("GET", "bucket" | "object", Some("acl")) => absent::get_acl(context),
        ("PUT", "bucket" | "object", Some("acl")) => absent::put_acl(context).await,
        (_, _, Some(name)) if !SUBRESOURCES.contains(&name) => absent::configuration(context, name),
        ("POST", "bucket", None) => Code::NotImplemented.fail("Uploads by HTML form are not supported"),
        (method, ..) => Code::MethodNotAllowed.fail(format!("{method} is not allowed against this resource")),
    }
}
