fn main() -> ferrybus::Result<std::process::ExitCode> {
    ferrybus::register_scheme("nats", async |url| my_adapter::Nats::connect(&url).await)?;
    Ok(ferrybus_cli::run())
}
