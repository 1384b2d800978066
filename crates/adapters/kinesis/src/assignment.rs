//! Which shards an instance should take or give up. Every instance works it out alone, from the same
//! table. It does no I/O.

use std::collections::BTreeSet;

use ferrybus_adapter_kit::fair_share;

use crate::stream::Shard;
use crate::table::{Claim, Roster};

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Plan {
    /// The shards that no member holds, if we are below our share.
    pub free: Vec<String>,
    /// How many shards we should hold.
    pub share: usize,
}

/// A key's records in a parent are older than those in its child. So a child waits for its parents,
/// unless they have expired.
fn workable<'a>(shards: &'a [Shard], roster: &'a Roster) -> BTreeSet<&'a String> {
    let is_ended = |id: &String| roster.claims.get(id).is_some_and(|claim| claim.is_ended);
    // One that has expired may still have records with its holder.
    let is_held =
        |claim: &Claim| claim.owner.as_ref().is_some_and(|id| roster.members.contains_key(id));
    let held = roster.claims.iter().filter(|claim| is_held(claim.1)).map(|claim| claim.0);
    let pending = BTreeSet::from_iter(
        shards.iter().map(|shard| &shard.id).chain(held).filter(|id| !is_ended(id)),
    );
    let waiting = shards.iter().filter(|shard| shard.parents.iter().any(|id| pending.contains(id)));
    &pending - &waiting.map(|shard| &shard.id).collect()
}

pub(crate) fn plan(us: &str, stream: &str, shards: &[Shard], roster: &Roster) -> Plan {
    let workable = workable(shards, roster);
    let holder = |shard: &String| {
        roster.claims.get(shard)?.owner.as_deref().filter(|id| roster.members.contains_key(*id))
    };
    let holders = Vec::from_iter(workable.iter().filter_map(|shard| holder(shard)));
    let count = |member: &str| holders.iter().filter(|holder| **holder == member).count();
    let share = fair_share(us, stream, workable.len(), &roster.members, &holders);
    let free = workable.iter().filter(|shard| count(us) < share && holder(shard).is_none());
    Plan { free: free.map(|shard| (*shard).clone()).collect(), share }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use ferrybus_adapter_kit::Heartbeat;

    use super::*;

    fn shards(all: &[(&str, &[&str])]) -> Vec<Shard> {
        let shard = |(id, parents): &(&str, &[&str])| Shard {
            id: (*id).into(),
            is_open: true,
            parents: parents.iter().map(|id| (*id).into()).collect(),
        };
        all.iter().map(shard).collect()
    }

    /// An owner of "" means that the shard has ended.
    fn roster(members: &[&str], claims: &[(&str, &str)]) -> Roster {
        let pulse = Heartbeat { count: 0, timeout: Duration::ZERO };
        let claim = |owner: &str| Claim {
            owner: Some(owner.into()),
            is_ended: owner.is_empty(),
            checkpoint: None,
        };
        Roster {
            members: members.iter().map(|id| ((*id).into(), pulse)).collect(),
            claims: claims.iter().map(|(id, owner)| ((*id).into(), claim(owner))).collect(),
        }
    }

    #[test]
    fn a_merged_shard_waits_for_both_parents_unless_they_have_expired() {
        let all = shards(&[("1", &["0"]), ("2", &["0"]), ("3", &["1", "2"])]);
        let free = |claims| plan("a", "s", &all, &roster(&["a"], claims)).free;
        assert_eq!(free(&[]), ["1", "2"]);
        assert_eq!(free(&[("1", "")]), ["2"]);
        assert!(free(&[("0", "a")]).is_empty());
        assert_eq!(free(&[("1", ""), ("2", "")]), ["3"]);
    }

    #[test]
    fn shares_add_up_and_move_as_little_as_they_can() {
        let all = shards(&[("0", &[]), ("1", &[]), ("2", &[]), ("3", &[])]);
        let held = roster(&["a", "b", "c"], &[("0", "c"), ("1", "c"), ("2", "c"), ("3", "gone")]);
        let plans = ["a", "b", "c"].map(|us| plan(us, "s", &all, &held));
        assert_eq!(plans.each_ref().map(|plan| plan.share), [1, 1, 2]);
        assert!(plans[0].free == ["3"] && plans[2].free.is_empty());
    }
}
