//! Memory, restart time, lookups, listings and checkpoint pauses at millions of 4 KiB objects with 40-byte keys.
//!
//!     cargo run --release -p kantele-store --example scale [OBJECTS...]
//!
//! Times are the thread's CPU time. The device is a sparse file in the temporary directory, read from the page cache.
//! Each phase is a process of its own, so that a restart starts from an empty heap as a real one does.

mod clock;
mod disk;

use std::cell::{Cell, RefCell};
use std::error::Error;
use std::fs::File;
use std::hint::black_box;
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::{poll_fn, try_join_all};
use kantele_runtime::{BufferPool, Executor, Region, Task, spawn};
use kantele_store::limits::CHUNK_BYTES;
use kantele_store::{Bucket, Description, LocalStore, Mode, Options, Store};

use disk::FileDisk;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

/// The target's.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const OBJECT_BYTES: usize = 4096;
/// What the gateway stores for an ETag and a CRC32.
const ATTRIBUTES: [u8; 31] = [1; 31];
/// What the checkpoint and the log hold for each object.
const RECORD_BYTES: u64 = 127;
const CLIENTS: u64 = 64;
const PAGE_OBJECTS: usize = 1000;

/// Keys arrive in no order.
fn key(number: u64) -> String {
    format!(
        "datasets/training/{:016x}.array",
        number.wrapping_mul(0x9e37_79b9_7f4a_7c15)
    )
}

fn memory_bytes(field: &str) -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix(field))
        .ok_or("the kernel does not report memory")?;
    Ok(line.trim_end_matches("kB").trim().parse::<u64>()? * 1024)
}

struct Bench {
    executor: Executor,
    store: Store<FileDisk>,
    local: LocalStore<FileDisk>,
    owner: Task<()>,
    /// How long each poll of the owner took, while they are being recorded.
    polls: Rc<RefCell<Option<Vec<Duration>>>>,
    objects: u64,
}

impl Bench {
    fn open(path: &str, objects: u64) -> Result<(Self, Duration)> {
        let (executor, disk) = (
            Executor::new()?,
            FileDisk::new(File::options().read(true).write(true).open(path)?)?,
        );
        let open = async { Store::open(&[disk], Options::new(Mode::CreateIfBlank, [7; 16])).await };
        let (opened, spent) = clock::time(|| executor.block_on(open));
        let (store, owner) = opened?;
        let polls = Rc::new(RefCell::new(None::<Vec<_>>));
        let (mut run, recorded) = (Box::pin(owner.run()), polls.clone());
        let owner = spawn(poll_fn(move |context| match &mut *recorded.borrow_mut() {
            None => run.as_mut().poll(context),
            Some(polls) => {
                let (poll, spent) = clock::time_without_device(|| run.as_mut().poll(context));
                polls.push(spent);
                poll
            }
        }));
        let local = store.local(BufferPool::new(Region::heap(4 * CHUNK_BYTES)?, CHUNK_BYTES))?;
        Ok((
            Self {
                executor,
                store,
                local,
                owner,
                polls,
                objects,
            },
            spent,
        ))
    }

    fn bucket(&self) -> Result<Bucket> {
        Ok(self.store.snapshot().bucket("bucket").ok_or("the bucket is missing")?)
    }

    /// Puts the objects whose numbers `next` gives.
    fn put(&self, next: impl Fn() -> Option<u64> + 'static) -> Result {
        let (local, bucket) = (self.local.clone(), self.bucket()?);
        self.executor.block_on(async move {
            let client = async |_| -> Result {
                while let Some(number) = next() {
                    let mut writer = local.writer(OBJECT_BYTES as u64).await?;
                    let mut buffer = local.pool().acquire().await.unwrap();
                    buffer[..OBJECT_BYTES].fill(0);
                    writer.write(buffer, OBJECT_BYTES).await?;
                    let description = Description {
                        time_ms: number,
                        attributes: &ATTRIBUTES,
                    };
                    local
                        .store()
                        .put_object(&bucket, &key(number), description, writer.finish().await?, None)
                        .await?;
                }
                Ok(())
            };
            try_join_all((0..CLIENTS).map(client)).await.map(drop)
        })
    }

    fn put_first(&self, count: u64) -> Result {
        let numbers = RefCell::new(0..count);
        self.put(move || numbers.borrow_mut().next())
    }

    fn checkpoint(&self) -> Task<std::result::Result<(), kantele_store::Error>> {
        let store = self.store.clone();
        spawn(async move { store.checkpoint().await })
    }

    fn report_memory(&self, when: &str) -> Result {
        let (now, peak) = (
            memory_bytes("RssAnon:")? / self.objects,
            memory_bytes("VmHWM:")? / self.objects,
        );
        println!("  RAM {when}: {now} bytes per object, and {peak} at the peak");
        Ok(())
    }

