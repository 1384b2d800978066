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

# Check that the suite catches each bug that is planted in an adapter: just mutants [RUNS]
mutants runs="1":
    FERRYBUS_MUTANT_RUNS="$1" FERRYBUS_WRITE_PAGES=1 cargo test --workspace --all-features --locked --test mutants -- --include-ignored

# Run publishers and consumers under faults: just chaos [BROKER] [FAULT...]
chaos *arguments:
    cargo run --locked --release -p ferrybus-chaos -- "$@"

# Run the runtime over simulated brokers under seeded faults: just simulate [PROFILE] [--seeds N | --seed N]
simulate *arguments:
    cargo run --locked --profile simulation -p ferrybus-simulation -- "$@"

# Fuzz the parsers: just fuzz [SECONDS] [PARSER...]
fuzz *arguments:
    scripts/fuzz "$@"

# Compare the brokers, and ferrybus with their raw clients: just bench [BROKER] [SCENARIO]
bench *arguments:
    cargo run --locked --release -p ferrybus-benches -- "$@"

# The same in every scenario and payload size
bench-full *arguments:
    cargo run --locked --release -p ferrybus-benches -- --full "$@"

# List, filter and replay 10,000 and 100,000 dead letters: just bench-dlq [BROKER]
bench-dlq *arguments:
    cargo run --locked --release -p ferrybus-benches -- --dead-letters "$@"

# Compare with other toolkits on Kafka, RabbitMQ and PostgreSQL: just bench-peers [BROKER] [SCENARIO]
bench-peers *arguments:
    scripts/bench-peers "$@"
