//! One thread's I/O to the store's devices, by extent.

use std::cell::{Cell, Ref, RefCell};
use std::rc::Rc;
use std::sync::{Arc, RwLock};
use std::task::{Poll, Waker};

use futures_util::future::join_all;
use futures_util::lock::Mutex;
use kantele_runtime::{Buffer, BufferPool, Command, Device, DeviceIo, Durability, Guard, IoError, Piece};

use crate::format::{Address, BLOCK_BYTES, Extent};
use crate::{Error, Lease};

/// In the order of their indexes. It only grows, until the store is closed.
pub type Devices<D> = Arc<RwLock<Vec<D>>>;

/// Every flush that the store makes. `docs/store-format.md` says what a crash would break without each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Barrier {
    BeforeMount,
    TailCopy,
    Tail,
    Data,
    Log,
    Checkpoint,
    FirstSuperblock,
    SecondSuperblock,
    /// Asks whether a device works. Nothing rests on it.
    Probe,
}

#[cfg(test)]
impl Barrier {
    pub const ALL: [Self; 8] = [
        Self::BeforeMount,
        Self::TailCopy,
        Self::Tail,
        Self::Data,
        Self::Log,
        Self::Checkpoint,
        Self::FirstSuperblock,
        Self::SecondSuperblock,
    ];
}

#[derive(Default)]
struct Traffic {
    in_flight: Cell<usize>,
    closer: Cell<Option<Waker>>,
}

/// Counts an I/O from its submission to its completion, or to its deadline.
struct Ticket(Rc<Traffic>);

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.in_flight.update(|count| count - 1);
        if let Some(closer) = self.0.closer.take() {
            closer.wake();
        }
    }
}

/// What an I/O holds. A device takes no other I/O while it has one that is overdue, so closing need not wait for that.
struct Held<P> {
    ticket: Option<Ticket>,
    _pin: P,
}

impl<P: 'static> Guard for Held<P> {
    fn give_up(&mut self) {
        self.ticket = None;
    }
}

pub struct Disks<D: Device> {
    devices: Devices<D>,
    /// Empty once closed.
    channels: RefCell<Vec<D::Channel>>,
    traffic: Rc<Traffic>,
    /// Whether every device is.
    pub are_memory: Cell<bool>,
    /// A device may report lost writes to one flush only. So flushes take turns, and all fail once one has.
    flush_failure: Mutex<Option<Error>>,
    pub pool: BufferPool,
    /// Confirmed before each write, and by readers and writers before they start theirs.
    pub lease: Arc<Lease>,
}

impl<D: Device> Disks<D> {
    pub fn new(devices: Devices<D>, pool: BufferPool, lease: Arc<Lease>) -> Result<Self, Error> {
        let this = Self {
            devices,
            channels: RefCell::default(),
            traffic: Rc::default(),
            are_memory: Cell::new(true),
            flush_failure: Mutex::default(),
            pool,
            lease,
        };
        this.open_channels()?;
        Ok(this)
    }

    fn open_channels(&self) -> Result<(), Error> {
        let mut channels = self.channels.borrow_mut();
        for device in self.devices.read().unwrap().iter().skip(channels.len()) {
            let failed = |cause| Error::Io {
                action: "open",
                device: device.info().name.clone(),
                cause,
            };
            channels.push(device.channel().map_err(failed)?);
            self.are_memory
                .update(|all| all && device.info().durability == Durability::Volatile);
        }
        Ok(())
    }

    pub fn name(&self, device: usize) -> String {
        let devices = self.devices.read().unwrap();
        devices
            .get(device)
            .map_or_else(|| format!("number {device}"), |device| device.info().name.clone())
    }

    pub fn damaged(&self, address: Address) -> Error {
        Error::Damaged {
            device: self.name(address.device()),
            offset: address.byte_offset(),
        }
    }

