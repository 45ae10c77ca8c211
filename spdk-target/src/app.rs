//! From a parsed command line to an exit status.
//!
//! The calling thread becomes SPDK's main reactor. A second thread applies the config, as a client of the RPC server.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{anyhow, bail};
use kantele_runtime::tcp_listener;

use crate::launch::Launch;
use crate::loader::Loader;
use crate::spdk::framework::{self, Ending};
use crate::spdk::{AppThread, logger};
use crate::{exit, process, rpc_socket, subsystems, vitals};

/// Runs the target until it is stopped. After a failure it does not return, but prints the reason and exits.
pub fn run(launch: Launch) -> ExitCode {
    if let Err(error) = run_spdk(launch) {
        exit::note_failure(error);
    }
    exit::finish()
}

fn run_spdk(launch: Launch) -> anyhow::Result<()> {
    prepare_process(&launch)?;
    subsystems::register(&launch)?;

    let first_socket = if launch.wait_for_rpc {
        launch.rpc_socket.clone()
    } else {
        rpc_socket::make_private()?
    };
    let mut options = framework::Options {
        flags: launch.spdk_flags.clone(),
        no_huge: launch.no_huge,
        lock_cores: launch.lock_cores,
    };
    // SPDK always waits, since some entries of a config must be applied before its subsystems start.
    options.flags.push("--wait-for-rpc".into());
    options.flags.push("-r".into());
    options.flags.push(first_socket.clone().into());

    let config_thread = std::thread::Builder::new().name("config".into());
    config_thread.spawn(move || apply_config(launch, &first_socket))?;

    match framework::run::<subsystems::Target>(&options) {
        Ending::Stopped => Ok(()),
        Ending::BadFlags => bail!("SPDK refused a flag, as logged above"),
        Ending::FailedToStart => bail!(explain_failed_start(&options)),
    }
}

fn prepare_process(launch: &Launch) -> anyhow::Result<()> {
    process::hold_back_stop_signals();
    tcp_listener::inherit(process::sockets_from_systemd()?)?;
    exit::set_stop_timeout(launch.stop_timeout);
    vitals::set_deadline(launch.device_timeout);
    rpc_socket::require_usable(&launch.rpc_socket)?;
    process::raise_file_limit();
    process::remove_abandoned_trace_files();
    logger::install();
    Ok(())
}

/// SPDK gives no reason, so this names the likeliest.
fn explain_failed_start(options: &framework::Options) -> &'static str {
    if options.no_huge {
        "SPDK could not start, as logged above; most often -s gives it too little memory, or more than there is"
    } else if !has_free_huge_pages() {
        "SPDK could not start: this machine has no free huge pages; reserve some, or pass --no-huge"
    } else {
        "SPDK could not start, as logged above; \
         most often there is too little memory in huge pages, or another process has the core"
    }
}

fn has_free_huge_pages() -> bool {
    let Ok(page_sizes) = std::fs::read_dir("/sys/kernel/mm/hugepages") else {
        return false;
    };
    page_sizes.flatten().any(|page_size| {
        let free_pages = std::fs::read_to_string(page_size.path().join("free_hugepages"));
        free_pages.is_ok_and(|count| count.trim() != "0")
    })
}

/// The life of the config's thread. It ends by making the target ready, or by stopping it.
fn apply_config(mut launch: Launch, socket: &Path) {
    if let Some(state) = &launch.state {
        launch
            .config
            .iter_mut()
            .for_each(|entry| entry.excuse_secret_file(state));
    }
    let loader = Loader {
        socket,
        entries: &launch.config,
        waits_for_rpc: launch.wait_for_rpc,
        ignores_errors: launch.ignore_config_errors,
    };
    let result = loader.run(launch.state);
    // A stop makes calls fail, which is no fault of the config.
    if subsystems::is_stopping() {
        return;
    }
    match result {
        Ok(()) if launch.wait_for_rpc => subsystems::call_on_main_worker(|_| announce_readiness()),
        Ok(()) => {
            let public_socket = launch.rpc_socket.clone();
            subsystems::call_on_main_worker(|app| go_public(app, public_socket));
        }
        Err(error) if subsystems::has_main_worker() => {
            exit::note_failure(error);
            subsystems::call_on_main_worker(subsystems::shut_down);
        }
        // Until our subsystems run, nothing is open that needs closing.
        Err(error) => exit::fail_now(error),
    }
}

/// Moves the RPC server from the private socket to the public one.
fn go_public(app: AppThread, socket: PathBuf) {
    if subsystems::is_stopping() {
        return;
    }
    app.move_rpc_server(&socket);
    rpc_socket::remove_private();
    if rpc_socket::is_ours(&socket) {
        announce_readiness();
    } else {
        exit::note_failure(anyhow!(
            "the RPC socket {socket:?} has been taken meanwhile; choose another with -r"
        ));
        subsystems::shut_down(app);
    }
}

fn announce_readiness() {
    for address in tcp_listener::unused() {
        log::warn!("systemd listens on {address}, but no listener has that address, so its clients get no answer");
    }
    framework::note_serving();
    log::info!("Kantele is ready");
}
