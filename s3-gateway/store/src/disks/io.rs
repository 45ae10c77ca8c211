//! One thread's I/O to the store's devices, by extent.
//!
//! Invariants:
//! - Channel `n` belongs to device `n`. A device that was added gets its channel at its first I/O.
//! - Once closed, these disks start no I/O.
//! - Flushes take turns, and all fail once one has. A device may report lost writes to one flush only.
//! - A read waits for a buffer and for its device, and never for a write or a flush.

use std::cell::{Cell, Ref, RefCell};
use std::rc::Rc;
use std::sync::{Arc, RwLock};

use futures_util::future::join_all;
use futures_util::lock::{Mutex, OwnedMutexGuard};
use kantele_runtime::{Buffer, BufferPool, Command, Device, DeviceIo, Durability, ForeignSpan, IoError, Piece};
use smallvec::SmallVec;

use super::barrier::Barrier;
use super::in_flight::{Held, Traffic};
use crate::error::Error;
use crate::format::{Address, BLOCK_BYTES, Extent, narrow};
use crate::health::lease::Lease;

/// A store's devices, in the order of their indexes. The list only grows, until the store is closed.
pub type Devices<D> = Arc<RwLock<Vec<D>>>;

/// What could not be done to a bdev, as an error's message puts it.
type Action = &'static str;
const OPEN: Action = "open";
const READ: Action = "read from";
const WRITE: Action = "write to";
const FLUSH: Action = "flush";
const UNMAP: Action = "unmap space of";
const PROVISION: Action = "allocate space for";

pub struct Disks<D: Device> {
    devices: Devices<D>,
    /// Empty once closed.
    channels: RefCell<Vec<D::Channel>>,
    traffic: Rc<Traffic>,
    /// Whether every device is memory.
    are_memory: Cell<bool>,
    foreign_alignment: Cell<Option<usize>>,
    /// The error of the flush that failed, if one has. Its lock is the turn to flush.
    flush_failure: Mutex<Option<Error>>,
    pub pool: BufferPool,
    /// Confirmed before each write, and by readers and writers before they start their I/O.
    pub lease: Arc<Lease>,
}

fn devices_of(extents: &[Extent]) -> impl Iterator<Item = usize> {
    extents.iter().map(|extent| extent.start.device())
}

/// Lays extents one after the other over a buffer.
fn pieces<'a, C>(channels: &'a [C], extents: &'a [Extent]) -> impl Iterator<Item = Piece<'a, C>> {
    let mut filled = 0;
    extents.iter().map(move |extent| {
        let start = filled;
        filled += extent.bytes();
        Piece {
            channel: &channels[extent.start.device()],
            device_offset: extent.start.byte_offset(),
            within_buffer: start..filled,
        }
    })
}

/// The devices and their channels.
impl<D: Device> Disks<D> {
    pub fn new(devices: Devices<D>, pool: BufferPool, lease: Arc<Lease>) -> Result<Self, Error> {
        let disks = Self {
            devices,
            channels: RefCell::default(),
            traffic: Rc::default(),
            are_memory: Cell::new(true),
            foreign_alignment: Cell::new(Some(1)),
            flush_failure: Mutex::default(),
            pool,
            lease,
        };
        disks.open_missing_channels()?;
        Ok(disks)
    }

    fn open_missing_channels(&self) -> Result<(), Error> {
        let mut channels = self.channels.borrow_mut();
        let devices = self.devices.read().unwrap();
        for device in devices.iter().skip(channels.len()) {
            let channel = device.channel().map_err(|cause| Error::Io {
                action: OPEN,
                device: device.info().name.clone(),
                cause,
            })?;
            channels.push(channel);
            if device.info().durability != Durability::Volatile {
                self.are_memory.set(false);
            }
            let info = device.info();
            let alignment = self.foreign_alignment.get().filter(|_| info.takes_any_memory);
            let alignment = alignment.map(|others| others.max(info.memory_alignment));
            self.foreign_alignment.set(alignment);
        }
        Ok(())
    }

