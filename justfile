set positional-arguments

# List the recipes
default:
    @just --list

# Run every check, as CI does
test:
    scripts/test

# Run the contract suite, on every broker or on those named
contract *brokers:
    scripts/test contract "$@"

# Compare ferrybus with the raw clients
bench *filter:
    cargo bench -p ferrybus-benches --bench brokers -- "$@"
