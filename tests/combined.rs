//! Forks, runs the target in the child, and from the parent writes, reads and verifies over Gusli and S3.
//!
//! `combined target FOLDER` and `combined client FOLDER` each run one half, which meet in that folder.
#![expect(unsafe_code)]

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use kantele_client::gusli::{Device, DeviceConfig, Location, Options, Request, Segment};
use kantele_client::s3::{Client, Config, Error, Report, Transport};
use serde_json::{Value, json};

const START_TIMEOUT: Duration = Duration::from_secs(120);
const BLOCK_BYTES: usize = 4096;
const MIB: usize = 1 << 20;
const PART_BYTES: usize = 5 * MIB;
/// What a client writes to its memory after a download has failed.
const OWN_BYTE: u8 = 7;

const EXPORT_ID: &str = "11";
const ACCESS_KEY: &str = "test";
const SECRET_KEY: &str = "combined";
const BUCKET: &str = "combined";
const KEY: &str = "a key/é";

fn target_config(folder: &Path) -> Value {
    let call = |method: &str, params: Value| json!({"method": method, "params": params});
    let ram_disk = |name: &str| {
        let params = json!({"name": name, "num_blocks": 128 * MIB / BLOCK_BYTES, "block_size": BLOCK_BYTES});
        call("bdev_malloc_create", params)
    };
    let export = json!({"id": EXPORT_ID, "bdev_name": "Ram0", "socket": folder.join("gusli.sock")});
    let user = json!({"name": "test", "access_key": ACCESS_KEY, "secret_key": SECRET_KEY});
    let s3_calls = [
        call(
            "s3_open_store",
            json!({"bdev_names": ["Ram1"], "create_if_blank": true}),
        ),
        call("s3_add_user", user),
        call("s3_add_shm_listener", json!({"socket": folder.join("s3.sock")})),
        call("s3_add_listener", json!({"address": "127.0.0.1:0"})),
    ];
    json!({"subsystems": [
        {"subsystem": "bdev", "config": [ram_disk("Ram0"), ram_disk("Ram1")]},
        {"subsystem": "gusli", "config": [call("gusli_create_export", export)]},
        {"subsystem": "s3", "config": s3_calls},
    ]})
}

fn run_target(folder: &Path) -> ExitCode {
    let config_path = folder.join("config.json");
    std::fs::write(&config_path, target_config(folder).to_string()).unwrap();
    let mut arguments = Vec::from(["kantele", "--no-huge", "-u"].map(OsString::from));
    arguments.extend(["--json".into(), config_path.into()]);
    arguments.extend(["-r".into(), folder.join("rpc.sock").into()]);
    kantele::run(arguments)
}

/// Calls an RPC method that takes no parameters. The first call waits for the target to start.
fn rpc(folder: &Path, method: &str) -> Value {
    let began = Instant::now();
    let mut connection = loop {
        match UnixStream::connect(folder.join("rpc.sock")) {
            Ok(connection) => break connection,
            Err(error) => assert!(began.elapsed() < START_TIMEOUT, "the target has not started: {error}"),
        }
        std::thread::sleep(Duration::from_millis(10));
    };
    let request = json!({"jsonrpc": "2.0", "id": 1, "method": method});
    connection.write_all(request.to_string().as_bytes()).unwrap();
    let mut responses = serde_json::Deserializer::from_reader(connection).into_iter::<Value>();
    let mut response = responses.next().unwrap().unwrap();
    response["result"].take()
}

/// The settings of a client that may use only this transport.
fn s3_config(folder: &Path, transport: Transport) -> Config {
    let listeners = rpc(folder, "s3_get_listeners");
    let address = listeners[0]["address"].as_str().unwrap();
    let mut config = Config::new(format!("http://{address}"), ACCESS_KEY, SECRET_KEY);
    config.transport = transport;
    config.allows_fallback = false;
    config.part_bytes = PART_BYTES;
    config
}

fn s3_client(folder: &Path, transport: Transport) -> Client {
    Client::new(s3_config(folder, transport)).unwrap()
}

