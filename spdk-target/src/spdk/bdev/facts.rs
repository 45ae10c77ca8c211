//! What SPDK says about a bdev and those under it, and what can be relied on because of it. Nothing here calls SPDK.

use std::ops::Range;

use kantele_runtime::Durability;
use serde_json::Value;

use super::foreign_memory::ForeignMemory;
use crate::backing_file::BackingFile;

/// The modules whose bdev is one unchanged range of the bdev under it.
const PLAIN_LAYERS: [&str; 5] = ["split", "gpt", "delay", "error_disk", "passthru"];

/// The kinds of bdev that are told apart by their product's name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Product {
    Malloc,
    Null,
    Aio,
    Uring,
    Nvme,
    Rbd,
    /// One of our own object bdevs.
    Object,
    Other,
}

/// A snapshot of one bdev, with the bdevs under it.
pub struct Facts {
    pub name: String,
    pub(super) product: Product,
    pub block_bytes: u32,
    pub blocks: u64,
    /// Of the memory for I/O.
    pub alignment: usize,
    pub has_metadata: bool,
    pub is_zoned: bool,
    pub write_unit_blocks: u32,
    pub has_flush: bool,
    pub has_unmap: bool,
    pub(super) has_cache: bool,
    /// Whether SPDK's NVMe bdevs send the flushes that they report as done.
    pub(super) nvme_sends_flushes: bool,
    /// What `bdev_get_bdevs` shows as `driver_specific`.
    pub(super) driver: Value,
    pub(super) below: Vec<Base>,
}

/// A bdev right under another.
pub struct Base {
    pub facts: Facts,
    /// Where the bdev above has its data on this one.
    pub offset_blocks: u64,
}

impl Base {
    fn offset_bytes(&self) -> u64 {
        self.offset_blocks * u64::from(self.facts.block_bytes)
    }
}

/// A bdev that holds one whole copy of a mirror's data.
#[derive(Debug, PartialEq, Eq)]
pub struct Leg<'a> {
    pub name: &'a str,
    /// The byte at which the copy begins.
    pub start: u64,
}

/// What kind of bdev this is.
impl Facts {
    pub fn bytes(&self) -> u64 {
        self.blocks * u64::from(self.block_bytes)
    }

    /// This bdev, and all that are under it.
    pub fn layers(&self) -> Box<dyn Iterator<Item = &Self> + '_> {
        let lower_layers = self.bases().flat_map(Self::layers);
        Box::new(std::iter::once(self).chain(lower_layers))
    }

    /// The bdevs right under this one.
    fn bases(&self) -> impl Iterator<Item = &Self> {
        self.below.iter().map(|base| &base.facts)
    }

    /// Whether no bdev is known to be under this one.
    pub fn is_lowest(&self) -> bool {
        self.below.is_empty()
    }

    /// Whether this bdev is one unchanged range of the bdev under it.
    fn is_plain(&self) -> bool {
        PLAIN_LAYERS.iter().any(|module| self.driver.get(module).is_some())
    }

    /// For a split: the bdev that it is a part of.
    fn whole(&self) -> Option<&Self> {
        let is_split = self.driver.get("split").is_some();
        if is_split { self.bases().next() } else { None }
    }

    /// For an aio or uring bdev: the path of its file or block device.
    pub fn file(&self) -> Option<&str> {
        let path_in = |module: &str| self.driver[module]["filename"].as_str();
        path_in("aio").or(path_in("uring"))
    }

    pub fn is_object(&self) -> bool {
        self.product == Product::Object
    }

    pub fn is_nvme(&self) -> bool {
        self.product == Product::Nvme
    }

    /// Whether all of this bdev's data is in this process.
    pub fn is_memory(&self) -> bool {
        let mut lowest = self.layers().filter(|layer| layer.is_lowest());
        lowest.all(|layer| matches!(layer.product, Product::Malloc | Product::Null))
    }

    /// Whether this is an NVMe bdev with a path to another machine.
    pub fn is_over_fabrics(&self) -> bool {
        self.is_nvme() && !self.has_only_paths(&["pcie"])
    }

    /// Whether every path of an NVMe bdev uses one of these transports.
    fn has_only_paths(&self, transports: &[&str]) -> bool {
        // SPDK describes one path, or a list of them.
        let paths = match &self.driver["nvme"] {
            Value::Array(paths) => paths.as_slice(),
            path => std::slice::from_ref(path),
        };
        let is_listed = |path: &Value| match path["trid"]["trtype"].as_str() {
            Some(transport) => transports.iter().any(|listed| listed.eq_ignore_ascii_case(transport)),
            None => false,
        };
        !paths.is_empty() && paths.iter().all(is_listed)
    }
}

