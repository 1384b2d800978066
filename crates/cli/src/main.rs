//! The `ferrybus` command, with the adapters that its features turn on.

fn main() -> std::process::ExitCode {
    ferrybus_cli::run()
}
