mod locate;

use std::path::{Path, PathBuf};

use locate::Spdk;

const SOURCES: [&str; 5] = ["shim.c", "examine.c", "log.c", "memory.c", "object_bdev.c"];

/// SPDK's modules register themselves in constructors that nothing refers to, so the linker must keep all of each.
fn link_arguments(spdk: &Spdk) -> Vec<String> {
    let folders: Vec<&Path> = spdk
        .libraries
        .iter()
        .filter_map(|flag| flag.strip_prefix("-L"))
        .map(Path::new)
        .collect();
    let (mut own, mut system) = (Vec::new(), Vec::new());
    for flag in &spdk.libraries {
        let name = flag
            .strip_prefix("-l")
            .filter(|name| name.starts_with("spdk_") || name.starts_with("rte_"));
        let archive = name.and_then(|name| {
            folders
                .iter()
                .map(|folder| folder.join(format!("lib{name}.a")))
                .find(|path| path.exists())
        });
        let argument = archive.map_or(flag.clone(), |path| path.display().to_string());
        let list = if name.is_some() { &mut own } else { &mut system };
        if !list.contains(&argument) {
            list.push(argument);
        }
    }
    if own.iter().any(|argument| argument.starts_with("-l")) {
        system.extend(folders.iter().map(|folder| format!("-Wl,-rpath,{}", folder.display())));
    }
    if spdk.is_fallback {
        // shim.c says why.
        let wrapped = [
            "rte_eal_init",
            "sigaction",
            "spdk_thread_set_cpumask",
            "spdk_nvme_ctrlr_get_regs_csts",
        ];
        system.extend(wrapped.map(|function| format!("-Wl,--wrap={function}")));
    }
    let around = |argument: &str| vec![argument.to_owned()];
    [
        around("-Wl,--push-state,--whole-archive,--no-as-needed"),
        own,
        around("-Wl,--pop-state"),
        system,
        around("-lc"),
    ]
    .concat()
}

fn main() {
    let spdk = match locate::locate() {
        Ok(spdk) => spdk,
        Err(message) => return println!("cargo::error={message}"),
    };
    println!("cargo::metadata=link_arguments={}", link_arguments(&spdk).join("\t"));
    SOURCES
        .iter()
        .chain(&["shim.h", "versions.h"])
        .for_each(|file| println!("cargo::rerun-if-changed={file}"));

    let includes: Vec<String> = spdk
        .include_folders
        .iter()
        .map(|folder| format!("-isystem{}", folder.display()))
        .collect();
    cc::Build::new()
        .files(SOURCES)
        .flags(&includes)
        .define("_GNU_SOURCE", None)
        .compile("kantele_shim");
    let bindings = bindgen::builder()
        .header("shim.h")
        .clang_args(includes)
        .allowlist_item("kantele_.*|KANTELE_.*|SPDK_RPC_RUNTIME|SPDK_JSONRPC_ERROR_.*|SPDK_MALLOC_DMA|spdk_log_level")
        .allowlist_function("spdk_(bdev|thread|poller|json|jsonrpc|rpc|env_get|app)_.*|spdk_(zmalloc|free|log|put_io_channel|get_thread)")
        .allowlist_function("spdk_subsystem_(init|fini)_next")
        // Their layouts differ between versions, and some defeat bindgen. Only the shim looks inside.
        .opaque_type("spdk_(bdev|nvme_.*|app_opts|bdev_(opts|io_stat|ext_io_opts|nvme_.*)|dif_.*|uuid|json_val)")
        .generate_comments(false)
        .layout_tests(false)
        .prepend_enum_name(false)
        .generate()
        .expect("could not read SPDK's headers; is libclang-dev installed?");
    let output = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it")).join("spdk.rs");
    bindings.write_to_file(output).expect("the output folder is writable");
}
