//! Bugs that the contract suite must catch, planted inside the NATS adapter and the kit.
//!
//! The build script copies the source of both, and adds every bug behind a switch. So one build has
//! them all, and the product has none. `tests/mutants.rs` runs each in a process of its own.

mod list;

pub use list::{MUTANTS, Mutant};
