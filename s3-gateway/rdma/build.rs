//! Binds the system's rdma-core for loading at run time, so that both programs start where it is not installed.

use std::path::PathBuf;

const HEADERS: &str = "#include <infiniband/verbs.h>\n#include <infiniband/mlx5dv.h>\n#include <rdma/rdma_cma.h>\n";
const LIBRARIES: [(&str, &str); 3] = [
    (
        "Verbs",
        "_ibv_query_gid_table|ibv_(query_device|query_port|alloc_pd|dealloc_pd|reg_mr_iova2|reg_dmabuf_mr|dereg_mr\
         |create_cq|destroy_cq|modify_qp|destroy_qp|qp_to_qp_ex|create_ah|destroy_ah|create_srq|destroy_srq\
         |wc_status_str)",
    ),
    (
        "Cm",
        "rdma_(get_devices|free_devices|create_event_channel|destroy_event_channel|create_id|destroy_id|set_option\
         |resolve_addr|resolve_route|create_qp_ex|connect|bind_addr|listen|accept|get_src_port|get_cm_event\
         |ack_cm_event|event_str)",
    ),
    ("Mlx5", "mlx5dv_(is_supported|create_qp|qp_ex_from_ibv_qp_ex)"),
];

fn builder() -> bindgen::Builder {
    bindgen::builder()
        .header_contents("rdma.h", HEADERS)
        .generate_comments(false)
        .layout_tests(false)
        .derive_default(true)
        .derive_debug(false)
        .prepend_enum_name(false)
        .wrap_unsafe_ops(true)
}

fn main() {
    let missing = "could not read rdma-core's headers; run scripts/setup.sh, or install libibverbs-dev, librdmacm-dev and libclang-dev";
    let types = builder()
        .allowlist_type("ibv_.*|verbs_context|_compat_ibv_port_attr|rdma_.*|mlx5dv_(qp|dc)_.*")
        .allowlist_var("IBV_.*|RDMA_OPTION_.*");
    let mut bindings = types.generate().expect(missing).to_string();
    for (name, functions) in LIBRARIES {
        let library = builder()
            .allowlist_function(functions)
            .allowlist_recursively(false)
            .dynamic_library_name(name);
        bindings += &library.generate().expect(missing).to_string();
    }
    let output = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it")).join("rdma.rs");
    std::fs::write(output, bindings).expect("the output folder is writable");
    println!("cargo::rerun-if-changed=build.rs");
}
