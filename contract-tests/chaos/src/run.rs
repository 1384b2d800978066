//! One fault on one broker.

use std::collections::HashSet;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use ferrybus::Bus;

use crate::Options;
use crate::cast::Actor;
use crate::checker::{Checker, Verdict};
use crate::faults::{Fault, Scene};
use crate::journal::{Entry, Journal, Name};
use crate::releases::{self, Release};
use crate::roles::{GROUP, PUBLISHERS, Part, TOPICS};
use crate::stage::Stage;
use crate::switches::Switches;

const CONSUMERS: usize = 3;

/// Feeds the journal to the checker as it grows.
struct Follower {
    file: BufReader<File>,
    line: String,
    checker: Checker,
    patience: Duration,
}

impl Follower {
    fn catch_up(&mut self) -> Result<()> {
        while self.file.read_line(&mut self.line)? > 0 && self.line.ends_with('\n') {
            let (time, entry) = serde_json::from_str(&std::mem::take(&mut self.line))?;
            self.checker.take(time, entry);
        }
        Ok(())
    }

    /// Returns `false` once no message has finished for too long.
    fn until(&mut self, actors: &mut [Actor], holds: impl Fn(&Checker) -> bool) -> Result<bool> {
        let mut latest = (0, Instant::now());
        while latest.1.elapsed() < self.patience {
            self.catch_up().and(actors.iter_mut().try_for_each(Actor::check))?;
            if holds(&self.checker) {
                return Ok(true);
            } else if self.checker.progress().1 > latest.0 {
                latest = (self.checker.progress().1, Instant::now());
            }
            sleep(Duration::from_millis(100));
        }
        Ok(false)
    }
}

/// Messages a second, and the fewest in a run.
fn load(broker: &str, fault: Fault, is_short: bool) -> (u32, usize) {
    match broker {
        _ if is_short => (400, 2_000),
        "sqs" | "kinesis" | "pubsub" if fault.is_long() => (32, 2_000),
        _ if fault.is_long() => (800, 20_000),
        "sqs" => (160, 4_000),
        "kinesis" | "pubsub" => (800, 20_000),
        _ => (4_000, 100_000),
    }
}

async fn dead_letters(bus: &Bus) -> Result<HashSet<Name>> {
    let mut names = HashSet::new();
    for topic in &TOPICS {
        for letter in bus.dead_letters(topic.name(), GROUP).list().await? {
            names.insert(serde_json::from_slice(letter.message().body())?);
        }
    }
    Ok(names)
}

pub fn run(stage: &Stage, fault: Fault, options: &Options, path: &Path) -> Result<Verdict> {
    let (namespace, runtime) =
        (format!("chaos{:08x}", fastrand::u32(..)), tokio::runtime::Runtime::new()?);
    let within = |url: &str| {
        format!("{url}{}namespace={namespace}", if url.contains('?') { '&' } else { '?' })
    };
    let connect = || runtime.block_on(ferrybus::connect(&within(&stage.direct_url)));
    let bus = connect()?;
    TOPICS.iter().try_for_each(|topic| runtime.block_on(bus.provision(topic, GROUP)))?;
    runtime.block_on(bus.close());

    let ((rate, least), journal) = (load(&stage.name, fault, options.short), Journal::open(path)?);
    let part = |publisher| Part {
        url: within(&stage.url),
        journal: path.into(),
        seed: options.seed,
        rate,
        plant: options.plant,
        has_switches: fault.is_long(),
        release: (fault == Fault::RollingUpgrade).then_some(Release::Old),
        publisher,
    };
    let mut actors = (0..CONSUMERS)
        .map(|_| None)
        .chain((0..PUBLISHERS).map(Some))
        .map(|role| Actor::start(part(role)))
        .collect::<Result<Vec<_>>>()?;
    let (file, patience) =
        (BufReader::new(File::open(path)?), Duration::from_secs(options.patience));
    let mut follower =
        Follower { file, line: String::new(), checker: Checker::default(), patience };
    ensure!(
        follower.until(&mut actors, |seen| seen.progress().1 >= least / 8)?,
        "nothing moved before the fault"
    );

    let (consumers, luck) =
        (&mut actors[..CONSUMERS], &mut fastrand::Rng::with_seed(options.seed + fault as u64));
    let mut scene = Scene {
        stage,
        namespace: &namespace,
        switches: Switches::beside(path),
        consumers,
        luck,
        is_short: options.short,
    };
    scene.wait(0, 3);
    follower.catch_up()?;
    follower.checker.troubles.clear();
    fault.inflict(&mut scene)?;
    journal.write(&Entry::FaultEnded);
    ensure!(fault != Fault::RollingUpgrade || releases::is_deployed(path), "no refund was sent");

    let is_enough = |seen: &Checker| seen.progress().0 >= least && !seen.is_just_after_fault();
    ensure!(follower.until(&mut actors, is_enough)?, "it did not recover");
    actors.drain(CONSUMERS..).try_for_each(|mut publisher| publisher.stop())?;
    // What does not come is counted as lost.
    follower.until(&mut actors, |seen| seen.progress().1 >= seen.progress().0)?;
    actors.iter_mut().try_for_each(Actor::stop)?;
    follower.catch_up()?;

    let bus = connect()?;
    let verdict = follower.checker.verdict(&runtime.block_on(dead_letters(&bus))?);
    // A cluster is thrown away whole.
    for topic in TOPICS.iter().filter(|_| fault != Fault::LostNode) {
        runtime.block_on(async {
            bus.delete_group(topic, GROUP).await.and(bus.delete_topic(topic).await)
        })?;
    }
    let is_felt = |symptom| follower.checker.troubles.iter().any(|words| words.contains(symptom));
    ensure!(fault.symptom().is_none_or(is_felt), "no consumer's health showed the fault");
    Ok(verdict)
}
