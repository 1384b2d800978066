//! What every librdkafka client needs: errors in our terms, and blocking calls kept off async threads.

use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use ferrybus_core::{Error, ErrorKind, Result};
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};
use rdkafka::{ClientConfig, ClientContext};

use crate::certificates::{Certificates, Loaded};

pub(crate) const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// A cluster takes about 10 s to replace a leader that has died.
pub(crate) const FAILOVER: Duration = Duration::from_secs(20);

pub(crate) fn failed(cause: KafkaError) -> Error {
    let error = match &cause {
        // The description and the value are left out, since the value may be a password.
        KafkaError::ClientConfig(result, _, property, _) => {
            let text = format!("librdkafka does not know `{property}`, or refuses its value");
            let cause =
                KafkaError::ClientConfig(*result, String::new(), property.clone(), String::new());
            return Error::new(ErrorKind::Config, text).with_source(cause);
        }
        KafkaError::ClientCreation(why) => {
            Error::new(ErrorKind::Config, format!("librdkafka: {why}"))
        }
        cause => code_of(cause)
            .map_or_else(|| Error::new(ErrorKind::Unavailable, cause.to_string()), refused),
    };
    error.with_source(cause)
}

pub(crate) fn refused(code: Code) -> Error {
    let kind = match code {
        Code::MessageSizeTooLarge | Code::MessageBatchTooLarge => ErrorKind::TooLarge,
        Code::UnknownTopic | Code::UnknownTopicOrPartition | Code::UnknownPartition => {
            ErrorKind::NotFound
        }
        Code::Authentication
        | Code::SaslAuthenticationFailed
        | Code::TopicAuthorizationFailed
        | Code::GroupAuthorizationFailed
        | Code::ClusterAuthorizationFailed => ErrorKind::Denied,
        Code::InvalidRecord | Code::InvalidTimestamp => ErrorKind::InvalidMessage,
        Code::InvalidTopic
        | Code::InvalidConfig
        | Code::InvalidPartitions
        | Code::InvalidReplicationFactor
        | Code::InvalidSessionTimeout
        | Code::InconsistentGroupProtocol
        | Code::PolicyViolation => ErrorKind::Config,
        _ => ErrorKind::Unavailable,
    };
    Error::new(kind, format!("Kafka: {code}")).with_source(KafkaError::AdminOp(code))
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) async fn blocking<T: Send + 'static>(
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(call)
        .await
        .map_err(|cause| Error::new(ErrorKind::Other, cause.to_string()).with_source(cause))?
}

/// Whether a record cannot be read, or the consumer has given up, so that polling on is of no use.
pub(crate) fn is_unreadable(cause: &KafkaError) -> bool {
    let code = cause.rdkafka_error_code();
    matches!(code, Some(Code::BadCompression | Code::NotImplemented | Code::BadMessage))
        || matches!(cause, KafkaError::MessageConsumptionFatal(_))
}

pub(crate) fn is_refused_login(cause: &KafkaError) -> bool {
    matches!(code_of(cause), Some(Code::Authentication | Code::SaslAuthenticationFailed))
}

pub(crate) fn code_of(cause: &KafkaError) -> Option<Code> {
    if let KafkaError::AdminOp(code) = cause { Some(*code) } else { cause.rdkafka_error_code() }
}

/// Whether the call went to a broker that is down, or that does not lead or coordinate this yet.
pub(crate) fn wants_another_broker(cause: &KafkaError) -> bool {
    use Code::*;
    matches!(
        code_of(cause),
        Some(
            NotLeaderForPartition
                | LeaderNotAvailable
                | BrokerTransportFailure
                | AllBrokersDown
                | Resolve
                | DestroyBroker
                | OperationTimedOut
                | TimedOutQueue
                | RequestTimedOut
                | NetworkException
                | NotCoordinator
                | CoordinatorNotAvailable
                | CoordinatorLoadInProgress
                | WaitingForCoordinator
        )
    )
}

/// A request that gets no connection only times out.
fn may_be_connection_failure(cause: &KafkaError) -> bool {
    use Code::*;
    matches!(
        code_of(cause),
        Some(
            SSL | Authentication
                | BrokerTransportFailure
                | AllBrokersDown
                | OperationTimedOut
                | TimedOutQueue
        )
    )
}

/// Repeats a blocking call for this long, while another broker might answer it.
pub(crate) fn retrying<T>(patience: Duration, call: impl Fn() -> KafkaResult<T>) -> KafkaResult<T> {
    let deadline = Instant::now() + patience;
    loop {
        match call() {
            Err(cause) if wants_another_broker(&cause) && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(50));
            }
            result => return result,
        }
    }
}

/// Makes a client with the latest certificates. `context` may wrap the context that every client has.
pub(crate) fn create<C: ClientContext, T: FromClientConfigAndContext<C>>(
    config: &ClientConfig,
    certificates: &Arc<Certificates>,
    context: impl FnOnce(Logging) -> C,
) -> Result<T> {
    let certificates = certificates.load();
    let config = certificates.add_to(config);
    let logging = Logging { last_error: Mutex::default(), certificates };
    config.create_with_context(context(logging)).map_err(failed)
}

/// Sends librdkafka's log to `tracing`, and keeps its latest complaint.
pub(crate) struct Logging {
    pub last_error: Mutex<Option<Error>>,
    pub certificates: Loaded,
}

impl Logging {
    /// Whether the client is to be replaced after this failure, by one with newer certificates.
    pub fn is_outdated_after(&self, cause: &KafkaError) -> bool {
        self.note(cause);
        self.certificates.is_outdated()
    }

    fn note(&self, cause: &KafkaError) {
        if may_be_connection_failure(cause) {
            self.certificates.note_connection_failure();
        }
    }
}

impl ClientContext for Logging {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, text: &str) {
        match level {
            RDKafkaLogLevel::Debug => tracing::debug!(facility, "{text}"),
            RDKafkaLogLevel::Info | RDKafkaLogLevel::Notice => tracing::info!(facility, "{text}"),
            RDKafkaLogLevel::Warning => tracing::warn!(facility, "{text}"),
            _ => tracing::error!(facility, "{text}"),
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        tracing::debug!(%error, "{reason}");
        self.note(&error);
        // This one only sums up the errors before it.
        if error.rdkafka_error_code() != Some(Code::AllBrokersDown) {
            let kind = failed(error.clone()).kind();
            *lock(&self.last_error) = Some(Error::new(kind, reason).with_source(error));
        }
    }
}

impl rdkafka::consumer::ConsumerContext for Logging {}

/// Drops a client on a thread of its own, since that can block for seconds.
pub(crate) struct Detached<T: Send + 'static>(Option<T>);

impl<T: Send> Detached<T> {
    pub fn new(client: T) -> Arc<Self> {
        Arc::new(Self(Some(client)))
    }
}

impl<T: Send> Deref for Detached<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is taken only in drop")
    }
}

impl<T: Send> Drop for Detached<T> {
    fn drop(&mut self) {
        let client = self.0.take();
        // With no thread to be had, the client is dropped here.
        let _ =
            std::thread::Builder::new().name("ferrybus-close".into()).spawn(move || drop(client));
    }
}
