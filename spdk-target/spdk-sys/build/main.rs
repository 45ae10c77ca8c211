//! Finds SPDK, compiles the shim, generates the bindings, and tells the `kantele` package how to link.

mod link;
mod locate;

use std::path::PathBuf;

const SOURCES: [&str; 9] = [
    "app.c",
    "background.c",
    "bdev.c",
    "examine.c",
    "log.c",
    "memory.c",
    "object_bdev.c",
    "subsystem.c",
    "thread.c",
];
const HEADERS: [&str; 2] = ["shim.h", "versions.h"];

fn main() {
    let spdk = match locate::locate() {
        Ok(spdk) => spdk,
        Err(message) => return println!("cargo::error={message}"),
    };
    // The top-level build.rs passes these on to the linker.
    println!("cargo::metadata=link_arguments={}", link::arguments(&spdk).join("\t"));
    for file in SOURCES.iter().chain(&HEADERS) {
        println!("cargo::rerun-if-changed={file}");
    }

    // As system headers, SPDK's raise no warnings.
    let mut include_flags = Vec::new();
    for folder in &spdk.include_folders {
        include_flags.push(format!("-isystem{}", folder.display()));
    }
    compile_shim(&include_flags);
    generate_bindings(&include_flags);
}

fn compile_shim(include_flags: &[String]) {
    cc::Build::new()
        .files(SOURCES)
        .flags(include_flags)
        .define("_GNU_SOURCE", None)
        .compile("kantele_shim");
}

fn generate_bindings(include_flags: &[String]) {
    let bindings = bindgen::builder()
        .header("shim.h")
        .clang_args(include_flags)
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
    let folder = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it"));
    bindings
        .write_to_file(folder.join("spdk.rs"))
        .expect("the output folder is writable");
}
