//! The whole contract suite, on this adapter.

use ferrybus_contract_tests::Target;
use toy_adapter::Toy;

fn main() -> std::process::ExitCode {
    ferrybus_contract_tests::run(Target::new("toy", "toy://", async |url| Toy::open(&url)))
}
