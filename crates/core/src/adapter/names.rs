use std::collections::BTreeMap;

use crate::Result;
use crate::name::{SEPARATOR, check_name};

/// Makes the names of broker resources, by joining parts with `--`.
///
/// No part holds `--`, and a name has one or three parts after its namespace. So two different
/// things never share a name, with or without a namespace. The URL's `alias` options replace single
/// names with those of resources that exist already.
#[derive(Clone, Debug, Default)]
pub struct Names {
    prefix: String,
    aliases: BTreeMap<String, String>,
}

impl Names {
    /// Names that all start with this namespace.
    pub fn in_namespace(namespace: &str) -> Result<Self> {
        check_name("namespace", namespace)?;
        Ok(Self { prefix: format!("{namespace}{SEPARATOR}"), ..Self::default() })
    }

    /// Uses `theirs` in place of `ours`, which is written with or without the namespace.
    pub(super) fn add_alias(&mut self, ours: &str, theirs: &str) -> Result<()> {
        let problem =
            if theirs.is_empty() || theirs.len() > 255 || theirs.contains(char::is_control) {
                format!("the alias of {ours:?} must have 1 to 255 bytes, and no control character")
            } else if self.aliases.insert(self.bare(ours).to_owned(), theirs.to_owned()).is_some() {
                format!("{ours:?} has two aliases")
            } else {
                return Ok(());
            };
        Err(super::errors::bad_url(problem))
    }

    fn bare<'a>(&self, name: &'a str) -> &'a str {
        // With its namespace a name has an even number of parts.
        let has_namespace = name.split(SEPARATOR).count().is_multiple_of(2);
        name.strip_prefix(&self.prefix).filter(|_| has_namespace).unwrap_or(name)
    }

    /// Whether a name that these methods gave is someone else's, and so must be used as it is.
    pub fn is_alias(&self, resource: &str) -> bool {
        self.aliases.values().any(|theirs| theirs == resource)
    }

    /// Whether any resource is someone else's.
    pub fn has_aliases(&self) -> bool {
        !self.aliases.is_empty()
    }

    /// The name of a topic or a group by itself.
    pub fn plain(&self, name: &str) -> String {
        self.aliases.get(name).cloned().unwrap_or_else(|| format!("{}{name}", self.prefix))
    }

    /// The name of something that one group keeps for one topic, such as its dead letters.
    pub fn of_group(&self, topic: &str, group: &str, role: &str) -> String {
        self.plain(&[topic, group, role].join(SEPARATOR))
    }

    /// The topic and group for which [`of_group`](Self::of_group) gives this name, if there are any.
    pub fn group_of(&self, resource: &str, role: &str) -> Option<(String, String)> {
        let (topic, rest) = self.ours(resource)?.split_once(SEPARATOR)?;
        let group = rest.strip_suffix(role)?.strip_suffix(SEPARATOR)?;
        check_name("topic", topic).and(check_name("group", group)).ok()?;
        Some((topic.to_owned(), group.to_owned()))
    }

    /// The same for a group that is kept under the [`plain`](Self::plain) name of its topic.
    pub fn group_on(&self, resource: &str, group: &str) -> Option<(String, String)> {
        let topic = self.ours(resource).filter(|topic| check_name("topic", topic).is_ok())?;
        Some((topic.to_owned(), group.to_owned()))
    }

    fn ours<'a>(&'a self, resource: &'a str) -> Option<&'a str> {
        let aliased = self.aliases.iter().find(|alias| alias.1 == resource);
        aliased.map(|alias| &**alias.0).or(resource.strip_prefix(&self.prefix))
    }

    /// A new name for the resource of a temporary subscription.
    pub fn temporary(&self, topic: &str) -> String {
        self.of_group(topic, "_temporary", &format!("{:032x}", uuid::Uuid::now_v7().as_u128()))
    }

    /// The name of an empty resource that records a fact about a topic by existing.
    pub fn marker(&self, topic: &str, fact: &str) -> String {
        // No group's name starts with `_`.
        self.of_group(topic, "_is", fact)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn names_that_could_be_confused_are_refused() {
        for name in ["", "a--b", "-a", "a-", "_is", "a b", "é", "a\n", &"x".repeat(65)] {
            assert!(check_name("topic", name).is_err(), "{name:?}");
        }
        assert!(check_name("topic", "Orders.v2_eu-west").is_ok());
    }

    #[test]
    fn a_group_is_found_in_its_own_namespace_alone() {
        let (mut ours, bare) = (Names::in_namespace("n").unwrap(), Names::default());
        ours.add_alias("t--aliased--dead", "theirs").unwrap();
        let found = |names: &Names, resource| names.group_of(resource, "dead").map(|it| it.1);
        assert_eq!(found(&ours, "n--t--g--dead").unwrap(), "g");
        assert_eq!(found(&ours, "theirs").unwrap(), "aliased");
        assert_eq!([found(&bare, "n--t--g--dead"), found(&ours, "n--g--dead")], [None, None]);
    }

    #[test]
    fn different_things_never_share_a_name() {
        let parts = ["a", "a-a", "a.a", "dead"];
        let mut seen = HashSet::new();
        for names in parts
            .map(|part| Names::in_namespace(part).unwrap())
            .into_iter()
            .chain([Names::default()])
        {
            for topic in parts {
                assert!(
                    seen.insert(names.plain(topic)) && seen.insert(names.marker(topic, "dead"))
                );
                assert!(
                    parts.iter().all(|group| seen.insert(names.of_group(topic, group, "dead")))
                );
            }
        }
    }
}
