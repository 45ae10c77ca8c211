//! Telling a client where a bucket's keys are, so that it can go straight to their owners.

use kantele_placement::names::{BUCKET_PARAMETER, PLACEMENT_KEY};
use kantele_token::discovery;

use crate::cluster::View;
use crate::cluster::records::Phase;
use crate::context::Errand;
use crate::http::Response;
use crate::operations::access::authorise_in_catalog;
use crate::protocol::auth::Access;
use crate::protocol::error::Result;
use crate::protocol::request::Request;
use crate::protocol::xml::Xml;
use crate::transport::body::xml_response;

pub fn is_placement(request: &Request) -> bool {
    request.bucket == discovery::BUCKET && request.key == PLACEMENT_KEY && request.method == http::Method::GET
}

pub fn describe_placement(errand: &Errand<'_>, view: &View) -> Result<Response> {
    let catalog = &view.catalog;
    let mut document = Xml::new("Placement");
    if let Some(name) = errand.request.parameter(BUCKET_PARAMETER) {
        let bucket = authorise_in_catalog(errand, view, name, Access::Read).map_err(|error| error.about(name, ""))?;
        document.field("Cache", bucket.is_cache);
        for shard in view.shards_of(bucket)? {
            let owner = catalog.owners.get(&shard.text);
            let owner = owner.filter(|owner| owner.phase != Phase::Opening);
            document
                .open("Shard")
                .field("Name", &shard.text)
                .optional("Owner", owner.map(|owner| &owner.address))
                .close("Shard");
        }
    } else {
        view.require_current()?;
    }
    for address in catalog.targets.keys() {
        document.field("Target", address);
    }
    Ok(xml_response(&mut document))
}