    fn report_restart(&self, kind: &str, spent: Duration) {
        assert_eq!(self.store.status().objects, self.objects);
        println!(
            "  restart {kind}: {spent:.2?}, {:.2?} per million",
            spent.mul_f64(1e6 / self.objects as f64)
        );
    }

    fn report_lookups(&self) -> Result {
        let (bucket, keys) = (
            self.bucket()?,
            Vec::from_iter((0..200_000).map(|_| key(fastrand::u64(..self.objects)))),
        );
        let (found, spent) = clock::time(|| {
            keys.iter()
                .filter_map(|key| self.store.snapshot().object(&bucket, key))
                .count()
        });
        assert_eq!(found, keys.len());
        println!("  lookup: {:.2?}", spent.div_f64(keys.len() as f64));

        let starts = &keys[..2000];
        let ((), spent) = clock::time(|| {
            for start in starts {
                for object in self
                    .store
                    .snapshot()
                    .objects(&bucket, start.as_bytes())
                    .take(PAGE_OBJECTS)
                {
                    black_box((object.key(), object.attributes(), object.content.bytes()));
                }
            }
        });
        println!(
            "  listing page of {PAGE_OBJECTS}: {:.0?}",
            spent.div_f64(starts.len() as f64)
        );
        Ok(())
    }

    fn report_pauses(&self, when: &str, work: impl FnOnce() -> Result) -> Result {
        self.polls.replace(Some(Vec::with_capacity(1 << 24)));
        work()?;
        let mut polls = self.polls.take().unwrap_or_default();
        polls.sort_unstable();
        let (count, long) = (polls.len(), polls.iter().filter(|spent| spent.as_millis() >= 1).count());
        let [median, most, longest] = [count / 2, count * 999 / 1000, count - 1].map(|rank| polls[rank]);
        println!(
            "  owner's polls {when}: median {median:.0?}, 99.9% {most:.0?}, longest {longest:.3?}; \
             {long} of {count} took 1 ms or more"
        );
        Ok(())
    }

    fn close(self) {
        self.store.close();
        self.executor.block_on(self.owner);
    }
}

fn run_phase(phase: &str, path: &str, objects: u64) -> Result {
    let (bench, restart) = Bench::open(path, objects)?;
    if phase == "fill" {
        let (store, description) = (
            bench.store.clone(),
            Description {
                time_ms: 0,
                attributes: &[],
            },
        );
        bench
            .executor
            .block_on(async move { store.create_bucket("bucket", description).await })?;
        let (filled, spent) = clock::time(|| bench.put_first(objects));
        filled?;
        println!("  put: {:.1?}", spent.div_f64(objects as f64));
        bench.executor.block_on(bench.checkpoint())?;
        bench.report_memory("after filling")?;
        bench.report_lookups()?;
        bench.close();
    } else if phase == "clean" {
        bench.report_restart("clean", restart);
        bench.report_memory("after a restart")?;
        bench.report_lookups()?;
        bench.report_pauses("in a checkpoint", || Ok(bench.executor.block_on(bench.checkpoint())?))?;
        // Overwrites go on until the checkpoint ends. The process then dies with as much log as starts no other.
        let (checkpoint, puts) = (bench.checkpoint(), Cell::new(0));
        let next = move || (!checkpoint.is_finished()).then(|| puts.replace(puts.get() + 1) % objects);
        bench.report_pauses("in a checkpoint under load", || bench.put(next))?;
        bench.report_memory("after that")?;
        bench.executor.block_on(bench.checkpoint())?;
        bench.put_first(
            (objects / 16)
                .max((4 << 20) / RECORD_BYTES)
                .saturating_sub(CLIENTS)
                .min(objects),
        )?;
        std::process::exit(0);
    } else {
        bench.report_restart("after a crash", restart);
        std::process::exit(0);
    }
    Ok(())
}

fn main() -> Result {
    let mut arguments: Vec<String> = std::env::args().skip(1).collect();
    if let [flag, phase, path, objects] = &arguments[..]
        && flag == "--phase"
    {
        return run_phase(phase, path, objects.parse()?);
    }
    if arguments.is_empty() {
        arguments = vec!["1000000".into(), "10000000".into()];
    }
    for objects in arguments {
        println!("{objects} objects");
        let file = tempfile::NamedTempFile::new()?;
        file.as_file().set_len(1 << 40)?;
        for phase in ["fill", "clean", "crash"] {
            let mut child = Command::new(std::env::current_exe()?);
            if !child
                .args(["--phase", phase])
                .arg(file.path())
                .arg(&objects)
                .status()?
                .success()
            {
                return Err(format!("the phase {phase:?} failed").into());
            }
        }
    }
    Ok(())
}