/// Raids and mirrors.
impl Facts {
    fn is_mirror(&self) -> bool {
        self.driver["raid"]["raid_level"] == "raid1"
    }

    fn has_raid_superblock(&self) -> bool {
        self.driver["raid"]["superblock"] == true
    }

    /// Whether this is a raid that has that bdev in service, and no null bdev that stands in for a dead one.
    pub fn is_settled_raid_over(&self, name: &str) -> bool {
        let is_raid = self.driver.get("raid").is_some();
        let has_member = self.bases().any(|member| member.name == name);
        let has_stand_in = self.bases().any(|member| member.product == Product::Null);
        is_raid && has_member && !has_stand_in
    }

    /// The name of the first raid1, at any depth, for which `is_wanted` holds.
    fn find_mirror(&self, is_wanted: impl Fn(&Self) -> bool) -> Option<&str> {
        let mirror = self.layers().find(|layer| layer.is_mirror() && is_wanted(layer))?;
        Some(&mirror.name)
    }

    /// The name of a raid1 that has no superblock, at any depth.
    pub fn forgetful_mirror(&self) -> Option<&str> {
        self.find_mirror(|mirror| !mirror.has_raid_superblock())
    }

    /// The name of a raid1 that has lost a leg or is rebuilding one, at any depth.
    pub fn degraded_mirror(&self) -> Option<&str> {
        self.find_mirror(|mirror| mirror.driver["raid"]["num_base_bdevs"] != mirror.legs().len())
    }

    /// The name of a raid1 that takes no flushes although all its legs do. SPDK decides that once, as it assembles.
    pub fn mirror_without_flush(&self) -> Option<&str> {
        self.find_mirror(|mirror| {
            let legs_have_flush = mirror.bases().all(|leg| leg.has_flush);
            mirror.has_raid_superblock() && legs_have_flush && !mirror.has_flush
        })
    }

    /// The legs of a mirror, or of a plain range of a mirror. A leg that is being rebuilt does not count.
    pub fn legs(&self) -> Vec<Leg<'_>> {
        if self.is_mirror() {
            let being_rebuilt = &self.driver["raid"]["process"]["target"];
            let complete = self.below.iter().filter(|base| *being_rebuilt != base.facts.name);
            let legs = complete.map(|base| Leg {
                name: &base.facts.name,
                start: base.offset_bytes(),
            });
            return legs.collect();
        }
        match self.below.first() {
            Some(base) if self.is_plain() => {
                let mut legs = base.facts.legs();
                for leg in &mut legs {
                    leg.start += base.offset_bytes();
                }
                legs
            }
            _ => Vec::new(),
        }
    }
}

/// What I/O can rely on.
impl Facts {
    /// The blocks that a flush names.
    ///
    /// SPDK's raid cuts a flush in two at the front of a rebuild, and crashes if the rebuild ends in between. One block
    /// cannot be cut, and does as well wherever the bdevs at the bottom flush everything anyway.
    pub fn flush_blocks(&self) -> Range<u64> {
        let has_mirror = self.layers().any(Self::is_mirror);
        if has_mirror && self.layers().all(Self::ignores_flush_range) {
            self.blocks.saturating_sub(1)..self.blocks
        } else {
            0..self.blocks
        }
    }

    /// Whether this layer does the same with a flush whichever blocks the flush names.
    fn ignores_flush_range(&self) -> bool {
        if self.is_lowest() {
            self.is_nvme() || self.file().is_some() || self.is_memory() || self.product == Product::Rbd
        } else {
            self.is_mirror() || self.is_plain()
        }
    }

    /// Which memory of a client this bdev may be given.
    pub fn foreign_memory(&self) -> ForeignMemory {
        if let Some(whole) = self.whole() {
            return whole.foreign_memory();
        }
        match self.product {
            Product::Malloc | Product::Null | Product::Aio | Product::Uring => ForeignMemory::Any,
            Product::Rbd => ForeignMemory::Sealed,
            Product::Nvme if self.has_only_paths(&["tcp"]) => ForeignMemory::Sealed,
            Product::Nvme if self.has_only_paths(&["pcie", "rdma"]) => ForeignMemory::Registered,
            Product::Object => {
                let declared = self.driver["object"][ForeignMemory::FIELD].clone();
                serde_json::from_value(declared).unwrap_or(ForeignMemory::None)
            }
            Product::Nvme | Product::Other => ForeignMemory::None,
        }
    }

