//! When a recurring message is due. Times are milliseconds since 1970.

use croner::parser::{CronParser, FixedTimeRule};
use ferrybus_core::{Error, ErrorKind, Result};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};

const LONGEST_TEXT: usize = 256;
const FIELDS: &str = "its fields are the minute 0-59, the hour 0-23, the day 1-31, the month 1-12 and the weekday 0-7";
/// How late a run may be that [`Missed::Skip`] still lets go.
const TOLERANCE_MS: i64 = 60_000;

/// What becomes of the runs that fell due while no scheduler could fire them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Missed {
    /// Each of them fires, oldest first.
    #[default]
    All,
    /// Only the latest fires.
    Latest,
    /// Only the latest fires, and only if it is less than a minute late.
    Skip,
}

impl Missed {
    /// `all`, `latest` or `skip`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::All => "all",
            Self::Latest => "latest",
            Self::Skip => "skip",
        }
    }

    pub(super) fn parse(text: &str) -> Result<Self> {
        let known =
            [Self::All, Self::Latest, Self::Skip].into_iter().find(|it| it.as_str() == text);
        known.ok_or_else(|| Error::new(ErrorKind::Format, "its policy for missed runs is unknown"))
    }
}

/// A cron expression in a time zone.
///
/// When the clocks change, a fixed time of day, such as `30 2 * * *`, still fires once: at the end
/// of a skipped hour, and in the first pass of a repeated one. An expression with `*` or `/` in its
/// time of day keeps its pace, so it has no runs in a skipped hour, and runs in both passes.
#[derive(Clone, Debug)]
pub struct Cron {
    expression: String,
    zone_name: String,
    missed: Missed,
    pattern: Box<croner::Cron>,
    zone: TimeZone,
}

