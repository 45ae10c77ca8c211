//! Printing a store's superblocks, log and index. It reads them as a salvage does, and writes nothing to the devices.

use std::fmt;
use std::io::{self, Write};

use bytes::Buf;
use kantele_runtime::Device;

use crate::disks::members::{self, Member};
use crate::error::OpenError;
use crate::format::key::{self, ID_BYTES, KIND_BYTES, SCOPE_BYTES, UPLOAD_SUFFIX_BYTES};
use crate::format::{BlobFields, Extent, Head, Link, Malformed, Record, SettingsFields};
use crate::index::{Index, Rebuild};
use crate::metadata::{Metadata, RecordSink, Recovery};
use crate::mount::{Mode, Options, Survey};
use crate::slice::Slice;

#[derive(Debug, thiserror::Error)]
pub enum InspectError {
    #[error("{0:?} is blank: it holds no store")]
    Blank(String),
    #[error(transparent)]
    Store(OpenError),
    #[error("cannot print: {0}")]
    Output(#[from] io::Error),
}

impl From<OpenError> for InspectError {
    fn from(error: OpenError) -> Self {
        match error {
            OpenError::Blank(device) => Self::Blank(device),
            error => Self::Store(error),
        }
    }
}

/// Prints the store on these devices, and returns the damage that was passed over.
///
/// The superblocks come first, so they are printed even if the devices are not one whole store.
pub async fn inspect<D: Device>(devices: &[D], output: &mut impl Write) -> Result<Vec<String>, InspectError> {
    for device in devices {
        if let Some(member) = Member::read(device).await? {
            print_superblock(&member, output)?;
        }
    }
    let members = Survey::of(devices, &Options::new(Mode::Salvage, [0; 16]))
        .await?
        .members;
    let disks = members::unleased_disks(members.iter().map(|member| member.source.clone()).collect())?;

    writeln!(output, "log")?;
    let mut recovery = Recovery::salvaging(LogPrinter {
        rebuild: Rebuild::new(Default::default()),
        output: &mut *output,
        is_in_log: false,
        outcome: Ok(()),
    });
    Metadata::read(&disks, &members[0].superblock, &mut recovery).await?;
    let losses = recovery.policy.losses().cloned().unwrap_or_default();
    recovery.sink.outcome?;
    print_index(&recovery.sink.rebuild.into_index(), output)?;
    Ok(losses)
}

fn print_superblock<D: Device>(member: &Member<D>, output: &mut impl Write) -> io::Result<()> {
    let superblock = &member.superblock;
    let mut field = |name: &str, value: &dyn fmt::Display| writeln!(output, "{name} {value}");
    field("superblock of", &format_args!("{:?}", members::name(&member.device)))?;
    field(
        "  copies",
        &if member.copies_agree {
            "agree"
        } else {
            "differ; this is the newer or the valid one"
        },
    )?;
    field("  format", &superblock.features.version())?;
    field("  features", &format_args!("{:?}", superblock.features.names()))?;
    field("  store", &hex::encode(superblock.store_id))?;
    field("  device", &superblock.device_index)?;
    field("  tags", &format_args!("{:?}", superblock.tags))?;
    field("  blocks", &superblock.device_blocks)?;
    field("  generation", &superblock.generation)?;
    if superblock.device_index > 0 {
        return Ok(());
    }
    let start = superblock.log_start;
    let place = |link: Link| {
        link.copies
            .map(|copy| format!("{}:{}", copy.device(), copy.block()))
            .join(" and ")
    };
    let spills = superblock
        .spills
        .map(|chain| format!("{}, {} directory blocks", place(chain.newest), chain.directory_blocks));
    field("  epoch", &superblock.epoch)?;
    field("  ring blocks", &superblock.log_blocks)?;
    field(
        "  ring starts",
        &format_args!("with batch {} at block {}", start.sequence, start.block),
    )?;
    field("  sequence reached", &superblock.log_reached)?;
    field("  checkpoint", &superblock.checkpoint.map_or("none".into(), place))?;
    field("  spills", &spills.unwrap_or("none".into()))?;
    field("  trimmed", &superblock.is_trimmed)
}

fn print_index(index: &Index, output: &mut impl Write) -> io::Result<()> {
    writeln!(output, "index of {} entries", index.entries())?;
    for entry in index.all() {
        let content = entry.content();
        write!(output, "  {}", HeadText(entry.head()))?;
        if content.is_shared() {
            write!(output, " shared")?;
        }
        if content.is_joined() {
            writeln!(output, " bytes={} pieces={}", content.bytes(), content.part_count())?;
            for piece in content.pieces() {
                writeln!(output, "    piece{}", BlobText(piece))?;
            }
        } else {
            writeln!(output, "{}", BlobText(content))?;
        }
    }
    Ok(())
}

/// Rebuilds the index, and prints each record of the log on its way there.
struct LogPrinter<W> {
    rebuild: Rebuild,
    output: W,
    /// False during the checkpoint, whose records show in the index.
    is_in_log: bool,
    /// The first failure to print.
    outcome: io::Result<()>,
}

impl<W: Write> LogPrinter<W> {
    fn print(&mut self, line: fmt::Arguments<'_>) {
        if self.is_in_log && self.outcome.is_ok() {
            self.outcome = writeln!(self.output, "{line}");
        }
    }
}

impl<W: Write> RecordSink for LogPrinter<W> {
    async fn take(&mut self, record: Record<'_>, slice: &mut Slice) -> Result<(), Malformed> {
        self.print(format_args!("    {}", RecordText(&record)));
        self.rebuild.take(record, slice).await
    }

