fn main() -> anyhow::Result<()> {
    ferrybus::register_scheme("nats", async |url| my_adapter::Nats::connect(&url).await)?;
    ferrybus_chaos::run()
}