/// A client by shared memory that soon gives up on a stopped target.
fn impatient_client(folder: &Path) -> Client {
    let mut config = s3_config(folder, Transport::SharedMemory);
    config.timeout = Duration::from_secs(1);
    Client::new(config).unwrap()
}

/// Stores random bytes under [`KEY`], from memory in which they do not come first. Returns them, and the report.
fn put_random(client: &Client, bytes: usize, random: &mut fastrand::Rng) -> (Vec<u8>, Report) {
    const BYTES_BEFORE: usize = 7;
    let mut source = client.allocate(BYTES_BEFORE + bytes).unwrap();
    random.fill(source.as_mut_slice().unwrap());
    let report = client.put(BUCKET, KEY, &source, BYTES_BEFORE..).unwrap();
    (source.as_slice().unwrap()[BYTES_BEFORE..].to_vec(), report)
}

/// What an extended session writes in scattered pieces, a stock session reads in one, and the other way round.
fn check_gusli(folder: &Path, random: &mut fastrand::Rng) {
    const BLOCKS: usize = 1000;
    let open = |is_extended| {
        let config = DeviceConfig::new(EXPORT_ID, Location::Socket(folder.join("gusli.sock")));
        let mut options = Options::default();
        options.fast_paths = is_extended;
        Device::open(&config, &options).unwrap()
    };
    for writer_is_extended in [true, false] {
        let mut writer = open(writer_is_extended);
        let mut reader = open(!writer_is_extended);

        // The blocks go to the device in reverse order.
        let mut source = writer.allocate(BLOCKS * BLOCK_BYTES).unwrap();
        random.fill(&mut source);
        let expected: Vec<u8> = source.chunks(BLOCK_BYTES).rev().flatten().copied().collect();
        let mut segments = Vec::new();
        for (index, buffer) in source.into_chunks(BLOCK_BYTES).enumerate() {
            let offset = ((BLOCKS - 1 - index) * BLOCK_BYTES) as u64;
            segments.push(Segment { offset, buffer });
        }
        writer.run(Request::write_gathered(segments)).into_result().unwrap();

        let target = reader.allocate(expected.len()).unwrap();
        let read = reader.run(Request::read(0, target)).into_result().unwrap();
        assert!(read.segments()[0].buffer[..] == expected);
    }
}

/// A download from inside an object goes to the middle of the reader's memory, and leaves the rest of that alone.
fn check_ranged_download(reader: &Client, object: &[u8], etag: &str) {
    const MARGIN_BYTES: usize = 100;
    let offset = object.len() / 3;
    let wanted = &object[offset..];
    let mut target = reader.allocate(object.len() + 2 * MARGIN_BYTES).unwrap();
    let report = reader
        .get(BUCKET, KEY, offset as u64, &mut target, MARGIN_BYTES..)
        .unwrap();
    assert_eq!(report.bytes, wanted.len() as u64);
    assert_eq!(report.object_bytes, object.len() as u64);
    assert_eq!(report.etag, etag);

    let mut expected = vec![0; target.len()];
    expected[MARGIN_BYTES..][..wanted.len()].copy_from_slice(wanted);
    assert!(target.as_slice().unwrap() == expected);
}

fn check_download_into_adopted_memory(reader: &Client, object: &[u8]) {
    let mut callers_bytes = vec![0; object.len()];
    // SAFETY: the vector outlives the memory, and is not touched meanwhile.
    let mut adopted = unsafe { reader.adopt(callers_bytes.as_mut_ptr(), object.len()) };
    reader.get(BUCKET, KEY, 0, &mut adopted, ..).unwrap();
    drop(adopted);
    assert!(callers_bytes == object);
}

/// What one transport writes, the other reads.
fn check_s3(folder: &Path, random: &mut fastrand::Rng) {
    let by_http = s3_client(folder, Transport::Http);
    let by_shm = s3_client(folder, Transport::SharedMemory);
    for (writer, reader) in [(&by_http, &by_shm), (&by_shm, &by_http)] {
        for bytes in [0, 1, 70_000, 12 * MIB + 3] {
            let (object, stored) = put_random(writer, bytes, random);
            check_ranged_download(reader, &object, &stored.etag);
            check_download_into_adopted_memory(reader, &object);
        }
    }
    by_shm.delete(BUCKET, KEY).unwrap();
    let missing = by_http.head(BUCKET, KEY).unwrap_err();
    assert!(missing.to_string().contains("404"));
}