    fn note_gap(&mut self) {
        self.print(format_args!("    (records are missing here)"));
        self.rebuild.note_gap();
    }

    fn note_part(&mut self, name: fmt::Arguments<'_>) {
        self.is_in_log = true;
        self.print(format_args!("  {name}"));
    }
}

struct RecordText<'a>(&'a Record<'a>);

impl fmt::Display for RecordText<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Record::Put(head, blob) | Record::PutShared(head, blob) => {
                write!(formatter, "put {}{}", HeadText(*head), BlobText(blob))
            }
            Record::Remove(key) => write!(formatter, "remove {}", KeyText(key)),
            Record::RemovePrefix(prefix) => write!(formatter, "remove-prefix {}", hex::encode(prefix)),
            Record::Join(head, _, sources) => {
                write!(formatter, "join {} parts={}", HeadText(*head), sources.iter().len())
            }
            Record::Relabel(head, _) => write!(formatter, "relabel {}", HeadText(*head)),
            Record::Piece(blob) => write!(formatter, "piece{}", BlobText(blob)),
            Record::Gather(head, count) | Record::GatherShared(head, count) => {
                write!(formatter, "gather {} pieces={count}", HeadText(*head))
            }
            Record::Move(head, _, source) => write!(formatter, "move {} to {}", KeyText(source), HeadText(*head)),
            Record::Share(head, _, source) => write!(formatter, "share {} with {}", KeyText(source), HeadText(*head)),
        }
    }
}

/// A key, whether it is well-formed or not. Names are quoted, so that they cannot drive a terminal.
struct KeyText<'a>(&'a [u8]);

impl fmt::Display for KeyText<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = String::from_utf8_lossy;
        if let Some((&key::BUCKET, name)) = self.0.split_first() {
            return write!(formatter, "bucket {:?}", text(name));
        }
        let Some((scope, mut rest)) = self.0.split_at_checked(SCOPE_BYTES) else {
            return write!(formatter, "key {}", hex::encode(self.0));
        };
        let bucket_id = (&scope[KIND_BYTES..]).get_u64();
        match scope[0] {
            key::OBJECT => write!(formatter, "object {:?}", text(rest))?,
            key::SETTINGS => write!(formatter, "settings")?,
            key::PART if rest.len() == ID_BYTES + size_of::<u16>() => {
                let upload_id = rest.get_u64();
                write!(formatter, "part {} upload={upload_id:x}", rest.get_u16())?;
            }
            key::UPLOAD if rest.len() >= UPLOAD_SUFFIX_BYTES => {
                let (name, suffix) = rest.split_at(rest.len() - UPLOAD_SUFFIX_BYTES);
                write!(formatter, "upload {:?} id={:x}", text(name), (&suffix[1..]).get_u64())?;
            }
            _ => write!(formatter, "key {}", hex::encode(self.0))?,
        }
        write!(formatter, " bucket={bucket_id:x}")
    }
}

struct HeadText<'a>(Head<'a>);

impl fmt::Display for HeadText<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let head = self.0;
        let mut attributes = head.attributes();
        write!(formatter, "{}", KeyText(head.key()))?;
        if head.kind() == key::SETTINGS
            && let Some(settings) = SettingsFields::decode(attributes)
        {
            let quota_bytes = settings.quota_bytes.map_or(0, u64::from);
            let rules = hex::encode(settings.rules);
            return write!(
                formatter,
                " quota_bytes={quota_bytes} cache={} doubts_clock={} rules={rules}",
                settings.is_cache, settings.doubts_clock
            );
        }
        if head.kind() == key::BUCKET {
            write!(formatter, " id={:x}", attributes.get_u64_le())?;
        }
        write!(
            formatter,
            " time_ms={} metadata={}",
            head.modified_ms(),
            hex::encode(attributes)
        )
    }
}

/// The size and the extents of a blob, behind a space. An extent is written as device:block+count.
struct BlobText<'a, B>(&'a B);

impl<B: BlobFields> fmt::Display for BlobText<'_, B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let blob = self.0;
        write!(formatter, " bytes={}", blob.bytes())?;
        let mut separator = if blob.map().is_some() { " map=" } else { " extents=" };
        for Extent { start, blocks } in blob.extents() {
            write!(formatter, "{separator}{}:{}+{blocks}", start.device(), start.block())?;
            separator = ",";
        }
        Ok(())
    }
}
