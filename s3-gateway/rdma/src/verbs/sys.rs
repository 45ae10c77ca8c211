//! rdma-core's libraries, loaded when first needed.

use std::sync::LazyLock;

pub use bindings::*;

use crate::Error;

#[allow(warnings, clippy::all, clippy::pedantic, clippy::undocumented_unsafe_blocks)]
mod bindings {
    include!(concat!(env!("OUT_DIR"), "/rdma.rs"));
}

macro_rules! library {
    ($function:ident, $bindings:ident, $file:literal) => {
        pub fn $function() -> Result<&'static $bindings, Error> {
            // SAFETY: the bindings were generated from this library's headers, and it is never unloaded.
            static LIBRARY: LazyLock<Option<$bindings>> = LazyLock::new(|| unsafe { $bindings::new($file) }.ok());
            LIBRARY.as_ref().ok_or(Error::NoLibrary($file))
        }
    };
}

library!(load_verbs, Verbs, "libibverbs.so.1");
library!(load_cm, Cm, "librdmacm.so.1");
library!(load_mlx5, Mlx5, "libmlx5.so.1");

/// For use once a device has been opened.
pub fn verbs() -> &'static Verbs {
    load_verbs().expect("opening a device has loaded it")
}

pub fn cm() -> &'static Cm {
    load_cm().expect("opening a device has loaded it")
}
