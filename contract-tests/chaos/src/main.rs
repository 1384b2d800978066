//! `just chaos`.

fn main() -> anyhow::Result<()> {
    ferrybus_chaos::run()
}
