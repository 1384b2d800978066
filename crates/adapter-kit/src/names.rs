//! Names for a broker that refuses some of those that ferrybus allows.

use ferrybus_core::adapter::stable_hash;

/// For a name that the broker would refuse: its start, then `---` and a hash of the whole. No other
/// name holds `---`.
pub fn hashed_name(name: &str, max_bytes: usize) -> String {
    let start = &name[..name.floor_char_boundary(max_bytes - 19)];
    format!("{}---{:016x}", start.replace('.', "_"), stable_hash(name.as_bytes()))
}

/// Whether [`hashed_name`] may have made it.
pub fn is_hashed(name: &str) -> bool {
    name.contains("---")
}

#[cfg(test)]
mod tests {
    #[test]
    fn hashed_names_keep_their_form_between_releases() {
        assert_eq!(super::hashed_name("order-1", 23), "orde---491b422e3af0d9a5");
        assert_ne!(super::hashed_name("a.b", 80), super::hashed_name("a_b", 80));
    }
}
