fn main() -> anyhow::Result<()> {
    ferrybus::register_scheme("nats", async |url| my_adapter::Nats::connect(&url).await)?;
    let url = std::env::var("FERRYBUS_URL")?;
    ferrybus_benches::compare(vec![ferrybus_benches::Backend::at("mine", &url, 50_000)])
}
