//! `kantele rpc`: managing a target with no checkout and no SPDK at hand. It runs the plugin of `rpc.py`, so the two agree.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

const PLUGIN: &str = include_str!("../scripts/rpc_plugin/kantele_rpc.py");
const TOOL: &str = include_str!("../scripts/rpc_plugin/standalone.py");
/// Takes both sources from its arguments, since there may be no folder to write them to.
const BOOTSTRAP: &str = "\
import sys, types
plugin = sys.modules['kantele_rpc'] = types.ModuleType('kantele_rpc')
exec(sys.argv.pop(1), vars(plugin))
exec(sys.argv.pop(1))
";

/// Becomes the tool. It returns only if it cannot, with the reason.
pub fn become_tool(arguments: &[OsString]) -> String {
    let mut python = Command::new("python3");
    // With -I, no file in the working directory can stand in for a module.
    python.args(["-I", "-c", BOOTSTRAP, PLUGIN, TOOL]);
    let cause = python.args(arguments).exec();
    format!("rpc needs python3, 3.9 or newer: {cause}")
}
