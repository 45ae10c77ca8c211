fn main() -> std::process::ExitCode {
    kantele::run(std::env::args_os())
}
