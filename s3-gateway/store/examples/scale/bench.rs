//! An open store with one bucket, and the work that the phases give it.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use kantele_runtime::{BufferPool, Executor, Region, Task, spawn_ahead};
use kantele_store::limits::{CHUNK_BYTES, PARTS_MAX};
use kantele_store::{Bucket, Change, Content, Description, Error, LocalStore, Mode, Options, Store, Upload};

use crate::disk::FileDisk;
use crate::duties::counted;
use crate::polls::watched;

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const OBJECT_BYTES: usize = 4096;
/// Enough that the writes of data to a device with latency do not bound the rate.
const BUFFERS: usize = 16;
/// The PUTs that are under way at once.
pub const CLIENTS: u64 = 64;
/// The attributes are as long as what the gateway stores for an ETag and a CRC32.
pub const DESCRIPTION: Description = Description {
    time_ms: 0,
    attributes: &[1; 31],
};

/// What an object's key sorts by. It makes keys arrive in no order.
pub fn scrambled(number: u64) -> u64 {
    number.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

pub fn key(number: u64) -> String {
    format!("datasets/training/{:016x}.array", scrambled(number))
}

async fn write_zeros(local: &LocalStore<FileDisk>) -> Result<Content> {
    let mut writer = local.writer(OBJECT_BYTES as u64).await?;
    let mut buffer = local.pool().acquire().await?;
    buffer[..OBJECT_BYTES].fill(0);
    writer.write(buffer, OBJECT_BYTES).await?;
    Ok(writer.finish().await?)
}

fn local_of(store: &Store<FileDisk>) -> Result<LocalStore<FileDisk>> {
    let pool = BufferPool::new(Region::heap(BUFFERS * CHUNK_BYTES)?, CHUNK_BYTES);
    Ok(store.local(pool)?)
}

async fn put(local: LocalStore<FileDisk>, clients: u64, next_number: impl Fn() -> Option<u64>) -> Result {
    let store = local.store();
    let bucket = store.snapshot().bucket("bucket").ok_or("the bucket is missing")?;
    let client = async |_| -> Result {
        while let Some(number) = next_number() {
            let content = write_zeros(&local).await?;
            store
                .put_object(&bucket, &key(number), DESCRIPTION, content, None)
                .await?;
        }
        Ok(())
    };
    try_join_all((0..clients).map(client)).await?;
    Ok(())
}

pub struct Bench {
    pub executor: Executor,
    pub store: Store<FileDisk>,
    /// How long the store took to open, by the wall clock.
    pub open_time: Duration,
    local: LocalStore<FileDisk>,
    owner: Task<()>,
}

impl Bench {
    /// Opens the store in a file, or makes one there. The polls of the opening and of the owner are watched.
    pub fn open(path: &str) -> Result<Self> {
        let executor = Executor::new()?;
        let disk = FileDisk::open(path)?;
        let open = async { Store::open(&[disk], Options::new(Mode::CreateIfBlank, [7; 16])).await };
        let began = Instant::now();
        let (store, owner) = executor.block_on(watched(open))?;
        let open_time = began.elapsed();
        Ok(Self {
            executor,
            local: local_of(&store)?,
            store,
            open_time,
            owner: owner.spawn_with(|duty, task| spawn_ahead(watched(counted(duty, task)))),
        })
    }

    /// Runs a request to its end, and watches its polls.
    pub fn request<T: 'static>(
        &self,
        request: impl AsyncFnOnce(Store<FileDisk>) -> std::result::Result<T, Error> + 'static,
    ) -> Result<T> {
        let store = self.store.clone();
        Ok(self.executor.block_on(watched(async move { request(store).await }))?)
    }

    pub fn create_bucket(&self) -> Result<Bucket> {
        // The gateway's field for the owner "main", so that a target can serve this store.
        let owned = Description {
            time_ms: 0,
            attributes: b"\x06\x04\x00main",
        };
        self.request(async move |store| store.create_bucket("bucket", owned).await)
    }

    pub fn bucket(&self) -> Result<Bucket> {
        Ok(self.store.snapshot().bucket("bucket").ok_or("the bucket is missing")?)
    }

    pub fn checkpoint(&self) -> Result {
        self.request(async |store| store.checkpoint().await)?;
        self.unmap_freed_space()
    }

    /// Takes old checkpoints out of the file, which would otherwise grow to many times the size of the index.
    pub fn unmap_freed_space(&self) -> Result {
        let local = self.local.clone();
        self.executor.block_on(async move {
            // Space is unmapped in the second round after it was freed.
            for _ in 0..2 {
                local.begin_unmap_round();
                while local.unmap_batch().await? {}
            }
            Ok(())
        })
    }

    /// Puts objects, so many at once, for as long as `next_number` gives their numbers.
    pub fn put(&self, clients: u64, next_number: impl Fn() -> Option<u64> + 'static) -> Result {
        self.executor.block_on(put(self.local.clone(), clients, next_number))
    }

    /// As [`Bench::put_all`], on a thread of its own, as a target's other reactors do.
    pub fn put_all_from_afar(&self, clients: u64, numbers: Vec<u64>) -> Result {
        let store = self.store.clone();
        let work = move || -> Result {
            let executor = Executor::new()?;
            let numbers = RefCell::new(numbers.into_iter());
            executor.block_on(put(local_of(&store)?, clients, move || numbers.borrow_mut().next()))
        };
        let worker = std::thread::spawn(|| work().map_err(|error| error.to_string()));
        while !worker.is_finished() {
            self.executor.turn(true);
        }
        Ok(worker.join().expect("the worker does not panic")?)
    }

    /// Puts the objects with these numbers, so many at once.
    pub fn put_all(&self, clients: u64, numbers: impl Iterator<Item = u64> + 'static) -> Result {
        let numbers = RefCell::new(numbers);
        self.put(clients, move || numbers.borrow_mut().next())
    }

    /// Begins an upload, and gives it as many parts as it can have.
    pub fn full_upload(&self, key: &'static str) -> Result<Upload> {
        let local = self.local.clone();
        let bucket = self.bucket()?;
        self.executor.block_on(async move {
            let upload = local.store().create_upload(&bucket, key, DESCRIPTION).await?;
            let mut changes = Vec::new();
            for number in 1..=PARTS_MAX {
                let content = write_zeros(&local).await?;
                changes.push(Change::put_part(&upload, number, DESCRIPTION, content)?);
            }
            for outcome in local.store().commit(changes).await {
                outcome?;
            }
            Ok(upload)
        })
    }

    pub fn close(self) {
        self.store.close();
        self.executor.block_on(self.owner);
    }
}
