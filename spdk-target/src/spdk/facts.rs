//! What SPDK says about a bdev and those under it, and what can be relied on because of it.

use std::ffi::CStr;
use std::ops::Range;
use std::ptr::NonNull;

use kantele_runtime::Durability;
use serde_json::Value;
use spdk_sys as sys;

use super::descriptor::Descriptor;
use super::foreign_memory::ForeignMemory;
use super::{AppThread, c_text, json};
use crate::backing_file::BackingFile;

/// The modules whose bdev is one unchanged range of the bdev under it.
const PLAIN_LAYERS: [&str; 5] = ["split", "gpt", "delay", "error_disk", "passthru"];

pub struct Facts {
    pub name: String,
    product: String,
    pub block_bytes: u32,
    pub blocks: u64,
    pub alignment: usize,
    pub has_metadata: bool,
    pub is_zoned: bool,
    pub write_unit_blocks: u32,
    pub has_flush: bool,
    pub has_unmap: bool,
    has_cache: bool,
    nvme_sends_flushes: bool,
    /// What `bdev_get_bdevs` shows as `driver_specific`.
    driver: Value,
    below: Vec<Base>,
}

struct Base {
    facts: Facts,
    /// Where the bdev above has its data.
    offset_blocks: u64,
}

/// The names of the bdevs right under one, each with the offset of the data on it.
fn bases(driver: &Value) -> Vec<(&str, u64)> {
    if let Some(members) = driver["raid"]["base_bdevs_list"].as_array() {
        let in_service = members.iter().filter(|member| member["is_configured"] != false);
        let named = in_service.map(|member| (member.as_str().or(member["name"].as_str()), &member["data_offset"]));
        return named
            .filter_map(|(name, offset)| Some((name?, offset.as_u64().unwrap_or(0))))
            .collect();
    }
    let modules = driver.as_object().into_iter().flat_map(|modules| modules.values());
    let named = modules.map(|module| {
        (
            module["base_bdev"].as_str().or(module["base_bdev_name"].as_str()),
            module,
        )
    });
    named
        .filter_map(|(name, module)| Some((name?, module["offset_blocks"].as_u64().unwrap_or(0))))
        .collect()
}

impl Facts {
    pub fn of(_: AppThread, descriptor: &Descriptor) -> Self {
        // SAFETY: an open descriptor keeps its bdev, and this is the application thread.
        unsafe { Self::of_raw(descriptor.bdev()) }
    }

    pub fn named(_: AppThread, name: &str) -> Option<Self> {
        // SAFETY: this is the application thread.
        unsafe { Self::find(name) }
    }

    pub fn all(_: AppThread) -> Vec<Self> {
        // SAFETY: this is the application thread, so the list does not change, and what is on it is registered.
        unsafe {
            let next = |bdev: &NonNull<_>| NonNull::new(sys::spdk_bdev_next(bdev.as_ptr()));
            let bdevs = std::iter::successors(NonNull::new(sys::spdk_bdev_first()), next);
            bdevs.map(|bdev| Self::of_raw(bdev.as_ptr())).collect()
        }
    }

    /// # Safety
    /// This is the thread on which bdevs are unregistered.
    unsafe fn find(name: &str) -> Option<Self> {
        // SAFETY: a bdev that is found is registered.
        unsafe {
            NonNull::new(sys::spdk_bdev_get_by_name(c_text(name).as_ptr())).map(|bdev| Self::of_raw(bdev.as_ptr()))
        }
    }

    /// # Safety
    /// The bdev is registered, and this is the thread on which bdevs are unregistered.
    unsafe fn of_raw(bdev: *mut sys::spdk_bdev) -> Self {
        // SAFETY: these calls only read bdevs that are registered.
        unsafe {
            let driver = json::capture(|writer| {
                sys::spdk_json_write_object_begin(writer);
                sys::spdk_bdev_dump_info_json(bdev, writer);
                sys::spdk_json_write_object_end(writer);
            });
            let driver = driver.unwrap_or_default();
            let below = bases(&driver).into_iter().filter_map(|(name, offset_blocks)| {
                Some(Base {
                    facts: Self::find(name)?,
                    offset_blocks,
                })
            });
            Self {
                name: CStr::from_ptr(sys::spdk_bdev_get_name(bdev)).to_string_lossy().into(),
                product: CStr::from_ptr(sys::spdk_bdev_get_product_name(bdev))
                    .to_string_lossy()
                    .into(),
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
                below: below.collect(),
                driver,
            }
        }
    }

