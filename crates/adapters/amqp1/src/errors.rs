//! The client's errors in our terms.

use std::time::Duration;

use fe2o3_amqp::connection::OpenError;
use fe2o3_amqp::link::{
    DetachError, LinkStateError, ReceiverAttachError, RecvError, SendError, SenderAttachError,
};
use fe2o3_amqp::types::definitions::{self, AmqpError, ErrorCondition, LinkError};
use fe2o3_amqp::types::sasl::SaslCode;
use ferrybus_core::{Error, ErrorKind, Result};

const PATIENCE: Duration = Duration::from_secs(8);

/// Ends a call that a silent network would leave open.
pub(crate) async fn in_time<T>(call: impl Future<Output = Result<T>>) -> Result<T> {
    let silence = || Error::new(ErrorKind::Unavailable, format!("no answer within {PATIENCE:?}"));
    tokio::time::timeout(PATIENCE, call).await.unwrap_or_else(|_| Err(silence()))
}

pub(crate) fn broken(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    unavailable(&cause.to_string()).with_source(cause)
}

/// For a failure that the client has no error for.
pub(crate) fn unavailable(problem: &str) -> Error {
    Error::new(ErrorKind::Unavailable, format!("AMQP: {problem}"))
}

pub(crate) fn refused(cause: &definitions::Error) -> Error {
    let kind = match &cause.condition {
        ErrorCondition::AmqpError(AmqpError::NotFound) => ErrorKind::NotFound,
        ErrorCondition::AmqpError(AmqpError::UnauthorizedAccess) => ErrorKind::Denied,
        ErrorCondition::AmqpError(AmqpError::DecodeError | AmqpError::InvalidField) => {
            ErrorKind::InvalidMessage
        }
        ErrorCondition::AmqpError(AmqpError::NotAllowed | AmqpError::NotImplemented) => {
            ErrorKind::Other
        }
        ErrorCondition::LinkError(LinkError::MessageSizeExceeded) => ErrorKind::TooLarge,
        ErrorCondition::Custom(name) if name.as_str() == "com.microsoft:timeout" => {
            ErrorKind::Timeout
        }
        _ if says_queue_deleted(cause) => ErrorKind::NotFound,
        _ => ErrorKind::Unavailable,
    };
    let text = cause.description.clone().unwrap_or_else(|| format!("{:?}", cause.condition));
    Error::new(kind, format!("the broker says: {text}")).with_source(cause.clone())
}

/// Artemis rejects a message for a deleted queue with no telling condition. Its own code is only in
/// the description.
fn says_queue_deleted(cause: &definitions::Error) -> bool {
    cause.description.as_ref().is_some_and(|text| text.starts_with("AMQ119002"))
}

/// An error of the client, which may carry one of the broker.
pub(crate) trait Cause: std::error::Error + Send + Sync + Sized + 'static {
    fn remote(&self) -> Option<&definitions::Error>;

    /// The kind and the text, if this type of error has its own for this case.
    fn special_case(&self) -> Option<Error> {
        None
    }

    fn into_error(self) -> Error {
        let error = self.special_case().or_else(|| self.remote().map(refused));
        error.unwrap_or_else(|| unavailable(&self.to_string())).with_source(self)
    }
}

impl Cause for OpenError {
    fn remote(&self) -> Option<&definitions::Error> {
        if let Self::RemoteClosedWithError(cause) = self { Some(cause) } else { None }
    }

    fn special_case(&self) -> Option<Error> {
        Some(match self {
            Self::SaslError { code: SaslCode::Auth, .. } | Self::NotImplemented(_) => {
                Error::new(ErrorKind::Denied, "the user or the password is wrong")
            }
            Self::ProtocolHeaderMismatch(_) => Error::new(
                ErrorKind::Config,
                "it does not speak AMQP 1.0 there; check the port, and whether it needs TLS",
            ),
            _ if ferrybus_adapter_kit::is_certificate_error(self) => {
                Error::new(ErrorKind::Denied, self.to_string())
            }
            _ => return None,
        })
    }
}

impl Cause for SenderAttachError {
    fn remote(&self) -> Option<&definitions::Error> {
        if let Self::RemoteClosedWithError(cause) = self { Some(cause) } else { None }
    }
}

impl Cause for ReceiverAttachError {
    fn remote(&self) -> Option<&definitions::Error> {
        if let Self::RemoteClosedWithError(cause) = self { Some(cause) } else { None }
    }
}

impl Cause for LinkStateError {
    fn remote(&self) -> Option<&definitions::Error> {
        match self {
            Self::RemoteClosedWithError(cause) | Self::RemoteDetachedWithError(cause) => {
                Some(cause)
            }
            _ => None,
        }
    }
}

impl Cause for RecvError {
    fn remote(&self) -> Option<&definitions::Error> {
        if let Self::LinkStateError(state) = self { state.remote() } else { None }
    }
}

impl Cause for SendError {
    fn remote(&self) -> Option<&definitions::Error> {
        match self {
            Self::LinkStateError(state) => state.remote(),
            Self::Detached(
                DetachError::RemoteClosedWithError(cause)
                | DetachError::RemoteDetachedWithError(cause),
            ) => Some(cause),
            _ => None,
        }
    }

    fn special_case(&self) -> Option<Error> {
        matches!(self, Self::MessageSizeExceeded(_))
            .then(|| Error::new(ErrorKind::TooLarge, self.to_string()))
    }
}
