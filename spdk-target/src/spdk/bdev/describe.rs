//! Asking SPDK for the [`Facts`] about bdevs.
//!
//! Bdevs are unregistered only on the application thread, so none goes away during any of these functions.
#![expect(unsafe_code)]

use serde_json::Value;
use spdk_sys as sys;

use super::descriptor::Descriptor;
use super::facts::{Base, Facts, Product};
use crate::spdk::thread::AppThread;
use crate::spdk::{json, text};

/// Describes an open bdev.
pub fn by_descriptor(app: AppThread, descriptor: &Descriptor) -> Facts {
    // SAFETY: an open descriptor keeps its bdev.
    unsafe { describe(app, descriptor.bdev()) }
}

/// Describes the bdev that has this name or alias, if there is one.
pub fn by_name(app: AppThread, name: &str) -> Option<Facts> {
    let bdev = find(app, name)?;
    // SAFETY: a bdev that is found is registered.
    Some(unsafe { describe(app, bdev) })
}

/// Describes every bdev.
pub fn all(app: AppThread) -> Vec<Facts> {
    let mut all = Vec::new();
    // SAFETY: this is the application thread, so the list does not change, and what is on it is registered.
    unsafe {
        let mut bdev = sys::spdk_bdev_first();
        while !bdev.is_null() {
            all.push(describe(app, bdev));
            bdev = sys::spdk_bdev_next(bdev);
        }
    }
    all
}

/// Whether a bdev has this name or alias.
pub fn exists(app: AppThread, name: &str) -> bool {
    find(app, name).is_some()
}

/// How many I/Os all bdevs together can have in flight.
pub fn io_pool_size(_: AppThread) -> usize {
    // SAFETY: it only reads an option.
    let size = unsafe { sys::kantele_bdev_io_pool_size() };
    size as usize
}

fn find(_: AppThread, name: &str) -> Option<*mut sys::spdk_bdev> {
    let name = text::to_c(name);
    // SAFETY: this is the application thread.
    let bdev = unsafe { sys::spdk_bdev_get_by_name(name.as_ptr()) };
    if bdev.is_null() { None } else { Some(bdev) }
}

/// # Safety
/// The bdev is registered.
unsafe fn describe(app: AppThread, bdev: *mut sys::spdk_bdev) -> Facts {
    // SAFETY: the writer is new, and the bdev is registered.
    let driver = json::capture(|writer| unsafe {
        sys::spdk_json_write_object_begin(writer);
        sys::spdk_bdev_dump_info_json(bdev, writer);
        sys::spdk_json_write_object_end(writer);
    });
    let driver = driver.unwrap_or_default();
    let below = describe_bases(app, &driver);
    // SAFETY: these calls only read a bdev that is registered.
    unsafe {
        Facts {
            name: text::from_c(sys::spdk_bdev_get_name(bdev)),
            product: product_named(&text::from_c(sys::spdk_bdev_get_product_name(bdev))),
            block_bytes: sys::spdk_bdev_get_block_size(bdev),
            blocks: sys::spdk_bdev_get_num_blocks(bdev),
            alignment: sys::spdk_bdev_get_buf_align(bdev),
            has_metadata: sys::spdk_bdev_get_md_size(bdev) != 0,
            is_zoned: sys::spdk_bdev_is_zoned(bdev),
            write_unit_blocks: sys::spdk_bdev_get_write_unit_size(bdev),
            has_flush: sys::spdk_bdev_io_type_supported(bdev, sys::SPDK_BDEV_IO_TYPE_FLUSH),
            has_unmap: sys::spdk_bdev_io_type_supported(bdev, sys::SPDK_BDEV_IO_TYPE_UNMAP),
            has_cache: sys::spdk_bdev_has_write_cache(bdev),
            nvme_sends_flushes: sys::kantele_nvme_sends_flushes(),
            driver,
            below,
        }
    }
}

fn product_named(name: &str) -> Product {
    const OBJECT: &str = text::of_constant(sys::KANTELE_OBJECT_PRODUCT);
    match name {
        "Malloc disk" => Product::Malloc,
        "Null disk" => Product::Null,
        "AIO disk" => Product::Aio,
        "URING bdev" => Product::Uring,
        "NVMe disk" => Product::Nvme,
        "Ceph Rbd Disk" => Product::Rbd,
        OBJECT => Product::Object,
        _ => Product::Other,
    }
}

/// Describes the bdevs right under one, which its driver's description names.
fn describe_bases(app: AppThread, driver: &Value) -> Vec<Base> {
    let base = |name: Option<&str>, offset_blocks: &Value| {
        Some(Base {
            facts: by_name(app, name?)?,
            offset_blocks: offset_blocks.as_u64().unwrap_or(0),
        })
    };
    let mut bases = Vec::new();
    if let Some(members) = driver["raid"]["base_bdevs_list"].as_array() {
        for member in members {
            let is_in_service = member["is_configured"] != false;
            if is_in_service {
                // SPDK 20.07 lists bare names, and current releases list objects.
                let name = member.as_str().or(member["name"].as_str());
                bases.extend(base(name, &member["data_offset"]));
            }
        }
    } else if let Some(modules) = driver.as_object() {
        for module in modules.values() {
            let name = module["base_bdev"].as_str().or(module["base_bdev_name"].as_str());
            bases.extend(base(name, &module["offset_blocks"]));
        }
    }
    bases
}
