//! The processes that use ferrybus, on its default settings. Each stops when its standard input ends.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use ferrybus::{
    Bus, Context, FailureKind, HandlerError, HandlerResult, Message, RetryPolicy, Topic,
};
use futures_util::FutureExt;
use futures_util::future::join_all;
use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::time::{MissedTickBehavior, interval, sleep};

use crate::journal::{Entry, Journal, Name};
use crate::releases::{self, Release};
use crate::switches::Switches;

pub const TOPICS: [Topic; 2] = [Topic::unordered("loose"), Topic::ordered("ordered")];
pub const GROUP: &str = "chaos";
pub const PUBLISHERS: u32 = 2;
/// How many messages of one key are under way at once.
const BURST: u32 = 4;
const ROUNDS_A_SECOND: u32 = 5;
const PADDING: usize = 200;
const VICTIM: Name = Name(true, 0, 5);

/// A bug that the checker must find.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Plant {
    /// One message is acknowledged and not handled
    Loss,
    /// One message is acknowledged, and handled a second later
    Reordering,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Part {
    pub url: String,
    pub journal: PathBuf,
    pub seed: u64,
    /// Messages a second, from all publishers together.
    pub rate: u32,
    pub plant: Option<Plant>,
    /// Whether handlers look at the [`Switches`].
    pub has_switches: bool,
    /// With none, messages have no type, and handlers are raw.
    pub release: Option<Release>,
    /// With none, it is a consumer.
    pub publisher: Option<u32>,
}

pub type State = (Part, Arc<Journal>);

async fn input_ended() {
    drop(tokio::io::stdin().read_to_end(&mut Vec::new()).await);
}

/// After a failure, a key's messages are sent again from the one that failed.
async fn send_all(bus: &Bus, journal: &Journal, part: &Part, mut names: Vec<Name>) {
    let is_deployed = part.release.map(|_| releases::is_deployed(&part.journal));
    journal.write(&Entry::Offered(names.clone()));
    while !names.is_empty() {
        let publish = |name: &Name| {
            let payload = serde_json::to_string(name).expect("JSON") + &" ".repeat(PADDING);
            let mut message = Message::new(payload).with_key(name.1.to_string());
            if let Some(is_deployed) = is_deployed {
                message = message.with_type(releases::event_type(name, is_deployed));
            }
            bus.publish_message(&TOPICS[usize::from(name.0)], message)
        };
        let results = join_all(Vec::from_iter(names.iter().map(publish))).await;
        let mut results = results.into_iter();
        let confirmed =
            names.extract_if(.., |_| results.next().is_some_and(|result| result.is_ok()));
        journal.write(&Entry::Confirmed(confirmed.collect()));
        if !names.is_empty() {
            sleep(Duration::from_millis(200)).await;
        }
    }
}

async fn publish(bus: &Bus, journal: &Journal, part: &Part, publisher: u32) {
    let usual_keys = (part.rate / (PUBLISHERS * ROUNDS_A_SECOND * BURST * 2)).max(1);
    // An instance tells an outage only by several keys, so a light load has more of them and fewer rounds.
    let keys = if part.has_switches { usual_keys.max(20) } else { usual_keys };
    let period = Duration::from_secs(1) * (PUBLISHERS * keys * BURST * 2) / part.rate;
    let (mut ticks, mut stop) = (interval(period), Box::pin(input_ended()));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    for round in (0..).take_while(|_| (&mut stop).now_or_never().is_none()) {
        ticks.tick().await;
        let keys = publisher * keys..(publisher + 1) * keys;
        let places = (round * BURST..(round + 1) * BURST)
            .flat_map(|place| keys.clone().map(move |key| (key, place)));
        let names =
            places.flat_map(|(key, place)| [Name(true, key, place), Name(false, key, place)]);
        send_all(bus, journal, part, names.collect()).await;
    }
}

/// One message in 100 fails once, and one in 200 for good.
pub async fn handle<E>(_: E, cx: Context<State>) -> HandlerResult {
    let ((part, journal), name @ Name(is_ordered, key, place)) =
        (cx.state(), serde_json::from_slice(cx.message().body())?);
    let number = u64::from(is_ordered) << 63 | u64::from(key) << 32 | u64::from(place);
    let mut luck = fastrand::Rng::with_seed(part.seed ^ number);
    sleep(Duration::from_millis(luck.u64(0..2))).await;
    if let Some(switches) = part.has_switches.then(|| Switches::beside(&part.journal)) {
        if switches.is_outage() {
            return Err("the dependency is down".into());
        } else if switches.is_killer(name) {
            journal.write(&Entry::Condemned(name));
            kill_process(getpid(), Signal::KILL)?;
        }
    }
    match (part.plant.filter(|_| name == VICTIM), luck.u8(0..200)) {
        (Some(Plant::Loss), _) => {}
        (Some(Plant::Reordering), _) => {
            let journal = journal.clone();
            tokio::spawn(
                sleep(Duration::from_secs(1)).map(move |()| journal.write(&Entry::Handled(name))),
            );
        }
        (None, 0) => {
            journal.write(&Entry::Condemned(name));
            return Err(HandlerError::permanent("as planned"));
        }
        (None, 1 | 2) if cx.attempt() == 1 => return Err("as planned".into()),
        (None, _) => journal.write(&Entry::Handled(name)),
    }
    Ok(())
}

async fn consume(bus: &Bus, journal: Arc<Journal>, part: Part) -> Result<()> {
    let consumer = bus.consumer(GROUP).state((part.clone(), journal.clone())).concurrency(64);
    let consumer = consumer.retry(RetryPolicy::new().backoff(Duration::from_millis(100)));
    let journal_path = part.journal.clone();
    let consumer = consumer.on_dead_letter(move |letter| {
        if letter.failure().kind() == FailureKind::Crash {
            Switches::beside(&journal_path).note_blame();
        }
        std::future::ready(())
    });
    let running = match part.release {
        Some(release) => releases::start(release, consumer, &part.journal).await?,
        None => consumer.on_raw(&TOPICS[0], handle).on_raw(&TOPICS[1], handle).start().await?,
    };
    let watching = async {
        loop {
            sleep(Duration::from_millis(500)).await;
            for problem in bus.health().await.problems() {
                journal.write(&Entry::Trouble(problem.clone()));
            }
        }
    };
    tokio::select! {
        () = watching => {}
        () = running.stopped() => {}
        () = input_ended() => {}
    }
    Ok(running.stop().await?)
}

pub async fn play(part: Part) -> Result<()> {
    let (bus, journal) = (ferrybus::connect(&part.url).await?, Journal::open(&part.journal)?);
    match part.publisher {
        Some(publisher) => publish(&bus, &journal, &part, publisher).await,
        None => consume(&bus, journal.into(), part).await?,
    }
    bus.close().await;
    Ok(())
}
