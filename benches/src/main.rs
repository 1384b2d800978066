//! `just bench`.

use ferrybus_benches::{Backend, compare};

fn main() -> anyhow::Result<()> {
    compare(Backend::all())
}