/// The shared memory whose pages this process has touched.
fn touched_shm_bytes() -> usize {
    let mappings = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let mut kib = 0;
    let mut is_in_clients_memory = false;
    for line in mappings.lines() {
        let mut words = line.split_whitespace();
        match words.next().unwrap() {
            "Rss:" if is_in_clients_memory => kib += words.next().unwrap().parse::<usize>().unwrap(),
            // Any line that is no field begins another mapping.
            first if !first.ends_with(':') => is_in_clients_memory = line.contains("memfd:kantele-s3"),
            _ => {}
        }
    }
    kib << 10
}

fn get_requests(folder: &Path) -> u64 {
    let stats = rpc(folder, "s3_get_stats");
    stats["operations"]["GetObject"]["requests"].as_u64().unwrap()
}

/// The client touches the pages that the target is to write, and hardly any others of a large allocation.
fn check_client_pays_for_its_pages(folder: &Path, random: &mut fastrand::Rng) {
    const UNUSED_BYTES_MAX: usize = 256 << 10;
    let writer = s3_client(folder, Transport::Http);
    let reader = s3_client(folder, Transport::SharedMemory);
    for bytes in [1000, MIB + 1, 12 * MIB + 3] {
        let (object, _) = put_random(&writer, bytes, random);
        let mut target = reader.allocate(1 << 30).unwrap();
        assert_eq!(touched_shm_bytes(), 0);
        reader.get(BUCKET, KEY, 0, &mut target, ..).unwrap();
        let touched = touched_shm_bytes();
        let allowed = bytes..=bytes + UNUSED_BYTES_MAX;
        assert!(allowed.contains(&touched), "{touched} bytes were touched for {bytes}");
        assert!(target.as_slice().unwrap()[..bytes] == object);

        // Memory that has been used needs no probe: there is one request for each part.
        let requests_before = get_requests(folder);
        reader.get(BUCKET, KEY, 0, &mut target, ..).unwrap();
        assert_eq!(
            get_requests(folder) - requests_before,
            bytes.div_ceil(PART_BYTES) as u64
        );
        assert_eq!(touched_shm_bytes(), touched);
    }

    // Without a checksum to make, the client has no other reason to touch the zeros of an upload.
    let mut config = s3_config(folder, Transport::SharedMemory);
    config.sends_checksums = false;
    let uploader = Client::new(config).unwrap();
    let zeros = uploader.allocate(1 << 30).unwrap();
    uploader.put(BUCKET, KEY, &zeros, ..MIB).unwrap();
    assert_eq!(touched_shm_bytes(), MIB);
}

/// A download whose object is overwritten between two of its parts fails, and does not mix the versions.
fn check_download_is_of_one_version(folder: &Path, random: &mut fastrand::Rng) {
    let client = s3_client(folder, Transport::SharedMemory);
    put_random(&client, 2 * PART_BYTES, random);
    let overwrite_after_each_part = |_, _| {
        put_random(&client, 2 * PART_BYTES, &mut fastrand::Rng::with_seed(2));
    };
    let file = tempfile::tempfile().unwrap();
    let result = client.get_file(BUCKET, KEY, &file, overwrite_after_each_part);
    assert!(matches!(result, Err(Error::Service { status: 412, .. })), "{result:?}");
}

