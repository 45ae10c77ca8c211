//! An open store with one bucket, on an executor whose turns are counted.

use std::cell::Cell;

use futures_util::FutureExt;
use kantele_runtime::{BufferPool, Executor, Region, Task, spawn};
use kantele_store::limits::CHUNK_BYTES;
use kantele_store::{
    Bucket, Change, Content, Description, Error, LocalStore, Mode, Object, Options, Part, Store, Upload,
};

use crate::allocator;
use crate::disk::Disk;

pub const PLAIN: Description = Description {
    time_ms: 0,
    attributes: b"",
};
/// Whatever takes more turns than this is waiting for something that will not come.
const TURNS_MAX: usize = 1_000_000;

thread_local! {
    static BUSIEST_TURN: Cell<usize> = const { Cell::new(0) };
}

/// The most calls to the allocator that one turn has made since this was last asked.
pub fn take_busiest_turn() -> usize {
    BUSIEST_TURN.take()
}

/// Turns the executor until something is true.
fn turn_until(executor: &Executor, mut is_done: impl FnMut() -> bool) {
    for _ in 0..TURNS_MAX {
        if is_done() {
            return;
        }
        let calls_before = allocator::calls();
        executor.turn(false);
        BUSIEST_TURN.set(BUSIEST_TURN.get().max(allocator::calls() - calls_before));
    }
    panic!("it never happened");
}

fn finish<T>(executor: &Executor, task: Task<T>) -> T {
    turn_until(executor, || task.is_finished());
    task.now_or_never().unwrap()
}

pub struct Rig {
    pub store: Store<Disk>,
    pub local: LocalStore<Disk>,
    owner: Task<()>,
    executor: Executor,
}

impl Rig {
    /// A new store on one disk of this size.
    pub fn new(mebibytes: usize) -> Self {
        let rig = Self::open(vec![Disk::new("first", mebibytes)], u64::MAX);
        rig.run(async |store| store.create_bucket("bucket", PLAIN).await)
            .unwrap();
        rig
    }

    pub fn open(disks: Vec<Disk>, index_memory_bytes_max: u64) -> Self {
        let executor = Executor::new().unwrap();
        let mut options = Options::new(Mode::CreateIfBlank, [1; 16]);
        options.index_memory_bytes_max = index_memory_bytes_max;
        let open = spawn(async move { Store::open(&disks, options).await });
        let (store, owner) = finish(&executor, open).unwrap();
        let pool = BufferPool::new(Region::heap(4 * CHUNK_BYTES).unwrap(), CHUNK_BYTES);
        Self {
            local: store.local(pool).unwrap(),
            store,
            owner: owner.spawn(),
            executor,
        }
    }

    pub fn close(self) -> Vec<Disk> {
        let disks = self.store.devices();
        self.store.close();
        finish(&self.executor, self.owner);
        disks
    }

    pub fn reopen(self) -> Self {
        Self::open(self.close(), u64::MAX)
    }

    /// Starts some work with the store, which goes on while the executor is turned.
    pub fn start<T: 'static>(&self, work: impl AsyncFnOnce(Store<Disk>) -> T + 'static) -> Task<T> {
        let store = self.store.clone();
        spawn(async move { work(store).await })
    }

    pub fn finish<T>(&self, task: Task<T>) -> T {
        finish(&self.executor, task)
    }

    pub fn run<T: 'static>(&self, work: impl AsyncFnOnce(Store<Disk>) -> T + 'static) -> T {
        self.finish(self.start(work))
    }

    pub fn turn_until(&self, is_done: impl FnMut() -> bool) {
        turn_until(&self.executor, is_done);
    }

    pub fn commit(&self, changes: Vec<Change>) -> Vec<Result<(), Error>> {
        self.run(async |store| store.commit(changes).await)
    }

    pub fn commit_one(&self, change: Change) -> Result<(), Error> {
        self.run(async |store| store.commit_one(change).await)
    }

    /// Commits changes that must all succeed.
    pub fn commit_all(&self, changes: impl Iterator<Item = Change>) {
        for outcome in self.commit(changes.collect()) {
            outcome.unwrap();
        }
    }

    pub fn checkpoint(&self) {
        self.run(async |store| store.checkpoint().await).unwrap();
    }

    pub fn bucket(&self) -> Bucket {
        self.store.snapshot().bucket("bucket").unwrap()
    }

    pub fn object(&self, key: &str) -> Option<Object> {
        self.store.snapshot().object(&self.bucket(), key)
    }

    /// So many contents of this size, which is at most a chunk.
    pub fn contents(&self, count: usize, bytes: usize) -> Vec<Content> {
        let local = self.local.clone();
        self.run(async move |_| {
            let mut contents = Vec::new();
            for _ in 0..count {
                let mut writer = local.writer(bytes as u64).await.unwrap();
                if bytes > 0 {
                    let buffer = local.pool().acquire().await.unwrap();
                    writer.write(buffer, bytes).await.unwrap();
                }
                contents.push(writer.finish().await.unwrap());
            }
            contents
        })
    }

    /// A change that stores an empty object with these attributes.
    pub fn put(&self, key: &str, attributes: &[u8]) -> Change {
        let description = Description { time_ms: 0, attributes };
        let content = self.contents(1, 0).remove(0);
        Change::put_object(&self.bucket(), key, description, content, None).unwrap()
    }

    /// Begins an upload, and gives it so many parts of this size.
    pub fn upload(&self, key: &'static str, part_count: usize, part_bytes: usize) -> Upload {
        let bucket = self.bucket();
        let upload = self.run(async move |store| store.create_upload(&bucket, key, PLAIN).await.unwrap());
        let parts = self.contents(part_count, part_bytes).into_iter().zip(1..);
        self.commit_all(parts.map(|(content, number)| Change::put_part(&upload, number, PLAIN, content).unwrap()));
        upload
    }

    /// Completes an upload with all its parts.
    pub fn complete(&self, upload: &Upload) -> Result<(), Error> {
        let parts: Vec<Part> = self.store.snapshot().parts(upload, 0).collect();
        let upload = upload.clone();
        let change = self.run(async move |_| Change::complete_upload(&upload, &parts, PLAIN, None).await)?;
        self.commit_one(change)
    }
}
