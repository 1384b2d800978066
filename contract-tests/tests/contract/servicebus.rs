//! What only Service Bus does, against a scripted peer and a scripted management API.

use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result, ensure};
use ferrybus::adapter::{Adapter, unix_millis};
use ferrybus::{Amqp1, Bus, Counts, ErrorKind, Filter, HandlerError, Message, Topic};
use ferrybus_contract_tests::{Fixture, JOBS, ORDERS};

use crate::amqp_peer::{Peer, Script};
use crate::held_back::held_back;
use crate::scripted::{Answer, Asked, Scripted};

crate::native_cases!(
    service_bus_gets_a_token_before_each_link_and_a_session_for_each_key,
    service_bus_refusing_the_key_fails_the_connection,
    service_bus_locks_are_renewed_and_a_retry_is_scheduled,
    service_bus_sessions_run_side_by_side_and_are_let_go_when_empty,
    service_bus_losing_a_session_cancels_its_handler,
    service_bus_must_confirm_a_discard,
    service_bus_locks_few_enough_messages_for_a_listing,
    service_bus_entities_are_made_found_and_counted,
    service_bus_deletes_a_temporary_subscription_once_it_is_idle,
    service_bus_records_are_peeked_page_by_page,
);

const JOBS_MAIN: &str = "jobs/Subscriptions/workers";
const ORDERS_MAIN: &str = "orders/Subscriptions/workers";

struct Namespace {
    peer: Peer,
    api: Scripted,
}

impl Namespace {
    /// For a key with no right to manage.
    async fn start(script: Script) -> Result<Self> {
        let api = Scripted::start(|_, _| Answer::Http(401, String::new())).await?;
        Ok(Self { peer: Peer::start(script).await?, api })
    }

    fn url(&self) -> String {
        let key = "SharedAccessKeyName=root;SharedAccessKey=hunter2;UseDevelopmentEmulator=true";
        let (port, api) = (self.peer.port, &self.api.endpoint);
        format!("servicebus://Endpoint=sb://127.0.0.1:{port};{key}?lease=5s&management={api}")
    }

    async fn connect(&self) -> ferrybus::Result<Bus> {
        ferrybus::connect(&self.url()).await
    }

    async fn sees(&self, t: &Fixture, words: &[&str]) -> Result<(usize, String)> {
        t.eventually(&words.join(" "), async || Ok(self.peer.find(words))).await
    }
}

async fn service_bus_gets_a_token_before_each_link_and_a_session_for_each_key(
    t: Fixture,
) -> Result<()> {
    let azure = Namespace::start(Script::default()).await?;
    let message = Message::new("x").with_key("customer-7").with_id("1");
    azure.connect().await?.publish_message(&ORDERS, message).await?;
    let token = [
        "sent to $cbs",
        "operation=put-token;type=servicebus.windows.net:sastoken;name=amqps://127.0.0.1/orders;",
        "SharedAccessSignature sr=amqps%3A%2F%2F127.0.0.1%2Forders&sig=",
        "&skn=root",
    ];
    ensure!(azure.sees(&t, &token).await?.0 < azure.sees(&t, &["attached to orders"]).await?.0);
    // The group id is the last of the properties.
    azure.sees(&t, &["sent to orders", "customer-7,cloudEvents_id=1;"]).await?;
    ensure!(azure.peer.find(&["hunter2"]).is_none(), "the key itself was sent");
    Ok(())
}

async fn service_bus_refusing_the_key_fails_the_connection(_: Fixture) -> Result<()> {
    let azure =
        Namespace::start(Script { refusal: Some(("put-token", 401)), ..Script::default() }).await?;
    let error = azure.connect().await.err().context("it connected")?;
    ensure!(
        error.kind() == ErrorKind::Denied && !error.to_string().contains("hunter2"),
        "{error:?}"
    );
    Ok(())
}

