//! Random steps of three instances, checked against a list of the unfinished messages.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ferrybus::adapter::{Adapter, BlockedKey, Delivery, Provision, Retry, Subscription};
use ferrybus::{FailureRecord, Message, Sql, Topic};

use super::{acknowledge, adapter, join, on_each_url, receive, text};

const FAILURE: &str = r#"{"format":1,"group":"g","topic":"t","kind":"transient","reason":"no","attempts":1,"first_failed_ms":1,"last_failed_ms":1,"history":[]}"#;
const KEYS: usize = 7;

struct Instance {
    subscription: Box<dyn Subscription>,
    held: Vec<Delivery>,
    blocked: Option<usize>,
}

#[derive(Default)]
struct Unfinished {
    owner: Option<usize>,
    has_failed: bool,
}

struct World {
    sql: Sql,
    topic: Topic,
    random: fastrand::Rng,
    instances: Vec<Instance>,
    /// A message's key is its number modulo `KEYS`.
    unfinished: BTreeMap<usize, Unfinished>,
    published: usize,
}

fn number(delivery: &Delivery) -> usize {
    text(delivery).parse().expect("a number")
}

impl World {
    async fn instance(&self) -> Instance {
        Instance {
            subscription: join(&self.sql, &self.topic, "g").await,
            held: Vec::new(),
            blocked: None,
        }
    }

    /// Sends overlap on an unordered topic, and so use several stripes on PostgreSQL.
    async fn publish(&mut self) {
        let sender = self.sql.sender(&self.topic).await.expect("a sender");
        let mut batch = || {
            let count = [1, 1, 3, 40, 512][self.random.usize(..5)];
            let numbers = self.published..self.published + count;
            self.published += count;
            self.unfinished.extend(numbers.clone().map(|number| (number, Unfinished::default())));
            Vec::from_iter(
                numbers.map(|n| Message::new(n.to_string()).with_key((n % KEYS).to_string())),
            )
        };
        let (first, second) = (batch(), batch());
        let results = match self.topic.is_ordered() {
            true => (sender.send(&first).await, sender.send(&second).await),
            false => tokio::join!(sender.send(&first), sender.send(&second)),
        };
        assert!(results.0.iter().chain(&results.1).all(Result::is_ok), "{results:?}");
    }

    fn available(&self, me: usize) -> Vec<usize> {
        let of_others =
            self.unfinished.iter().filter(|(_, it)| it.owner.is_some_and(|it| it != me));
        let closed =
            BTreeSet::from_iter(of_others.map(|(n, _)| n % KEYS).chain(self.instances[me].blocked));
        let is_open = |n: &usize| !self.topic.is_ordered() || !closed.contains(&(n % KEYS));
        self.unfinished
            .iter()
            .filter(|(_, it)| it.owner.is_none())
            .map(|(n, _)| *n)
            .filter(is_open)
            .collect()
    }

    async fn receive(&mut self, me: usize) {
        let mut available = self.available(me);
        if available.is_empty() {
            return;
        }
        // A larger demand would make the instance claim ahead, which the list cannot follow.
        let (messages, bytes) =
            [(1, 1000), (5, 1), (30, 200), (500, 1 << 20)][self.random.usize(..4)];
        let deliveries = receive(&*self.instances[me].subscription, messages, bytes).await;
        let before_last: usize = deliveries.iter().rev().skip(1).map(|it| it.message.size()).sum();
        assert!(deliveries.len() <= messages && before_last < bytes);
        for delivery in deliveries {
            let n = number(&delivery);
            let is_rival =
                |it: &usize| if self.topic.is_ordered() { it % KEYS == n % KEYS } else { *it == n };
            let place = available.iter().position(is_rival);
            assert_eq!(place.map(|place| available.remove(place)), Some(n));
            let state = self.unfinished.get_mut(&n).expect("an unfinished message");
            assert_eq!((delivery.failure.is_some(), delivery.redeliveries), (state.has_failed, 0));
            state.owner = Some(me);
            self.instances[me].held.push(delivery);
        }
    }

