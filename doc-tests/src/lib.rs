//! The Rust in the README and the docs, as tests. `build.rs` makes them.
#![cfg(test)]

use std::fmt::Debug;

use parking_lot::Mutex;

include!(concat!(env!("OUT_DIR"), "/pages.rs"));

/// The programs make files in the current folder, so each gets a new one, and they take turns.
fn run<E: Debug>(main: fn() -> Result<(), E>) {
    static TURN: Mutex<()> = Mutex::new(());
    let (_turn, folder) = (TURN.lock(), tempfile::tempdir().expect("a folder"));
    std::env::set_current_dir(&folder).expect("it can be entered");
    let result = main();
    std::env::set_current_dir(env!("CARGO_MANIFEST_DIR")).expect("the crate's folder");
    result.expect("the program succeeds");
}
