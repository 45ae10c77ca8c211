//! The arguments with which the program links SPDK.

use std::path::{Path, PathBuf};

use crate::locate::Spdk;

/// The functions that the shim replaces in SPDK 20.07. `app.c` and `background.c` say why.
const WRAPPED_IN_FALLBACK: [&str; 5] = [
    "rte_eal_init",
    "sigaction",
    "spdk_thread_set_cpumask",
    "spdk_nvme_ctrlr_get_regs_csts",
    "spdk_zmalloc",
];

pub fn arguments(spdk: &Spdk) -> Vec<String> {
    let flags = &spdk.libraries;
    let folders: Vec<&Path> = flags
        .iter()
        .filter_map(|flag| flag.strip_prefix("-L"))
        .map(Path::new)
        .collect();

    let mut spdk_libraries = Vec::new();
    let mut other_flags = Vec::new();
    let mut has_shared_library = false;
    for flag in flags {
        let Some(name) = spdk_library_name(flag) else {
            push_once(&mut other_flags, flag.clone());
            continue;
        };
        match find_archive(&folders, name) {
            Some(archive) => push_once(&mut spdk_libraries, archive.display().to_string()),
            None => {
                has_shared_library = true;
                push_once(&mut spdk_libraries, flag.clone());
            }
        }
    }

    // SPDK's modules register themselves in constructors that nothing refers to, so the linker must keep all of each.
    let mut arguments = vec!["-Wl,--push-state,--whole-archive,--no-as-needed".to_owned()];
    arguments.extend(spdk_libraries);
    arguments.push("-Wl,--pop-state".into());
    arguments.extend(other_flags);
    if has_shared_library {
        arguments.extend(folders.iter().map(|folder| format!("-Wl,-rpath,{}", folder.display())));
    }
    if spdk.is_fallback {
        arguments.extend(WRAPPED_IN_FALLBACK.map(|function| format!("-Wl,--wrap={function}")));
    }
    // These arguments come after the C library that rustc names, and SPDK's archives need it too.
    arguments.push("-lc".into());
    arguments
}

/// The library that a flag names, if it is one of SPDK's or DPDK's.
fn spdk_library_name(flag: &str) -> Option<&str> {
    let name = flag.strip_prefix("-l")?;
    let is_ours = name.starts_with("spdk_") || name.starts_with("rte_");
    if is_ours { Some(name) } else { None }
}

fn find_archive(folders: &[&Path], name: &str) -> Option<PathBuf> {
    let mut candidates = folders.iter().map(|folder| folder.join(format!("lib{name}.a")));
    candidates.find(|path| path.exists())
}

fn push_once(list: &mut Vec<String>, argument: String) {
    if !list.contains(&argument) {
        list.push(argument);
    }
}
