//! librdkafka's errors as ferrybus errors, and what their codes mean for a caller.

use ferrybus_core::{Error, ErrorKind};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};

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
pub(crate) fn may_be_connection_failure(cause: &KafkaError) -> bool {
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

/// librdkafka has one code for every TLS failure, even a transient one, so only the text tells
/// that a certificate was refused.
pub(crate) fn says_certificate_refused(error: &Error) -> bool {
    error.to_string().contains("certificate")
}
