use ferrybus_contract_tests::Target;
use my_adapter::Nats;

fn main() -> std::process::ExitCode {
    let url = std::env::var("FERRYBUS_URL").unwrap_or("nats://127.0.0.1:4222".into());
    let target = Target::new("mine", &url, async |url| Nats::connect(&url).await);
    ferrybus_contract_tests::run(target.hasty_options("lease=5s"))
}