async fn service_bus_locks_are_renewed_and_a_retry_is_scheduled(t: Fixture) -> Result<()> {
    const DELAY: Duration = Duration::from_secs(3600);
    let messages = vec![(JOBS_MAIN.into(), None, "job")];
    let azure = Namespace::start(Script { messages, ..Script::default() }).await?;
    let (_, go, handler) = held_back(&t, || Err(HandlerError::retry_after(DELAY, "later")));
    let consumer = azure.connect().await?.consumer("workers");
    let _running = consumer.on_raw(&JOBS, t.probe().completing(handler)).start().await?;
    let guid = "[3, 2, 1, 0, 5, 4, 7, 6, 8, 9, 10, 11, 12, 13, 14, 15]";
    let node = format!("sent to {JOBS_MAIN}/$management");
    azure
        .sees(
            &t,
            &[
                &node,
                "operation=com.microsoft:renew-lock;associated-link-name=",
                "lock-tokens=Array",
                guid,
            ],
        )
        .await?;
    let earliest = unix_millis(SystemTime::now() + DELAY);
    go.send_replace(true);
    let (stored, line) =
        azure.sees(&t, &["sent to jobs--workers--retry", "ferrybus-failure", "job"]).await?;
    let time = line
        .split("x-opt-scheduled-enqueue-time=Timestamp(Timestamp(")
        .nth(1)
        .context(line.clone())?;
    let time: u64 = time.split(')').next().unwrap_or_default().parse()?;
    ensure!((earliest..=unix_millis(SystemTime::now() + DELAY) + 1).contains(&time), "{line}");
    ensure!(
        stored < azure.sees(&t, &["accepted from", JOBS_MAIN]).await?.0,
        "the original went first"
    );
    Ok(())
}

fn two_sessions() -> Vec<(String, Option<&'static str>, &'static str)> {
    [("a", "a:0"), ("b", "b:0")]
        .map(|(session, text)| (ORDERS_MAIN.into(), Some(session), text))
        .into()
}

async fn service_bus_sessions_run_side_by_side_and_are_let_go_when_empty(t: Fixture) -> Result<()> {
    let azure = Namespace::start(Script { messages: two_sessions(), ..Script::default() }).await?;
    let ((started, go, handler), bus) = (held_back(&t, || Ok(())), azure.connect().await?);
    let _running =
        bus.consumer("workers").on_raw(&ORDERS, t.probe().completing(handler)).start().await?;
    started.distinct(2).await?;
    azure
        .sees(
            &t,
            &["attached to", "com.microsoft:session-filter=Null;", "com.microsoft:timeout=Uint("],
        )
        .await?;
    for session in ["session-id=a;", "session-id=b;"] {
        azure.sees(&t, &["operation=com.microsoft:renew-session-lock;", session]).await?;
    }
    // Finding no further session is no outage.
    ensure!(
        bus.health().await.is_healthy()
            && azure.peer.find(&["detached from", ORDERS_MAIN]).is_none()
    );
    go.send_replace(true);
    ensure!(
        azure.sees(&t, &["accepted from"]).await?.0
            < azure.sees(&t, &["detached from", ORDERS_MAIN]).await?.0
    );
    Ok(())
}

async fn service_bus_losing_a_session_cancels_its_handler(t: Fixture) -> Result<()> {
    let azure = Namespace::start(Script {
        messages: two_sessions(),
        refusal: Some(("session-id=a;", 410)),
    })
    .await?;
    let (started, go, handler) = held_back(&t, || Ok(()));
    let consumer =
        azure.connect().await?.consumer("workers").handler_timeout(Duration::from_secs(600));
    let _running = consumer.on_raw(&ORDERS, t.probe().completing(handler)).start().await?;
    started.distinct(2).await?;
    t.within("the handlers to be cancelled", go.closed()).await?;
    ensure!(azure.peer.find(&["accepted from"]).is_none());
    Ok(())
}

/// Gives back what was put, with the counts that Service Bus adds.
fn management(asked: &Asked, log: &[Asked]) -> Answer {
    let entry = |put: &Asked| {
        let title = format!("<title>{}</title><content", &put.target["PUT /".len()..]);
        let counts = "connect\"><MessageCount>2</MessageCount>";
        String::from_utf8_lossy(&put.body).replace("<content", &title).replace("connect\">", counts)
    };
    let feed = |entries: String| {
        Answer::Http(200, format!("<feed xmlns=\"http://www.w3.org/2005/Atom\">{entries}</feed>"))
    };
    let mut made = log.iter().filter(|earlier| earlier.target.starts_with("PUT"));
    match asked.target.split_once(' ').unwrap_or_default() {
        _ if !asked.authorization.starts_with("SharedAccessSignature sr=http%3A") => {
            Answer::Http(401, String::new())
        }
        ("PUT", _) => Answer::Http(201, String::new()),
        (_, "/$Resources/Queues") => {
            feed(made.filter(|put| put.mentions("QueueDescription")).map(entry).collect())
        }
        (_, path) => match made.find(|put| put.target == format!("PUT {path}")) {
            Some(put) => Answer::Http(200, entry(put)),
            None if path.contains("/Subscriptions/") => Answer::Http(404, String::new()),
            None => feed(String::new()),
        },
    }
}

