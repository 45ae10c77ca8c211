//! From a parsed command line to an exit status.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use anyhow::{Context, anyhow};

use crate::loader::{ConfigEntry, Loader};
use crate::spdk::framework::{self, Ending};
use crate::spdk::{AppThread, logger};
use crate::{log_output, process, subsystems, vitals};

pub struct Launch {
    /// Flags that go to SPDK as they are.
    pub spdk_flags: Vec<OsString>,
    pub rpc_socket: PathBuf,
    pub no_huge: bool,
    pub lock_cores: bool,
    pub busy_poll: bool,
    pub stop_timeout: Duration,
    pub device_timeout: Duration,
    /// All reactors if absent.
    pub gusli_cores: Option<Vec<u32>>,
    pub s3_cores: Option<Vec<u32>>,
    pub config: Vec<ConfigEntry>,
    pub wait_for_rpc: bool,
    pub ignore_config_errors: bool,
}

/// The first reason for which the target could not start.
static FAILURE: Mutex<Option<anyhow::Error>> = Mutex::new(None);
/// Holds the socket on which the config is applied.
static PRIVATE_FOLDER: Mutex<Option<tempfile::TempDir>> = Mutex::new(None);

static STOP_TIMEOUT: OnceLock<Duration> = OnceLock::new();

/// Giving up loses nothing: whatever has been acknowledged is already durable.
pub(crate) fn limit_stop() {
    let timeout = *STOP_TIMEOUT.get().expect("it is set before SPDK starts");
    let give_up = move || {
        std::thread::sleep(timeout);
        note_failure(anyhow!(
            "gave up stopping after {timeout:?}; most often a bdev does not complete its I/O"
        ));
        exit_with_failure()
    };
    // Without the thread, the stop only has no limit.
    let _ = std::thread::Builder::new().name("stop-timeout".into()).spawn(give_up);
}

pub(crate) fn note_failure(error: anyhow::Error) {
    FAILURE.lock().unwrap().get_or_insert(error);
}

/// The lock stays held, so that only one thread has the last word.
fn exit_with_failure() -> ! {
    let failure = FAILURE.lock().unwrap();
    PRIVATE_FOLDER.lock().unwrap().take();
    log_output::to_stderr(&format!(
        "kantele: {:#}\n",
        failure.as_ref().expect("a failure has been noted")
    ));
    process::exit_now(1)
}

pub fn run(launch: Launch) -> ExitCode {
    if let Err(error) = start(launch) {
        note_failure(error);
    }
    if FAILURE.lock().unwrap().is_some() {
        exit_with_failure();
    }
    PRIVATE_FOLDER.lock().unwrap().take();
    ExitCode::SUCCESS
}

fn start(launch: Launch) -> anyhow::Result<()> {
    process::hold_back_stop_signals();
    STOP_TIMEOUT.get_or_init(|| launch.stop_timeout);
    vitals::set_deadline(launch.device_timeout);
    process::check_rpc_socket(&launch.rpc_socket)?;
    process::raise_file_limit();
    process::remove_trace_files(|pid| !Path::new(&format!("/proc/{pid}")).exists());
    logger::install();
    subsystems::register(&launch)?;

    // The public socket appears only when the config has been applied, so whoever waits for it finds a whole target.
    let first_socket = if launch.wait_for_rpc {
        launch.rpc_socket.clone()
    } else {
        let folder = tempfile::Builder::new()
            .prefix("kantele-")
            .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
            .tempdir();
        PRIVATE_FOLDER
            .lock()
            .unwrap()
            .insert(folder.context("cannot make a temporary folder")?)
            .path()
            .join("rpc")
    };
    process::check_rpc_socket(&first_socket)?;
    let flags = [
        launch.spdk_flags.clone(),
        vec!["--wait-for-rpc".into(), "-r".into(), first_socket.clone().into()],
    ]
    .concat();
    let (no_huge, lock_cores) = (launch.no_huge, launch.lock_cores);
    std::thread::Builder::new()
        .name("config".into())
        .spawn(move || load(&launch, &first_socket))?;

    match framework::run::<subsystems::Target>(&flags, no_huge, lock_cores) {
        Ending::Stopped => Ok(()),
        Ending::BadFlags => Err(anyhow!("SPDK refused a flag, as logged above")),
        Ending::Failed if no_huge => Err(anyhow!(
            "SPDK could not start, as logged above; most often -s gives it too little memory, or more than there is"
        )),
        Ending::Failed if !has_free_huge_pages() => Err(anyhow!(
            "SPDK could not start: this machine has no free huge pages; reserve some, or pass --no-huge"
        )),
        Ending::Failed => Err(anyhow!(
            "SPDK could not start, as logged above; most often there is too little memory in huge pages, or another process has the core"
        )),
    }
}

fn has_free_huge_pages() -> bool {
    let sizes = std::fs::read_dir("/sys/kernel/mm/hugepages")
        .into_iter()
        .flatten()
        .flatten();
    sizes
        .filter_map(|size| std::fs::read_to_string(size.path().join("free_hugepages")).ok())
        .any(|count| count.trim() != "0")
}

fn load(launch: &Launch, socket: &Path) {
    let loader = Loader {
        socket,
        entries: &launch.config,
        waits_for_rpc: launch.wait_for_rpc,
        ignores_errors: launch.ignore_config_errors,
    };
    let result = loader.run();
    if subsystems::is_stopping() {
        return;
    }
    let on_app_thread = |call: Box<dyn FnOnce(AppThread) + Send>| {
        subsystems::main_worker()
            .map(|main| main.call(|| call(AppThread::of_main_worker().expect("this is the main worker"))))
    };
    match result {
        Ok(()) => {
            let public_socket = (!launch.wait_for_rpc).then(|| launch.rpc_socket.clone());
            on_app_thread(Box::new(move |app| {
                if let Some(socket) = public_socket.filter(|_| !subsystems::is_stopping()) {
                    app.move_rpc_server(&socket);
                    PRIVATE_FOLDER.lock().unwrap().take();
                    if !process::listens_on(&socket) {
                        note_failure(anyhow!(
                            "the RPC socket {socket:?} has been taken meanwhile; choose another with -r"
                        ));
                        return subsystems::shut_down(app);
                    }
                }
                log::info!("Kantele is ready");
            }));
        }
        Err(error) => {
            note_failure(error);
            // Until our subsystems run, nothing is open that needs closing.
            on_app_thread(Box::new(subsystems::shut_down)).unwrap_or_else(|| exit_with_failure());
        }
    }
}