/// A target that has stalled before a download began is fenced off, so the memory can keep its pages.
fn check_nothing_is_written_after_a_failure(folder: &Path, target: libc::pid_t) {
    let client = impatient_client(folder);
    let mut memory = client.allocate(BLOCK_BYTES).unwrap();
    // These two requests hand the memory over, and leave an object of zeros.
    client.put(BUCKET, KEY, &memory, ..).unwrap();
    client.get(BUCKET, KEY, 0, &mut memory, ..).unwrap();
    memory.as_mut_slice().unwrap().fill(OWN_BYTE);
    let shared_pages = memory.as_slice().unwrap().as_ptr();

    signal(target, libc::SIGSTOP);
    assert!(libc::WIFSTOPPED(wait_for(target, libc::WUNTRACED)));
    let result = client.get(BUCKET, KEY, 0, &mut memory, ..);
    signal(target, libc::SIGCONT);
    assert!(result.is_err());
    assert_eq!(memory.as_slice().unwrap().as_ptr(), shared_pages);

    // Once the target answers again, it has had the chance to act on the old request.
    s3_client(folder, Transport::Http).head(BUCKET, KEY).unwrap();
    assert!(memory.as_slice().unwrap() == [OWN_BYTE; BLOCK_BYTES]);
}

/// A download that gives up on a target in the middle of a transfer leaves the pages that the target may still write to.
fn check_memory_leaves_a_stalled_transfer(folder: &Path, target: libc::pid_t) {
    let client = impatient_client(folder);
    let mut memory = client.allocate(PART_BYTES).unwrap();
    client.put(BUCKET, KEY, &memory, ..).unwrap();

    // The target is stopped during a run of downloads, and now and then that falls between two of them.
    let has_moved = (0..20).any(|_| {
        let shared_pages = memory.as_slice().unwrap().as_ptr();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(Duration::from_millis(100));
                signal(target, libc::SIGSTOP);
            });
            while client.get(BUCKET, KEY, 0, &mut memory, ..).is_ok() {}
        });
        assert!(libc::WIFSTOPPED(wait_for(target, libc::WUNTRACED)));
        memory.as_mut_slice().unwrap().fill(OWN_BYTE);
        signal(target, libc::SIGCONT);

        // Another download takes as long as the rest of the stalled one.
        let mut other = client.allocate(PART_BYTES).unwrap();
        client.get(BUCKET, KEY, 0, &mut other, ..).unwrap();
        let bytes = memory.as_slice().unwrap();
        assert!(bytes.iter().all(|&byte| byte == OWN_BYTE));
        bytes.as_ptr() != shared_pages
    });
    assert!(has_moved);
}

fn run_client(folder: &Path) {
    let mut random = fastrand::Rng::with_seed(1);
    s3_client(folder, Transport::Http).create_bucket(BUCKET).unwrap();
    check_gusli(folder, &mut random);
    check_s3(folder, &mut random);
    check_client_pays_for_its_pages(folder, &mut random);
    check_download_is_of_one_version(folder, &mut random);
    println!("verified Gusli and S3");
}

fn signal(child: libc::pid_t, signal: i32) {
    // SAFETY: it takes no pointers. The child's end has not been waited for, so the id is still its own.
    assert_eq!(unsafe { libc::kill(child, signal) }, 0);
}

/// Waits for a child as `waitpid` does with these flags, and returns its status.
fn wait_for(child: libc::pid_t, flags: i32) -> i32 {
    let mut status = 0;
    // SAFETY: the output is a local.
    assert_eq!(unsafe { libc::waitpid(child, &raw mut status, flags) }, child);
    status
}

fn run_both() -> ExitCode {
    let folder = tempfile::tempdir().unwrap();
    // SAFETY: this process has one thread so far.
    let child = unsafe { libc::fork() };
    assert!(child >= 0, "cannot fork");
    if child == 0 {
        // The target must not outlive a parent that has failed, even one that has left it stopped.
        // SAFETY: it takes no pointers.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL) };
        // The parent deletes the folder.
        return run_target(&folder.keep());
    }
    run_client(folder.path());
    check_nothing_is_written_after_a_failure(folder.path(), child);
    check_memory_leaves_a_stalled_transfer(folder.path(), child);
    signal(child, libc::SIGTERM);
    assert_eq!(wait_for(child, 0), 0, "the target did not stop cleanly");
    ExitCode::SUCCESS
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.as_slice() {
        [half, folder] if half == "target" => run_target(folder.as_ref()),
        [half, folder] if half == "client" => {
            run_client(folder.as_ref());
            ExitCode::SUCCESS
        }
        _ => run_both(),
    }
}