    /// This bdev, and all that are under it.
    pub fn layers(&self) -> Box<dyn Iterator<Item = &Self> + '_> {
        Box::new(std::iter::once(self).chain(self.below.iter().flat_map(|base| base.facts.layers())))
    }

    pub fn is_lowest(&self) -> bool {
        self.below.is_empty()
    }

    /// The bdev that a split is a part of.
    fn whole(&self) -> Option<&Self> {
        self.driver.get("split").and(self.below.first()).map(|base| &base.facts)
    }

    pub fn file(&self) -> Option<&str> {
        ["aio", "uring"]
            .iter()
            .find_map(|module| self.driver[module]["filename"].as_str())
    }

    pub fn is_object(&self) -> bool {
        self.product == super::text(sys::KANTELE_OBJECT_PRODUCT)
    }

    pub fn is_nvme(&self) -> bool {
        self.product == "NVMe disk"
    }

    fn is_rbd(&self) -> bool {
        self.product == "Ceph Rbd Disk"
    }

    /// Whether all its data is in this process.
    pub fn is_memory(&self) -> bool {
        let mut lowest = self.layers().filter(|layer| layer.is_lowest());
        lowest.all(|layer| matches!(layer.product.as_str(), "Malloc disk" | "Null disk"))
    }

    /// Whether an NVMe bdev has only paths of these transports. SPDK describes one path, or a list of them.
    fn has_only_paths(&self, transports: &[&str]) -> bool {
        let nvme = &self.driver["nvme"];
        let paths = nvme.as_array().map_or(std::slice::from_ref(nvme), Vec::as_slice);
        let is_listed = |own: &str| transports.iter().any(|transport| transport.eq_ignore_ascii_case(own));
        !paths.is_empty()
            && paths
                .iter()
                .all(|path| path["trid"]["trtype"].as_str().is_some_and(is_listed))
    }

    pub fn is_over_fabrics(&self) -> bool {
        self.is_nvme() && !self.has_only_paths(&["pcie"])
    }

    /// Whether this is a raid that has that bdev in service, and no null bdev that stands in for a dead one.
    pub fn is_settled_raid_over(&self, name: &str) -> bool {
        let mut members = self.below.iter().map(|base| &base.facts);
        self.driver.get("raid").is_some()
            && members.clone().any(|member| member.name == name)
            && members.all(|member| member.product != "Null disk")
    }

    fn is_mirror(&self) -> bool {
        self.driver["raid"]["raid_level"] == "raid1"
    }

    fn has_raid_superblock(&self) -> bool {
        self.driver["raid"]["superblock"] == true
    }

    /// The name of a raid1 that has no superblock, at any depth.
    pub fn forgetful_mirror(&self) -> Option<&str> {
        let mut mirrors = self.layers().filter(|layer| layer.is_mirror());
        mirrors
            .find(|mirror| !mirror.has_raid_superblock())
            .map(|mirror| mirror.name.as_str())
    }

    /// The name of a raid1 that has lost a leg or is rebuilding one, at any depth.
    pub fn degraded_mirror(&self) -> Option<&str> {
        let mut mirrors = self.layers().filter(|layer| layer.is_mirror());
        let is_short = |mirror: &&Self| mirror.driver["raid"]["num_base_bdevs"] != mirror.legs().len();
        mirrors.find(is_short).map(|mirror| mirror.name.as_str())
    }

    /// The name of a raid1 that takes no flushes although all its legs do. SPDK decides that once, as it assembles.
    pub fn mirror_without_flush(&self) -> Option<&str> {
        let mut mirrors = self.layers().filter(|layer| layer.is_mirror() && !layer.has_flush);
        let legs_have_flush = |mirror: &Self| mirror.below.iter().all(|leg| leg.facts.has_flush);
        let lost = mirrors.find(|mirror| mirror.has_raid_superblock() && legs_have_flush(mirror));
        lost.map(|mirror| mirror.name.as_str())
    }

    fn is_plain(&self) -> bool {
        PLAIN_LAYERS.iter().any(|module| self.driver.get(module).is_some())
    }

    /// The blocks that a flush names.
    ///
    /// SPDK's raid cuts a flush in two at the front of a rebuild, and crashes if the rebuild ends in between. One block
    /// cannot be cut, and does as well wherever the bdevs at the bottom flush everything anyway.
    pub fn flush_range(&self) -> Range<u64> {
        let ignores_range = |layer: &Self| match layer.is_lowest() {
            true => layer.is_nvme() || layer.file().is_some() || layer.is_memory() || layer.is_rbd(),
            false => layer.is_mirror() || layer.is_plain(),
        };
        let is_one_enough = self.layers().any(Self::is_mirror) && self.layers().all(ignores_range);
        if is_one_enough {
            self.blocks.saturating_sub(1)..self.blocks
        } else {
            0..self.blocks
        }
    }

    /// For a mirror or a plain range of one: each leg's name, and the byte at which it has this bdev's first.
    /// A leg that is being rebuilt does not count.
    pub fn legs(&self) -> Vec<(&str, u64)> {
        let start = |base: &Base| base.offset_blocks * u64::from(base.facts.block_bytes);
        if self.is_mirror() {
            let rebuilt = &self.driver["raid"]["process"]["target"];
            let whole_legs = self.below.iter().filter(|leg| *rebuilt != leg.facts.name);
            return whole_legs.map(|leg| (leg.facts.name.as_str(), start(leg))).collect();
        }
        let Some(base) = self.below.first().filter(|_| self.is_plain()) else {
            return Vec::new();
        };
        base.facts
            .legs()
            .into_iter()
            .map(|(name, offset)| (name, offset + start(base)))
            .collect()
    }

    pub fn foreign_memory(&self) -> ForeignMemory {
        match self.product.as_str() {
            "Malloc disk" | "Null disk" | "AIO disk" | "URING bdev" => ForeignMemory::Any,
            "Ceph Rbd Disk" => ForeignMemory::Sealed,
            "NVMe disk" if self.has_only_paths(&["tcp"]) => ForeignMemory::Sealed,
            "NVMe disk" if self.has_only_paths(&["pcie", "rdma"]) => ForeignMemory::Registered,
            _ => {
                let declared = serde_json::from_value(self.driver["object"][ForeignMemory::FIELD].clone()).ok();
                self.whole()
                    .map(Self::foreign_memory)
                    .or(declared)
                    .unwrap_or(ForeignMemory::None)
            }
        }
    }

    pub fn durability(&self, file: Option<&BackingFile>) -> Durability {
        // Under a split, a file is flushed only by its bdev, if at all.
        if let Some(whole) = self.whole().filter(|whole| whole.file().is_none()) {
            return whole.durability(None);
        }
        match (self.product.as_str(), file) {
            ("Malloc disk" | "Null disk", _) => Durability::Volatile,
            (_, Some(file)) if file.is_in_memory => Durability::Unproven("its file is on a file system in memory"),
            (_, Some(_)) | ("AIO disk" | "Ceph Rbd Disk", _) => Durability::Flushed,
            ("NVMe disk", _) if self.has_cache && !self.nvme_sends_flushes => Durability::Unproven(
                "the drive has a write cache, and SPDK sends it no flushes; use SPDK 25.09 or newer with enable_flush in bdev_nvme_set_options",
            ),
            ("NVMe disk", _) if self.is_over_fabrics() => {
                Durability::Unproven("an NVMe-oF target may acknowledge a flush without doing it")
            }
            ("NVMe disk", _) => Durability::Flushed,
            _ if self.has_flush => {
                Durability::Unproven("it is flushed, but what the bdevs under it make of that is unknown")
            }
            _ => Durability::Unproven("it has no flush"),
        }
    }
}
