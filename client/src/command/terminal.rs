//! Printing text that others have chosen, to a reader that may have gone.

use std::io::Write;

use signal_hook::consts::SIGPIPE;
use signal_hook::low_level::emulate_default_handler;

/// Spells control characters out, so that a key can neither drive the terminal nor forge a line.
pub fn harmless(text: impl ToString) -> String {
    let mut shown = String::new();
    for letter in text.to_string().chars() {
        if letter.is_control() {
            shown.extend(letter.escape_debug());
        } else {
            shown.push(letter);
        }
    }
    shown
}

/// Writes to standard output. If its reader has gone, as `head` does, the process ends as other tools do.
pub fn print(bytes: impl AsRef<[u8]>) -> std::io::Result<()> {
    let mut out = std::io::stdout().lock();
    match out.write_all(bytes.as_ref()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => emulate_default_handler(SIGPIPE),
        outcome => outcome,
    }
}
