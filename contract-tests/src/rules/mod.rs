//! What each case holds an adapter to.

mod list;
mod rule;

pub use list::RULES;
pub use rule::Rule;

/// The rule that names the case, or else its area.
pub(crate) fn of_case(area: &str, case: &str) -> Option<&'static Rule> {
    let naming = |name: &str| RULES.iter().find(|rule| rule.cases.contains(&name));
    naming(case).or_else(|| naming(&format!("{area}::")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_case_has_a_rule_and_every_rule_names_real_cases() {
        let cases = crate::cases::all();
        for case in &cases {
            assert!(of_case(case.area, case.name).is_some(), "{} has no rule", case.name);
        }
        for name in RULES.iter().flat_map(|rule| rule.cases) {
            let is_named = |case: &crate::cases::Case| {
                *name == case.name || *name == format!("{}::", case.area)
            };
            assert!(cases.iter().any(is_named), "no case is named {name}");
        }
    }
}
