//! Which adapter opens which URL.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::pin::Pin;
use std::sync::{Arc, LazyLock};

use ferrybus_core::adapter::{Adapter, BrokerUrl, errors};
use ferrybus_core::{Error, ErrorKind, Result};
use ferrybus_runtime::Bus;
use parking_lot::RwLock;

type Opening = Pin<Box<dyn Future<Output = Result<Bus>> + Send>>;
type Opener = Arc<dyn Fn(String) -> Opening + Send + Sync>;

/// Each built-in adapter by the name of its feature, and its schemes.
const FEATURES: [(&str, &[&str]); 10] = [
    ("memory", &["memory"]),
    ("sqlite", &["sqlite"]),
    ("postgres", &["postgres", "postgresql"]),
    ("kafka", &["kafka", "kafkas"]),
    ("rabbitmq", &["amqp", "amqps"]),
    ("sqs", &["sqs"]),
    ("kinesis", &["kinesis"]),
    ("pubsub", &["pubsub"]),
    ("amqp1", &["amqp1", "amqp1s", "servicebus"]),
    ("nats", &["nats", "natss"]),
];

static OPENERS: LazyLock<RwLock<BTreeMap<String, Opener>>> = LazyLock::new(|| {
    let mut openers = BTreeMap::new();
    for (feature, schemes) in FEATURES {
        let built_in = |scheme: &&str| Some(((*scheme).to_owned(), built_in(feature)?));
        openers.extend(schemes.iter().filter_map(built_in));
    }
    RwLock::new(openers)
});

fn opener<A: Adapter, F>(open: impl Fn(String) -> F + Send + Sync + 'static) -> Opener
where
    F: Future<Output = Result<A>> + Send + 'static,
{
    Arc::new(move |url| {
        let opening = open(url);
        Box::pin(async move { opening.await.map(Bus::new) })
    })
}

fn built_in(feature: &str) -> Option<Opener> {
    match feature {
        #[cfg(feature = "sqlite")]
        "sqlite" => Some(opener(async |url| ferrybus_sql::Sql::connect(&url).await)),
        #[cfg(feature = "postgres")]
        "postgres" => Some(opener(async |url| ferrybus_sql::Sql::connect(&url).await)),
        #[cfg(feature = "kafka")]
        "kafka" => Some(opener(async |url| ferrybus_kafka::Kafka::connect(&url).await)),
        #[cfg(feature = "rabbitmq")]
        "rabbitmq" => Some(opener(async |url| ferrybus_rabbitmq::RabbitMq::connect(&url).await)),
        #[cfg(feature = "sqs")]
        "sqs" => Some(opener(async |url| ferrybus_sqs::Sqs::connect(&url).await)),
        #[cfg(feature = "kinesis")]
        "kinesis" => Some(opener(async |url| ferrybus_kinesis::Kinesis::connect(&url).await)),
        #[cfg(feature = "pubsub")]
        "pubsub" => Some(opener(async |url| ferrybus_pubsub::PubSub::connect(&url).await)),
        #[cfg(feature = "amqp1")]
        "amqp1" => Some(opener(async |url| ferrybus_amqp1::Amqp1::connect(&url).await)),
        #[cfg(feature = "nats")]
        "nats" => Some(opener(async |url| ferrybus_nats::Nats::connect(&url).await)),
        "memory" => Some(opener(async |url| ferrybus_memory::Memory::open(&url))),
        _ => None,
    }
}

/// Has [`connect`] open URLs of this scheme with an adapter of your own, in the whole process.
///
/// ```
/// # #[tokio::main]
/// # async fn main() -> ferrybus::Result<()> {
/// ferrybus::register_scheme("fake", async |_url| ferrybus::Memory::open("memory://"))?;
/// let bus = ferrybus::connect("fake://host").await?;
/// # Ok(())
/// # }
/// ```
///
/// `open` gets the whole URL. A scheme has ASCII letters and digits. It is an error if this build
/// has an adapter for the scheme already.
pub fn register_scheme<A: Adapter, F>(
    scheme: &str,
    open: impl Fn(String) -> F + Send + Sync + 'static,
) -> Result<()>
where
    F: Future<Output = Result<A>> + Send + 'static,
{
    let (scheme, mut openers) = (scheme.to_ascii_lowercase(), OPENERS.write());
    let problem = if scheme.is_empty() || !scheme.chars().all(|c| c.is_ascii_alphanumeric()) {
        "may hold only ASCII letters and digits"
    } else if let Entry::Vacant(entry) = openers.entry(scheme.clone()) {
        entry.insert(opener(open));
        return Ok(());
    } else {
        "has an adapter already"
    };
    Err(Error::new(ErrorKind::Config, format!("the scheme {scheme:?} {problem}")))
}

/// Connects to the broker that a URL names.
///
/// | URL | Feature |
/// |---|---|
/// | `memory://` | none |
/// | `sqlite://FILE` | `sqlite` |
/// | `postgres://USER:PASSWORD@HOST:PORT/DATABASE` | `postgres` |
/// | `kafka://HOST:PORT[,...]`, `kafkas://...` | `kafka` |
/// | `amqp://USER:PASSWORD@HOST:PORT/VHOST`, `amqps://...` | `rabbitmq` |
/// | `sqs://REGION` | `sqs` |
/// | `kinesis://REGION` | `kinesis` |
/// | `pubsub://PROJECT` | `pubsub` |
/// | `amqp1://USER:PASSWORD@HOST:PORT`, `amqp1s://...`, `servicebus://NAMESPACE` | `amqp1` |
/// | `nats://USER:PASSWORD@HOST:PORT[,...]`, `natss://...` | `nats` |
/// | Any other | See [`register_scheme`] |
///
/// Every URL takes `?namespace=NAME`, which prefixes every resource, and `?provision=false`, which
/// makes a missing topic or group an error.
///
/// # Errors
/// - `Config`: the URL is wrong, or needs a feature that this build lacks.
/// - `Unavailable` or `Timeout`, within 10 s: the broker cannot be reached.
/// - `Denied`: the broker refused the login.
pub async fn connect(url: &str) -> Result<Bus> {
    let parsed = BrokerUrl::parse(url)?;
    let open = OPENERS.read().get(parsed.scheme()).cloned();
    open.ok_or_else(|| no_adapter(parsed.scheme()))?(url.to_owned()).await
}

/// The feature that [`connect`] needs for this URL, if this build lacks it. A program that passes its
/// own features on can then tell its users how to build it.
pub fn missing_feature(url: &str) -> Option<&'static str> {
    let url = BrokerUrl::parse(url).ok()?;
    feature_of(url.scheme()).filter(|_| !OPENERS.read().contains_key(url.scheme()))
}

fn feature_of(scheme: &str) -> Option<&'static str> {
    FEATURES.iter().find(|(_, schemes)| schemes.contains(&scheme)).map(|(feature, _)| *feature)
}

fn no_adapter(scheme: &str) -> Error {
    errors::bad_url(match feature_of(scheme) {
        Some(feature) => format!(
            "`{scheme}://` needs the `{feature}` feature, which this build lacks; \
             run `cargo add ferrybus --features {feature}`"
        ),
        None => {
            let known = Vec::from_iter(OPENERS.read().keys().cloned());
            format!("unknown scheme `{scheme}`; use {}", known.join(", "))
        }
    })
}