async fn service_bus_must_confirm_a_discard(_: Fixture) -> Result<()> {
    for refusal in [None, Some(("disposition-status=completed;lock-tokens=", 410))] {
        let messages = vec![("jobs--workers--dead".into(), None, "dead")];
        let azure = Namespace {
            peer: Peer::start(Script { messages, refusal }).await?,
            api: Scripted::start(management).await?,
        };
        let bus = azure.connect().await?;
        bus.provision(&JOBS, "workers").await?;
        let discarded = bus.dead_letters("jobs", "workers").discard(&Filter::all()).await;
        ensure!(matches!(discarded, Ok(1)) == refusal.is_none(), "{discarded:?}");
        ensure!(azure.peer.find(&["operation=com.microsoft:update-disposition;"]).is_some());
    }
    Ok(())
}

async fn service_bus_locks_few_enough_messages_for_a_listing(_: Fixture) -> Result<()> {
    let messages = vec![("jobs--workers--dead".into(), None, "dead"); 4000];
    let azure = Namespace {
        peer: Peer::start(Script { messages, ..Script::default() }).await?,
        api: Scripted::start(management).await?,
    };
    let bus = azure.connect().await?;
    bus.provision(&JOBS, "workers").await?;
    let shown = bus.dead_letters("jobs", "workers").select(&Filter::all()).await?.summary().clone();
    ensure!(
        shown.count() < 4000 && shown.partial().is_some_and(|why| why.contains("2000")),
        "{:?}",
        shown.partial()
    );
    Ok(())
}

async fn service_bus_entities_are_made_found_and_counted(_: Fixture) -> Result<()> {
    let azure = Namespace {
        peer: Peer::start(Script::default()).await?,
        api: Scripted::start(management).await?,
    };
    let bus = azure.connect().await?;
    let plan =
        Vec::from_iter(bus.provision_plan(&JOBS, "workers").await?.iter().map(ToString::to_string));
    let [dead, retry, records] =
        ["dead", "retry", "records"].map(|role| format!("queue jobs--workers--{role}"));
    let main = format!("subscription {JOBS_MAIN}");
    ensure!(plan == ["topic jobs".into(), dead, retry, main, records], "{plan:?}");
    for (topic, group) in [(&JOBS, "workers"), (&ORDERS, "workers"), (&ORDERS, "Workers")] {
        bus.provision(topic, group).await?;
        ensure!(bus.provision_plan(topic, group).await?.is_empty());
    }
    let made = azure.api.asked(&format!("PUT /{ORDERS_MAIN}"));
    let fields = "<LockDuration>PT5S</LockDuration><RequiresSession>true</RequiresSession><MaxDeliveryCount>";
    ensure!(made.len() == 1 && made[0].mentions(fields), "{made:?}");
    let found = Vec::from_iter(bus.all_dead_letters().await?.iter().map(ToString::to_string));
    ensure!(found == ["jobs/workers", "orders/Workers", "orders/workers"], "{found:?}");
    ensure!(bus.counts("jobs", "workers").await? == Counts::new(4, 2));
    let mismatch = azure.connect().await?.provision(&Topic::unordered("orders"), "other").await;
    ensure!(mismatch.is_err_and(|error| error.kind() == ErrorKind::OrderMismatch));
    Ok(())
}

async fn service_bus_deletes_a_temporary_subscription_once_it_is_idle(t: Fixture) -> Result<()> {
    const PATH: &str = "jobs/Subscriptions/temporary--";
    let azure = Namespace {
        peer: Peer::start(Script::default()).await?,
        api: Scripted::start(management).await?,
    };
    let consumer = azure.connect().await?.consumer("cache").broadcast();
    let running = consumer.on_raw(&JOBS, t.probe().accepting()).start().await?;
    azure.sees(&t, &["attached to", PATH]).await?;
    running.stop().await?;
    let asked = azure.api.asked("");
    let find = |verb| asked.iter().find(|it| it.target.starts_with(&format!("{verb} /{PATH}")));
    ensure!(find("PUT").is_some_and(|it| it.mentions("<AutoDeleteOnIdle>PT5M<")), "{asked:?}");
    ensure!(find("DELETE").is_some(), "it was left behind");
    Ok(())
}

async fn service_bus_records_are_peeked_page_by_page(_: Fixture) -> Result<()> {
    let azure = Namespace::start(Script::default()).await?;
    let adapter = Amqp1::connect(&azure.url()).await?;
    let records = adapter.records("jobs", "workers").context("no records")?;
    for (name, value) in [("a", Some("1")), ("b", Some("1")), ("a", Some("2")), ("b", None)] {
        records.write(&[(name.to_owned(), value.map(str::to_owned))].into()).await?;
    }
    let found = records.read().await?;
    ensure!(found == [("a".to_owned(), "2".to_owned())].into(), "{found:?}");
    ensure!(azure.peer.find(&["com.microsoft:peek-message", "number=Long(4);"]).is_some());
    Ok(())
}