    /// What a completed flush means. `file` is given if we flush the bdev's file ourselves.
    pub fn durability(&self, file: Option<&BackingFile>) -> Durability {
        // Under a split, a file is flushed only by its bdev, if at all.
        if let Some(whole) = self.whole()
            && whole.file().is_none()
        {
            return whole.durability(None);
        }
        if let Some(file) = file {
            return if file.is_in_memory {
                Durability::Unproven("its file is on a file system in memory")
            } else {
                Durability::Flushed
            };
        }
        match self.product {
            Product::Malloc | Product::Null => Durability::Volatile,
            Product::Aio | Product::Rbd => Durability::Flushed,
            Product::Nvme => self.nvme_durability(),
            _ if self.has_flush => {
                Durability::Unproven("it is flushed, but what the bdevs under it make of that is unknown")
            }
            _ => Durability::Unproven("it has no flush"),
        }
    }

    fn nvme_durability(&self) -> Durability {
        if self.has_cache && !self.nvme_sends_flushes {
            Durability::Unproven(
                "the drive has a write cache, and SPDK sends it no flushes; \
                 use SPDK 25.09 or newer with enable_flush in bdev_nvme_set_options",
            )
        } else if self.is_over_fabrics() {
            Durability::Unproven("an NVMe-oF target may acknowledge a flush without doing it")
        } else {
            Durability::Flushed
        }
    }
}

/// SPDK 20.07 has no raid1, so these describe one by hand, with the fields that current releases give.
#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn bdev(name: &str, product: Product, driver: Value, below: Vec<Base>) -> Facts {
        Facts {
            name: name.into(),
            product,
            block_bytes: 512,
            blocks: 1000,
            alignment: 1,
            has_metadata: false,
            is_zoned: false,
            write_unit_blocks: 1,
            has_flush: true,
            has_unmap: true,
            has_cache: false,
            nvme_sends_flushes: true,
            driver,
            below,
        }
    }

    /// A raid1 over `a` and `b`, whose data begins at their block 8.
    fn mirror(legs: Product, mut raid: Value) -> Facts {
        raid["raid_level"] = "raid1".into();
        raid["num_base_bdevs"] = 2.into();
        let leg = |name| Base {
            facts: bdev(name, legs, Value::Null, Vec::new()),
            offset_blocks: 8,
        };
        bdev(
            "mirror",
            Product::Other,
            json!({"raid": raid}),
            vec![leg("a"), leg("b")],
        )
    }

    #[test]
    fn a_part_of_a_mirror_finds_its_data_on_the_legs_that_are_complete() {
        let rebuilding = Base {
            facts: mirror(Product::Nvme, json!({"superblock": true, "process": {"target": "a"}})),
            offset_blocks: 100,
        };
        let part = bdev("part", Product::Other, json!({"split": {}}), vec![rebuilding]);
        let start = 108 * 512;
        assert_eq!(part.legs(), [Leg { name: "b", start }]);
        assert_eq!(part.degraded_mirror(), Some("mirror"));
        assert_eq!(part.forgetful_mirror(), None);
    }

    #[test]
    fn mirrors_that_could_lose_data_are_named() {
        assert_eq!(mirror(Product::Nvme, json!({})).forgetful_mirror(), Some("mirror"));

        let mut sound = mirror(Product::Nvme, json!({"superblock": true}));
        assert_eq!(sound.degraded_mirror(), None);
        assert_eq!(sound.mirror_without_flush(), None);
        sound.has_flush = false;
        assert_eq!(sound.mirror_without_flush(), Some("mirror"));
    }

    #[test]
    fn a_flush_names_one_block_only_on_a_mirror_of_bdevs_that_flush_everything() {
        assert_eq!(mirror(Product::Nvme, json!({})).flush_blocks(), 999..1000);
        assert_eq!(mirror(Product::Other, json!({})).flush_blocks(), 0..1000);
        assert_eq!(
            bdev("a", Product::Nvme, Value::Null, Vec::new()).flush_blocks(),
            0..1000
        );
    }
}