    /// The channels, at least up to that of device `last`. A damaged disk may have named a device that there is not.
    fn channels_up_to(&self, last: usize) -> Result<Ref<'_, Vec<D::Channel>>, Error> {
        let open = self.channels.borrow().len();
        if open == 0 {
            return Err(Error::Closed);
        }
        if last >= open {
            self.open_missing_channels()?;
        }
        let channels = self.channels.borrow();
        if last >= channels.len() {
            return Err(Error::Io {
                action: OPEN,
                device: self.name(last),
                cause: IoError::Gone,
            });
        }
        Ok(channels)
    }

    fn channels_for(&self, extents: &[Extent]) -> Result<Ref<'_, Vec<D::Channel>>, Error> {
        self.channels_up_to(devices_of(extents).max().unwrap_or(0))
    }

    /// Whether every device is memory.
    pub fn are_memory(&self) -> bool {
        self.are_memory.get()
    }

    /// How another process's memory must be aligned for a read of these extents. `None` if some device cannot use such
    /// memory.
    pub fn foreign_alignment(&self, extents: &[Extent]) -> Result<Option<usize>, Error> {
        // A device that was added counts only once its channel is open.
        self.channels_for(extents)?;
        Ok(self.foreign_alignment.get())
    }

    /// The name of the device with this index, for a message.
    pub fn name(&self, device: usize) -> String {
        match self.devices.read().unwrap().get(device) {
            Some(device) => device.info().name.clone(),
            None => format!("number {device}"),
        }
    }

    /// The error for data at this address that fails its checksum.
    pub fn damaged(&self, address: Address) -> Error {
        Error::Damaged {
            device: self.name(address.device()),
            offset: address.byte_offset(),
        }
    }

    /// Runs a step that has I/O in flight side by side, and leaves none of it behind if the step fails.
    pub async fn close_on_error<T, E>(&self, step: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        let outcome = step.await;
        if outcome.is_err() {
            self.close().await;
        }
        outcome
    }

    /// Refuses further I/O, and waits for what is in flight and not overdue.
    pub async fn close(&self) {
        let channels = self.channels.take();
        self.traffic.wait_until_quiet().await;
        drop(channels);
    }
}

/// Reads and writes. Each takes a `pin`, which is held until the device is done, whatever becomes of the future.
impl<D: Device> Disks<D> {
    /// Submits a read of these extents into the start of the buffer.
    pub fn start_read<P: 'static>(&self, buffer: Buffer, extents: &[Extent], pin: P) -> Result<Io<P>, Error> {
        let channels = self.channels_for(extents)?;
        let submitted = DeviceIo::read(buffer, pieces(&channels, extents), self.traffic.hold(pin));
        Ok(Io::new(submitted, READ, extents))
    }

    /// Submits a read of these extents into a span that has their [alignment](Self::foreign_alignment).
    pub fn start_foreign_read<P: 'static>(
        &self,
        span: Rc<ForeignSpan>,
        extents: &[Extent],
        pin: P,
    ) -> Result<Io<P>, Error> {
        let channels = self.channels_for(extents)?;
        let submitted = DeviceIo::read_foreign(span, pieces(&channels, extents), self.traffic.hold(pin));
        Ok(Io::new(submitted, READ, extents))
    }

    /// Submits a write of the start of the buffer to these extents. The caller has confirmed the lease.
    pub fn start_write<P: 'static>(&self, buffer: Buffer, extents: &[Extent], pin: P) -> Result<Io<P>, Error> {
        let channels = self.channels_for(extents)?;
        let submitted = DeviceIo::write(buffer, pieces(&channels, extents), self.traffic.hold(pin));
        Ok(Io::new(submitted, WRITE, extents))
    }

    async fn acquire(&self, pool: &BufferPool, action: Action) -> Result<Buffer, Error> {
        let stranded = match pool.acquire().await {
            Ok(buffer) => return Ok(buffer),
            Err(stranded) => stranded,
        };
        match &self.devices.read().unwrap()[..] {
            // With one device, it is clear which one has kept all the buffers.
            [only] => Err(Error::io(action, only.info().name.clone(), IoError::TimedOut)),
            _ => Err(stranded.into()),
        }
    }

    /// Waits for a buffer of this pool or share, to write from.
    pub async fn acquire_for_write(&self, pool: &BufferPool) -> Result<Buffer, Error> {
        self.acquire(pool, WRITE).await
    }

    /// Reads an extent that fits in one buffer.
    pub async fn read<P: 'static>(&self, extent: Extent, pin: P) -> Result<Buffer, Error> {
        let buffer = self.acquire(&self.pool, READ).await?;
        let mut read = self.start_read(buffer, &[extent], pin)?;
        read.filled(self).await
    }

    /// Writes bytes from `start` on, padded with zeros to a whole block. It waits for all its writes even if some fail.
    pub async fn write<P: Clone + 'static>(&self, mut start: Address, bytes: &[u8], pin: P) -> Result<(), Error> {
        let mut writes = Vec::new();
        for slice in bytes.chunks(self.pool.buffer_bytes()) {
            let mut buffer = self.acquire_for_write(&self.pool).await?;
            self.lease.confirm().await?;
            let extent = Extent {
                start,
                blocks: narrow(slice.len().div_ceil(BLOCK_BYTES)),
            };
            buffer[..slice.len()].copy_from_slice(slice);
            buffer[slice.len()..extent.bytes()].fill(0);
            writes.push(self.start_write(buffer, &[extent], pin.clone())?);
            start = start.plus(extent.blocks.into());
        }

        let mut outcome = Ok(());
        for mut write in writes {
            let written = write.done(self).await;
            if outcome.is_ok() {
                outcome = written;
            }
        }
        outcome
    }
}