    /// Channels up to that of device `last`, which may have been added since the last call.
    fn channels(&self, last: usize) -> Result<Ref<'_, Vec<D::Channel>>, Error> {
        let open = self.channels.borrow().len();
        if open == 0 {
            return Err(Error::Closed);
        }
        if last >= open {
            self.open_channels()?;
        }
        let channels = self.channels.borrow();
        if last < channels.len() {
            Ok(channels)
        } else {
            Err(Error::Io {
                action: "open",
                device: self.name(last),
                cause: IoError::Gone,
            })
        }
    }

    fn hold<P>(&self, pin: P) -> Held<P> {
        self.traffic.in_flight.update(|count| count + 1);
        Held {
            ticket: Some(Ticket(self.traffic.clone())),
            _pin: pin,
        }
    }

    /// Submits at once. `pin` is held until the device is done, whatever becomes of the future.
    fn start<P: 'static>(&self, write: bool, buffer: Buffer, extents: &[Extent], pin: P) -> Result<Io<P>, Error> {
        let devices = extents.iter().map(|extent| extent.start.device());
        let channels = self.channels(devices.clone().max().unwrap_or(0))?;
        let pieces = extents.iter().scan(0, |filled, extent| {
            let within_buffer = std::mem::replace(filled, *filled + extent.bytes())..*filled;
            Some(Piece {
                channel: &channels[extent.start.device()],
                device_offset: extent.start.byte_offset(),
                within_buffer,
            })
        });
        let guard = self.hold(pin);
        let transfer = if write {
            DeviceIo::write(buffer, pieces, guard)
        } else {
            DeviceIo::read(buffer, pieces, guard)
        };
        let action = if write { "write to" } else { "read from" };
        Ok(Io {
            transfer,
            action,
            devices: devices.collect(),
        })
    }

    pub fn start_read<P: 'static>(&self, buffer: Buffer, extents: &[Extent], pin: P) -> Result<Io<P>, Error> {
        self.start(false, buffer, extents, pin)
    }

    pub fn start_write<P: 'static>(&self, buffer: Buffer, extents: &[Extent], pin: P) -> Result<Io<P>, Error> {
        self.start(true, buffer, extents, pin)
    }

    /// With one device, it is clear which one has kept all the buffers.
    async fn buffer(&self, action: &'static str) -> Result<Buffer, Error> {
        self.pool
            .acquire()
            .await
            .map_err(|stranded| match &self.devices.read().unwrap()[..] {
                [only] => Error::io(action, only.info().name.clone(), IoError::TimedOut),
                _ => stranded.into(),
            })
    }

    /// The extent fits in one buffer.
    pub async fn read<P: 'static>(&self, extent: Extent, pin: P) -> Result<Buffer, Error> {
        self.start_read(self.buffer("read from").await?, &[extent], pin)?
            .filled(self)
            .await
    }

    /// Writes bytes from `start` on, padded with zeros to a whole block. It waits for all of them even if some fail.
    pub async fn write<P: Clone + 'static>(&self, mut start: Address, bytes: &[u8], pin: P) -> Result<(), Error> {
        let mut writes = Vec::new();
        for slice in bytes.chunks(self.pool.buffer_bytes()) {
            let mut buffer = self.buffer("write to").await?;
            self.lease.confirm().await?;
            let extent = Extent {
                start,
                blocks: crate::format::narrow(slice.len().div_ceil(BLOCK_BYTES)),
            };
            buffer[..slice.len()].copy_from_slice(slice);
            buffer[slice.len()..extent.bytes()].fill(0);
            writes.push(self.start_write(buffer, &[extent], pin.clone())?);
            start = start.plus(extent.blocks.into());
        }
        let mut outcome = Ok(());
        for mut write in writes {
            outcome = outcome.and(write.done(self).await.map(drop));
        }
        outcome
    }

    /// Runs one command without data for each extent.
    async fn for_extents<P: 'static>(
        &self,
        action: &'static str,
        extents: &[Extent],
        command: fn(u64, u64) -> Command,
        pin: P,
    ) -> Result<(), Error> {
        self.lease.confirm().await?;
        let devices = extents.iter().map(|extent| extent.start.device());
        let transfer = {
            let channels = self.channels(devices.clone().max().unwrap_or(0))?;
            let commands = extents.iter().map(|extent| {
                (
                    &channels[extent.start.device()],
                    command(extent.start.byte_offset(), extent.bytes() as u64),
                )
            });
            DeviceIo::without_data(commands, self.hold(pin))
        };
        Io {
            transfer,
            action,
            devices: devices.collect(),
        }
        .done(self)
        .await
        .map(drop)
    }

    pub async fn unmap<P: 'static>(&self, extents: &[Extent], pin: P) -> Result<(), Error> {
        self.for_extents(
            "unmap space of",
            extents,
            |offset, bytes| Command::Unmap { offset, bytes },
            pin,
        )
        .await
    }

    pub async fn provision(&self, extents: &[Extent]) -> Result<(), Error> {
        self.for_extents(
            "allocate space for",
            extents,
            |offset, bytes| Command::Provision { offset, bytes },
            (),
        )
        .await
    }

    pub async fn flush(&self, barrier: Barrier, devices: impl IntoIterator<Item = usize>) -> Result<(), Error> {
        #[cfg(test)]
        if crate::simulator::is_taken_out(barrier) {
            return Ok(());
        }
        let mut failure = self.flush_failure.lock().await;
        failure.clone().map_or(Ok(()), Err)?;
        self.lease.confirm().await?;
        log::trace!("flushing for {barrier:?}");
        let flushes = devices.into_iter().map(async |device| {
            let flush = DeviceIo::without_data(
                [(&self.channels(device)?[device], Command::Flush)].into_iter(),
                self.hold(()),
            );
            flush
                .await
                .map_err(|cause| Error::io("flush", self.name(device), cause))
        });
        *failure = join_all(flushes).await.into_iter().find_map(Result::err);
        failure.clone().map_or(Ok(()), Err)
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
        std::future::poll_fn(|context| {
            self.traffic.closer.set(Some(context.waker().clone()));
            if self.traffic.in_flight.get() == 0 {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        })
        .await;
        drop(channels);
    }
}

/// I/O in flight. Waiting for it can be given up and taken up again.
pub struct Io<P> {
    transfer: DeviceIo<Held<P>>,
    action: &'static str,
    devices: smallvec::SmallVec<[usize; 2]>,
}

impl<P> Io<P> {
    pub async fn done<D: Device>(&mut self, disks: &Disks<D>) -> Result<Option<Buffer>, Error> {
        (&mut self.transfer).await.map_err(|cause| {
            self.devices.sort_unstable();
            self.devices.dedup();
            let names: Vec<String> = self.devices.iter().map(|&device| disks.name(device)).collect();
            Error::io(self.action, names.join(" or "), cause)
        })
    }

    pub async fn filled<D: Device>(&mut self, disks: &Disks<D>) -> Result<Buffer, Error> {
        Ok(self.done(disks).await?.expect("a read gives its buffer back"))
    }
}
