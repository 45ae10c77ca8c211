//! What SPDK says about a bdev, and what can be relied on because of it.

use std::ffi::CStr;

use kantele_runtime::Durability;
use serde_json::Value;
use spdk_sys as sys;

use super::bdev::Descriptor;
use super::foreign_memory::ForeignMemory;
use super::json;
use crate::backing_file::BackingFile;

pub struct Facts {
    pub name: String,
    product: String,
    pub block_bytes: u32,
    pub blocks: u64,
    pub alignment: usize,
    pub is_interleaved: bool,
    pub has_flush: bool,
    pub has_unmap: bool,
    has_cache: bool,
    /// Of each path, for an NVMe bdev.
    transports: Vec<String>,
    nvme_sends_flushes: bool,
    /// As an object bdev declares it.
    declared_memory: Option<ForeignMemory>,
    /// The bdev that a split is a part of.
    whole: Option<Box<Facts>>,
    pub file: Option<String>,
}

/// SPDK describes one path, or a list of them.
fn transports(nvme: &Value) -> Vec<String> {
    let paths = nvme.as_array().map_or(std::slice::from_ref(nvme), Vec::as_slice);
    paths.iter().filter_map(|path| path["trid"]["trtype"].as_str()).map(str::to_ascii_lowercase).collect()
}

impl Facts {
    pub fn of(descriptor: &Descriptor) -> Self {
        // SAFETY: an open descriptor keeps its bdev.
        unsafe { Self::of_raw(sys::spdk_bdev_desc_get_bdev(descriptor.raw.as_ptr())) }
    }

    /// # Safety
    /// The bdev stays registered during the call.
    unsafe fn of_raw(bdev: *mut sys::spdk_bdev) -> Self {
        // SAFETY: these calls only read it, and a split keeps the bdev under it open.
        unsafe {
            let driver = json::capture(|writer| {
                sys::spdk_json_write_object_begin(writer);
                sys::spdk_bdev_dump_info_json(bdev, writer);
                sys::spdk_json_write_object_end(writer);
            });
            let whole = driver.as_ref().and_then(|driver| driver["split"]["base_bdev"].as_str());
            let whole = whole
                .map(|name| sys::spdk_bdev_get_by_name(super::c_text(name).as_ptr()))
                .filter(|whole| !whole.is_null());
            Self {
                whole: whole.map(|whole| Box::new(Self::of_raw(whole))),
                name: CStr::from_ptr(sys::spdk_bdev_get_name(bdev)).to_string_lossy().into(),
                product: CStr::from_ptr(sys::spdk_bdev_get_product_name(bdev)).to_string_lossy().into(),
                block_bytes: sys::spdk_bdev_get_block_size(bdev),
                blocks: sys::spdk_bdev_get_num_blocks(bdev),
                alignment: sys::spdk_bdev_get_buf_align(bdev),
                is_interleaved: sys::spdk_bdev_is_md_interleaved(bdev),
                has_flush: sys::spdk_bdev_io_type_supported(bdev, sys::SPDK_BDEV_IO_TYPE_FLUSH),
                has_unmap: sys::spdk_bdev_io_type_supported(bdev, sys::SPDK_BDEV_IO_TYPE_UNMAP),
                transports: driver.as_ref().map(|driver| transports(&driver["nvme"])).unwrap_or_default(),
                has_cache: sys::spdk_bdev_has_write_cache(bdev),
                nvme_sends_flushes: sys::kantele_nvme_sends_flushes(),
                declared_memory: driver
                    .as_ref()
                    .and_then(|driver| serde_json::from_value(driver["object"][ForeignMemory::FIELD].clone()).ok()),
                file: driver.and_then(|driver| {
                    ["aio", "uring"].iter().find_map(|module| driver[module]["filename"].as_str().map(String::from))
                }),
            }
        }
    }

    pub fn is_object(&self) -> bool {
        self.product == super::text(sys::KANTELE_OBJECT_PRODUCT)
    }

    pub fn foreign_memory(&self) -> ForeignMemory {
        let all_paths = |kinds: &[&str]| {
            !self.transports.is_empty() && self.transports.iter().all(|own| kinds.contains(&own.as_str()))
        };
        match self.product.as_str() {
            "Malloc disk" | "Null disk" | "AIO disk" | "URING bdev" => ForeignMemory::Any,
            "Ceph Rbd Disk" => ForeignMemory::Sealed,
            "NVMe disk" if all_paths(&["tcp"]) => ForeignMemory::Sealed,
            "NVMe disk" if all_paths(&["pcie", "rdma"]) => ForeignMemory::Registered,
            _ => {
                self.whole.as_deref().map(Self::foreign_memory).or(self.declared_memory).unwrap_or(ForeignMemory::None)
            }
        }
    }

    pub fn durability(&self, file: Option<&BackingFile>) -> Durability {
        // Under a split, a file is flushed only by its bdev, if at all.
        if let Some(whole) = self.whole.as_ref().filter(|whole| whole.file.is_none()) {
            return whole.durability(None);
        }
        match (self.product.as_str(), file) {
            ("Malloc disk" | "Null disk", _) => Durability::Volatile,
            (_, Some(file)) if file.is_in_memory => Durability::Unproven("its file is on a file system in memory"),
            (_, Some(_)) | ("AIO disk" | "Ceph Rbd Disk", _) => Durability::Flushed,
            ("NVMe disk", _) if self.nvme_sends_flushes || !self.has_cache => Durability::Flushed,
            ("NVMe disk", _) => Durability::Unproven(
                "the drive has a write cache, and SPDK sends it no flushes; use SPDK 25.09 or newer with enable_flush in bdev_nvme_set_options",
            ),
            _ if self.has_flush => {
                Durability::Unproven("it is flushed, but what the bdevs under it make of that is unknown")
            }
            _ => Durability::Unproven("it has no flush"),
        }
    }
}
