//! Hashes that are stored, and so never change.

use crate::Message;

/// A hash that never changes between releases, for placing keys: 64-bit FNV-1a, then MurmurHash3's
/// finaliser.
pub fn stable_hash<'a>(bytes: impl IntoIterator<Item = &'a u8>) -> u64 {
    let mut hash = bytes.into_iter().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
        (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3)
    });
    for factor in [0xff51_afd7_ed55_8ccd, 0xc4ce_b9fe_1a85_ec53] {
        hash = (hash ^ (hash >> 33)).wrapping_mul(factor);
    }
    hash ^ (hash >> 33)
}

/// Recognises a message when it is delivered again, even if it has no id.
pub fn fingerprint(message: &Message) -> u64 {
    let key = message.key().map_or(&[][..], |key| key);
    stable_hash(key.iter().chain(message.headers().as_packed()).chain(message.body()))
}

#[cfg(test)]
mod tests {
    #[test]
    fn keys_keep_their_place_between_releases() {
        assert_eq!(super::stable_hash(b"order-1"), 0x491b_422e_3af0_d9a5);
    }
}