/// Commands that move no data.
impl<D: Device> Disks<D> {
    /// Submits one command for each extent. `command` makes it from the extent's offset and length in bytes.
    fn start_commands<P: 'static>(
        &self,
        action: Action,
        command: fn(u64, u64) -> Command,
        extents: &[Extent],
        held: Held<P>,
    ) -> Result<Io<P>, Error> {
        let channels = self.channels_for(extents)?;
        let commands = extents.iter().map(|extent| {
            let channel = &channels[extent.start.device()];
            (channel, command(extent.start.byte_offset(), extent.bytes() as u64))
        });
        Ok(Io::new(DeviceIo::without_data(commands, held), action, extents))
    }

    /// Tells the devices that these extents are no longer needed.
    pub async fn unmap<P: 'static>(&self, extents: &[Extent], pin: P) -> Result<(), Error> {
        self.unmap_in_turn(extents, pin, None).await
    }

    /// As [`Disks::unmap`]. The I/O itself holds `turn`, until it is done or overdue, even if this future is dropped.
    pub async fn unmap_in_turn<P: 'static>(
        &self,
        extents: &[Extent],
        pin: P,
        turn: Option<OwnedMutexGuard<()>>,
    ) -> Result<(), Error> {
        self.lease.confirm().await?;
        let mut held = self.traffic.hold(pin);
        held.turn = turn;
        let command = |offset, bytes| Command::Unmap { offset, bytes };
        self.start_commands(UNMAP, command, extents, held)?.done(self).await
    }

    /// Makes sure that later writes to these extents do not find the host full.
    pub async fn provision(&self, extents: &[Extent]) -> Result<(), Error> {
        self.lease.confirm().await?;
        let held = self.traffic.hold(());
        let command = |offset, bytes| Command::Provision { offset, bytes };
        self.start_commands(PROVISION, command, extents, held)?.done(self).await
    }

    /// Makes durable every write to these devices that has completed.
    pub async fn flush(&self, barrier: Barrier, devices: impl IntoIterator<Item = usize>) -> Result<(), Error> {
        self.flush_together(devices.into_iter().map(|device| (barrier, device)))
            .await
    }

    /// As [`Disks::flush`] for several barriers in one turn. A device that several of them name is flushed once.
    pub async fn flush_together(&self, wanted: impl Iterator<Item = (Barrier, usize)>) -> Result<(), Error> {
        #[cfg(test)]
        let wanted = wanted.filter(|(barrier, _)| !crate::simulator::is_taken_out(*barrier));
        let mut flush_failure = self.flush_failure.lock().await;
        if let Some(earlier) = &*flush_failure {
            return Err(earlier.clone());
        }
        self.lease.confirm().await?;
        let mut devices = SmallVec::<[usize; 4]>::new();
        for (barrier, device) in wanted {
            log::trace!("flushing device {device} for {barrier:?}");
            if !devices.contains(&device) {
                devices.push(device);
            }
        }
        let flushes = devices.into_iter().map(|device| self.flush_device(device));
        for outcome in join_all(flushes).await {
            if let Err(failure) = outcome {
                *flush_failure = Some(failure.clone());
                return Err(failure);
            }
        }
        Ok(())
    }

    async fn flush_device(&self, device: usize) -> Result<(), Error> {
        let flush = {
            let channels = self.channels_up_to(device)?;
            let command = std::iter::once((&channels[device], Command::Flush));
            DeviceIo::without_data(command, self.traffic.hold(()))
        };
        match flush.await {
            Ok(_) => Ok(()),
            Err(cause) => Err(Error::io(FLUSH, self.name(device), cause)),
        }
    }
}

/// I/O in flight. Waiting for it can be given up and taken up again.
pub struct Io<P> {
    submitted: DeviceIo<Held<P>>,
    action: Action,
    /// The device of each of its extents, for a message.
    devices: SmallVec<[usize; 2]>,
}

impl<P> Io<P> {
    fn new(submitted: DeviceIo<Held<P>>, action: Action, extents: &[Extent]) -> Self {
        Self {
            submitted,
            action,
            devices: devices_of(extents).collect(),
        }
    }

    /// Whether a wait for the I/O would return at once.
    pub fn has_ended(&self) -> bool {
        self.submitted.has_ended()
    }

    /// Waits for an I/O that gives no buffer back.
    pub async fn done<D: Device>(&mut self, disks: &Disks<D>) -> Result<(), Error> {
        match (&mut self.submitted).await {
            Ok(_) => Ok(()),
            Err(cause) => Err(self.failure(disks, cause)),
        }
    }

    /// Waits for a read, and returns its buffer.
    pub async fn filled<D: Device>(&mut self, disks: &Disks<D>) -> Result<Buffer, Error> {
        match (&mut self.submitted).await {
            Ok(buffer) => Ok(buffer.expect("a read gives its buffer back")),
            Err(cause) => Err(self.failure(disks, cause)),
        }
    }

    /// The error for this I/O. It names all the I/O's devices, since any of them may be the one that failed.
    fn failure<D: Device>(&mut self, disks: &Disks<D>, cause: IoError) -> Error {
        self.devices.sort_unstable();
        self.devices.dedup();
        let names: Vec<String> = self.devices.iter().map(|&device| disks.name(device)).collect();
        Error::io(self.action, names.join(" or "), cause)
    }
}
