//! `--quick-start`: a folder with the default config, and the files that it names.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

pub const CONFIG_FILE: &str = "config.json";
pub const STATE_FILE: &str = "state.json";
const KEY_FILE: &str = "main.key";
const SPARSE_FILES: [(&str, u64); 2] = [("export.img", 1 << 30), ("store.img", 16 << 30)];
const SECRET_BYTES: usize = 20;

/// Makes the folder the working directory, and fills it if it has no config yet.
pub fn enter(folder: Option<&Path>) -> Result<(), String> {
    let folder = match folder {
        Some(folder) => folder.to_owned(),
        None => default_folder().ok_or("there is no home folder; name one, as in --quick-start FOLDER")?,
    };
    let folder = prepare(&folder).map_err(|cause| format!("cannot set up {}: {cause}", folder.display()))?;
    suggest_commands(&folder);
    Ok(())
}

fn default_folder() -> Option<PathBuf> {
    let named = std::env::var_os("XDG_DATA_HOME").filter(|folder| !folder.is_empty());
    let data_home = named
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".local/share")))?;
    Some(data_home.join("kantele"))
}

/// Returns the folder's absolute path.
fn prepare(folder: &Path) -> io::Result<PathBuf> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    std::env::set_current_dir(folder)?;
    // Beside a config, nothing is made: a store's file that has gone missing must not be replaced by a blank one.
    if !Path::new(CONFIG_FILE).try_exists()? {
        eprintln!(
            "Creating a config, a secret and two sparse files in {}",
            folder.display()
        );
        make_files()?;
    }
    std::env::current_dir()
}

/// The config comes last, so that the next start finishes what a crash has cut short.
fn make_files() -> io::Result<()> {
    for (name, bytes) in SPARSE_FILES {
        fill_if_empty(name, |file| file.set_len(bytes))?;
    }
    let mut secret = [0; SECRET_BYTES];
    getrandom::fill(&mut secret).map_err(io::Error::other)?;
    fill_if_empty(KEY_FILE, |mut file| file.write_all(hex::encode(secret).as_bytes()))?;

    let mut config = tempfile::NamedTempFile::new_in(".")?;
    config.write_all(include_bytes!("../configs/default.json"))?;
    config.as_file().sync_all()?;
    config.persist_noclobber(CONFIG_FILE)?;
    File::open(".")?.sync_all()
}

/// Makes a private file, and leaves one that has contents as it is.
fn fill_if_empty(name: &str, fill: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let file = File::options().create(true).append(true).mode(0o600).open(name)?;
    if file.metadata()?.len() == 0 {
        fill(&file)?;
    }
    file.sync_all()
}

fn suggest_commands(folder: &Path) {
    let for_shell = |path: PathBuf| shell_words::quote(&path.to_string_lossy()).into_owned();
    let program = std::env::current_exe().unwrap_or("kantele".into());
    let client = for_shell(program.with_file_name("kantele-client"));
    let program = for_shell(program);
    let key = for_shell(folder.join(KEY_FILE));
    let socket = for_shell(folder.join("gusli.sock"));
    eprintln!(
        "Starting Kantele in {}; Ctrl-C stops it. With the default config, try in another terminal:

    export AWS_ENDPOINT_URL=http://127.0.0.1:9000 AWS_ACCESS_KEY_ID=main
    export AWS_SECRET_ACCESS_KEY=$(cat {key})
    {client} mb s3://demo
    echo hello | {client} cp - s3://demo/hello
    {client} ls s3://demo
    {client} bench gusli --socket {socket} --id 11
    {program} rpc s3_get_store
",
        folder.display()
    );
}