    async fn settle(&mut self, me: usize, is_retry: bool) {
        let (instance, share) = (&mut self.instances[me], [0.1, 0.5, 1.0][self.random.usize(..3)]);
        let chosen = Vec::from_iter(instance.held.extract_if(.., |_| self.random.f32() < share));
        if !is_retry {
            chosen.iter().for_each(|it| _ = self.unfinished.remove(&number(it)));
            return acknowledge(&*instance.subscription, &chosen).await;
        }
        let failure = FailureRecord::decode(FAILURE.as_bytes()).expect("a record");
        let retry = |it: &Delivery| {
            self.unfinished.insert(number(it), Unfinished { owner: None, has_failed: true });
            Retry::new(it.receipt, 0, it.message.clone(), failure.clone(), Duration::ZERO)
        };
        let retries = Vec::from_iter(chosen.iter().map(retry));
        // The runtime repeats a call whose answer was lost.
        for _ in 0..2 {
            assert!(instance.subscription.retry(&retries).await.iter().all(Result::is_ok));
        }
    }

    async fn restart(&mut self, me: usize) {
        self.instances[me].subscription.close().await;
        self.unfinished.values_mut().for_each(|it| _ = it.owner.take_if(|owner| *owner == me));
        self.instances[me] = self.instance().await;
    }

    fn block(&mut self, me: usize) {
        let instance = &mut self.instances[me];
        instance.blocked =
            instance.held.first().filter(|_| self.random.bool()).map(|it| number(it) % KEYS);
        let key = |key: usize| BlockedKey { topic: 0, key: key.to_string().into() };
        instance.subscription.set_blocked_keys(&Vec::from_iter(instance.blocked.map(key)));
    }
}

async fn play(url: &str, topic: Topic, seed: u64) {
    let sql = adapter(url).await;
    sql.provision_topic(&topic, Provision::Create).await.expect("a topic");
    sql.provision_group(&topic, "g", Provision::Create).await.expect("a group");
    let (instances, unfinished, published) = Default::default();
    let random = fastrand::Rng::with_seed(seed);
    let mut world = World { sql, topic, random, instances, unfinished, published };
    for _ in 0..3 {
        world.instances.push(world.instance().await);
    }
    for _ in 0..300 {
        let (me, is_ordered) = (world.random.usize(..3), world.topic.is_ordered());
        match world.random.usize(..16) {
            0 => world.publish().await,
            1 => world.restart(me).await,
            2 | 3 if is_ordered => world.block(me),
            2..8 => world.settle(me, !is_ordered && world.random.clone().u8(..3) == 0).await,
            _ => world.receive(me).await,
        }
        let counts = world.sql.counts(world.topic.name(), "g").await.expect("counts");
        assert_eq!(counts.backlog, Some(world.unfinished.len() as u64), "with seed {seed}");
    }
    for me in 0..3 {
        world.restart(me).await;
    }
    while !world.unfinished.is_empty() {
        world.receive(0).await;
        world.settle(0, false).await;
    }
    assert!(world.published > 1000, "seed {seed} did little");
    assert_eq!(world.sql.counts(world.topic.name(), "g").await.expect("counts").backlog, Some(0));
}

#[tokio::test]
async fn an_ordered_queue_gives_each_key_in_order_to_one_instance() {
    on_each_url(async |url| {
        play(url, Topic::ordered("a"), 1).await;
        play(url, Topic::ordered("b"), 2).await;
    })
    .await;
}

#[tokio::test]
async fn an_unordered_queue_gives_each_message_until_it_is_finished() {
    on_each_url(async |url| {
        play(url, Topic::unordered("a"), 1).await;
        play(url, Topic::unordered("b"), 2).await;
    })
    .await;
}
