//! Links SPDK as `spdk-sys` found it. Cargo applies linker arguments only to the package that prints them.

fn main() {
    let arguments = std::env::var("DEP_SPDK_LINK_ARGUMENTS").expect("spdk-sys sets it");
    for argument in arguments.split('\t') {
        println!("cargo::rustc-link-arg={argument}");
    }
    println!("cargo::rerun-if-changed=build.rs");
}
