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
use kantele_client::s3::{Client, Config, Transport};
use serde_json::{Value, json};

const START_TIMEOUT: Duration = Duration::from_secs(120);
const BLOCK: usize = 4096;

fn run_target(folder: &Path) -> ExitCode {
    let ram = |name| json!({"method": "bdev_malloc_create", "params": {"name": name, "num_blocks": 32768, "block_size": BLOCK}});
    let config = json!({"subsystems": [
        {"subsystem": "bdev", "config": [ram("Ram0"), ram("Ram1")]},
        {"subsystem": "gusli", "config": [
            {"method": "gusli_create_export", "params": {"id": "11", "bdev_name": "Ram0", "socket": folder.join("gusli.sock")}}]},
        {"subsystem": "s3", "config": [
            {"method": "s3_open_store", "params": {"bdev_names": ["Ram1"], "create_if_blank": true}},
            {"method": "s3_add_user", "params": {"name": "test", "access_key": "test", "secret_key": "combined"}},
            {"method": "s3_add_shm_listener", "params": {"socket": folder.join("s3.sock")}},
            {"method": "s3_add_listener", "params": {"address": "127.0.0.1:0"}}]}]});
    std::fs::write(folder.join("config.json"), config.to_string()).unwrap();
    let paths = [
        "--json".into(),
        folder.join("config.json").into(),
        "-r".into(),
        folder.join("rpc.sock").into(),
    ];
    kantele::run(
        ["kantele", "--no-huge", "-u"]
            .map(OsString::from)
            .into_iter()
            .chain(paths),
    )
}

/// Waits for the target to start.
fn s3_endpoint(folder: &Path) -> String {
    let started = Instant::now();
    let mut rpc = loop {
        match UnixStream::connect(folder.join("rpc.sock")) {
            Ok(stream) => break stream,
            Err(error) => assert!(started.elapsed() < START_TIMEOUT, "the target has not started: {error}"),
        }
        std::thread::sleep(Duration::from_millis(10));
    };
    rpc.write_all(br#"{"jsonrpc": "2.0", "id": 1, "method": "s3_get_listeners"}"#)
        .unwrap();
    let response: Value = serde_json::Deserializer::from_reader(rpc)
        .into_iter()
        .next()
        .unwrap()
        .unwrap();
    format!("http://{}", response["result"][0]["address"].as_str().unwrap())
}

/// What one kind of session writes in scattered pieces, the other reads in one.
fn check_gusli(folder: &Path, random: &mut fastrand::Rng) {
    let open = |fast_paths| {
        let mut options = Options::default();
        options.fast_paths = fast_paths;
        Device::open(
            &DeviceConfig::new("11", Location::Socket(folder.join("gusli.sock"))),
            &options,
        )
        .unwrap()
    };
    for writer_is_extended in [true, false] {
        let (mut writer, mut reader) = (open(writer_is_extended), open(!writer_is_extended));
        let mut source = writer.allocate(1000 * BLOCK).unwrap();
        random.fill(&mut source);
        let expected: Vec<u8> = source.chunks(BLOCK).rev().flatten().copied().collect();
        let segments = source
            .into_chunks(BLOCK)
            .zip((0..1000).rev())
            .map(|(buffer, block)| Segment {
                offset: block * BLOCK as u64,
                buffer,
            });
        writer.run(Request::write_gathered(segments)).into_result().unwrap();
        let read = reader
            .run(Request::read(0, reader.allocate(expected.len()).unwrap()))
            .into_result()
            .unwrap();
        assert!(read.segments()[0].buffer[..] == expected);
    }
}

/// What one transport writes, the other reads, into the middle of its memory.
fn check_s3(endpoint: &str, random: &mut fastrand::Rng) {
    let clients = [Transport::Http, Transport::SharedMemory].map(|transport| {
        let mut config = Config::new(endpoint, "test", "combined");
        (config.transport, config.allows_fallback, config.part_bytes) = (transport, false, 5 << 20);
        Client::new(config).unwrap()
    });
    clients[0].create_bucket("combined").unwrap();
    for (writer, reader) in [(&clients[0], &clients[1]), (&clients[1], &clients[0])] {
        for bytes in [0, 1, 70_000, (12 << 20) + 3] {
            let (mut source, mut adopted) = (writer.allocate(bytes + 7).unwrap(), vec![0; bytes]);
            random.fill(source.as_mut_slice().unwrap());
            let expected = &source.as_slice().unwrap()[7..];
            let stored = writer.put("combined", "a key/é", &source, 7..).unwrap();

            let (mut target, offset) = (reader.allocate(bytes + 200).unwrap(), bytes / 3);
            let report = reader
                .get("combined", "a key/é", offset as u64, &mut target, 100..)
                .unwrap();
            assert_eq!(
                (report.bytes, report.object_bytes, report.etag),
                ((bytes - offset) as u64, bytes as u64, stored.etag)
            );
            assert!(target.as_slice().unwrap() == [&[0; 100], &expected[offset..], &vec![0; 100 + offset]].concat());

            // SAFETY: the vector outlives the memory, and is not touched meanwhile.
            reader
                .get(
                    "combined",
                    "a key/é",
                    0,
                    &mut unsafe { reader.adopt(adopted.as_mut_ptr(), bytes) },
                    ..,
                )
                .unwrap();
            assert!(adopted == expected);
        }
    }
    clients[1].delete("combined", "a key/é").unwrap();
    assert!(
        clients[0]
            .head("combined", "a key/é")
            .unwrap_err()
            .to_string()
            .contains("404")
    );
}

fn run_client(folder: &Path) -> ExitCode {
    let (endpoint, mut random) = (s3_endpoint(folder), fastrand::Rng::with_seed(1));
    check_gusli(folder, &mut random);
    check_s3(&endpoint, &mut random);
    println!("verified Gusli and S3");
    ExitCode::SUCCESS
}

fn run_both() -> ExitCode {
    let folder = tempfile::tempdir().unwrap();
    // SAFETY: this process has one thread so far.
    let child = unsafe { libc::fork() };
    assert!(child >= 0, "cannot fork");
    if child == 0 {
        // SAFETY: it takes no pointers. The target must not outlive a parent that has failed.
        unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGTERM) };
        return run_target(&folder.keep());
    }
    let (outcome, mut status) = (run_client(folder.path()), 0);
    // SAFETY: the child has not been waited for, so the id is still its own, and the output is a local.
    unsafe {
        libc::kill(child, libc::SIGTERM);
        assert_eq!(libc::waitpid(child, &raw mut status, 0), child);
    }
    assert_eq!(status, 0, "the target did not stop cleanly");
    outcome
}

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["target", folder] => run_target(folder.as_ref()),
        ["client", folder] => run_client(folder.as_ref()),
        _ => run_both(),
    }
}