impl Cron {
    /// `expression` has five fields, from the minute to the day of the week, or six with the second
    /// in front. A seventh names years. `zone` is an IANA name, such as `Europe/Berlin` or `UTC`.
    ///
    /// # Errors
    /// `Config`, if either is wrong or the expression matches no day.
    pub fn new(expression: &str, zone: &str) -> Result<Self> {
        let refuse = |text: String| Error::new(ErrorKind::Config, text);
        if expression.len().max(zone.len()) > LONGEST_TEXT {
            let text = format!("a cron expression and a time zone have up to {LONGEST_TEXT} bytes");
            return Err(refuse(text));
        }
        let parser = CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard).build();
        let pattern = parser.parse(expression).map_err(|cause| {
            let cause = cause.to_string();
            let cause = cause.trim_end_matches('.').escape_debug();
            refuse(format!("bad cron expression {expression:?}: {cause}; {FIELDS}"))
        })?;
        let found = TimeZone::get(zone).ok().filter(|it| !it.is_unknown()).ok_or_else(|| {
            refuse(format!(
                "unknown time zone {zone:?}; use a name such as `Europe/Berlin` or `UTC`"
            ))
        })?;
        let cron = Self {
            expression: expression.to_owned(),
            zone_name: zone.to_owned(),
            missed: Missed::default(),
            pattern: Box::new(pattern),
            zone: found,
        };
        cron.first_after(0).map(|_| cron)
    }

    /// Sets what becomes of missed runs. By default, they all fire.
    #[must_use]
    pub fn missed(self, missed: Missed) -> Self {
        Self { missed, ..self }
    }

    /// The expression, the zone and the policy, as they are stored.
    pub(super) fn columns(&self) -> [&str; 3] {
        [&self.expression, &self.zone_name, self.missed.as_str()]
    }

    fn local(&self, time: i64) -> Option<ZonedDateTime> {
        Some(
            Timestamp::from_second(time.div_euclid(1000))
                .ok()?
                .to_zoned_datetime(self.zone.clone()),
        )
    }

    pub(super) fn next_after(&self, time: i64) -> Option<i64> {
        let next = self.pattern.find_next_occurrence(&self.local(time)?, false).ok()?;
        Some(next.timestamp().as_millisecond())
    }

    pub(super) fn first_after(&self, time: i64) -> Result<i64> {
        let text = || format!("the cron expression {:?} matches no time to come", self.expression);
        self.next_after(time).ok_or_else(|| Error::new(ErrorKind::Config, text()))
    }

    fn latest_by(&self, time: i64) -> Option<i64> {
        let latest = self.pattern.find_previous_occurrence(&self.local(time)?, true).ok()?;
        Some(latest.timestamp().as_millisecond())
    }

    /// For a schedule that has been due since `due`: the run to fire now, and the next due time.
    pub(super) fn step(&self, due: i64, now: i64) -> (Option<i64>, Option<i64>) {
        let run = match self.missed {
            Missed::All => due,
            _ => self.latest_by(now).map_or(due, |latest| latest.max(due)),
        };
        let is_dropped = self.missed == Missed::Skip && now - run >= TOLERANCE_MS;
        ((!is_dropped).then_some(run), self.next_after(run))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(time: &str) -> i64 {
        format!("2027-{time}Z").parse::<Timestamp>().unwrap().as_millisecond()
    }

    fn runs(expression: &str, missed: Missed, from: &str, count: usize) -> Vec<i64> {
        let cron = Cron::new(expression, "Europe/Berlin").unwrap().missed(missed);
        let next = |due: &i64| cron.step(*due, *due + 150).1;
        std::iter::successors(cron.next_after(at(from)), next).take(count).collect()
    }

    #[test]
    fn a_fixed_time_fires_once_when_the_clocks_change_and_an_interval_keeps_its_pace() {
        for missed in [Missed::All, Missed::Latest, Missed::Skip] {
            for (expression, from, expected) in [
                ("30 2 * * *", "03-27T00:00", ["03-27T01:30", "03-28T01:00", "03-29T00:30"]),
                ("30 2 * * *", "10-30T00:00", ["10-30T00:30", "10-31T00:30", "11-01T01:30"]),
                ("30 2,14 * * *", "03-28T00:00", ["03-28T01:00", "03-28T12:30", "03-29T00:30"]),
                ("30 2,14 * * *", "10-31T00:00", ["10-31T00:30", "10-31T13:30", "11-01T01:30"]),
                ("30 * * * *", "03-28T00:00", ["03-28T00:30", "03-28T01:30", "03-28T02:30"]),
                ("30 * * * *", "10-31T00:00", ["10-31T00:30", "10-31T01:30", "10-31T02:30"]),
            ] {
                assert_eq!(
                    runs(expression, missed, from, 3),
                    expected.map(at),
                    "{expression} {from}"
                );
            }
        }
    }

    #[test]
    fn a_late_look_in_a_repeated_hour_does_not_fire_a_fixed_time_twice() {
        let cron = Cron::new("30 2 * * *", "Europe/Berlin").unwrap().missed(Missed::Latest);
        let (run, next) = cron.step(at("10-30T00:30"), at("10-31T01:45"));
        assert_eq!((run, next), (Some(at("10-31T00:30")), Some(at("11-01T01:30"))));
    }

    #[test]
    fn missed_runs_follow_the_policy() {
        let step = |missed, now| {
            Cron::new("0 * * * *", "UTC").unwrap().missed(missed).step(at("01-01T01:00"), at(now))
        };
        let pair = |run: Option<&str>, next| (run.map(at), Some(at(next)));
        assert_eq!(step(Missed::All, "01-01T04:30"), pair(Some("01-01T01:00"), "01-01T02:00"));
        assert_eq!(step(Missed::Latest, "01-01T04:30"), pair(Some("01-01T04:00"), "01-01T05:00"));
        assert_eq!(step(Missed::Skip, "01-01T04:30"), pair(None, "01-01T05:00"));
        assert_eq!(step(Missed::Skip, "01-01T04:00:59"), pair(Some("01-01T04:00"), "01-01T05:00"));
    }

    #[test]
    fn bad_input_is_named() {
        for (expression, zone, words) in [
            ("61 * * * *", "UTC", "bad cron expression \"61 * * * *\""),
            ("every day", "UTC", "bad cron expression"),
            ("", "UTC", "bad cron expression"),
            ("0 0 30 2 *", "UTC", "matches no time"),
            ("* * * * *", "Europe/Atlantis", "unknown time zone \"Europe/Atlantis\""),
            ("* * * * *", "Etc/Unknown", "unknown time zone"),
            ("* * * * *", "../../etc/passwd", "unknown time zone"),
            (&"1,".repeat(200), "UTC", "up to 256 bytes"),
        ] {
            let error = Cron::new(expression, zone).unwrap_err();
            assert!(
                error.kind() == ErrorKind::Config && error.to_string().contains(words),
                "{error}"
            );
        }
    }
}
